"""The options that every training script has."""

import math
from dataclasses import dataclass, fields
from typing import Annotated, Any, ClassVar, Literal

from tyro.conf import arg

from samestep.utils.errors import UserError


@dataclass
class TrainOptions:
    """A script's options extend these, and may give any of them another default."""

    # Names the default run folder.
    task: ClassVar[str] = "run"
    # The run's length when neither --max_epoch nor --max_steps is given.
    default_epochs: ClassVar[int] = 10
    # Defaults that apply when there is no training data.
    demo: ClassVar[dict[str, Any]] = {}
    # A subclass names here those of its own options that may differ when a run continues. The rest are refused.
    may_change: ClassVar[tuple[str, ...]] = ()

    config: str | None = None
    """A YAML file that sets any of these options. The command line wins."""
    train_data: tuple[str, ...] = ()
    """Paths or Hub data sets. Without any, the built-in demo runs."""
    val_data: tuple[str, ...] = ()
    """Without any, the training data's own validation split is used, or a part is held out."""
    test_data: tuple[str, ...] = ()
    """Scored once, at the end, with the best model."""
    val_fraction: float = 0.1
    """The share held out when there is no validation data. 0 trains on everything."""
    max_bad_fraction: float = 0.1
    """Stop if more than this share of the examples cannot be used."""
    checkpoint_dir: str = ""
    """The run folder; the same command again continues the run. Default: runs/TASK, or runs/TASK-demo."""

    batch_size: int = 64
    """Examples per optimizer step, over all processes."""
    micro_batch_size: Annotated[int | Literal["auto"] | None, arg(aliases=["--batchsize_per_gpu"])] = None
    """Examples per forward pass: changes memory and speed, never the step. Default: a process's whole share."""
    max_epoch: Annotated[int | None, arg(aliases=["--num_epochs"])] = None
    """Passes over the data. Raising it extends a run."""
    max_steps: int | None = None
    """Optimizer steps. With --max_epoch as well, the run ends at whichever comes first."""
    start_epoch: int | None = None
    """Continue from the checkpoint made after this many epochs, and set later ones aside."""

    base_lr: Annotated[float, arg(aliases=["--lr"])] = 5e-4
    """The peak learning rate."""
    warm_lr: float = 1e-6
    """The rate at the first step of warm-up."""
    warm_lr_iters: int | None = None
    """Steps of linear warm-up. Default: a twentieth of the run."""
    warm_lr_epochs: float | None = None
    """Warm-up in epochs, where --warm_lr_iters is not given."""
    final_lr: float = 1e-6
    """The rate at which the cosine ends."""
    optimizer: Literal["adamw", "adam"] = "adamw"
    """With adam, weight decay is added to the gradient."""
    betas: tuple[float, float] = (0.9, 0.98)
    """Adam's decay rates."""
    eps: float = 1e-6
    """Adam's epsilon."""
    weight_decay: float = 0.05
    """Not applied to norms, biases or the temperature."""
    clip_gradient: float = 1.0
    """The largest norm of the whole batch's gradient. 0 turns clipping off."""
    max_nonfinite_steps: int = 5
    """Stop after this many steps in a row were skipped for a non-finite loss or gradient."""
    seed: int = 0
    """Decides the initial weights, data order, augmentation and dropout."""

    num_workers: int = 0
    """Loader processes for each training process."""
    mixed_precision: Literal["no", "bf16", "fp16", "auto"] | None = None
    """auto is bf16 where the hardware has it. Default: what `accelerate launch` was told, or else no."""
    tf32: bool = True
    """Allow TensorFloat-32 matrix products on GPUs that have them."""
    deterministic: bool = False
    """Use only GPU kernels that repeat their bits, at some cost in speed. On a CPU this is always so."""
    compile: bool = False
    """Use torch.compile."""
    compile_mode: Literal["default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"] = "default"
    """The mode for --compile."""
    gradient_checkpointing: bool = False
    """Recompute activations in the backward pass, to save memory."""
    profile: bool = False
    """Write a PyTorch profiler trace of a few steps to profile/."""

    log_every: int = 10
    """Steps between lines of metrics.jsonl."""
    save_every: int | None = None
    """Steps between checkpoints, beside those by time and by epoch."""
    save_every_minutes: float = 15.0
    """Minutes between checkpoints. 0 turns these off."""
    save_every_epochs: int = 1
    """Epochs between checkpoints. 0 turns these off."""
    keep_checkpoints: int = 5
    """How many of the newest checkpoints stay. 0 keeps all."""
    eval_every_iteration: int | None = None
    """Steps between evaluations. Default: at each epoch's end. The last step is always evaluated."""
    start_eval_after: int = 0
    """No evaluation before this step."""
    criterion: str = "loss"
    """The validation metric that picks best/. Losses, errors and perplexity are better when lower."""
    early_stopping_patience: int | None = None
    """Stop after this many evaluations without a better criterion."""

    pretrained_weights: str | None = None
    """Start from this saved model."""
    test_only: bool = False
    """Only score a model: --test_ckpt, or else the run folder's best."""
    test_ckpt: str | None = None
    """The saved model or checkpoint that --test_only scores."""
    report_to: tuple[str, ...] = ()
    """Accelerate trackers beside TensorBoard, such as wandb."""

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if isinstance(value, float) and math.isnan(value):
                raise UserError(f"--{field.name} must be a number, not nan.")
        self.at_least(1, "batch_size", "micro_batch_size", "log_every", "early_stopping_patience")
        self.at_least(1, "max_nonfinite_steps")
        self.at_least(0, "max_epoch", "max_steps", "start_epoch", "seed", "num_workers", "start_eval_after")
        self.at_least(0, "base_lr", "warm_lr", "final_lr", "warm_lr_iters", "warm_lr_epochs", "eps", "weight_decay")
        self.at_least(0, "save_every", "save_every_minutes", "save_every_epochs", "keep_checkpoints")
        self.at_least(0, "clip_gradient", "eval_every_iteration", "val_fraction", "max_bad_fraction")
        if self.val_fraction >= 1 or self.max_bad_fraction > 1 or not all(0 <= beta < 1 for beta in self.betas):
            raise UserError("--val_fraction, --max_bad_fraction and --betas are fractions, such as 0.1.")
        if self.test_ckpt and not self.test_only:
            raise UserError("--test_ckpt goes with --test_only. To train from a model, use --pretrained_weights.")
        if not self.train_data and (self.val_data or self.test_data) and not self.test_only:
            raise UserError("There is data to score but no --train_data. Add it, or --test_only to score a model.")
        if not self.checkpoint_dir:
            self.checkpoint_dir = f"runs/{self.task}{'-demo' if self.is_demo else ''}"

    def at_least(self, lowest: float, *names: str) -> None:
        for name in names:
            value = getattr(self, name)
            if isinstance(value, int | float) and value < lowest:
                raise UserError(f"--{name} must be at least {lowest}, not {value}.")

    @property
    def is_demo(self) -> bool:
        return not (self.train_data or self.val_data or self.test_data)
