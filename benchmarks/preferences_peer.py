"""DPO with LoRA against TRL's DPOTrainer: SmolVLM on questions about photos, or SmolLM2 on long prompts."""

import json
import os
import statistics
import sys
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count, cycle, islice
from pathlib import Path
from typing import Any, Literal

from benchmarks import trainers
from benchmarks.daquar import pairs_of, questions_by_image
from benchmarks.harness import BenchOptions, Clock, Timings, describe_machine, spread, take_turns, train
from samestep.utils.errors import RunError
from samestep.utils.options.parsing import parse_options
from samestep.utils.script import run_script

_MODELS = {"photos": "HuggingFaceTB/SmolVLM-256M-Instruct", "text": "HuggingFaceTB/SmolLM2-135M-Instruct"}
_RANK, _RATE, _NOTES = 8, 5e-5, 30


@dataclass
class Options(BenchOptions):
    """An epoch is one step. Each pair has a photo of its own, so that the image cache saves nothing in the first."""

    data: str = "data/daquar"
    """A folder whose train/metadata.csv has file_name, question and answer."""
    kind: Literal["photos", "text"] = "photos"
    """With text, a prompt is 30 questions with their answers, and asks for one of them."""
    image_size: int = 512
    batch_size: int = 4
    steps: int = 1
    pairs: int = 3


