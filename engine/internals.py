"""Every private name of torch, Accelerate, transformers and DeepSpeed that samestep touches.

pyproject.toml bounds the versions that these are known in. Check this module when a bound moves.
"""

import json
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib import import_module
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState, PartialState
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy
from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from torch.utils.data._utils import signal_handling, worker

BatchNorm = _BatchNorm
DispatchMode = TorchDispatchMode
scoped_library = torch.library._scoped_library  # its kernels are removed again when the block ends
NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl
without_torch_function = torch._C.DisableTorchFunction
GAMMA, DIRICHLET = torch._standard_gamma, torch._sample_dirichlet  # what torch.distributions draws them with
lerp_all = torch._foreach_lerp_  # in a few kernels, however many tensors there are
SAFETENSORS_DTYPES: dict[str, Any] = safetensors.torch._TYPES


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    """With new containers."""
    return tree_map_only(Tensor, function, value)


# Accelerate


def prepared_models(accelerator: Accelerator) -> list[Any]:
    return list(accelerator._models)


@contextmanager
def without_own_autocast(module: nn.Module) -> Iterator[None]:
    """`prepare` wraps a model's forward in autocast, which no context around the call can turn off."""
    attributes = vars(module)
    wrapped = attributes.get("forward") if "_original_forward" in attributes else None
    if wrapped is not None:
        attributes["forward"] = attributes["_original_forward"]
    try:
        yield
    finally:
        if wrapped is not None:
            attributes["forward"] = wrapped


@contextmanager
def fresh_accelerate_state() -> Iterator[None]:
    """Accelerate keeps its settings once for the process, and refuses a second Accelerator with other ones."""
    shared = [kind._shared_state for kind in (PartialState, AcceleratorState, GradientState)]
    before = [dict(each) for each in shared]
    for each in shared:
        each.clear()
    try:
        yield
    finally:
        for each, values in zip(shared, before, strict=True):
            each.clear()
            each.update(values)


def forget_other_models(accelerator: Accelerator, model: nn.Module) -> None:
    """Under FSDP, `clip_grad_norm_` compares its list with each model's by `==`, which raises for another model."""
    accelerator._models[:] = [each for each in accelerator._models if uncompiled(each) is uncompiled(model)]


def prepared_optimizers(accelerator: Accelerator) -> list[Any]:
    return list(accelerator._optimizers)


def registered_objects(accelerator: Accelerator) -> list[Any]:
    return list(accelerator._custom_objects)


def load_state_hooks(accelerator: Accelerator) -> list[Callable[[list[nn.Module], str], None]]:
    return list(accelerator._load_model_state_pre_hook.values())


@contextmanager
def accumulation_steps(accelerator: Accelerator, steps: int) -> Iterator[None]:
    """Tell `accumulate` the window's length, which it would guess from a loader's end. The caller's setting returns."""
    state = accelerator.gradient_state
    before = state.plugin_kwargs, accelerator.step, state.sync_gradients
    state.plugin_kwargs = state.plugin_kwargs | {"num_steps": steps, "sync_with_dataloader": False}
    if accelerator.is_fsdp2:  # or the gradients would stay unsharded until the window's last micro-batch
        state.plugin_kwargs["sync_each_batch"] = True
    accelerator.step = 0
    try:
        yield
    finally:
        state.plugin_kwargs, accelerator.step, state.sync_gradients = before


@contextmanager
def nothing_prepared(accelerator: Accelerator) -> Iterator[None]:
    """Left alone, `save_state` writes frozen weights, and pickled shards that are tied to one layout."""
    hidden = {name: getattr(accelerator, name) for name in ("_models", "_optimizers", "_schedulers", "_dataloaders")}
    naming = accelerator.project_configuration.automatic_checkpoint_naming
    vars(accelerator).update({name: [] for name in hidden})
    accelerator.project_configuration.automatic_checkpoint_naming = False
    try:
        yield
    finally:
        vars(accelerator).update(hidden)
        accelerator.project_configuration.automatic_checkpoint_naming = naming


# torch


def persistent_buffers(layer: nn.Module) -> dict[str, Tensor]:
    buffers = layer.named_buffers(recurse=False)
    return {name: buffer for name, buffer in buffers if name not in layer._non_persistent_buffers_set}


def uncompiled_name(name: str) -> str:
    return name.replace("_orig_mod.", "")


