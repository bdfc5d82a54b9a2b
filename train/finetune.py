"""Train a classifier or regressor of recordings, from a pre-trained encoder or from scratch."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from samestep.tasks.series.options import ClassifierOptions, FoldOptions
from samestep.utils.named_sets import by_split
from samestep.utils.options.training import everyday_options
from samestep.utils.script import run_script

if TYPE_CHECKING:
    from accelerate import Accelerator

    from samestep.engine.toolkit import Callback
    from samestep.tasks.series.splits import WindowSplits
    from samestep.utils.logger import Logger


@dataclass
class Options(FoldOptions, ClassifierOptions):
    """Classify sensor, EEG or other recordings, or regress on them. With no --train_data, it uses simulated signals."""

    task: ClassVar[str] = "finetune"
    everyday: ClassVar[tuple[str, ...]] = everyday_options(
        "window", "channels", "label_column", "group", "events", "folds", "pretrained_weights"
    )
    demo: ClassVar[dict[str, object]] = {"window": 256, "max_steps": 150}


def finetune(
    args: Options,
    splits: "WindowSplits",
    accelerator: "Accelerator",
    logger: "Logger",
    callbacks: Sequence["Callback"] = (),
) -> None:
    """One model: the run's own, or a fold's."""
    from samestep.engine import build_optimizer, do_test, do_train, make_loader, starting_model
    from samestep.tasks.series import building, fitting
    from samestep.tasks.series.data import WindowDataset
    from samestep.tasks.series.saving import load

    source = starting_model(args)
    if source:
        splits.check_unseen(source, args.group, logger, "training" if building.is_only_scored(args) else "pretraining")

    columns = None
    if source and building.is_only_scored(args):
        model = building.scored_model(source, labelled=True)
        splits.check_not_refitted(source, model.card)
        splits.check_units(model.card, args)
    else:
        model, resumed = building.build_classifier(args, splits.train, source, logger)
        splits.check_units(model.card, args)
        if args.landmarks:
            columns = fitting.add_fixed_heads(args, model, splits.train, source, logger, resumed, splits.held_out)
    splits.check_classes(model.card.classes, logger)

    examples = WindowDataset(splits.train, model.card, args.augment, columns=columns)
    train = make_loader(examples, examples.collate)
    scored = {key: WindowDataset(windows, model.card) for key, windows in splits.scored.items()}
    _, val, test = by_split({key: make_loader(each, examples.collate) for key, each in scored.items()})
    if not args.test_only:
        # A parameter of the mix or the bank's head is about a logit, and has to travel that far in a few hundred steps.
        scales = {"encoder": args.encoder_lr_scale or 0.0, "mix": 30.0, "bank_head": 30.0}
        optimizer = build_optimizer(args, model, scales)
        do_train(args, model, accelerator, optimizer, {"train": train, "test": [val]}, {}, logger, callbacks=callbacks)
        splits.record_training(source, args.group, logger)
    do_test(args, model, accelerator, test, logger, load=load, val=val)


def main(args: Options) -> None:
    from samestep.engine import start_run, starting_model
    from samestep.tasks.series.config import ModelConfig
    from samestep.tasks.series.cross_validation.folds import cross_validate
    from samestep.tasks.series.cross_validation.results import report_folds
    from samestep.tasks.series.reader import load_splits
    from samestep.train import pretrain

    accelerator, logger = start_run(args)
    source = starting_model(args)
    with accelerator.local_main_process_first():
        splits, args = load_splits(args, logger, ModelConfig.read(source) if source else None, labelled=True)

    if args.folds and not args.test_only:
        folds = cross_validate(args, splits, logger, finetune, pretrain.main, pretrain.Options)
        if args.refit:
            finetune(args, splits, accelerator, logger)
        report_folds(args, folds, logger)
    else:
        finetune(args, splits, accelerator, logger)

    if args.is_demo:
        logger.log_messages("Those were simulated signals. Try next: samestep train finetune --train_data YOUR_FOLDER")
    elif args.refit and not args.test_only:
        logger.log_messages(f"Try next: samestep predict {shlex.quote(args.checkpoint_dir)} FILES")


if __name__ == "__main__":
    run_script(main, Options)
