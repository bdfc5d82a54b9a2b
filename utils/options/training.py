"""The options that every training script has."""

from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal

from tyro.conf import arg

from samestep.utils.cores import Unasked
from samestep.utils.errors import UserError
from samestep.utils.option_values import check_at_least, check_values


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
    # The options at which --help starts a new group, and its title. A subclass may name those of its own.
    help_groups: ClassVar[dict[str, str]] = {
        "config": "data and run folder",
        "batch_size": "batch size and run length",
        "base_lr": "learning rate and optimizer",
        "num_workers": "speed and memory",
        "log_every": "logging and checkpoint",
        "eval_every_iteration": "validation",
        "pretrained_weights": "pretrained model, test and tracker",
    }

    config: str | None = None
    """A YAML file that sets any of these options. The command line wins."""
    train_data: tuple[str, ...] = ()
    """The training data: paths or Hub datasets. Without any, the built-in demo runs."""
    val_data: tuple[str, ...] = ()
    """The validation data; sets given as NAME=PATH are scored apart. Default: a split or part of the training data."""
    test_data: tuple[str, ...] = ()
    """The test data, which is evaluated once, at the end, with the best model. NAME=PATH works here too."""
    val_fraction: float = 0.1
    """The fraction held out for validation when there is no validation data. 0 trains on everything."""
    max_bad_fraction: float = 0.1
    """Stop if more than this fraction of the examples is corrupt or unusable."""
    checkpoint_dir: str = ""
    """The run's output folder; the same command again resumes from it. Default: runs/TASK, or runs/TASK-demo."""

    batch_size: int = 64
    """The global batch size: examples per optimizer step, over all processes."""
    micro_batch_size: Annotated[int | Literal["auto"] | None, arg(aliases=["--batchsize_per_gpu"])] = None
    """Examples per forward pass, for gradient accumulation; the step stays the same.
    auto finds the most that fit, and so does the default on a GPU."""
    max_epoch: Annotated[int | None, arg(aliases=["--num_epochs"])] = None
    """The number of epochs. Raising it extends a run."""
    max_steps: int | None = None
    """The number of optimizer steps. With --max_epoch as well, the run ends at whichever comes first."""
    start_epoch: int | None = None
    """Resume from the checkpoint made after this many epochs, and set later ones aside."""

    base_lr: Annotated[float, arg(aliases=["--lr"])] = 5e-4
    """The peak learning rate."""
    warm_lr: float = 1e-6
    """The learning rate at the first step of warmup."""
    warm_lr_iters: int | None = None
    """Steps of linear learning rate warmup. Default: 5 percent of the run; for wsd and constant, an epoch up to 100."""
    warm_lr_epochs: float | None = None
    """Warmup in epochs, where --warm_lr_iters is not given."""
    schedule: Literal["cosine", "linear", "constant", "wsd"] = "cosine"
    """The learning rate schedule after warmup. wsd is warmup-stable-decay: constant, then a linear decay."""
    decay_fraction: float = 0.2
    """The fraction of the run that the decay of --schedule wsd takes."""
    final_lr: float = 1e-6
    """The learning rate at the end of the schedule's decay."""
    layer_decay: float = 1.0
    """Layer-wise learning rate decay: each block learns at this fraction of the next one's, such as 0.75."""
    optimizer: Literal["adamw", "adam", "sgd", "muon", "adamw_8bit"] = "adamw"
    """adam and sgd add weight decay to the gradient (L2). muon leaves embeddings, heads and biases to AdamW."""
    betas: tuple[float, float] = (0.9, 0.98)
    """Adam's beta1 and beta2. The first is also SGD's momentum."""
    eps: float = 1e-6
    """Adam's epsilon."""
    weight_decay: float = 0.05
    """Weight decay, for all parameters but normalization layers, biases and the temperature."""
    clip_gradient: float = 1.0
    """Gradient clipping: the largest norm of the global batch's gradient. 0 turns it off."""
    ema_decay: float = 0.0
    """Evaluate and export an exponential moving average (EMA) of the weights with this decay, such as 0.999."""
    max_nonfinite_steps: int = 5
    """Stop after this many steps in a row were skipped for a NaN or infinite loss or gradient."""
    seed: int = 0
    """The random seed for initialization, data order, augmentation and dropout."""

    num_workers: int | None = None
    """Workers that load data for each rank; 0 uses none. Default: from the CPU cores and the device."""
    mixed_precision: Literal["no", "bf16", "fp16", "auto"] | None = None
    """Automatic mixed precision; auto is bf16 where the hardware has it.
    Default: what `accelerate launch` was told, or else auto on a GPU and no on a CPU."""
    tf32: bool = True
    """Allow TensorFloat-32 matrix products on GPUs that have them."""
    deterministic: bool = False
    """Use only deterministic GPU kernels, for bit-identical results at some cost in speed. A CPU's always are."""
    bitwise: bool = False
    """Bit-identical results on any number of processes, for one --micro_batch_size, thread count and device."""
    native_dropout: bool = False
    """torch's own dropout, whose masks depend on the micro-batches."""
    compile: bool = False
    """Use torch.compile."""
    compile_mode: Literal["default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"] = "default"
    """The mode for --compile."""
    use_kernels: bool = False
    """Let transformers download GPU kernels from the Hugging Face Hub and run them."""
    gradient_checkpointing: bool = False
    """Activation checkpointing: recompute activations in the backward pass, to save memory."""
    graph_memory_gb: float | None = None
    """A contrastive loss keeps the activations of as many micro-batches as fit in this, and runs the others twice.
    Default: half of the free memory. The results are bit-identical."""
    speedups: bool = True
    """--no_speedups takes the same steps, to rounding, with the plain reference losses and without the CPU tricks."""
    collective_timeout_minutes: float = 20.0
    """Stop when a process keeps the others waiting this long, in training or evaluation. Reading data gets 6 hours."""
    profile: bool = False
    """Write a PyTorch profiler trace of a few steps to profile/."""

    log_every: int = 10
    """Steps between the metrics logged to metrics.jsonl, TensorBoard and other trackers."""
    save_every: int | None = None
    """Steps between checkpoints, in addition to those by time and by epoch."""
    save_every_minutes: float = 15.0
    """Minutes between checkpoints. 0 turns these off."""
    save_every_epochs: int = 1
    """Epochs between checkpoints. 0 turns these off."""
    keep_checkpoints: int = 5
    """How many of the newest checkpoints are kept. 0 keeps all."""
    eval_every_iteration: int | None = None
    """Steps between evaluations. Default: at each epoch's end. The last step is always evaluated."""
    eval_on_start: bool = False
    """Evaluate at step 0, as a run that starts from a trained model does in any case."""
    start_eval_after: int = 0
    """No evaluation before this step."""
    criterion: str = "loss"
    """The validation metric that picks the best model, best/. Of named sets: the first one's, or NAME/METRIC."""
    criterion_direction: Literal["min", "max"] | None = None
    """Whether the lowest or the highest --criterion is best. Default: as the task declares, or as is usual."""
    early_stopping_patience: int | None = None
    """Early stopping: end the run after this many evaluations without a better --criterion."""

    pretrained_weights: str | None = None
    """Fine-tune from this saved model."""
    export_dtype: Literal["float32", "source"] = "float32"
    """With source, model/ and best/ hold a pretrained model in the dtype that it came in, such as bfloat16."""
    test_only: bool = False
    """Evaluate a model without training: --test_ckpt, or else the run folder's best."""
    test_ckpt: str | None = None
    """The saved model or checkpoint that --test_only evaluates."""
    report_to: tuple[str, ...] = ()
    """Experiment trackers in addition to TensorBoard, such as wandb."""
    push_to_hub: str | None = None
    """Upload the best model and its model card to this repository of the Hugging Face Hub, which is made private."""
    hub_public: bool = False
    """Make the repository of --push_to_hub public."""

    def __post_init__(self) -> None:
        check_values(self)
        self.at_least(1, "batch_size", "micro_batch_size", "log_every", "early_stopping_patience")
        self.at_least(1, "max_nonfinite_steps")
        self.at_least(0, "max_epoch", "max_steps", "start_epoch", "seed", "num_workers", "start_eval_after")
        self.at_least(0, "base_lr", "warm_lr", "final_lr", "warm_lr_iters", "warm_lr_epochs", "eps", "weight_decay")
        self.at_least(0, "save_every", "save_every_minutes", "save_every_epochs", "keep_checkpoints")
        self.at_least(0, "clip_gradient", "eval_every_iteration", "val_fraction", "max_bad_fraction")
        self.at_least(0, "graph_memory_gb")
        if not 0.001 <= self.collective_timeout_minutes <= 10_000:
            raise UserError("--collective_timeout_minutes must be from 0.001 to 10000.")
        if self.val_fraction >= 1 or self.max_bad_fraction > 1 or not all(0 <= beta < 1 for beta in self.betas):
            raise UserError("--val_fraction, --max_bad_fraction and --betas are fractions, such as 0.1.")
        for name in ("decay_fraction", "layer_decay"):
            if not 0 < getattr(self, name) <= 1:
                raise UserError(f"--{name} must be above 0 and at most 1, not {getattr(self, name)}.")
        if not 0 <= self.ema_decay < 1:
            raise UserError(f"--ema_decay must be at least 0 and below 1, such as 0.999, not {self.ema_decay}.")
        if self.push_to_hub and self.test_only:
            raise UserError("--push_to_hub does not go with --test_only. Add it to the finished run's own command.")
        if self.hub_public and not self.push_to_hub:
            raise UserError("--hub_public goes with --push_to_hub NAME.")
        if self.test_ckpt and not self.test_only:
            raise UserError("--test_ckpt goes with --test_only. To train from a model, use --pretrained_weights.")
        if not self.train_data and (self.val_data or self.test_data) and not self.test_only:
            raise UserError("There is data to score but no --train_data. Add it, or --test_only to score a model.")
        if self.num_workers is None:
            self.num_workers = Unasked(0)
        if not self.checkpoint_dir:
            self.checkpoint_dir = f"runs/{self.task}{'-demo' if self.is_demo else ''}"

    def at_least(self, lowest: float, *names: str) -> None:
        """Refuse a number below `lowest`, and one that is infinite or nearly so."""
        check_at_least(self, lowest, *names)

    @property
    def is_demo(self) -> bool:
        return not (self.train_data or self.val_data or self.test_data)
