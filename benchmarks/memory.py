"""Memory: PaliGemma 3B counted with fake tensors, and FSDP measured on four CPU processes."""

import json
import resource
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from samestep.utils.script import run_script
from tests.support.processes import FSDP, Job

GIB = 2**30


@dataclass
class Options:
    """Peak memory, with frozen weights in bf16 and under FSDP."""

    parts: tuple[Literal["lora", "fsdp", "processes", "cuda"], ...] = ("lora", "fsdp", "processes")
    """lora and fsdp count PaliGemma 3B. processes trains a smaller one for real, which takes 8 GB.
    cuda trains the 3B model's LoRA on a GPU, with random weights, and needs 20 GB of disk."""
    layers: int = 14
    """The depth of the smaller model's decoder, which is 1,024 wide."""


def save_model(folder: Path, layers: int) -> None:
    import transformers as hf

    from tests.cases.vlm import write_examples
    from tests.cases.vlm_models import save_paligemma

    write_examples(folder / "examples", count=4)
    config = hf.AutoConfig.from_pretrained(save_paligemma(folder / "model", 1))
    config.hidden_size = config.projection_dim = config.vision_config.projection_dim = 1024
    sizes = {"hidden_size": 1024, "intermediate_size": 4608, "num_attention_heads": 16, "num_key_value_heads": 16}
    config.text_config.update(sizes | {"num_hidden_layers": layers, "head_dim": 64, "initializer_range": 0.02})
    model = hf.PaliGemmaForConditionalGeneration(config)
    model.save_pretrained(folder / "model")
    print("result", model.num_parameters(), flush=True)


def train(words: list[str]) -> None:
    from samestep.cli import main

    main(words)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print("result", peak, flush=True)


def results(job: Job) -> list[float]:
    job.wait(timeout=1800)
    lines = job.finish().splitlines()
    return [float(word) for line in lines if line.startswith("result ") for word in line.split()[1:]]


def measure_processes(layers: int) -> None:
    """The whole command: load, two steps, a checkpoint, validation with generation, both exports, and the test."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (parameters,) = results(Job(save_model, folder, layers))
        data = str(folder / "examples" / "examples.jsonl")
        words = ["train", "vlm", "--model", str(folder / "model"), "--batch_size", "4", "--micro_batch_size", "1"]
        words += ["--train_data", data, "--val_data", data, "--test_data", data, "--max_new_tokens", "1"]
        words += ["--max_steps", "2", "--eval_every_iteration", "2", "--save_every_epochs", "0", "--num_workers", "0"]
        print(f"Peak resident memory of `samestep train vlm` with {parameters / 1e6:.0f}M parameters, in float32")
        peaks = []
        for processes in (1, 4):
            run = folder / f"run-{processes}"
            launch = {"processes": processes, "env": FSDP if processes > 1 else None}
            peaks.append(results(Job(train, [*words, "--checkpoint_dir", str(run)], **launch)))
            loss = json.loads((run / "results.json").read_text())["test/loss"]
            print(f"  {processes}: {', '.join(f'{each / GIB:.2f}' for each in peaks[-1])} GiB; test loss {loss:.5f}")
        print(f"  the largest of the four is {max(peaks[1]) / peaks[0][0]:.2f} of one process's")


def measure_cuda() -> None:
    import torch

    from benchmarks.memory_counts import RECIPE, random_paligemma
    from samestep.cli import main
    from tests.cases.vlm import write_examples

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        network, processor = random_paligemma("cuda")
        network.bfloat16().save_pretrained(folder / "model")
        processor.save_pretrained(folder / "model")
        del network
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()

        data = str(write_examples(folder / "examples", count=16))
        words = ["train", "vlm", "--config", str(RECIPE), "--model", str(folder / "model"), "--batch_size", "16"]
        words += ["--lora_rank", "16", "--freeze", "image", "--max_steps", "2", "--max_new_tokens", "8"]
        words += ["--train_data", data, "--val_data", data, "--test_data", data, "--num_workers", "0"]
        main([*words, "--checkpoint_dir", str(folder / "run")])
    allocated, reserved = torch.cuda.max_memory_allocated() / GIB, torch.cuda.max_memory_reserved() / GIB
    print(f"PaliGemma 3B, LoRA, {torch.cuda.get_device_name()}: {allocated:.1f} GiB allocated, {reserved:.1f} reserved")


def main(options: Options) -> None:
    from benchmarks import memory_counts

    if "lora" in options.parts:
        training, export, test = (each / GIB for each in results(Job(memory_counts.lora)))
        print(
            f"PaliGemma 3B, LoRA: training {training:.1f}; export {export:.1f}; final test {test:.1f} GiB", flush=True
        )
    if "fsdp" in options.parts:
        device, host = (each / GIB for each in results(Job(memory_counts.fsdp, env=FSDP)))
        print(f"PaliGemma 3B, full tuning with FSDP2 on {memory_counts.RANKS} ranks: {device:.1f} GiB a device")
        print(f"  host memory of all ranks at a checkpoint and an export (computed): {host:.1f} GiB", flush=True)
    if "processes" in options.parts:
        measure_processes(options.layers)
    if "cuda" in options.parts:
        measure_cuda()


if __name__ == "__main__":
    run_script(main, Options)