def uncompiled(model: Any) -> Any:
    return getattr(model, "_orig_mod", model)


def is_compiled(module: nn.Module) -> bool:
    return module._compiled_call_impl is not None


def allow_recompilations(count: int) -> None:
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, count)


def keep_out_of_cuda_graphs(operator: str) -> None:
    """Inductor overlooks the tag `cudagraph_unsafe` on an operator that has an effect, and would record it."""
    named = import_module("torch._inductor.config").custom_should_partition_ops
    if operator not in named:
        named.append(operator)


def is_traced(tensor: Tensor) -> bool:
    """Whether it has no values, as when the compiler traces its own patterns in the middle of a forward pass."""
    return bool(torch._subclasses.fake_tensor.is_fake(tensor))


def clones(tensors: list[Tensor]) -> list[Tensor]:
    """On a GPU, in one kernel for each dtype."""
    copies = [torch.empty_like(each) for each in tensors]
    for dtype in {each.dtype for each in tensors}:
        targets, sources = ([each for each in group if each.dtype == dtype] for group in (copies, tensors))
        torch._foreach_copy_(targets, sources)
    return copies


def has_scheduler(optimizer: torch.optim.Optimizer) -> bool:
    """Building one of torch's schedulers wraps the optimizer's `step`."""
    return hasattr(optimizer.step, "_wrapped_by_lr_sched")


def cpu_has_bf16() -> bool:
    return torch.cpu._is_avx512_bf16_supported()


def onednn_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`functional.linear` on a CPU, by the operator that torch's compiler uses there. It has no gradient."""
    outputs: Tensor = torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
    return outputs


def shared_bytes(size: int) -> Tensor:
    """Made in shared memory, as `default_collate` does. `share_memory_` would copy what is there."""
    return torch.empty(0, dtype=torch.uint8).set_(torch.UntypedStorage._new_shared(size))


@contextmanager
def as_main_process() -> Iterator[None]:
    """`get_worker_info` gives None in this block."""
    info, worker._worker_info = worker._worker_info, None
    try:
        yield
    finally:
        worker._worker_info = info


def start_workers(loader: Any) -> tuple[Any, list[BaseProcess]]:
    """The loader's iterator and its workers. torch would report a worker's death by raising anywhere."""
    handling: Any = signal_handling
    watch, handling._set_worker_pids = handling._set_worker_pids, lambda *_: None
    try:
        iterator = iter(loader)
    finally:
        handling._set_worker_pids = watch
    iterator._worker_pids_set = False
    if pinning := getattr(iterator, "_pin_memory_thread", None):
        pinning._invoke_excepthook = lambda thread: None  # It ends at a dead worker's half-written message.
    return iterator, list(iterator._workers)


def shut_down_workers(iterator: Any) -> None:
    iterator._shutdown_workers()


def kill_workers(iterator: Any) -> None:
    """torch's own shutdown waits for a worker that is stuck, and for locks that a dead one held."""
    iterator._shutdown = True
    for each in iterator._workers:
        each.kill()
    for each in iterator._workers:
        each.join(5)
    for queue in iterator._index_queues:
        queue.cancel_join_thread()
        queue.close()
    if hasattr(iterator, "_pin_memory_thread"):
        iterator._pin_memory_thread_done_event.set()
    iterator._worker_result_queue._writer.close()


def written_tensors(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Tensor]:
    """The arguments that an operator changes in place."""
    declared = operator._schema.arguments
    given = dict(zip((each.name for each in declared), args, strict=False)) | dict(kwargs)
    written = [given.get(each.name) for each in declared if each.alias_info and each.alias_info.is_write]
    flat = [each for value in written for each in (value if isinstance(value, list) else [value])]
    return [each for each in flat if isinstance(each, Tensor)]


def tensor_without_storage(kind: type[Tensor], layout: Tensor, device: torch.device) -> Any:
    return Tensor._make_wrapper_subclass(kind, layout.shape, layout.stride(), dtype=layout.dtype, device=device)


def returns_one_tensor(operator: Any) -> bool:
    return [str(each.type) for each in operator._schema.returns] == ["Tensor"]


def map_arguments(kind: type, function: Callable[[Any], Any], arguments: Any) -> Any:
    return tree_map_only(kind, function, arguments)


def allocate_meta_tensors(module: nn.Module, device: torch.device) -> None:
    """`to_empty` would also empty the tensors that have values."""
    module._apply(lambda each: torch.empty_like(each, device=device) if each.is_meta else each)


