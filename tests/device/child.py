"""Running a test's body on the pretend device, which needs a process of its own."""

from functools import wraps
from importlib import import_module

from accelerate.state import AcceleratorState, GradientState

from tests.support import pretend_device
from tests.support.processes import Job


def on_pretend_device(test):
    """The test may take only fixtures that can be pickled, such as `tmp_path`."""

    @wraps(test)
    def in_child(**fixtures):
        Job(_enter, test.__module__, test.__name__, fixtures).finish()

    return in_child


def _enter(module, name, fixtures):
    pretend_device.install()
    getattr(import_module(module), name).__wrapped__(**fixtures)


def reset_accelerate():
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
