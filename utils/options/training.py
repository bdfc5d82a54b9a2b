"""The options that every training script has, in groups."""

import math
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, ClassVar, Literal

from samestep.utils.errors import UserError
from samestep.utils.options.fields import OptionGroup, option


def everyday_options(*of_task: str) -> tuple[str, ...]:
    """What a script's --help shows first: the data, the task's own choices, and the run's size."""
    data = ("train_data", "val_data", "test_data", "checkpoint_dir", "config")
    return (*data, *of_task, "batch_size", "max_epoch", "max_steps", "base_lr", "start_epoch")


@dataclass(kw_only=True)
class TextOptions(OptionGroup):
    help_groups: ClassVar[dict[str, str]] = {"encoding": "data"}

    encoding: str = option("utf-8", resume="free")
    """The encoding of tables and other text files in the data, such as cp1252 or utf-16."""

    def __post_init__(self) -> None:
        super().__post_init__()
        try:
            "".encode(self.encoding)
        except (LookupError, UnicodeError):
            raise UserError(f"--encoding {self.encoding} is not a known encoding. Try cp1252 or utf-16.") from None


@dataclass(kw_only=True)
class DataOptions(TextOptions):
    train_data: tuple[str, ...] = option((), resume="free")
    """The training data: paths or Hub datasets. Without any, the built-in demo runs."""
    val_data: tuple[str, ...] = option((), resume="free")
    """The validation data; sets given as NAME=PATH are scored apart. Default: a split or part of the training data."""
    test_data: tuple[str, ...] = option((), resume="free")
    """The test data, which is evaluated once, at the end, with the best model. NAME=PATH works here too."""
    val_fraction: float = option(0.1, least=0, below=1, resume="free")
    """The fraction held out for validation when there is no validation data. 0 trains on everything."""
    max_bad_fraction: float = option(0.1, least=0, most=1, resume="free")
    """Stop if more than this fraction of the examples is corrupt or unusable."""

    @property
    def is_demo(self) -> bool:
        return not (self.train_data or self.val_data or self.test_data)


@dataclass(kw_only=True)
class BatchOptions(OptionGroup):
    help_groups: ClassVar[dict[str, str]] = {"batch_size": "batch size and run length"}

    # The run's length when neither --max_epoch nor --max_steps is given.
    default_epochs: ClassVar[int] = 10

    batch_size: int = option(64, least=1, is_size=True)
    """The global batch size: examples per optimizer step, over all processes."""
    micro_batch_size: int | Literal["auto"] | None = option(None, least=1, resume="free")
    """Examples per forward pass, for gradient accumulation; the step stays the same.
    auto finds the most that fit, and so does the default on a GPU."""
    max_epoch: int | None = option(None, least=0, resume="reported")
    """The number of epochs. Raising it extends a run."""
    max_steps: int | None = option(None, least=0, resume="reported")
    """The number of optimizer steps. With --max_epoch as well, the run ends at whichever comes first."""
    seed: int = option(0, least=0, most=math.inf)
    """The random seed for initialization, data order, augmentation and dropout."""


@dataclass(kw_only=True)
class OptimizationOptions(BatchOptions):
    help_groups: ClassVar[dict[str, str]] = {"base_lr": "learning rate and optimizer"}

    base_lr: float = option(5e-4, least=0, resume="reported")
    """The peak learning rate."""
    warm_lr: float = option(1e-6, least=0, resume="reported")
    """The learning rate at the first step of warmup."""
    warm_lr_iters: int | None = option(None, least=0, resume="reported")
    """Steps of linear learning rate warmup. Default: 5 percent of the run; for wsd and constant, an epoch up to 100."""
    warm_lr_epochs: float | None = option(None, least=0, resume="reported")
    """Warmup in epochs, where --warm_lr_iters is not given."""
    schedule: Literal["cosine", "linear", "constant", "wsd"] = option("cosine", resume="reported")
    """The learning rate schedule after warmup. wsd is warmup-stable-decay: constant, then a linear decay."""
    decay_fraction: float = option(0.2, above=0, most=1, resume="reported")
    """The fraction of the run that the decay of --schedule wsd takes."""
    final_lr: float = option(1e-6, least=0, resume="reported")
    """The learning rate at the end of the schedule's decay."""
    layer_decay: float = option(1.0, above=0, most=1, resume="reported")
    """Layer-wise learning rate decay: each block learns at this fraction of the next one's, such as 0.75."""
    optimizer: Literal["adamw", "adam", "sgd", "muon", "adamw_8bit"] = "adamw"
    """adam and sgd add weight decay to the gradient (L2). muon leaves embeddings, heads and biases to AdamW."""
    betas: tuple[float, float] = option((0.9, 0.98), least=0, below=1, resume="reported")
    """Adam's beta1 and beta2. The first is also SGD's momentum."""
    eps: float = option(1e-6, least=0, resume="reported")
    """Adam's epsilon."""
    weight_decay: float = option(0.05, least=0, resume="reported")
    """Weight decay, for all parameters but normalization layers, biases and the temperature."""
    clip_gradient: float = option(1.0, least=0, most=math.inf, resume="reported")
    """Gradient clipping: the largest norm of the global batch's gradient. 0 turns it off."""
    ema_decay: float = option(0.0, least=0, below=1, resume="reported")
    """Evaluate and export an exponential moving average (EMA) of the weights with this decay, such as 0.999."""
    max_nonfinite_steps: int = option(5, least=1, resume="free")
    """Stop after this many steps in a row were skipped for a NaN or infinite loss or gradient."""


