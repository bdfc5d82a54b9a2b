"""transformers' Trainer and the trainers built on it, set up as a side of a benchmark."""

from typing import Any

from benchmarks.harness import Clock
from samestep.utils.errors import require
from samestep.utils.options import TrainOptions


def settings(clock: Clock, batch_size: int, rate: float) -> dict[str, Any]:
    """For `TrainingArguments`: our optimizer, in a run that never ends or saves, and recomputes no activations."""
    return {
        "output_dir": str(clock.folder / "run"),
        "per_device_train_batch_size": batch_size,
        "max_steps": 10**6,
        "learning_rate": rate,
        "lr_scheduler_type": "constant",
        "optim": "adamw_torch_fused",
        "adam_beta2": TrainOptions.betas[1],
        "adam_epsilon": TrainOptions.eps,
        "weight_decay": TrainOptions.weight_decay,
        "gradient_checkpointing": False,
        "bf16": clock.options.precision == "bf16",
        "use_cpu": clock.options.device == "cpu",
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }


def ticking(clock: Clock, batch_size: int) -> list[Any]:
    """The trainer's `callbacks`."""
    import transformers

    callback: Any = transformers.TrainerCallback()
    callback.on_log = lambda *_, logs, **__: clock.tick(float(logs["loss"]), batch_size)
    return [callback]


def trl() -> Any:
    return require("trl", "trl", "This benchmark")
