"""The options of distillation."""

from dataclasses import dataclass
from typing import ClassVar

from samestep.tasks.contrastive.options import ContrastiveOptions
from samestep.utils.errors import UserError
from samestep.utils.options import option

# Each of these gives the student a tower that is not the teacher's.
CHANGES = {
    "image": ("image_model", "image_size", "image_layers"),
    "text": ("text_model", "max_text_length", "text_layers"),
}
_NEED_A_TEACHER = ("image_layers", "text_layers", "affinity_weight", "contrastive_weight")
_NOT_WITH_A_TEACHER = ("streaming", "negative_column", "data_weights", "matryoshka_dims")


@dataclass
class DistillationOptions(ContrastiveOptions):
    help_groups: ClassVar[dict[str, str]] = {"teacher": "distillation"}

    teacher: str | None = None
    """Distil this model, which may be any that --model takes. Images alone are enough, and so are texts alone.
    The student is the teacher at half of its --image_size, unless other options say what it is."""
    image_layers: int | None = option(None, least=1)
    """The student keeps so many of the image tower's blocks, evenly spaced."""
    text_layers: int | None = option(None, least=1)
    """The student keeps so many of the text tower's blocks, evenly spaced."""
    teacher_views: int = option(4, least=1, most=1000)
    """With --augment, each training image has so many fixed views, and the teacher embeds each once."""
    affinity_weight: float = option(0.0, least=0, resume="reported")
    """With pairs, add this much of the loss that matches the teacher's image-text similarities in the global batch."""
    contrastive_weight: float = option(0.0, least=0, resume="reported")
    """With pairs, add this much of the contrastive loss."""

    @property
    def needs_pairs(self) -> bool:
        return bool(self.affinity_weight or self.contrastive_weight)

    def changes(self, tower: str) -> list[str]:
        """The options that make the student's image or text tower differ."""
        return [name for name in CHANGES[tower] if getattr(self, name) is not None]

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.teacher:
            if given := [name for name in _NEED_A_TEACHER if getattr(self, name)]:
                raise UserError(f"--{given[0]} is for distillation. Add --teacher MODEL, or leave it out.")
            return
        if given := [name for name in _NOT_WITH_A_TEACHER if getattr(self, name, None)]:
            raise UserError(f"--{given[0]} does not go with --teacher. Leave one of them out.")
        if self.freeze == "both":
            raise UserError("--freeze both leaves the student nothing to learn. Freeze one tower, or neither.")
        if self.freeze != "none" and (changes := self.changes(self.freeze)):
            raise UserError(f"--freeze {self.freeze} keeps that tower as it is, and --{changes[0]} changes it.")
