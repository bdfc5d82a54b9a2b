"""FSDP2: parameters, gradients and optimizer state are sharded, from the first weight that is read to the export."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from accelerate import Accelerator, DistributedType
from accelerate.utils import AutocastKwargs
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from samestep.engine import internals
from samestep.engine.devices import free_memory, memory_meter
from samestep.engine.distributed import on_demand
from samestep.engine.distributed.backends import Backend, copy_into, is_sharded, make_contiguous, shard, unsharded
from samestep.engine.distributed.collectives import all_gather_objects, all_reduce
from samestep.engine.modules import blocks, keeping_buffers_shared, layers_with_extra_state, state_tensors
from samestep.engine.protocols import Evaluates, implements, stays_sharded
from samestep.engine.traits import set_traits, traits_of
from samestep.engine.weights.deferred import Deferred, Rows, deferred, replace_values, values_of
from samestep.engine.weights.placement import choose_precision, place

# Of a device's free memory. The rest is for autocast's copies of the weights, and for activations.
_ROOM_FOR_WEIGHTS = 0.25
_ROOM_WITHOUT_GRADIENTS = 0.6  # before training, when nothing else is there


class Fsdp(Backend):
    """A copy of the model without FSDP's hooks, and without weights of its own, serves evaluation and export."""

    skeleton: nn.Module | None = None

    def _prepare(self, model: Any) -> Any:
        self._refuse_unsharded_gradients("FSDP")
        # Autocast would keep its bf16 copy of each block's weights after FSDP has freed them.
        self.accelerator.autocast_handler = AutocastKwargs(cache_enabled=False)
        choose_precision(model, self.accelerator)
        self.skeleton = copy.deepcopy(model, {id(each): _on_meta(each) for each in model.parameters()})
        sources = {name: each.detach() for name, each in state_tensors(model).items() if isinstance(each, Deferred)}
        for parameter in model.parameters():
            if isinstance(parameter, Deferred):
                replace_values(parameter, _on_meta(parameter))
        make_contiguous(model)
        classes = {type(each).__name__ for each in blocks(model) if list(each.children())}
        internals.name_fsdp_blocks(model, sorted(classes))
        prepared = super()._prepare(model)
        if sources:
            internals.allocate_meta_tensors(model, self.accelerator.device)
            tensors = state_tensors(model)
            for name, source in sources.items():
                copy_into(tensors[name], source)
        if self.accelerator.mixed_precision == "bf16":
            _gather_in_bf16(model)
        return prepared

    def _load_deferred(self) -> None:
        """`_prepare` reads each rank's shard alone."""

    def _set_up(self) -> None:
        self._refuse_unsharded_gradients("FSDP")
        internals.forget_other_models(self.accelerator, self.model)
        # Ranks that use different parameters of a block would otherwise reduce-scatter different sizes, and abort.
        if isinstance(self.module, FSDPModule):
            self.module.set_reduce_scatter_unused_params(True)
        self._watched: set[Tensor] = set()
        self._used: set[Tensor] = set()

    def for_backward(self, loss: Tensor, micro_batches: int) -> Tensor:
        for sharded, gathered in internals.unsharded_parameters(self.module):
            if gathered.requires_grad and gathered not in self._watched:
                self._watched.add(gathered)
                gathered.register_post_accumulate_grad_hook(partial(self._note_use, sharded))
        return super().for_backward(loss, micro_batches)

    @property
    def can_begin_again(self) -> bool:
        return False

    def _note_use(self, sharded: Tensor, gathered: Tensor) -> None:
        if gathered.grad is not None:
            self._used.add(sharded)

    def reduced_parameters(self) -> list[Tensor]:
        """A parameter that no rank used has been given zeros. Optimizers tell those from no gradient."""
        parameters = [each for each in self.trainable if isinstance(each, DTensor)]
        used = torch.tensor([each in self._used for each in parameters], dtype=torch.int32)
        counts = all_reduce(self.accelerator, used.to(self.accelerator.device, non_blocking=True)).tolist()
        self._used.clear()
        for parameter, count in zip(parameters, counts, strict=True):
            parameter.grad = parameter.grad if count else None
        # Given fewer than all, `clip_grad_norm_` would unscale fp16's gradients twice, which raises.
        return list(self.model.parameters())

    @contextmanager
    def _ordinary_model(self, on_device: bool) -> Iterator[nn.Module]:
        if self.skeleton is None:  # the caller sharded the model before the engine saw it
            yield self.module
            assert isinstance(self.module, FSDPModule)
            self.module.reshard()
            return
        skeleton, device = self.skeleton, self.accelerator.device if on_device else torch.device("cpu")
        self._copy_state_to(skeleton)
        set_traits(skeleton, traits_of(self.module))
        tensors = state_tensors(self.module)
        parameters = {
            name: tensors[internals.uncompiled_name(name)].detach() for name, _ in skeleton.named_parameters()
        }
        if not on_device:
            later = {name for name, each in parameters.items() if each.numel() >= on_demand.SMALLEST}
        else:
            later = on_demand.large_in_blocks(skeleton) if _evaluates_sharded(skeleton, self.accelerator) else set()
        shards = {name: each for name, each in parameters.items() if name in later and isinstance(each, DTensor)}
        gathered = {name: unsharded(each).to(device) for name, each in parameters.items() if name not in shards}
        with (
            on_demand.with_parameters(skeleton, gathered),
            on_demand.gathering_on_demand(skeleton, shards, device, self.accelerator.device),
        ):
            yield _with_buffers_on(skeleton, device)
        set_traits(self.module, traits_of(skeleton))  # evaluation adds to them

    def _copy_state_to(self, skeleton: nn.Module) -> None:
        tensors, layers = state_tensors(self.module), layers_with_extra_state(self.module)
        for name, tensor in state_tensors(skeleton).items():
            if not isinstance(tensor, nn.Parameter):
                copy_into(tensor, tensors[name])
        for name, layer in layers_with_extra_state(skeleton).items():
            layer.set_extra_state(layers[name].get_extra_state())


