"""One process, or DDP: every process holds the unsharded model. FSDP2 and DeepSpeed change what they must of this.

Each backend gives and takes tensors by name, in their unsharded shape, so any checkpoint resumes on any of them.
"""

import math
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from accelerate import Accelerator
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

from samestep.engine import internals
from samestep.engine.distributed.collectives import all_reduce, gather_rows
from samestep.engine.modules import changing_tensors, keeping_buffers_shared, state_tensors
from samestep.engine.optim.ema import Average
from samestep.engine.optim.optimizers import Optimizers, local_bytes, unwrap_optimizer
from samestep.engine.protocols import PlansWindow, Window, implements, stays_sharded
from samestep.engine.weights.deferred import values_of
from samestep.engine.weights.placement import load_deferred
from samestep.engine.weights.precision import upcast
from samestep.utils.errors import UserError


def is_sharded(module: nn.Module) -> bool:
    """Under FSDP each layer's forward is a collective, so every process must call it equally often."""
    # From a forward pass to its backward pass, the outermost module's own parameters are gathered, and so are plain.
    return isinstance(module, FSDPModule) or any(isinstance(each, DTensor) for each in module.parameters())


def unsharded(tensor: Any) -> Any:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def is_sharded_by_rows(tensor: DTensor) -> bool:
    """As FSDP shards a parameter. Under HSDP the mesh's earlier dimensions replicate it."""
    *outer, inner = tensor.placements
    return inner == Shard(0) and all(each.is_replicate() for each in outer)


