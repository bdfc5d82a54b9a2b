"""The training loop, and evaluation."""

from collections.abc import Mapping
from contextlib import closing
from typing import Any

from accelerate import Accelerator
from torch import nn

from samestep.engine.data.order import Source
from samestep.engine.distributed.backends import is_sharded, unwrap
from samestep.engine.evaluation import Evaluation
from samestep.engine.run import Run
from samestep.engine.settings import settle
from samestep.engine.step import take_step
from samestep.utils.logger import Logger


def do_train(
    args: Any,
    model: nn.Module,
    accelerator: Accelerator,
    optimizer: Any,
    dataloaders: Mapping[str, Any],
    best_val_metrics: dict[str, float] | None,
    logger: Logger,
) -> dict[str, float]:
    """Train, or continue the run that the logger's folder holds, and return the best model's validation metrics.

    `dataloaders` is `{"train": loader, "test": [loader, ...]}`; the second are for validation. The model, optimizer
    and loaders may be prepared or not. `best_val_metrics` holds any score to beat, and is updated in place.
    """
    best = {} if best_val_metrics is None else best_val_metrics
    run = Run(args, model, accelerator, optimizer, dataloaders, logger)
    with run.opened(best), closing(run.windows()) as windows:
        run.evaluate_if_due()  # one that a stop cut short
        for window in windows:
            outcome = take_step(run.backend, window, run.args.clip_gradient, run.votes(window))
            run.record(window, outcome)
            if outcome.votes["stop"]:
                run.stop()
            run.evaluate_if_due()
            if run.save_is_due(outcome):
                run.save()
        best.update(run.finish())
    return best


def do_eval(
    args: Any, model: nn.Module, accelerator: Accelerator, dataloader: Any, logger: Logger, split: str = "val"
) -> dict[str, float]:
    """The model's metrics over the loader's examples, each counted once. Equal on all processes."""
    source = Source(dataloader)
    module = unwrap(accelerator, model)
    if not is_sharded(module):
        module.to(accelerator.device)
    return Evaluation(settle(args, source, accelerator, logger), source, accelerator, logger, split).run(module)