def first_rows_of_shards(file: Path) -> dict[str, int]:
    """Where each tensor in a file of `torch.distributed.checkpoint` lies in the unsharded one."""
    with safetensors.safe_open(file, "pt") as opened:
        places = json.loads(opened.metadata()["DCP_SHARDING_INFO"])
    return {name: place["saved_offsets"][0] for name, place in places.items()}


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def process_groups() -> list[Any]:
    """The default one, and those that FSDP and DeepSpeed make."""
    return list(torch.distributed.distributed_c10d._world.pg_map)


def ignore_in_ddp(module: nn.Module, names: list[str]) -> None:
    ignored = [*getattr(module, "_ddp_params_and_buffers_to_ignore", ()), *names]
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(module, ignored)


def _fsdp_parameters(module: nn.Module) -> Iterator[Any]:
    states = [each._get_fsdp_state() for each in module.modules() if isinstance(each, FSDPModule)]
    return (each for state in states for group in state._fsdp_param_groups for each in group.fsdp_params)


def unsharded_parameters(module: nn.Module) -> Iterator[tuple[Tensor, Tensor]]:
    """Each sharded parameter that FSDP has all-gathered so far, and the one that autograd sees in its place."""
    gathered = (each for each in _fsdp_parameters(module) if hasattr(each, "_unsharded_param"))
    return ((each.sharded_param, each._unsharded_param) for each in gathered)


class _GatheredInBf16(FSDPParam):
    """A block's gradients are reduce-scattered together, so these go back to the float32 of the others."""

    def init_dtype_attrs(self, mp_policy: MixedPrecisionPolicy) -> None:
        super().init_dtype_attrs(MixedPrecisionPolicy(param_dtype=torch.bfloat16))

    def _get_grad_inner_tensor(self, grad: Tensor) -> Tensor:
        return super()._get_grad_inner_tensor(grad).float()


def all_gather_in_bf16(module: nn.Module, parameters: Collection[Tensor]) -> None:
    """FSDP's public policy is for all parameters of a block. Call this before the first forward pass."""
    for each in _fsdp_parameters(module):
        if each.sharded_param in parameters:
            each.__class__ = _GatheredInBf16


def communication_hooks(ddp: DistributedDataParallel) -> list[tuple[Any, Any]]:
    """Each hook, and its state."""
    return list(ddp._comm_hooks)


# transformers


def name_fsdp_blocks(model: Any, classes: list[str]) -> None:
    """Accelerate looks for the layers to wrap on the outermost module alone."""
    model._no_split_modules = getattr(model, "_no_split_modules", None) or classes


@contextmanager
def reading_weights_with(read: Callable[[str], Mapping[str, Tensor]]) -> Iterator[None]:
    """Meanwhile `from_pretrained` gets each safetensors file's tensors from `read`, and renames and ties them."""
    from transformers import modeling_utils

    class Opened:
        def __init__(self, path: str, **settings: Any) -> None:
            tensors = read(path)
            self.keys, self.get_slice = tensors.keys, tensors.__getitem__

        def __exit__(self, *error: object) -> None:
            pass

    original, modeling_utils.safe_open = modeling_utils.safe_open, Opened
    try:
        yield
    finally:
        modeling_utils.safe_open = original


def under_saved_names(model: Any, state: dict[str, Tensor]) -> dict[str, Tensor]:
    """As `save_pretrained` would write them: `from_pretrained` has renamed the weights of some models."""
    from transformers.core_model_loading import revert_weight_conversion

    return dict(revert_weight_conversion(model, state))


def attention_of(config: Any) -> str:
    return str(config._attn_implementation)


def set_attention(config: Any, name: str) -> None:
    config._attn_implementation = name


def stop_requiring_input_gradients(model: Any) -> None:
    if getattr(model, "_require_grads_hooks", None):
        model.disable_input_require_grads()


# DeepSpeed


def disable_shared_memory_op(deepspeed: Any) -> None:
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False


def zero_slices(parameter: Any) -> list[slice] | None:
    """The part of the parameter that this process owns, and where it lies in the flat vector."""
    mapping = parameter._hp_mapping
    if mapping is None:
        return None
    return [slice(at.start, at.start + at.numel) for at in (mapping.lp_fragment_address, mapping.hp_fragment_address)]
