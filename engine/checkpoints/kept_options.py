"""A run that is resumed keeps the options that it began with, whatever the defaults have become."""

import json
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, get_type_hints

from samestep.engine.checkpoints.format import CONFIG, stored_options
from samestep.engine.checkpoints.migrations import migrate_options, newer_options
from samestep.utils.errors import UserError
from samestep.utils.logger import Logger
from samestep.utils.options import TrainOptions, rules_of
from samestep.utils.options.values import from_python
from samestep.utils.redaction import is_redacted, redacted_options

# The options of each pair say one thing in two ways, so whoever gives one replaces both.
_ALTERNATIVES = (("max_epoch", "max_steps"), ("warm_lr_iters", "warm_lr_epochs"), ("criterion", "criterion_direction"))


def plain_options(args: TrainOptions) -> dict[str, Any]:
    """As config.yaml holds them, without the secrets of URLs."""
    return dict(redacted_options(_as_json(args)))


def keep_stored_options(args: TrainOptions) -> list[str]:
    """Give each option that the command leaves out its stored value. Returns the flags that this has changed."""
    flags = _keep(args) if args.resumes and not args.test_only else []
    _check_urls(args)
    return flags


def _as_json(args: TrainOptions) -> dict[str, Any]:
    return dict(json.loads(json.dumps(asdict(args), default=str)))


def _check_urls(args: TrainOptions) -> None:
    for name, value in _as_json(args).items():
        if url := next(filter(is_redacted, value if isinstance(value, list) else [value]), None):
            raise UserError(
                f"--{name} {url} is not the whole URL: a run does not store its password or signature. "
                f"Give --{name} again on the command line. A renewed signature continues the same run."
            )


def _keep(args: TrainOptions) -> list[str]:
    folder = Path(args.checkpoint_dir).expanduser()
    stored, before = stored_options(folder), _as_json(args)
    if not stored:
        return []
    checkpoint = max(folder.glob("checkpoints/step-*"), default=folder)
    kept = _kept_values(args, migrate_options(stored, checkpoint))
    # To repeat a stored value, as --config RUN/config.yaml does, is to keep it.
    repeated = [name for name in kept if name in stored and before[name] == stored[name]]
    rules = rules_of(args)
    too_new = [name for name in newer_options(stored, checkpoint) if name in kept and rules[name].resume == "fixed"]
    given = {name: value for name, value in args.given.items() if name not in (*repeated, *too_new)}
    for pair in _ALTERNATIVES:
        if any(name in args.given for name in pair):
            given |= {name: args.given[name] for name in pair if name in args.given}
            kept = {name: value for name, value in kept.items() if name not in pair}
    if all(value == getattr(args, name) for name, value in kept.items() if name not in given):
        return []
    try:
        args.resolve_with(kept, given)
    except UserError as error:
        raise UserError(f"{error} (The run in {folder} keeps the options in its {CONFIG}.)") from None
    return [f"--{name} {redacted_options(value)}" for name, value in _as_json(args).items() if value != before[name]]


def report_kept_options(flags: list[str], logger: Logger) -> None:
    if flags:
        logger.log_messages(f"The run in {logger.folder} keeps the options that it began with: {', '.join(flags)}.")


def _kept_values(args: TrainOptions, stored: dict[str, Any]) -> dict[str, Any]:
    kinds, kept = get_type_hints(type(args)), {}
    for name, rule in rules_of(args).items():
        if name in stored and rule.resume != "once":
            with suppress(ValueError):  # another script's option of that name, whose run is refused later
                kept[name] = from_python(stored[name], kinds[name])
    return kept
