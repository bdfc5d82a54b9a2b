"""What the report times: samestep's own command with its defaults, and each peer on the same model, data and batch."""

import csv
import json
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest import mock

from benchmarks import RECIPES, open_clip_script, paligemma, trainers
from benchmarks.gpu import inputs
from benchmarks.harness import BenchOptions, Clock, Side
from samestep.utils.cores import choose_workers

_RATE, _LORA_RANK, _PROFILED_STEPS = 1e-5, 16, 2
_MESHES_AT_ONCE = 8  # for Trainer, which pads them and has no search


@dataclass
class Options(BenchOptions):
    case: str = ""
    folder: Path = Path()
    """Where the case's inputs are."""
    shrunken: bool = False
    profile: Path | None = None
    """The name of the trace and the table of operators, without a suffix."""

    @property
    def batch_size(self) -> int:
        return 4 if self.shrunken else CASES[self.case].batch_size

    @property
    def workers(self) -> int:
        """As many as samestep starts unasked."""
        return choose_workers(None, self.device)


def observe(options: Options, clock: Clock) -> None:
    """Before the clock's warm-up, let one step pass, count the FLOPs of the next, and then take any profile."""
    import torch

    from samestep.engine.reporting.throughput import FlopCounter

    def observing() -> Iterator[None]:
        clock.first_step = time.perf_counter() - clock.began
        with FlopCounter() as counter:  # type: ignore[no-untyped-call]
            yield
        clock.flops = counter.flops / options.batch_size
        if options.profile:
            with torch.profiler.profile(acc_events=True) as profiler:
                yield from [None] * _PROFILED_STEPS
            profiler.export_chrome_trace(f"{options.profile}.json.gz")
            key = "self_cpu_time_total" if options.device == "cpu" else "self_device_time_total"
            Path(f"{options.profile}.txt").write_text(profiler.key_averages().table(sort_by=key, row_limit=40))
        clock.tick = tick  # type: ignore[method-assign]
        yield

    tick, steps = clock.tick, observing()
    clock.tick = lambda *_: next(steps)  # type: ignore[method-assign]


def samestep(options: Options, clock: Clock) -> None:
    from samestep.cli import main
    from samestep.engine import engine

    take_step = engine.take_step

    def timed(*arguments: Any) -> Any:
        outcome = take_step(*arguments)
        clock.tick(outcome.loss, options.batch_size)
        return outcome

    observe(options, clock)
    endless = ["--max_epoch", 10**5, "--val_fraction", 0, "--save_every_epochs", 0, "--save_every_minutes", 0]
    words = ["train", *CASES[options.case].command(options), *endless, "--batch_size", options.batch_size]
    if options.device == "cpu":  # a recipe's bf16 would be emulated, and the peers run in fp32
        words += ["--mixed_precision", "no"]
    with mock.patch.object(engine, "take_step", timed):
        main([str(word) for word in (*words, "--checkpoint_dir", clock.folder / "run")])


# Contrastive. open_clip always crops at random and uses BatchNorm's batch statistics, so samestep is asked to as well.

_CROPS = ("--augment", "crop", "--min_crop_area", 0.9)


def _clip_command(options: Options) -> list[object]:
    folder = options.folder
    model = ["--model", folder / inputs.MODEL, "--full_tuning"]
    return ["contrastive", "--train_data", folder / inputs.PHOTOS, *model, *_CROPS]


def _resnet_command(options: Options) -> list[object]:
    folder = options.folder
    towers = ["--image_model", folder / inputs.IMAGE_MODEL, "--text_model", folder / inputs.TEXT_MODEL]
    learning = ["--freeze", "both"] if options.case == "frozen" else ["--batch_norm", "batch", *_CROPS]
    return ["contrastive", "--train_data", folder / inputs.PHOTOS, *towers, *learning]


