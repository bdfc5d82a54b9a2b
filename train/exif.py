"""EXIF as Language: match patches of photos to their cameras' metadata, to learn what cameras do to pixels."""

import shlex
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from samestep.tasks.exif.options import ExifOptions
from samestep.utils.options.training import everyday_options
from samestep.utils.script import run_script


@dataclass
class Options(ExifOptions):
    """Train on a folder of photos and their EXIF. With no --train_data, a demo runs on simulated cameras."""

    task: ClassVar[str] = "exif"
    everyday: ClassVar[tuple[str, ...]] = everyday_options("patch_size", "tags", "agreement", "false_alarm_rate")
    demo: ClassVar[dict[str, Any]] = {
        "patch_size": 32,
        "patches_per_photo": 4,
        "batch_size": 32,
        "base_lr": 2e-3,
        "max_epoch": 12,
        "eval_every_iteration": 28,
        "save_every_epochs": 4,
    }

    criterion: str = "same_photo_auc"


def main(args: Options) -> None:
    from samestep.engine import build_optimizer, do_test, do_train, start_run, starting_model
    from samestep.readers.exif.reader import load_photo_splits
    from samestep.readers.images.files import ImageRef
    from samestep.tasks.common.dual_encoder.building import lr_scales
    from samestep.tasks.exif.building import build_model, saved_settings
    from samestep.tasks.exif.data import make_loaders
    from samestep.tasks.exif.localization.calibration import calibrate_run
    from samestep.tasks.exif.saving import load
    from samestep.tasks.exif.simulated import demo_folders

    accelerator, logger = start_run(args)
    source = starting_model(args)
    saved_size, saved_tags = saved_settings(args, source)
    args = replace(args, patch_size=args.patch_size or saved_size or args.patch_side)
    data, to_examine = args, "PHOTO..."
    if args.is_demo:
        logger.log_messages("No --train_data, so this is the demo. Its cameras are simulated, not real.")
        photos, splices, untouched = demo_folders()
        data, to_examine = replace(args, train_data=(str(photos),)), shlex.quote(str(splices))
    splits = load_photo_splits(data, logger, saved_tags)

    held_out = [photo.image for photo in sorted(splits.calibration, key=lambda photo: photo.facts.id)]
    calibration = list(map(ImageRef.of, sorted(untouched.glob("*.jpg")))) if args.is_demo else held_out

    model = build_model(args, source, splits)
    train, val, test = make_loaders(args, splits, model, accelerator, logger)
    if not args.test_only:
        optimizer = build_optimizer(args, model, lr_scales(args))
        do_train(args, model, accelerator, optimizer, {"train": train, "test": [val]}, {}, logger)
    do_test(args, model, accelerator, test, logger, load=load, val=val)
    if not args.test_only:
        calibrate_run(args, calibration, logger)

    if args.is_demo:
        logger.log_messages("These scores are for simulated cameras, and say nothing about real photos.")
    if not args.test_only:
        logger.log_messages(f"Try next: samestep splice {shlex.quote(args.checkpoint_dir)} {to_examine} --out maps")


if __name__ == "__main__":
    run_script(main, Options)