@contextmanager
def ready_to_evaluate(module: nn.Module, accelerator: Accelerator) -> Iterator[None]:
    """All ranks enter. The model goes to the device; under FSDP, each rank reads only its shard of deferred blocks."""
    if is_sharded(module) or on_demand.is_on_demand():
        yield
        return
    if accelerator.distributed_type != DistributedType.FSDP or not _evaluates_sharded(module, accelerator):
        place(module, accelerator)
        yield
        return
    choose_precision(module, accelerator)
    device, large = accelerator.device, on_demand.large_in_blocks(module)
    mesh = init_device_mesh(device.type, (accelerator.num_processes,))
    later = {name: each for name, each in module.named_parameters() if name in large and isinstance(each, Deferred)}
    shards = {name: shard(each.detach(), mesh, device) for name, each in later.items()}
    rest = {name: values_of(each).to(device) for name, each in module.named_parameters() if name not in later}
    with on_demand.with_parameters(module, rest), on_demand.gathering_on_demand(module, shards, device, device):
        _with_buffers_on(module, device)
        yield


@contextmanager
def running_alone(module: nn.Module, accelerator: Accelerator) -> Iterator[None]:
    """For passes without a gradient before training, which each rank makes by itself. The model goes to the device.

    Under FSDP it may not fit there. So it goes only meanwhile, and what finds no room is read again at each use.
    """
    if accelerator.distributed_type != DistributedType.FSDP:
        place(module, accelerator)
        yield
        return
    choose_precision(module, accelerator)
    accelerator.autocast_handler = AutocastKwargs(cache_enabled=False)  # which would keep a copy of every weight
    device, large = accelerator.device, on_demand.large_in_blocks(module)
    meter = memory_meter(device)
    room = _ROOM_WITHOUT_GRADIENTS * free_memory(meter, device) if meter else 0

    def read(source: Tensor, rows: Rows = ...) -> Tensor:
        return values_of(source, rows).to(device)

    values = {}
    for name, each in module.named_parameters():
        room -= each.numel() * each.element_size()
        stays = room < 0 and name in large
        values[name] = deferred(partial(read, each), each.shape, each.dtype, device) if stays else read(each)
    with on_demand.with_parameters(module, values):
        _with_buffers_on(module, device)
        yield


def _gather_in_bf16(model: nn.Module) -> None:
    """The weights of the blocks' linear layers, which autocast would round anyway. So the step stays DDP's."""
    inside = {layer for block in blocks(model) for layer in block.modules() if type(layer) is nn.Linear}
    of_others = {each for layer in model.modules() if layer not in inside for each in layer.parameters(recurse=False)}
    layers = [each for each in inside if each.weight.dtype == torch.float32 and each.weight not in of_others]
    internals.all_gather_in_bf16(model, {layer.weight for layer in layers})
    for layer in layers:
        layer.forward = partial(_forward_with_bf16_weight, layer, layer.forward)  # type: ignore[method-assign]


def _forward_with_bf16_weight(layer: nn.Linear, forward: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
    if torch.is_autocast_enabled(inputs.device.type):
        return forward(inputs)
    return nn.functional.linear(inputs, layer.weight.to(inputs.dtype), layer.bias)


def _evaluates_sharded(module: nn.Module, accelerator: Accelerator) -> bool:
    """All ranks call this. An all-gather at each use is slow, so that is only for a model that would crowd a device.

    A user's own `evaluate` may call a collective while other ranks wait for a weight, so it gets all of them.
    """
    if not stays_sharded(module) and implements(module, Evaluates):
        return False
    meter = memory_meter(accelerator.device)
    size = sum(each.numel() * each.element_size() for each in module.parameters())
    fits = meter is not None and size <= _ROOM_FOR_WEIGHTS * free_memory(meter, accelerator.device)
    return not all(all_gather_objects(accelerator, fits))


def _with_buffers_on(module: nn.Module, device: torch.device) -> nn.Module:
    with keeping_buffers_shared(module):
        for layer in module.modules():
            for name, buffer in layer.named_buffers(recurse=False, remove_duplicate=False):
                setattr(layer, name, buffer.to(device))
    return module


def _on_meta(parameter: Tensor) -> nn.Parameter:
    return nn.Parameter(torch.empty(parameter.shape, dtype=parameter.dtype, device="meta"), parameter.requires_grad)