def _rows(options: Options) -> list[dict[str, Any]]:
    folder = Path(options.data) / "train"
    if options.kind == "photos":
        return list(islice({row["image"]: row for row in pairs_of(folder)}.values(), options.batch_size))
    notes = cycle(pair for pairs in questions_by_image(folder).values() for pair in pairs)
    rows = []
    for _ in range(options.batch_size):
        own = list(islice(notes, _NOTES))
        question, answer = own[_NOTES // 2]
        wrong = next(other for _, other in own if other != answer)
        prompt = "\n".join([*(" ".join(note) for note in own), f"By these notes, {question}"])
        rows.append({"prompt": prompt, "chosen": f"The notes say: {answer}.", "rejected": f"The notes say: {wrong}."})
    return rows


def _fill_adapter(model: Any) -> None:
    """The same values on both sides. The reference stays the base model, so the first loss is not log 2."""
    import torch

    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if ".lora_" in name:
                parameter.copy_(0.02 * torch.randn(parameter.shape, generator=generator))


def _counting_flops(clock: Clock) -> None:
    """Of the first turn, which is not timed.

    TRL's output layer is left out. On a CPU it scores every position, and on a GPU only the answers.
    """
    import torch

    from samestep.engine.reporting.throughput import FlopCounter

    class Counter(FlopCounter):
        """With the operator that samestep's linear layers use on a CPU."""

        def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
            if any(frame.f_code.co_qualname.startswith("_ChunkedLogProbFunction") for frame in frames):
                return operator(*args, **kwargs or {})
            if operator.overloadpacket is torch.ops.mkldnn._linear_pointwise:
                self.flops += 2 * args[0].numel() * len(args[1])
            return super().__torch_dispatch__(operator, types, args, kwargs)

    def counting() -> Iterator[None]:
        with Counter() as counter:  # type: ignore[no-untyped-call]
            yield
        clock.flops, clock.tick = counter.flops, tick  # type: ignore[method-assign]

    def first_tick(loss: Any, examples: int = 1) -> None:
        next(steps, None)
        tick(loss, examples)

    tick, steps = clock.tick, counting()
    next(steps)
    clock.tick = first_tick  # type: ignore[method-assign]


def _set_up(options: Options, clock: Clock) -> tuple[Any, ...]:
    """The arguments of `make_loaders`."""
    from samestep.engine import start_run
    from samestep.readers.image_text.reader import load_splits
    from samestep.tasks.vlm.building import build_model
    from samestep.train.vlm import Options as VlmOptions

    table = clock.folder / "pairs.jsonl"
    table.write_text("".join(json.dumps(row) + "\n" for row in _rows(options)))
    chosen = {"train_data": table, "val_fraction": 0, "batch_size": options.batch_size, **clock.run_options()}
    chosen |= {"model": _MODELS[options.kind], "objective": "dpo", "lora_rank": _RANK, "base_lr": _RATE}
    chosen |= {"freeze": "image", "image_size": options.image_size} if options.kind == "photos" else {}
    args = parse_options(VlmOptions, [word for name, value in chosen.items() for word in (f"--{name}", str(value))])
    accelerator, logger = start_run(args)
    return args, load_splits(args), build_model(args), accelerator, logger


def filling_caches(options: Options, clock: Clock) -> None:
    """What only the first epoch does: the image tower, the reference's pass, and the digests of the weights."""
    from samestep.tasks.vlm.loaders import make_loaders

    parts = _set_up(options, clock)
    _counting_flops(clock)
    for number in count():
        os.environ["SAMESTEP_CACHE"] = str(clock.folder / f"cache-{number}")
        make_loaders(*parts)
        clock.tick(0, options.batch_size)


def ours(options: Options, clock: Clock) -> None:
    from samestep.engine import build_optimizer
    from samestep.tasks.vlm.loaders import make_loaders

    args, _, model, accelerator, _ = parts = _set_up(options, clock)
    loader, _, _ = make_loaders(*parts)
    _fill_adapter(model)
    _counting_flops(clock)
    train(clock, args, model, accelerator, build_optimizer(args, model), loader)


def dpo_trainer(options: Options, clock: Clock) -> None:
    import datasets
    import peft
    import transformers as hf

    from samestep.tasks.vlm.families.smolvlm import set_image_size

    trl, name, has_photos = trainers.trl(), _MODELS[options.kind], options.kind == "photos"
    kind: Any = hf.AutoModelForImageTextToText if has_photos else hf.AutoModelForCausalLM
    model, processor = kind.from_pretrained(name, dtype="float32"), hf.AutoProcessor.from_pretrained(name)
    # TRL would also score the newline after the token that ends an answer, which no generation ever writes.
    processor.chat_template = f"{{% set text %}}{processor.chat_template}{{% endset %}}" + (
        "{{ text if add_generation_prompt else text.rstrip() }}"
    )
    roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
    data = datasets.Dataset.from_list(
        [row | {key: [{"role": role, "content": row[key]}] for key, role in roles.items()} for row in _rows(options)]
    )
    if has_photos:
        set_image_size(model.config, processor, options.image_size)
        data = data.cast_column("image", datasets.Image())
    layers = r".*text_model\.layers\..*_proj" if has_photos else r".*layers\..*_proj"
    trainer = trl.DPOTrainer(
        model,
        args=trl.DPOConfig(**trainers.settings(clock, options.batch_size, _RATE)),
        train_dataset=data,
        processing_class=processor,
        peft_config=peft.LoraConfig(r=_RANK, lora_alpha=2 * _RANK, target_modules=layers),
        callbacks=trainers.ticking(clock, options.batch_size),
    )
    _fill_adapter(trainer.model)
    _counting_flops(clock)
    trainer.train()


def _seconds(side: Timings) -> list[float]:
    return [1 / rate for rate in side.cpu_rates]


def main(options: Options) -> None:
    found = take_turns(options, {"caches": filling_caches, "samestep": ours, "TRL": dpo_trainer})
    caches, steps, theirs = found.values()
    first = [a + b for a, b in zip(_seconds(caches), _seconds(steps), strict=True)]
    rows = {
        "TRL's DPOTrainer": (_seconds(theirs), theirs.flops, theirs),
        "samestep, first epoch": (first, caches.flops + steps.flops, steps),
        "samestep, later epochs": (_seconds(steps), steps.flops, steps),
    }
    print(f"\nDPO on {_MODELS[options.kind]} with LoRA, batch {options.batch_size}\n{describe_machine(options)}")
    print(
        f"  {'':24}{'CPU s a pair':>13}{'GFLOPs a pair':>15}{'peak MB':>9}{'first loss':>12}  ratio of FLOPs, of time"
    )
    for name, (seconds, flops, side) in rows.items():
        ratios = spread([a / b for a, b in zip(_seconds(theirs), seconds, strict=True)])
        line = f"  {name:24}{statistics.median(seconds):13.2f}{flops / options.batch_size / 1e9:15.1f}"
        print(f"{line}{side.peak_bytes / 2**20:9.0f}{side.losses[0]:12.6f}  {theirs.flops / flops:.2f}, {ratios}")
    if abs(steps.losses[0] - theirs.losses[0]) > (1e-4 if options.precision == "no" else 5e-2):
        raise RunError("Both sides should compute the same first loss.")


if __name__ == "__main__":
    run_script(main, Options)