def open_clip(options: Options, clock: Clock) -> None:
    if options.case == "clip":
        config = open_clip_script.library().get_model_config("ViT-B-16")
        if options.shrunken:
            config["vision_cfg"] |= {"layers": 1, "width": 64}
            config["text_cfg"] |= {"layers": 1, "width": 64, "heads": 1}
        open_clip_script.register(clock.folder, config)
    else:
        name, text = "resnet10t" if options.shrunken else "resnet50", str(options.folder / inputs.TEXT_MODEL)
        vision = {"timm_model_name": name, "timm_pool": "avg", "timm_proj": "linear", "image_size": 224}
        settings = {"hf_model_name": text, "hf_tokenizer_name": text, "hf_proj_type": "linear"}
        open_clip_script.define_model(clock.folder, vision, settings)
        _introduce_distilbert()

    table = options.folder / inputs.PHOTOS
    with table.open(newline="") as file:
        pairs = [(str(table.with_name(row["file_name"])), row["text"]) for row in csv.DictReader(file)]
    flags = open_clip_script.data_flags(clock.folder, pairs, options.batch_size, bucketing=False)
    # Each worker then reads the one shard without end.
    flags += ["--dataset-resampled", "--train-num-samples", 10**8, "--workers", max(1, options.workers), "--lr", _RATE]
    flags += ["--lock-image", "--lock-image-freeze-bn-stats", "--lock-text"] if options.case == "frozen" else []

    def prepare(state: Any) -> None:
        open_clip_script.after_each_step(state, lambda loss: clock.tick(loss, options.batch_size))

    observe(options, clock)
    open_clip_script.train(options, clock.folder, flags, prepare)


def _introduce_distilbert() -> None:
    """open_clip knows BERT, and looks for its blocks under `encoder`."""
    import transformers as hf

    known = import_module("open_clip.hf_configs").arch_dict
    known["distilbert"] = known["bert"]
    hf.DistilBertModel.encoder = property(lambda model: model.transformer)


# Vision-language models


def _smolvlm_command(options: Options) -> list[object]:
    return ["vlm", "--train_data", options.folder / inputs.CHATS, "--model", options.folder / inputs.MODEL]


def _dpo_command(options: Options) -> list[object]:
    data = ["--train_data", options.folder / inputs.PAIRS, "--model", options.folder / inputs.MODEL]
    return ["vlm", *data, "--objective", "dpo", "--lora_rank", _LORA_RANK, "--freeze", "image"]


def _paligemma_command(options: Options) -> list[object]:
    """With the image tower frozen but not cached, as in any first epoch."""
    data = ["--train_data", options.folder / inputs.QUESTIONS, "--model", options.folder / inputs.MODEL]
    return ["vlm", *data, "--lora_rank", _LORA_RANK, "--freeze", "image", "--no_image_cache"]


def trainer(options: Options, clock: Clock) -> None:
    import transformers as hf

    _train(options, clock, hf.Trainer, hf.TrainingArguments)


def sft_trainer(options: Options, clock: Clock) -> None:
    _train(options, clock, trainers.trl().SFTTrainer, trainers.trl().SFTConfig)


def dpo_trainer(options: Options, clock: Clock) -> None:
    _train(options, clock, trainers.trl().DPOTrainer, trainers.trl().DPOConfig)


def _train(options: Options, clock: Clock, kind: Any, arguments: Any) -> None:
    settings = trainers.settings(clock, options.batch_size, _RATE) | {"remove_unused_columns": False}
    settings |= {"dataloader_num_workers": options.workers, "dataloader_persistent_workers": options.workers > 0}
    parts = {"smolvlm": _smolvlm_parts, "dpo": _dpo_parts, "paligemma": _paligemma_parts, "mesh": _mesh_parts}
    given = parts[options.case](options, settings)
    observe(options, clock)
    kind(args=arguments(**settings), callbacks=trainers.ticking(clock, options.batch_size), **given).train()


def _load_vlm(options: Options, dtype: str, table: str) -> dict[str, Any]:
    import datasets
    import transformers as hf

    rows = list(map(json.loads, (options.folder / table).read_text().splitlines()))
    return {
        "model": hf.AutoModelForImageTextToText.from_pretrained(options.folder / inputs.MODEL, dtype=dtype),
        "processing_class": hf.AutoProcessor.from_pretrained(options.folder / inputs.MODEL),
        "train_dataset": datasets.Dataset.from_list(rows),
    }


def _smolvlm_parts(options: Options, settings: dict[str, Any]) -> dict[str, Any]:
    import datasets

    settings |= {"assistant_only_loss": True, "max_length": None}
    parts = _load_vlm(options, "float32", inputs.CHATS)
    return parts | {"train_dataset": parts["train_dataset"].cast_column("image", datasets.Image())}


