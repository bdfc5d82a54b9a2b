"""Building a model without its weights, and giving it them on the device once it is known which are frozen."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from accelerate import Accelerator, DistributedType
from accelerate.state import AcceleratorState, is_initialized
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from samestep.engine.modules import keeping_buffers_shared
from samestep.engine.weights.deferred import Deferred, computed, replace_values
from samestep.engine.weights.precision import downcast_frozen


@dataclass(frozen=True)
class Loading:
    """How pretrained weights are to be loaded."""

    defers: bool = False
    keeps_dtype: bool = False  # in exports


loading: ContextVar[Loading] = ContextVar("loading", default=Loading())  # noqa: B039 (it is frozen)


@contextmanager
def deferring_weights(args: Any) -> Iterator[None]:
    """Build a model in here. Under FSDP or bf16 its matrices take no memory until `do_train` or `do_eval` has it.

    Pretrained ones stay in their files. Under FSDP, new linear layers keep only the random state that draws them.
    """
    state = AcceleratorState() if is_initialized() else None
    shards = state is not None and state.distributed_type == DistributedType.FSDP
    downcasts = state is not None and state.mixed_precision == "bf16"
    defers = shards or downcasts or getattr(args, "load_in_4bit", False)
    with ExitStack() as stack:
        stack.callback(loading.reset, loading.set(Loading(defers, getattr(args, "export_dtype", None) == "source")))
        if shards:
            stack.enter_context(register_module_parameter_registration_hook(_defer_new_weight))
        yield


def _defer_new_weight(layer: nn.Module, name: str, parameter: Tensor | None) -> Any:
    """A linear layer registers an empty weight, and then initialises it."""
    is_new = type(layer) is nn.Linear and name == "weight" and not hasattr(layer, name)
    if not is_new or parameter is None or not parameter.is_cpu:
        return None
    shape, dtype = parameter.shape, parameter.dtype
    return nn.Parameter(computed(lambda: torch.zeros(shape, dtype=dtype), shape, dtype))


def choose_precision(module: nn.Module, accelerator: Accelerator) -> None:
    if accelerator.mixed_precision == "bf16":
        downcast_frozen(module)


def load_deferred(module: nn.Module, accelerator: Accelerator) -> None:
    """Read each deferred weight straight to the device, in the precision that it will have there."""
    choose_precision(module, accelerator)
    for parameter in module.parameters():
        if isinstance(parameter, Deferred):
            replace_values(parameter, parameter.read().to(accelerator.device))


def place(module: nn.Module, accelerator: Accelerator) -> nn.Module:
    """`module.to(accelerator.device)` for a model that may have deferred weights."""
    load_deferred(module, accelerator)
    align(module.to(accelerator.device))
    return module


def align(module: nn.Module) -> None:
    """Weights that are mapped from a file start at any address, and a CPU's matrix-vector product rounds by that."""
    for parameter in module.parameters():
        if type(parameter) is nn.Parameter and parameter.is_cpu and parameter.data_ptr() % 64:
            parameter.data = parameter.data.clone()


@contextmanager
def off_device(module: nn.Module, device: torch.device) -> Iterator[None]:
    """Meanwhile the model waits in host memory, so that another can take its place."""
    tensors = list(chain(module.parameters(), module.buffers()))
    if device.type == "cpu" or not tensors or any(each.device.type != device.type for each in tensors):
        yield
        return
    with keeping_buffers_shared(module):
        module.to("cpu")
    yield
    with keeping_buffers_shared(module):
        module.to(device)
