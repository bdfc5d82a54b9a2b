"""The mesh task's own options."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal, cast, get_args

from samestep.utils.errors import UserError
from samestep.utils.options import BatchOptions, OptionGroup, TextOptions, TrainOptions, option
from samestep.utils.options.training import everyday_options

Tokenization = Literal["compact", "meshxl"]
MAX_FACES = 800
FEWEST_POINTS = 128
TEMPERATURE = 0.5  # of the tries at a reconstruction


@dataclass(kw_only=True)
class MeshDataOptions(TextOptions):
    """Which meshes are used, and how they are written as tokens. Training and inspection share these."""

    tokenization: Tokenization = "compact"
    """meshxl is nine tokens a face, and compact about a quarter of that. Both are lossless.
    --encoding compact and --encoding meshxl set this too."""
    max_faces: int = option(MAX_FACES, least=1)
    """Meshes with more triangles, as read, are listed and left out. Samples stop here too."""
    simplify: bool = False
    """Decimate meshes over --max_faces to that many, where they would be left out. Needs the mesh extra."""
    allow_pickle: bool = option(False, resume="free")
    """Load MeshXL's pickled .npz files. That can run any code, so use it only for files that you trust."""
    text_column: str | None = None
    """The metadata column with the texts. Default: text, caption, prompt or description."""
    hold_out_column: str | None = None
    """Meshes with one value in this metadata column stay on one side of the hold-out.
    Default: a column that names people or products, such as patient_id or sku. 'ignore' reads no such column."""

    def __post_init__(self) -> None:
        if self.encoding in get_args(Tokenization):
            self.tokenization, self.encoding = cast(Tokenization, self.encoding), "utf-8"
        super().__post_init__()


@dataclass(kw_only=True)
class AugmentationOptions(OptionGroup):
    turn: bool = True
    """Augment by 90-degree rotations about y and by mirroring. Turn it off if all your meshes must face one way."""
    stretch: float = option(0.3, least=0, most=1)
    """The fraction of training examples whose axes are each scaled by 0.75 to 1.25."""
    text_dropout: float = option(0.1, least=0, most=1)
    """The fraction of training examples seen without their text, so that the model also samples without a prompt."""


@dataclass(kw_only=True)
class DecoderOptions(MeshDataOptions):
    help_groups: ClassVar[dict[str, str]] = {"architecture": "model"}
    new_model_options: ClassVar[tuple[str, ...]] = (
        *("architecture", "width", "layers", "heads", "mlp_ratio", "tokenization", "text_queries"),
    )

    architecture: Literal["llama", "opt"] = "llama"
    """llama has rotary positions; opt is MeshXL's. --pretrained_weights brings its own decoder and tokenization."""
    width: int = option(128, least=1, most=2**16, is_size=True)
    """The decoder's hidden size."""
    layers: int = option(3, least=1, most=2**10, is_size=True)
    """The decoder's depth."""
    heads: int = option(4, least=1, most=2**10, is_size=True)
    """Attention heads."""
    mlp_ratio: float | None = option(None, least=1, most=2**10, is_size=True)
    """The width of the feed-forward layers over --width. Default: 2 for llama, which is gated, and 4 for opt."""
    dropout: float = option(0.0, least=0, most=1)
    """Dropout on the output of each attention and feed-forward block."""
    text_model: str | None = None
    """Condition on texts: a Hub name or folder, which stays frozen, or `bytes` for a small encoder trained here."""
    text_queries: int = option(32, least=1, most=2**20, is_size=True)
    """How many vectors stand for a text, ahead of the mesh."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.width % (2 * self.heads):
            raise UserError(f"--width {self.width} must be a multiple of twice --heads {self.heads}.")


@dataclass(kw_only=True)
class PointCloudOptions(AugmentationOptions, MeshDataOptions):
    condition: Literal["none", "points"] = "none"
    """points trains the model for `samestep remesh`: it writes each mesh from points sampled on its surface."""
    points: int = option(4096, least=FEWEST_POINTS, most=2**18, is_size=True)
    """Points in a cloud. A training example has between half of them and all."""
    point_noise: float = option(0.01, least=0, most=0.1)
    """Three in ten training clouds get Gaussian noise, with a deviation of up to this. A mesh spans -1..1."""
    procedural: float = option(0.0, least=0, most=1000)
    """With --condition points: new random shapes in each epoch, for each training mesh."""


@dataclass(kw_only=True)
class SampleOptions(BatchOptions):
    help_groups: ClassVar[dict[str, str]] = {"sheet_samples": "validation"}

    sheet_samples: int = option(12, least=0, most=2**20, is_size=True, resume="free")
    """Meshes sampled for the contact sheet at each evaluation. 0 turns it off."""
    quality_samples: int = option(0, least=0, most=2**20, is_size=True, resume="free")
    """Sample this many meshes at each evaluation and report cov, mmd, 1nna and copy_share.
    With --condition points: reconstruct this many, and report chamfer. Default there: 200, at the last evaluation."""
    quality_points: int = option(1024, least=1, most=2**20, is_size=True, resume="free")
    """Points on each surface for the Chamfer distance."""
    tries: int = option(4, least=1, most=2**10, is_size=True, resume="free")
    """With --condition points: how often each held-out mesh is reconstructed. The try nearest to its cloud counts."""


@dataclass(kw_only=True)
class MeshOptions(SampleOptions, PointCloudOptions, DecoderOptions, TrainOptions):
    task: ClassVar[str] = "mesh"
    everyday: ClassVar[tuple[str, ...]] = everyday_options("max_faces", "simplify", "condition", "text_model")
    default_epochs: ClassVar[int] = 30
    demo: ClassVar[dict[str, Any]] = {
        "max_faces": 64,
        "width": 64,
        "layers": 2,
        "heads": 2,
        "text_model": "bytes",
        "text_queries": 4,
        "base_lr": 5e-3,
        "eval_every_iteration": 200,
        "save_every_epochs": 10,
    }

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_condition()
        metric = self.criterion.removeprefix("val/")
        if metric in ("cov", "mmd", "chamfer", "hausdorff") and not self.quality_samples:
            raise UserError(f"--criterion {self.criterion} needs samples to score. Add --quality_samples 100.")
        if metric in ("1nna", "copy_share"):
            raise UserError(f"--criterion {self.criterion} cannot rank models by itself. Use bits_per_face or mmd.")
        if metric == "nearest_chamfer":
            raise UserError(f"--criterion {self.criterion} is a baseline, the same for every model. Use chamfer.")

    def _check_condition(self) -> None:
        if self.condition != "points":
            self._refuse(("points", "point_noise", "procedural", "tries"), "applies only with --condition points")
            return
        if self.is_demo and self.text_model == self.demo["text_model"]:
            self.text_model = None
        if self.max_faces < 4:
            raise UserError(f"--max_faces must be at least 4 with --condition points, not {self.max_faces}.")
        of_token_models = ("tokenization", "architecture", "text_model", "quality_points")
        self._refuse(of_token_models, "does not go with --condition points")

    def _refuse(self, names: tuple[str, ...], why: str) -> None:
        for name in names:
            if getattr(self, name) != getattr(MeshOptions, name):
                raise UserError(f"--{name} {getattr(self, name)} {why}. Leave it out.")