def _dpo_parts(options: Options, settings: dict[str, Any]) -> dict[str, Any]:
    import datasets
    import peft

    settings |= {"max_length": None}
    parts = _load_vlm(options, "bfloat16" if options.precision == "bf16" else "float32", inputs.PAIRS)
    lora = peft.LoraConfig(r=_LORA_RANK, lora_alpha=2 * _LORA_RANK, target_modules=r".*text_model\.layers\..*_proj")
    return parts | {"train_dataset": parts["train_dataset"].cast_column("image", datasets.Image()), "peft_config": lora}


def _paligemma_parts(options: Options, settings: dict[str, Any]) -> dict[str, Any]:
    import peft

    parts = _load_vlm(options, "bfloat16" if options.precision == "bf16" else "float32", inputs.QUESTIONS)
    lora = peft.LoraConfig(r=_LORA_RANK, lora_alpha=2 * _LORA_RANK, target_modules=r".*language_model\.layers\..*_proj")
    collate = paligemma.collating(parts["processing_class"])
    return parts | {"model": peft.get_peft_model(parts["model"], lora), "data_collator": collate}


# Meshes


def _mesh_command(options: Options) -> list[object]:
    narrow = ["--width", 64, "--heads", 1, "--layers", 1] if options.shrunken else []
    return ["mesh", "--config", RECIPES / "mesh_125m.yaml", "--train_data", options.folder / inputs.MESHES, *narrow]


def _mesh_parts(options: Options, settings: dict[str, Any]) -> dict[str, Any]:
    """The same decoder and tokens. The padding comes last, so it needs no mask and gets the fused causal kernel."""
    import torch

    from samestep.readers.mesh.sources import list_meshes
    from samestep.tasks.mesh.building import build_model
    from samestep.tasks.mesh.data import MeshDataset
    from samestep.tasks.mesh.store import prepare
    from samestep.tasks.mesh.tokenization.walks import PAD
    from samestep.train.mesh import Options as MeshOptions
    from samestep.utils.options.parsing import parse_options

    args = parse_options(MeshOptions, [str(word) for word in (*_mesh_command(options)[1:], "--val_fraction", 0)])
    decoder = build_model(args).decoder
    decoder.set_attn_implementation("sdpa")
    at_once = min(_MESHES_AT_ONCE, options.batch_size)
    settings |= {"per_device_train_batch_size": at_once, "gradient_accumulation_steps": options.batch_size // at_once}

    def collate(examples: list[Any]) -> dict[str, Any]:
        rows = [torch.from_numpy(each.tokens) for each in examples]
        tokens = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=PAD)
        return {"input_ids": tokens, "labels": tokens.masked_fill(tokens == PAD, -100), "use_cache": False}

    usable, _ = prepare(list_meshes(Path(args.train_data[0]), args.encoding).files, args)
    meshes = MeshDataset(usable, args.tokenization, augment=args)
    return {"model": decoder, "train_dataset": meshes, "data_collator": collate}


@dataclass(frozen=True)
class Case:
    title: str
    inputs: str  # a key of `inputs.WRITERS`
    batch_size: int
    command: Callable[[Options], list[object]]
    peers: dict[str, Side]
    steps: int = 4  # in a turn


_OPEN_CLIP: dict[str, Side] = {"open_clip": open_clip}
_TRAINER: dict[str, Side] = {"Trainer": trainer}
_TRL: dict[str, Side] = {"TRL": sft_trainer}
CASES = {
    "clip": Case("CLIP ViT-B/16", "clip", 256, _clip_command, _OPEN_CLIP, steps=12),
    "resnet": Case("ResNet-50 with DistilBERT", "resnet", 256, _resnet_command, _OPEN_CLIP, steps=12),
    "frozen": Case("The same towers, frozen and once cached", "resnet", 256, _resnet_command, _OPEN_CLIP, steps=12),
    "smolvlm": Case("SmolVLM-256M, all parameters", "smolvlm", 8, _smolvlm_command, _TRL, steps=8),
    "dpo": Case("DPO on SmolVLM-256M with LoRA, once cached", "smolvlm", 8, _dpo_command, {"TRL": dpo_trainer}),
    "paligemma": Case("PaliGemma 3B with LoRA", "paligemma", 16, _paligemma_command, _TRAINER | _TRL, steps=8),
    "mesh": Case("The 125M mesh model", "mesh", 64, _mesh_command, _TRAINER),
}
