"""--folds. Each fold is an ordinary run under folds/, whose test data is the held-out part, so it resumes like one."""

import json
import shutil
from collections.abc import Callable, Hashable, Sequence, Set
from dataclasses import asdict, dataclass
from itertools import count
from pathlib import Path
from typing import Any, TypeVar

from accelerate import Accelerator

from samestep.engine import Event, start_run, starting_model
from samestep.engine.toolkit import (
    Callback,
    borrowed_globals,
    describe_values,
    different_run,
    on_main,
    plain_options,
    run_folder,
    stored_options,
    write_config,
)
from samestep.tasks.series import leakage
from samestep.tasks.series.options import FoldOptions, SeriesOptions
from samestep.tasks.series.splits import WindowSplits
from samestep.utils.errors import UserError
from samestep.utils.files import checksum, read_json, write_if_changed
from samestep.utils.logger import Logger
from samestep.utils.options import rules_of
from samestep.utils.options.parsing import parse_options
from samestep.utils.outputs import check_outputs, claim_run_files, delete_run_file
from samestep.utils.saved import WEIGHTS

Options = TypeVar("Options", bound=SeriesOptions)
FOLDS = "folds"
_FILES = (FOLDS, "folds.csv", "pictures/cv_*.png", "cv_groups.csv")
_FINISHED = "finished.json"
# A repeated pre-training takes these from the run that repeats it, since both are in one launch.
_OF_THE_LAUNCH = ("num_workers", "mixed_precision", "bitwise", "deterministic", "report_to")


@dataclass
class Fold:
    folder: Path
    splits: WindowSplits
    source: Path | None  # the model that it started from


def cross_validate(
    args: FoldOptions,
    splits: WindowSplits,
    logger: Logger,
    finetune: Callable[[Any, WindowSplits, Accelerator, Logger, Sequence[Callback]], None],
    pretrain: Callable[[Any, Set[Hashable]], None],
    pretrain_options: type[SeriesOptions],
) -> list[Fold]:
    """Train and test each fold that is not finished. The run's own model comes out as it would without them."""
    assert args.folds
    accelerator, parts = logger.accelerator, splits.folds(args.folds)
    pretraining = _pretraining(args, pretrain_options) if args.repeat_pretraining else None
    on_main(accelerator, lambda: _open(args, parts, logger), f"write to {logger.folder}")

    def keep_options(event: Event) -> None:
        """Once a fold has accepted changed options, a resume must find them in the run's own folder."""
        if event.kind == "save" and event.is_main:
            write_config(args, logger.folder)

    def run(number: int, part: WindowSplits) -> Fold:
        repeated = _inside(pretraining, f"pretrain-{number}", args) if pretraining else None
        start = repeated.checkpoint_dir if repeated else args.pretrained_weights
        own = _inside(args, f"fold-{number}", test_data=(), pretrained_weights=start)
        folder, title = Path(own.checkpoint_dir).expanduser(), f"Fold {number} of {args.folds}"
        mark, state = folder / _FINISHED, _describe(args, part)
        if on_main(accelerator, lambda: _is_finished(mark, state, own, repeated), f"read {folder}"):
            logger.log_messages(f"{title} is finished.")
            return Fold(folder, part, starting_model(own))
        logger.log_messages(f"\n{title}, in {folder}")
        if repeated:
            pretrain(repeated, set().union(*leakage.traces(part.test.recordings)))
        fold_accelerator, fold_logger = start_run(own)
        part.report(fold_logger)
        finetune(own, part, fold_accelerator, fold_logger, [keep_options])
        on_main(accelerator, lambda: write_if_changed(mark, json.dumps(state) + "\n"), f"write {mark}")
        return Fold(folder, part, starting_model(own))

    try:
        with borrowed_globals(accelerator.device):
            folds = [run(number, part) for number, part in enumerate(parts, 1)]
    finally:
        for folder in logger.folder.glob(f"{FOLDS}/*"):
            run_folder.unlock(folder)
    # A migrated run has not stored its folds, and only now have they all been accepted.
    on_main(accelerator, logger.write_accepted, f"write to {logger.folder}")
    if args.refit:
        logger.log_messages("\nThe run's own model, on all of the training data")
    return folds


