"""open_clip's own training script, on a timm image tower and MiniLM."""

import json
import logging
from collections.abc import Callable, Mapping, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

from benchmarks.harness import BenchOptions
from benchmarks.shards import write_shard
from samestep.utils.errors import require

NAME, TEXT_MODEL, WIDTH = "bench", "sentence-transformers/all-MiniLM-L6-v2", 256
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def library() -> Any:
    return require("open_clip", "open_clip_torch", "This benchmark")


def define_model(folder: Path, vision: Mapping[str, object], text: Mapping[str, object]) -> None:
    """Under NAME."""
    own = {"hf_model_name": TEXT_MODEL, "hf_tokenizer_name": TEXT_MODEL, "hf_pooler_type": "mean_pooler"}
    own_text = {**own, "context_length": 77, **text}
    config = {"embed_dim": WIDTH, "custom_text": True, "vision_cfg": vision, "text_cfg": own_text}
    register(folder, config)


def register(folder: Path, config: Mapping[str, object]) -> None:
    """Any of open_clip's configurations, under NAME."""
    (folder / f"{NAME}.json").write_text(json.dumps(config))
    library().add_model_config(folder / f"{NAME}.json")


def data_flags(folder: Path, pairs: Sequence[tuple[str, str]], batch_size: int, bucketing: bool) -> list[object]:
    """Writes the pairs as a WebDataset shard, since open_clip buckets by length only when it reads those."""
    samples = ({"jpg": Path(path).read_bytes(), "txt": text.encode()} for path, text in pairs)
    flags = ["--train-data", write_shard(folder / "pairs.tar", samples), "--dataset-type", "webdataset"]
    flags += ["--train-num-samples", len(pairs), "--batch-size", batch_size, "--workers", 1]
    return flags + (["--length-bucketing", "--bucket-chunk", batch_size] if bucketing else [])


def after_each_step(state: Any, tick: Callable[[Any], object]) -> None:
    """`tick` gets the step's loss, as a tensor."""
    losses: list[Any] = []
    state.task.register_forward_hook(lambda task, inputs, outputs: losses.append(outputs[0]["loss"].detach()))
    state.optimizer.register_step_post_hook(lambda *_: tick(losses.pop()))


def train(options: BenchOptions, folder: Path, flags: Sequence[object], prepare: Callable[[Any], object]) -> None:
    """`prepare` gets open_clip's training state before the first step."""
    logging.disable(logging.INFO)
    script: Any = import_module("open_clip_train.main")
    train_one_epoch = script.train_one_epoch

    def first_epoch(state: Any, *args: Any, **named: Any) -> None:
        prepare(state)
        script.train_one_epoch = train_one_epoch
        train_one_epoch(state, *args, **named)

    script.train_one_epoch = first_epoch
    own = ["--model", NAME, "--device", options.device, "--save-frequency", 0, "--logs", folder, "--grad-clip-norm", 1]
    own += ["--precision", "fp32" if options.precision == "no" else "amp_bf16"]
    script.main([str(flag) for flag in (*own, "--image-mean", *MEAN, "--image-std", *STD, *flags)])
