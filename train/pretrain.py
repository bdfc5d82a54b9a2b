"""Teach a transformer encoder to reconstruct the masked parts of unlabelled recordings."""

import shlex
from collections.abc import Hashable, Set
from dataclasses import dataclass
from functools import partial
from typing import ClassVar, Literal

from samestep.tasks.series.options import SeriesOptions
from samestep.utils.named_sets import by_split
from samestep.utils.options import option
from samestep.utils.options.training import everyday_options
from samestep.utils.script import run_script


@dataclass
class Options(SeriesOptions):
    """Masked pre-training on sensor, EEG or other recordings. With no --train_data, it runs on simulated signals."""

    task: ClassVar[str] = "pretrain"
    everyday: ClassVar[tuple[str, ...]] = everyday_options("window", "channels", "patch", "band")
    demo: ClassVar[dict[str, object]] = {"window": 256, "max_steps": 300}

    masking: Literal["spans", "patches"] = "spans"
    """Mask spans of random length in each channel by itself, or whole patches in all channels at once."""
    mask_ratio: float = option(0.15, above=0, below=1)
    """The fraction of the values that is masked."""
    mask_span: float | None = option(None, least=1)
    """The mean length of a masked span, in samples. Default: half a patch."""
    feature_weight: float = option(2.0, least=0)
    """The weight of an auxiliary loss that predicts a filter bank's features of the unmasked window. 0 is off."""


def main(args: Options, without: Set[Hashable] = frozenset()) -> None:
    """A fold of `finetune` repeats a run `without` its held-out groups."""
    from samestep.engine import build_optimizer, do_test, do_train, make_loader, start_run, starting_model
    from samestep.tasks.series import building, fitting
    from samestep.tasks.series.config import ModelConfig
    from samestep.tasks.series.data import WindowDataset, patch_masks, span_masks
    from samestep.tasks.series.reader import load_splits
    from samestep.tasks.series.saving import load

    accelerator, logger = start_run(args)
    source = starting_model(args)
    with accelerator.local_main_process_first():
        start = ModelConfig.read(source) if source else None
        splits, args = load_splits(args, logger, start, labelled=False, without=without)

    if source:
        splits.check_unseen(source, args.group, logger, "training" if building.is_only_scored(args) else "pretraining")

    features = None
    if source and building.is_only_scored(args):
        model = building.scored_model(source, labelled=False)
    else:
        model, resumed = building.build_autoencoder(args, splits.train, source, logger, args.feature_weight)
        if not resumed:
            fitting.add_within(args, model, splits.train, logger)
        if args.feature_weight and not args.test_only:
            features = fitting.filter_targets(args, model, splits.train, logger)

    splits.check_units(model.card, args)

    masker = partial(patch_masks, ratio=args.mask_ratio, patch=model.card.patch)
    if args.masking == "spans":
        masker = partial(span_masks, ratio=args.mask_ratio, span=args.mask_span or max(1, model.card.patch / 2))
    examples = WindowDataset(splits.train, model.card, args.augment, masker, features=features)
    train = make_loader(examples, examples.collate)
    scored = {key: WindowDataset(windows, model.card, masker=masker) for key, windows in splits.scored.items()}
    _, val, test = by_split({key: make_loader(each, examples.collate) for key, each in scored.items()})
    if not args.test_only:
        optimizer = build_optimizer(args, model)
        do_train(args, model, accelerator, optimizer, {"train": train, "test": [val]}, {}, logger)
        splits.record_training(source, args.group, logger)
    do_test(args, model, accelerator, test, logger, load=load, val=val)

    if not (args.test_only or without):
        command = f"samestep train finetune --pretrained_weights {shlex.quote(args.checkpoint_dir)}"
        logger.log_messages(
            f"Those were simulated signals. Try next: {command}"
            if args.is_demo
            else f"Try next: {command} --train_data LABELLED"
        )


if __name__ == "__main__":
    run_script(main, Options)