@dataclass(kw_only=True)
class SpeedOptions(OptionGroup):
    help_groups: ClassVar[dict[str, str]] = {"num_workers": "speed and memory"}

    num_workers: int | None = option(None, least=0, most=2**10, is_size=True, resume="free")
    """Workers that load data for each rank; 0 uses none. Default: from the CPU cores and the device."""
    mixed_precision: Literal["no", "bf16", "fp16", "auto"] | None = option(None, resume="reported")
    """Automatic mixed precision; auto is bf16 where the hardware has it.
    Default: what `accelerate launch` was told, or else auto on a GPU and no on a CPU."""
    tf32: bool = option(True, resume="free")
    """Allow TensorFloat-32 matrix products on GPUs that have them."""
    deterministic: bool = option(False, resume="free")
    """Use only deterministic GPU kernels, for bit-identical results at some cost in speed. A CPU's always are."""
    bitwise: bool = option(False, resume="reported")
    """Bit-identical results on any number of processes, for one --micro_batch_size, thread count and device."""
    native_dropout: bool = option(False, resume="reported")
    """torch's own dropout, whose masks depend on the micro-batches."""
    compile: bool = option(False, resume="free")
    """Use torch.compile."""
    compile_mode: Literal["default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"] = option(
        "default", resume="free"
    )
    """The mode for --compile."""
    use_kernels: bool = option(False, resume="free")
    """Let transformers download GPU kernels from the Hugging Face Hub and run them."""
    gradient_checkpointing: bool = option(False, resume="free")
    """Activation checkpointing: recompute activations in the backward pass, to save memory."""
    graph_memory_gb: float | None = option(None, least=0, resume="free")
    """A contrastive loss keeps the activations of as many micro-batches as fit in this, and runs the others twice.
    Default: half of the free memory. The results are bit-identical."""
    speedups: bool = option(True, resume="free")
    """--no_speedups takes the same steps, to rounding, with the plain reference losses and without the CPU tricks."""
    collective_timeout_minutes: float = option(20.0, least=0.001, most=10_000, resume="free")
    """Stop when a process keeps the others waiting this long, in training or evaluation. Reading data gets 6 hours."""
    profile: bool = option(False, resume="once")
    """Write a PyTorch profiler trace of a few steps to profile/."""


@dataclass(kw_only=True)
class CheckpointOptions(OptionGroup):
    help_groups: ClassVar[dict[str, str]] = {"config": "run folder and checkpoint"}

    config: str | None = option(None, resume="once")
    """A YAML file that sets any of these options. The command line wins."""
    checkpoint_dir: str = option("", resume="once")
    """The run's output folder; the same command again resumes from it. Default: runs/TASK, or runs/TASK-demo."""
    start_epoch: int | None = option(None, least=0, resume="once")
    """Resume from the checkpoint made after this many epochs, and set later ones aside."""
    save_every: int | None = option(None, least=0, resume="free")
    """Steps between checkpoints, in addition to those by time and by epoch."""
    save_every_minutes: float = option(15.0, least=0, most=math.inf, resume="free")
    """Minutes between checkpoints. 0 turns these off."""
    save_every_epochs: int = option(1, least=0, resume="free")
    """Epochs between checkpoints. 0 turns these off."""
    keep_checkpoints: int = option(5, least=0, resume="free")
    """How many of the newest checkpoints are kept. 0 keeps all."""

    @property
    def resumes(self) -> bool:
        """Whether the run folder holds trained steps to go on from, its own or those of the runs inside it."""
        folder = Path(self.checkpoint_dir).expanduser()
        checkpoints = chain(folder.glob("checkpoints/step-*"), folder.glob("folds/*/checkpoints/step-*"))
        return self.start_epoch != 0 and any(path.name.rstrip("0") != "step-" for path in checkpoints)