def _inside(options: Options, name: str, run: SeriesOptions | None = None, **changes: Any) -> Options:
    """The options of a run under `run`'s folds/. They are copied as they are, with the defaults that the data set."""
    folder = Path((run or options).checkpoint_dir) / FOLDS / name
    changes |= {"checkpoint_dir": str(folder), "start_epoch": None, "push_to_hub": None, "hub_public": False}
    return options.with_values(**asdict(options) | changes)


def _pretraining(args: FoldOptions, kind: type[SeriesOptions]) -> SeriesOptions:
    """Its own validation and test data are left out, so that all it reads has a known group."""
    source = starting_model(args)
    assert source
    config = source.parent / "config.yaml"
    try:
        options = parse_options(kind, ["--config", str(config)])
        if not options.train_data:
            raise UserError("It has no train_data.")
    except UserError as error:
        raise UserError(
            f"--repeat_pretraining needs --pretrained_weights to be a run folder of `samestep train pretrain`, with "
            f"its config.yaml. {error}"
        ) from None
    shared = (*_OF_THE_LAUNCH, "micro_batch_size") if args.bitwise else _OF_THE_LAUNCH
    changes = {name: getattr(args, name) for name in (*shared, "auto_group")}
    return options.with_values(**changes, val_data=(), test_data=(), group=args.group or options.group)


def _open(args: FoldOptions, parts: list[WindowSplits], logger: Logger) -> None:
    folder = logger.folder
    check_outputs("--checkpoint_dir", [folder / FOLDS], [*args.train_data, *filter(None, [starting_model(args)])])
    if args.start_epoch is None and run_folder.list_checkpoints(folder):
        # The run's own model would be refused too, but only after all of the folds.
        before = stored_options(folder).get("folds", args.folds)
        if before != args.folds:
            raise different_run(folder, f"--folds was {before} and is now {args.folds}")
    claim_run_files(folder, _FILES)
    if args.start_epoch == 0:
        _set_aside(logger)
    if not any(folder.glob(f"{FOLDS}/*/checkpoints")):
        if not run_folder.list_checkpoints(folder):
            write_config(args, folder)
            logger.write_accepted()
        held = [(number, each) for number, part in enumerate(parts, 1) for each in part.test.recordings]
        rows = dict.fromkeys((number, each.group or "", each.file, each.id) for number, each in held)
        logger.log_table("folds", ["fold", "group", "file", "id"], rows)


def _set_aside(logger: Logger) -> None:
    """All at once, or a restart that is stopped would go on with the old run's later folds."""
    folder = logger.folder
    if (folder / FOLDS).exists():
        aside = next(path for n in count(1) if not (path := folder / "set_aside" / f"{FOLDS}-{n}").exists())
        aside.parent.mkdir(exist_ok=True)
        shutil.move(folder / FOLDS, aside)
        logger.log_messages(f"Set the folds aside in {aside}.")
    run_folder.set_aside(logger, 0)
    delete_run_file(folder, run_folder.RESULTS)


def _describe(args: FoldOptions, part: WindowSplits) -> dict[str, str]:
    source = starting_model(args)
    return {
        "data": describe_values([each.fingerprint for each in (part.train, *part.scored.values())]),
        "start": checksum(source / WEIGHTS) if source else "",
    }


def _is_finished(mark: Path, state: dict[str, str], *runs: SeriesOptions | None) -> bool:
    """A short cut past building the model. After any change, the fold's run itself decides what that means."""
    is_unchanged = state.items() <= read_json(mark).items() and all(map(_has_its_options, filter(None, runs)))
    if is_unchanged and mark.with_name(run_folder.RESULTS).exists():
        return True
    mark.unlink(missing_ok=True)
    return False


def _has_its_options(run: SeriesOptions) -> bool:
    """An option that did not exist when the run was stored is no change."""
    stored, rules, now = stored_options(Path(run.checkpoint_dir).expanduser()), rules_of(run), plain_options(run)
    compared = [name for name in now if name in stored and rules[name].resume != "once" and name != "refit"]
    return bool(compared) and all(stored[name] == now[name] for name in compared)
