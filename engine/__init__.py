"""The training loop and what it needs. Nothing here knows a task."""

from samestep.engine.data.loading import make_loader
from samestep.engine.distributed.backends import is_sharded
from samestep.engine.engine import do_eval, do_train
from samestep.engine.evaluation import Evaluation
from samestep.engine.final_test import do_test, starting_model
from samestep.engine.optim.optimizers import build_optimizer
from samestep.engine.plans import gradient_cache, weighted_mean
from samestep.engine.protocols import Window
from samestep.engine.randomness.dropout_masks import dropout_keys
from samestep.engine.run.callbacks import Event
from samestep.engine.run.start import start_run

__all__ = [
    "Evaluation",
    "Event",
    "Window",
    "build_optimizer",
    "do_eval",
    "do_test",
    "do_train",
    "dropout_keys",
    "gradient_cache",
    "is_sharded",
    "make_loader",
    "start_run",
    "starting_model",
    "weighted_mean",
]