@dataclass(kw_only=True)
class EvaluationOptions(OptionGroup):
    help_groups: ClassVar[dict[str, str]] = {"eval_every_iteration": "validation"}

    eval_every_iteration: int | None = option(None, least=0, resume="free")
    """Steps between evaluations. Default: at each epoch's end. The last step is always evaluated."""
    eval_on_start: bool = option(False, resume="free")
    """Evaluate at step 0, as a run that starts from a trained model does in any case."""
    start_eval_after: int = option(0, least=0, resume="free")
    """No evaluation before this step."""
    criterion: str = option("loss", resume="reported")
    """The validation metric that picks the best model, best/. Of named sets: the first one's, or NAME/METRIC."""
    criterion_direction: Literal["min", "max"] | None = option(None, resume="reported")
    """Whether the lowest or the highest --criterion is best. Default: as the task declares, or as is usual."""
    early_stopping_patience: int | None = option(None, least=1, resume="free")
    """Early stopping: end the run after this many evaluations without a better --criterion."""
    intervals: bool = option(True, resume="free")
    """Give final scores their 95% intervals and chance levels. --no_intervals saves the time that this takes."""
    test_only: bool = option(False, resume="once")
    """Evaluate a model without training: --test_ckpt, or else the run folder's best."""
    test_ckpt: str | None = option(None, resume="once")
    """The saved model or checkpoint that --test_only evaluates."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.test_ckpt and not self.test_only:
            raise UserError("--test_ckpt goes with --test_only. To train from a model, use --pretrained_weights.")


@dataclass(kw_only=True)
class ModelOptions(OptionGroup):
    pretrained_weights: str | None = None
    """Fine-tune from this saved model."""
    export_dtype: Literal["float32", "source"] = option("float32", resume="free")
    """With source, model/ and best/ hold a pretrained model in the dtype that it came in, such as bfloat16."""


@dataclass(kw_only=True)
class LoggingOptions(OptionGroup):
    help_groups: ClassVar[dict[str, str]] = {"log_every": "logging and upload"}

    log_every: int = option(10, least=1, resume="free")
    """Steps between the metrics logged to metrics.jsonl, TensorBoard and other trackers."""
    report_to: tuple[str, ...] = option((), resume="once")
    """Experiment trackers in addition to TensorBoard, such as wandb."""
    push_to_hub: str | None = option(None, resume="once")
    """Upload the best model and its model card to this repository of the Hugging Face Hub, which is made private."""
    hub_public: bool = option(False, resume="once")
    """Make the repository of --push_to_hub public."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.hub_public and not self.push_to_hub:
            raise UserError("--hub_public goes with --push_to_hub NAME.")


@dataclass(kw_only=True)
class TrainOptions(
    LoggingOptions, ModelOptions, EvaluationOptions, SpeedOptions, OptimizationOptions, CheckpointOptions, DataOptions
):
    """A script's options extend these, and may give any of them another default."""

    everyday: ClassVar[tuple[str, ...]] = everyday_options()
    # Names the default run folder.
    task: ClassVar[str] = "run"
    # Defaults that apply when there is no training data.
    demo: ClassVar[dict[str, Any]] = {}

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.push_to_hub and self.test_only:
            raise UserError("--push_to_hub does not go with --test_only. Add it to the finished run's own command.")
        if not self.train_data and (self.val_data or self.test_data) and not self.test_only:
            raise UserError("There is data to score but no --train_data. Add it, or --test_only to score a model.")
        if not self.checkpoint_dir:
            self.checkpoint_dir = f"runs/{self.task}{'-demo' if self.is_demo else ''}"
