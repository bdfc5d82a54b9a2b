"""The mesh task's own options."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from samestep.utils.errors import UserError
from samestep.utils.options import TrainOptions

MAX_FACES = 800
FEWEST_POINTS = 128
TEMPERATURE = 0.5  # of the tries at a reconstruction


@dataclass
class MeshOptions(TrainOptions):
    task: ClassVar[str] = "mesh"
    default_epochs: ClassVar[int] = 30
    help_groups: ClassVar[dict[str, str]] = {
        "architecture": "model",
        "condition": "point clouds",
        "sheet_samples": "validation",
    }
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
    may_change: ClassVar[tuple[str, ...]] = (
        "allow_pickle",
        "sheet_samples",
        "quality_samples",
        "quality_points",
        "tries",
    )

    max_faces: int = MAX_FACES
    """Meshes with more triangles, as read, are listed and left out. Samples stop here too."""
    simplify: bool = False
    """Decimate meshes over --max_faces to that many, where they would be left out. Needs the mesh extra."""
    allow_pickle: bool = False
    """Load MeshXL's pickled .npz files. That can run any code, so use it only for files that you trust."""
    encoding: Literal["compact", "meshxl"] = "compact"
    """The mesh tokenization: meshxl is nine tokens a face, and compact about a quarter of that. Both are lossless."""
    turn: bool = True
    """Augment by 90-degree rotations about y and by mirroring. Turn it off if all your meshes must face one way."""
    stretch: float = 0.3
    """The fraction of training examples whose axes are each scaled by 0.75 to 1.25."""

    architecture: Literal["llama", "opt"] = "llama"
    """llama has rotary positions; opt is MeshXL's. --pretrained_weights brings its own decoder and encoding."""
    width: int = 128
    """The decoder's hidden size."""
    layers: int = 3
    """The decoder's depth."""
    heads: int = 4
    """Attention heads."""
    mlp_ratio: float | None = None
    """The width of the feed-forward layers over --width. Default: 2 for llama, which is gated, and 4 for opt."""
    dropout: float = 0.0
    """Dropout on the output of each attention and feed-forward block."""

    text_model: str | None = None
    """Condition on texts: a Hub name or folder, which stays frozen, or `bytes` for a small encoder trained here."""
    text_column: str | None = None
    """The metadata column with the texts. Default: text, caption, prompt or description."""
    text_queries: int = 32
    """How many vectors stand for a text, ahead of the mesh."""
    text_dropout: float = 0.1
    """The fraction of training examples seen without their text, so that the model also samples without a prompt."""

    condition: Literal["none", "points"] = "none"
    """points trains the model for `samestep remesh`: it writes each mesh from points sampled on its surface."""
    points: int = 4096
    """Points in a cloud. A training example has between half of them and all."""
    point_noise: float = 0.01
    """Three in ten training clouds get Gaussian noise, with a deviation of up to this. A mesh spans -1..1."""
    procedural: float = 0.0
    """With --condition points: new random shapes in each epoch, for each training mesh."""

    sheet_samples: int = 12
    """Meshes sampled for the contact sheet at each evaluation. 0 turns it off."""
    quality_samples: int = 0
    """Sample this many meshes at each evaluation and report cov, mmd, 1nna and copy_share.
    With --condition points: reconstruct this many, and report chamfer. Default there: 200, at the last evaluation."""
    quality_points: int = 1024
    """Points on each surface for the Chamfer distance."""
    tries: int = 4
    """With --condition points: how often each held-out mesh is reconstructed. The try nearest to its cloud counts."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.at_least(1, "max_faces", "width", "layers", "heads", "mlp_ratio", "text_queries", "quality_points")
        self.at_least(0, "sheet_samples", "quality_samples")
        for name in ("stretch", "dropout", "text_dropout"):
            if not 0 <= getattr(self, name) <= 1:
                raise UserError(f"--{name} is a fraction, such as 0.1, not {getattr(self, name)}.")
        if self.width % (2 * self.heads):
            raise UserError(f"--width {self.width} must be a multiple of twice --heads {self.heads}.")
        self._check_condition()
        if self.criterion.removeprefix("val/") in ("cov", "mmd", "chamfer", "hausdorff") and not self.quality_samples:
            raise UserError(f"--criterion {self.criterion} needs samples to score. Add --quality_samples 100.")
        if self.criterion.removeprefix("val/") in ("1nna", "copy_share"):
            raise UserError(f"--criterion {self.criterion} cannot rank models by itself. Use bits_per_face or mmd.")
        if self.criterion.removeprefix("val/") == "nearest_chamfer":
            raise UserError(f"--criterion {self.criterion} is a baseline, the same for every model. Use chamfer.")

    def _check_condition(self) -> None:
        self.at_least(FEWEST_POINTS, "points")
        self.at_least(1, "tries")
        for name, highest in (("point_noise", 0.1), ("procedural", 1000)):
            if not 0 <= getattr(self, name) <= highest:
                raise UserError(f"--{name} must be from 0 to {highest}, not {getattr(self, name)}.")
        if self.condition != "points":
            self._refuse(("points", "point_noise", "procedural", "tries"), "applies only with --condition points")
            return
        if self.is_demo and self.text_model == self.demo["text_model"]:
            self.text_model = None
        self.at_least(4, "max_faces")
        self._refuse(
            ("encoding", "architecture", "text_model", "quality_points"), "does not go with --condition points"
        )

    def _refuse(self, names: tuple[str, ...], why: str) -> None:
        for name in names:
            if getattr(self, name) != getattr(MeshOptions, name):
                raise UserError(f"--{name} {getattr(self, name)} {why}. Leave it out.")