def shard(value: Tensor, mesh: DeviceMesh, device: torch.device) -> DTensor:
    """This rank's rows of `value`. Of a deferred tensor, no others are read."""
    count, rank = -(-len(value) // mesh.size(-1)), mesh.get_local_rank(mesh.ndim - 1)
    rows = values_of(value, slice(rank * count, (rank + 1) * count))
    local = rows.to(device, memory_format=torch.contiguous_format, copy=True)
    placements = [*[Replicate()] * (mesh.ndim - 1), Shard(0)]
    stride = torch.empty(value.shape, device="meta").stride()
    return DTensor.from_local(local, mesh, placements, shape=value.shape, stride=stride)


def like(tensor: Tensor, value: Tensor) -> Tensor:
    """`value` with `tensor`'s device, shards and memory layout, as a fused optimizer needs its state."""
    if not isinstance(tensor, DTensor):
        return torch.empty_like(tensor, dtype=value.dtype).copy_(value)
    if isinstance(value, DTensor):
        return value
    if is_sharded_by_rows(tensor):
        return shard(value, tensor.device_mesh, tensor.device)
    on_device = values_of(value).to(tensor.device)
    return distribute_tensor(on_device, tensor.device_mesh, tensor.placements, src_data_rank=None)


@torch.no_grad()
def copy_into(tensor: Tensor, value: Tensor) -> None:
    if isinstance(tensor, DTensor):
        tensor.copy_(like(tensor, value))
    elif tensor.layout == torch.strided and 0 in tensor.stride():  # expanded, so its elements share memory
        first = tuple(slice(None if stride else 1) for stride in tensor.stride())
        tensor[first].copy_(value[first])
    else:
        tensor.copy_(value)


def unwrap(accelerator: Accelerator, model: nn.Module) -> nn.Module:
    module: nn.Module = accelerator.unwrap_model(model, keep_torch_compile=False)
    return module


class Backend:
    def __init__(self, accelerator: Accelerator, model: Any, optimizers: Optimizers) -> None:
        self.accelerator, self.optimizers = accelerator, optimizers
        self.module = unwrap(accelerator, model)
        self._load_deferred()
        self.average = Average(self.module)
        inside = set(self.module.parameters())
        # Parameters that an optimizer trains and the model does not hold, such as a loss's own.
        self.outside = [each for each in optimizers.parameters() if each not in inside]
        embeddings = [each for each in self.module.modules() if isinstance(each, nn.Embedding | nn.EmbeddingBag)]
        self.sparse: list[Tensor] = [each.weight for each in embeddings if each.sparse]
        prepared = [each for each in internals.prepared_models(accelerator) if unwrap(accelerator, each) is self.module]
        self.model: Any = (prepared[-1] if model is self.module else model) if prepared else self._prepare(model)
        known = [unwrap_optimizer(each) for each in internals.prepared_optimizers(accelerator)]
        for optimizer in optimizers.all if prepared else ():
            if optimizer not in known:
                accelerator.prepare(optimizer)
        # Listed once, because a walk over a large model takes milliseconds that a GPU would wait for.
        self.batch_norms = nn.ModuleList(
            each for each in self.module.modules() if isinstance(each, internals.BatchNorm)
        )
        self._parameters = list(self.module.parameters())
        self._requires_grad = [each.requires_grad for each in self._parameters]
        self._set_up()

    @property
    def trainable(self) -> list[Tensor]:
        return [each for each in (*self._parameters, *self.outside) if each.requires_grad]

    @property
    def gradient_bytes(self) -> int:
        """On this rank."""
        return sum(map(local_bytes, self.trainable))

    def state_bytes(self, averages: bool) -> int:
        """What training will add on this rank beside the gradients: the optimizer's state, and any EMA."""
        return self.optimizers.state_bytes() + averages * sum(map(local_bytes, self.trainable))

    def _load_deferred(self) -> None:
        load_deferred(self.module, self.accelerator)

    def _prepare(self, model: Any) -> Any:
        with keeping_buffers_shared(self.module):
            return self.accelerator.prepare(model, *self.optimizers.all)[0]

    def _set_up(self) -> None:
        if self.accelerator.num_processes == 1:
            return
        for parameter in (*self.outside, *self.sparse):
            dist.broadcast(parameter.data, src=0)
        ddp = internals.uncompiled(self.model)
        if isinstance(ddp, DistributedDataParallel) and (self.sparse or not ddp.find_unused_parameters):
            self._wrap_again()

    def _wrap_again(self) -> None:
        """Looking for unused parameters also keeps DDP from reordering its buckets after the first step, which would
        change the order of the sums, and so the bits, of a resumed run. The user's other settings stay."""
        old = internals.uncompiled(self.model)
        if not isinstance(old, DistributedDataParallel):
            return
        sparse = set(self.sparse)
        internals.ignore_in_ddp(old.module, [name for name, each in old.module.named_parameters() if each in sparse])
        if not any(each.requires_grad and each not in sparse for each in self._parameters):
            return
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            new = DistributedDataParallel(
                old.module,
                device_ids=old.device_ids,
                process_group=old.process_group,
                bucket_cap_mb=old.bucket_bytes_cap / 2**20,
                gradient_as_bucket_view=old.gradient_as_bucket_view,
                broadcast_buffers=old.broadcast_buffers,
                find_unused_parameters=True,
            )
        for hook, state in internals.communication_hooks(old):
            new.register_comm_hook(state, hook)
        self.model = new if self.model is old else torch.compile(new)

    def begin_step(self, clip: float) -> None:
        """DDP reduces only what required a gradient when it was made, and a model may freeze or unfreeze layers."""
        self._has_reduced = False
        requires_grad = [each.requires_grad for each in self._parameters]
        if requires_grad != self._requires_grad:
            self._requires_grad = requires_grad
            upcast(self.module, changing_tensors(self.module))
            self._wrap_again()

    def begin_window(self, window: Window, closures: int) -> int:
        """Returns the number of micro-batches that Accelerate is to accumulate."""
        self._totals: dict[str, Tensor] = {}
        return closures

    @property
    def can_begin_again(self) -> bool:
        """Whether this rank could run the step's micro-batches anew, in other sizes, without the others noticing."""
        if self.accelerator.num_processes == 1:
            return True
        # Such a model promises that its forward pass has no collective.
        runs_alone = stays_sharded(self.module) and not implements(self.module, PlansWindow)
        ddp = internals.uncompiled(self.model)
        return runs_alone and not getattr(ddp, "broadcast_buffers", True) and not self._has_reduced

    def add_micro_batch(self, losses: Mapping[str, Tensor]) -> None:
        """After its backward pass."""
        self._totals |= {name: self._totals.get(name, 0) + loss.detach() for name, loss in losses.items()}

    def end_window(self) -> dict[str, Tensor]:
        """This process's part of the global batch's losses."""
        return self._totals

    def for_backward(self, loss: Tensor, micro_batches: int) -> Tensor:
        """Undoes the averaging over micro-batches and processes. A non-finite loss spoils the gradient on purpose,
        so that the reduced norm tells every process to skip the step."""
        if not loss.requires_grad:
            raise UserError("The model's loss has no gradient. Compute it from the parameters, even where it is 0.")
        self._has_reduced = self.accelerator.num_processes > 1 and self.accelerator.sync_gradients
        return loss * torch.where(loss.isfinite(), self._averaged_over(micro_batches), math.nan)

    def _averaged_over(self, micro_batches: int) -> float:
        return float(micro_batches * self.accelerator.num_processes)

    def reduced_parameters(self) -> list[Tensor]:
        """What `clip_grad_norm_` takes, after an all-reduce of the gradients that DDP does not see."""
        if self.accelerator.num_processes > 1 and (self.outside or self.sparse):
            self._reduce([*self.outside, *self.sparse])
        return [self._clippable(each) for each in self.trainable if each.grad is not None]

    def _clippable(self, parameter: Any) -> Any:
        if not parameter.grad.is_sparse:
            return parameter
        if not self.optimizers.takes_sparse_gradient(parameter):
            parameter.grad = parameter.grad.to_dense()
            return parameter
        # torch cannot take a sparse gradient's norm, so its values stand in for it.
        parameter.grad = parameter.grad.coalesce()
        stand_in = torch.empty_like(parameter.grad.values())
        stand_in.grad = parameter.grad.values()
        return stand_in

    def _reduce(self, parameters: list[Tensor]) -> None:
        accelerator = self.accelerator
        kinds = [[each.grad is not None, each.grad is not None and not each.grad.is_sparse] for each in parameters]
        counts = all_reduce(accelerator, torch.tensor(kinds, dtype=torch.int32, device=accelerator.device)).tolist()
        for parameter, (used, dense) in zip(parameters, counts, strict=True):
            gradient = parameter.grad
            if dense:
                gradient = torch.zeros_like(parameter) if gradient is None else gradient.to_dense()
                parameter.grad = all_reduce(accelerator, gradient) / accelerator.num_processes
            elif used:
                gradient = (parameter.detach()[:0].to_sparse(1) if gradient is None else gradient).coalesce()
                rows, _ = gather_rows(accelerator, {"indices": gradient.indices().T, "values": gradient.values()})
                values = rows["values"] / accelerator.num_processes
                indices = rows["indices"].T
                parameter.grad = torch.sparse_coo_tensor(indices, values, parameter.shape, check_invariants=False)

    def checked_norm(self, norm: Any) -> Tensor:
        """What `clip_grad_norm_` returned, and NaN if the step must be skipped."""
        return torch.as_tensor(norm)

    def optimizer_step(self) -> None:
        self.optimizers.step(self.accelerator.scaler)

    def zero_grad(self) -> None:
        """Of every parameter: one that no optimizer holds would otherwise accumulate for ever, and inflate the norm."""
        for parameter in (*self._parameters, *self.outside):
            parameter.grad = None

    def share_buffers(self) -> None:
        """Each process has seen other examples. Evaluate and save with the main one's statistics."""
        for tensor in state_tensors(self.module).values() if self.accelerator.num_processes > 1 else ():
            if not isinstance(tensor, nn.Parameter) and tensor.layout == torch.strided and tensor.numel():
                shared = tensor.detach().clone(memory_format=torch.contiguous_format)
                dist.broadcast(shared.view(-1).view(torch.uint8), src=0)
                copy_into(tensor, shared)

    def gather_weights(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """For a checkpoint. FSDP's stay sharded."""
        return {name: tensor.detach() for name, tensor in tensors.items()}

    def load_weights(self, weights: Mapping[str, Tensor]) -> None:
        upcast(self.module, weights)
        tensors = state_tensors(self.module)
        for name, value in weights.items():
            copy_into(tensors[name], value)

    def load_average(self, weights: Mapping[str, Tensor]) -> None:
        tensors = state_tensors(self.module)
        self.average.tensors = {name: like(tensors[name], value) for name, value in weights.items()}

    def stateful_optimizers(self) -> list[Any]:
        """Objects with `param_groups`, `state_dict` and `load_state_dict`, over the model's own parameters."""
        return self.optimizers.all

    @contextmanager
    def unsharded_model(self, on_device: bool) -> Iterator[nn.Module]:
        """An ordinary model with the weights to evaluate or export. All processes must enter together."""
        self.share_buffers()
        self.optimizers.train(False)
        try:
            with self.average.in_model():
                if self.average.tensors:
                    self.share_buffers()
                with self._ordinary_model(on_device) as module:
                    yield module
        finally:
            self.optimizers.train()

    @contextmanager
    def _ordinary_model(self, on_device: bool) -> Iterator[nn.Module]:
        yield self.module

    def _refuse_unsharded_gradients(self, name: str) -> None:
        if self.outside or self.sparse:
            what = "a parameter that is not in the model" if self.outside else "an embedding with sparse=True"
            raise UserError(f"{name} cannot train {what}. Make it an ordinary parameter of the model, or use DDP.")


def make_contiguous(module: nn.Module) -> None:
    """Neither FSDP nor DeepSpeed can shard channels-last weights."""
    for parameter in module.parameters():
        if not parameter.is_meta:
            parameter.data = parameter.data.clone(memory_format=torch.contiguous_format)


def mirrors(parameter: Tensor, key: str, value: Any) -> bool:
    """Whether this piece of optimizer state has one entry for each of the parameter's."""
    is_dense = isinstance(value, Tensor) and value.layout == torch.strided
    return key != "step" and is_dense and value.shape == parameter.shape
