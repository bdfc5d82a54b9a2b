"""Teach an image tower and a text tower to put matching pictures and captions in the same place."""

import shlex
from dataclasses import dataclass
from typing import Any, ClassVar

from samestep.readers.image_text.options import ImagePairOptions
from samestep.tasks.contrastive.options import ContrastiveOptions
from samestep.utils.script import run_script


@dataclass
class Options(ContrastiveOptions, ImagePairOptions):
    """Image-text contrastive training. With no --train_data, a demo learns to name glyphs."""

    task: ClassVar[str] = "contrastive"
    default_epochs: ClassVar[int] = 8
    demo: ClassVar[dict[str, Any]] = {
        "image_model": "tiny",
        "text_model": "tiny",
        "embed_dim": 128,
        "augment": ("crop",),
        "min_crop_area": 0.9,
        "batch_size": 128,
    }

    base_lr: float | None = None  # type: ignore[assignment]
    """The peak learning rate. Default: 5e-4, or 1e-5 when all of a --model is trained."""
    criterion: str = "mean_recall"
    """The validation metric that picks best/. Default: mean_recall, or top1 where the texts are classes."""

    def __post_init__(self) -> None:
        if self.is_demo and self.image_model == "tiny" and not (self.model or self.pretrained_weights):
            self.image_size, self.temperature = self.image_size or 32, self.temperature or 0.1
            self.base_lr = 2e-3 if self.base_lr is None else self.base_lr
        if self.base_lr is None:
            self.base_lr = 1e-5 if self.model and not self.lora_rank else 5e-4
        super().__post_init__()


def main(args: Options) -> None:
    from samestep.engine import start_run
    from samestep.tasks.common.glyphs import glyph_folder, load_splits_or_demo

    accelerator, logger = start_run(args)
    splits = load_splits_or_demo(args, logger)

    from samestep.engine import build_optimizer, do_test, do_train, starting_model
    from samestep.tasks.common.dual_encoder.building import lr_scales
    from samestep.tasks.common.dual_encoder.loaders import sample_texts
    from samestep.tasks.contrastive.building import build_model
    from samestep.tasks.contrastive.classes import with_criterion
    from samestep.tasks.contrastive.data import make_loaders
    from samestep.tasks.contrastive.saving import load

    args = with_criterion(args, splits)
    model = build_model(args, starting_model(args), sample_texts(splits.train), logger)
    train, val, test = make_loaders(args, splits, model, accelerator, logger)
    if not args.test_only:
        optimizer = build_optimizer(args, model, lr_scales(args))
        do_train(args, model, accelerator, optimizer, {"train": train, "test": [val]}, {}, logger)
    do_test(args, model, accelerator, test, logger, load=load, val=val)

    search = f"samestep search {shlex.quote(str(logger.folder))}"
    if args.is_demo:
        logger.log_messages(
            f'Try next:\n  {search} {shlex.quote(str(glyph_folder()))} "latin small letter e with breve"\n'
            "  samestep train contrastive --config recipes/contrastive_frozen.yaml --train_data YOUR_FOLDER"
        )
    elif not args.test_only:
        logger.log_messages(f'Try next: {search} FOLDER "a dog on a beach"')


if __name__ == "__main__":
    run_script(main, Options)
