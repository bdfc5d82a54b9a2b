"""A pretend accelerator, `pretend:0`, on torch's PrivateUse1 key. It needs no compiler and no GPU.

Its tensors are plain tensors whose storage points at host memory, and its kernels are the CPU's. Like CUDA it refuses
mixed devices and `.numpy()`, has its own generator, autocasts by CUDA's lists and runs out of memory. It counts host
synchronisations, kernel launches, bytes, and the attention kernel that CUDA would pick.
`install()` cannot be undone, so call it in a process of its own.
"""

import re
import sys
import traceback
import weakref
from collections import Counter
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from types import ModuleType

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet

NAME = "pretend"
aten = torch.ops.aten

_CPU = DispatchKeySet(DispatchKey.CPU)
_INDEXING = ("index", "index_put", "index_put_", "_index_put_impl_")
_SYNCHRONISING = ("_local_scalar_dense", "nonzero", "masked_select", "equal", "_unique2", "unique_dim", "bincount")
_SYNCHRONISING += ("repeat_interleave", "unique_consecutive")
_PRODUCTS = ("mm", "bmm", "addmm", "addmm_", "baddbmm", "baddbmm_")
_UNREPEATABLE = (
    *("_adaptive_avg_pool2d_backward", "upsample_bicubic2d_backward", "_upsample_bicubic2d_aa_backward"),
    *("grid_sampler_2d_backward", "reflection_pad1d_backward", "reflection_pad2d_backward", "nll_loss2d_forward"),
)


@dataclass
class Rules:
    """Which real device it imitates."""

    float64: bool = True  # Apple's MPS has none
    tf32: bool = False  # as on Ampere or later, where torch's setting allows it
    ampere: bool = True  # it has bf16 and FlashAttention
    capacity: int = 2**30  # bytes
    name: str = "Pretend device"
    product: str = "/samestep/"  # a synchronisation is put down to the innermost caller whose path has this


@dataclass
class Memory:
    now: int = 0
    peak: int = 0

    def take(self, size):
        if self.now + size > rules.capacity:
            raise torch.OutOfMemoryError(f"Pretend device out of memory. Tried to allocate {size} bytes.")
        self.now += size
        self.peak = max(self.peak, self.now)

    def give_back(self, size):
        self.now -= size

    def reset_peak(self):
        self.peak = self.now


rules, memory = Rules(), Memory()
waits, launches = Counter(), Counter()  # by operator and caller, and by operator
attention_kernels = Counter()  # forward calls, by kind
generator = torch.Generator()
_libraries = []  # their kernels last as long as they do


# Tensors


def _is_ours(value):
    return isinstance(value, Tensor) and not (value.is_cpu or value.is_meta)


def is_on_device(values):
    """Whether any tensor among these nested values is."""
    return any(map(_is_ours, _tensors_in(values)))


def to_device(host, tensor=None):
    """A device tensor on `host`'s own memory: a new one, or else `tensor`."""
    if host.dtype == torch.float64 and not (rules.float64 or _is_in_grad_scaler()):
        raise TypeError("Cannot convert a MPS Tensor to float64 dtype as the MPS framework doesn't support float64.")
    held = host.untyped_storage()
    memory.take(held.nbytes())
    storage = torch._C._construct_storage_from_data_pointer(held.data_ptr(), torch.device(NAME, 0), held.nbytes())
    storage.host = held
    weakref.finalize(storage, memory.give_back, held.nbytes()).atexit = False
    tensor = torch._C._acc.create_empty_tensor((0,), host.dtype) if tensor is None else tensor
    aten.set_.source_Storage_storage_offset.redispatch(_CPU, tensor, storage, host.storage_offset(), *_layout(host))
    return tensor


def _is_in_grad_scaler():
    """It knows MPS by its name, and there does without float64."""
    return any(frame.f_code.co_filename.endswith("grad_scaler.py") for frame, _ in traceback.walk_stack(None))


def to_host(value):
    if isinstance(value, torch.device) and value.type == NAME:
        return torch.device("cpu")
    if not _is_ours(value):
        return value
    held = getattr(value.untyped_storage(), "host", None) or torch.UntypedStorage(0)
    return torch.empty(0, dtype=value.dtype, device="cpu").set_(held, value.storage_offset(), *_layout(value))


def _layout(tensor):
    return tensor.shape, tensor.stride()


def _map(function, value):
    """Over an operator's arguments or results. torch's `tree_map` would take most of a test's time."""
    if type(value) in (list, tuple):
        return type(value)([_map(function, each) for each in value])
    if type(value) is dict:
        return {name: _map(function, each) for name, each in value.items()}
    return function(value)


def _tensors_in(value):
    leaves = []
    _map(leaves.append, value)
    return [each for each in leaves if isinstance(each, Tensor)]


# Kernels


def _kernel(op, *args, **kwargs):
    name, tensors = op._opname, _tensors_in((args, kwargs))
    indices = _tensors_in(args[1]) if name in _INDEXING else []
    _check_devices(op, args, tensors, indices)
    if name.startswith("_fused_adam"):
        _check_layouts(args)
    if name in _UNREPEATABLE and torch.are_deterministic_algorithms_enabled():
        raise RuntimeError(f"{name}_cuda does not have a deterministic implementation")
    if name in _SYNCHRONISING or any(each.dtype == torch.bool or not _is_ours(each) for each in indices):
        waits[f"{name} {_caller()}"] += 1
    launches[name] += not name.startswith("empty")

    twins = {id(each): to_host(each) for each in tensors}
    host_args, host_kwargs = _map(lambda each: twins[id(each)] if id(each) in twins else to_host(each), (args, kwargs))
    result = _run_on_host(op, host_args, host_kwargs)
    for each in filter(_is_ours, tensors):
        twin = twins[id(each)]
        if (twin.data_ptr(), _layout(twin)) != (each.data_ptr(), _layout(each)):  # the operator has resized it
            to_device(twin, each)
    given = {id(twins[id(each)]): each for each in tensors}

    def bring_back(value):
        if id(value) in given:
            return given[id(value)]
        return to_device(value) if isinstance(value, Tensor) else value

    return _map(bring_back, result)


def _check_devices(op, args, tensors, indices):
    """CUDA takes only indices, and scalars that it does not write to, from the host."""
    for each in tensors:
        if _is_ours(each) or any(each is index for index in indices):
            continue
        if each.ndim or (op._opname.endswith("_") and each is args[0]):
            raise RuntimeError(f"Expected all tensors to be on the same device, but {op} got {NAME} and {each.device}")


def _check_layouts(args):
    def kind(tensor):
        return tensor.dtype, tuple(stride for size, stride in zip(*_layout(tensor), strict=True) if size > 1)

    if any(len(set(map(kind, group))) > 1 for group in zip(*args[:4], strict=True)):
        raise RuntimeError("params, grads, exp_avgs, and exp_avg_sqs must have same dtype, device, and layout")


def _run_on_host(op, args, kwargs):
    if rules.tf32 and op._opname in _PRODUCTS and torch.get_float32_matmul_precision() != "highest":
        args = (*args[:-2], *map(_rounded_to_tf32, args[-2:]))
    is_random, tensor_places = _traits(op)
    if is_random and kwargs.get("generator") is not None:
        raise RuntimeError(f"Expected a '{NAME}' device type for generator but found 'cpu'")
    # The dispatcher hands over a wrapped number as a Python one, which only the operator's Scalar overload takes.
    has_number = any(isinstance(args[place], int | float) for place in tensor_places if place < len(args))
    with _own_generator() if is_random else nullcontext():
        return (op.overloadpacket if has_number else op)(*args, **kwargs)


@cache
def _traits(op):
    tensor_places = [place for place, each in enumerate(op._schema.arguments) if str(each.type) == "Tensor"]
    return torch.Tag.nondeterministic_seeded in op.tags, tensor_places


def _rounded_to_tf32(tensor):
    if tensor.dtype != torch.float32:
        return tensor
    return ((tensor.view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)  # keeps 10 of 23 bits


@contextmanager
def _own_generator():
    of_host = torch.get_rng_state()
    torch.set_rng_state(generator.get_state())
    yield
    generator.set_state(torch.get_rng_state())
    torch.set_rng_state(of_host)


def _copy(source, target, non_blocking=False):
    if _is_ours(target) != _is_ours(source) and not (non_blocking and _is_ours(target)):
        waits[f"{'to device' if _is_ours(target) else 'to host'} {_caller()}"] += 1
    to_host(target).copy_(to_host(source))
    return target


def _set_storage(tensor, storage):
    return to_device(torch.empty(0, dtype=tensor.dtype).set_(storage.host), tensor)


def _caller():
    frame, library = sys._getframe(1), ""
    while frame and rules.product not in frame.f_code.co_filename:
        if not library and re.search("/(transformers|accelerate|peft)/", frame.f_code.co_filename):
            library = f" ({Path(frame.f_code.co_filename).name}:{frame.f_lineno})"
        frame = frame.f_back
    if frame is None:
        return "?"
    return f"{'/'.join(Path(frame.f_code.co_filename).parts[-2:])}:{frame.f_lineno}{library}"


# Attention


def _attention_kernel(query, key, mask, dropout_p):
    """torch's choice on an H100, or without `rules.ampere` on a V100."""
    is_half = rules.ampere and query.dtype in (torch.float16, torch.bfloat16)
    # CUDA's fused kernels have the last three. The CPU's, which stands in for them, does not.
    if query.dtype == torch.float64 or query.ndim != 4 or dropout_p or (mask is not None and mask.requires_grad):
        return "math"
    if is_half and torch.backends.cuda.cudnn_sdp_enabled() and not torch.are_deterministic_algorithms_enabled():
        return "cudnn"
    if is_half and mask is None:
        return "flash"
    return "efficient" if query.shape[:2] == key.shape[:2] else "math"


def _attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None, enable_gqa=False):
    kind = _attention_kernel(query, key, attn_mask, dropout_p)
    attention_kernels[kind] += 1
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = to_device(torch.where(to_host(attn_mask), 0.0, -torch.inf).to(query.dtype))
    if kind == "math":
        settings = {"scale": scale, "enable_gqa": enable_gqa}
        return aten._scaled_dot_product_attention_math(query, key, value, attn_mask, dropout_p, is_causal, **settings)[
            0
        ]
    settings = {"attn_mask": attn_mask, "scale": scale}
    return aten._scaled_dot_product_flash_attention_for_cpu(query, key, value, 0.0, is_causal, **settings)[0]


def _varlen_on_host(query, key, value, bounds, longest, is_causal, scale):
    """Refuses what FlashAttention does. Yields each sequence's float32 inputs, and its attention weights."""
    if not rules.ampere:
        raise RuntimeError("FlashAttention only supports Ampere GPUs or newer.")
    if not query.dtype == key.dtype == value.dtype or query.dtype not in (torch.float16, torch.bfloat16):
        raise RuntimeError("FlashAttention only support fp16 and bf16 data type")
    if not _is_ours(bounds) or bounds.dtype != torch.int32:
        raise RuntimeError("cu_seqlens_q must be int32, on the device")
    if query.shape[-1] % 8 or query.shape[-1] > 256 or any(each.stride(-1) != 1 for each in (query, key, value)):
        raise RuntimeError("head_size must be contiguous, a multiple of 8, and at most 256")
    lengths = to_host(bounds).diff().tolist()
    assert max(lengths) <= longest
    inputs = [to_host(each).float() for each in (query, key, value)]
    sequences = zip(*(each.transpose(0, 1).split(lengths, 1) for each in inputs), strict=True)
    for q, k, v in sequences:
        scores = q @ k.mT * (scale or q.shape[-1] ** -0.5)
        hidden = torch.ones(scores.shape[1:], dtype=torch.bool).triu(1) & is_causal
        yield q, k, v, scores.masked_fill(hidden, -torch.inf).softmax(-1)


def _joined(parts, like):
    return to_device(torch.cat(parts, 1).transpose(0, 1).to(like.dtype).contiguous())


def _varlen(query, key, value, bounds, _, longest, __, dropout_p, is_causal, return_debug_mask, *, scale=None, **more):
    outputs = [
        weights @ v for _, _, v, weights in _varlen_on_host(query, key, value, bounds, longest, is_causal, scale)
    ]
    attention_kernels["varlen"] += 1
    return _joined(outputs, query), *(query.new_empty(0, dtype=torch.float32) for _ in range(4))


def _varlen_backward(
    grad, query, key, value, out, lse, bounds, _, longest, __, p, is_causal, *state, scale=None, **more
):
    gradients, start = [], 0
    for q, k, v, weights in _varlen_on_host(query, key, value, bounds, longest, is_causal, scale):
        upstream = to_host(grad)[start : start + q.shape[1]].float().transpose(0, 1)
        start += q.shape[1]
        for_weights = upstream @ v.mT
        for_scores = weights * (for_weights - (weights * for_weights).sum(-1, keepdim=True))
        for_scores *= scale or q.shape[-1] ** -0.5
        gradients.append((for_scores @ k, for_scores.mT @ q, weights.mT @ upstream))
    return tuple(_joined(parts, query) for parts in zip(*gradients, strict=True))


# Autocast


def _cuda_autocast_lists():
    """Each operator and its policy, from the header that torch ships."""
    header = (Path(torch.__file__).parent / "include/ATen/autocast_mode.h").read_text().replace("\\\n", " ")
    for policy in ("LOWER_PRECISION_FP", "FP32", "FP32_SET_OPT_DTYPE", "PROMOTE"):
        listed = re.search(rf"define AT_FORALL_{policy}\(_\)(.*)", header)[1]
        for name, overload in re.findall(r"_\((\w+)(?:, (\w+))?\)", listed):
            yield getattr(getattr(aten, name), overload or "default"), policy


def _autocast(op, policy, *args, **kwargs):
    def is_cast(value):
        return _is_ours(value) and value.is_floating_point() and value.dtype != torch.float64

    has_float32 = any(is_cast(each) and each.dtype == torch.float32 for each in _tensors_in((args, kwargs)))
    is_lowered = policy == "LOWER_PRECISION_FP" or (policy == "PROMOTE" and not has_float32)
    dtype = torch.get_autocast_dtype(NAME) if is_lowered else torch.float32
    with torch._C._ExcludeDispatchKeyGuard(DispatchKeySet(DispatchKey.AutocastPrivateUse1)):
        args, kwargs = _map(lambda each: each.to(dtype) if is_cast(each) else each, (args, kwargs))
        return op(*args, **kwargs)


# Installing


def _device_module():
    """What `torch.cuda` is to CUDA."""
    module = ModuleType(NAME)
    vars(module).update(
        is_available=lambda: True,
        is_initialized=lambda: True,
        _is_in_bad_fork=lambda: False,
        device_count=lambda: 1,
        current_device=lambda: 0,
        set_device=lambda device: None,
        device=nullcontext,
        synchronize=lambda device=None: None,
        get_device_name=lambda device=None: rules.name,
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
        manual_seed=generator.manual_seed,
        manual_seed_all=generator.manual_seed,
        get_rng_state=lambda device=None: generator.get_state(),
        set_rng_state=lambda state, device=None: generator.set_state(state),
        is_bf16_supported=lambda including_emulation=True: rules.ampere or including_emulation,
        empty_cache=lambda: None,
        mem_get_info=lambda device=None: (rules.capacity - memory.now, rules.capacity),
        memory_reserved=lambda device=None: memory.now,
        memory_allocated=lambda device=None: memory.now,
        max_memory_allocated=lambda device=None: memory.peak,
        reset_peak_memory_stats=lambda device=None: memory.reset_peak(),
    )
    return module


def install():
    torch.utils.backend_registration._setup_privateuseone_for_python_backend(NAME, _device_module())
    torch.autograd.set_multithreading_enabled(False)
    torch.__future__.set_swap_module_params_on_conversion(True)  # as on CUDA, `.to()` keeps each Parameter
    everything, ops = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    _libraries.extend([everything, ops])

    everything.fallback(_kernel, "PrivateUse1")
    ops.impl("_copy_from", _copy, "PrivateUse1")
    ops.impl(aten.set_.source_Storage, _set_storage, "PrivateUse1")  # for torch.save
    for view in (aten.as_strided, aten.view, aten._reshape_alias, aten.unfold):
        ops.impl(view.default, partial(view.default.redispatch, _CPU), "PrivateUse1")
    # These would be decomposed before they reach the fallback.
    for fused in (aten.convolution, aten.convolution_backward, aten.native_layer_norm, aten._embedding_bag_backward):
        ops.impl(fused.default, partial(_kernel, fused.default), "PrivateUse1")
    # `torch.tensor` under a dispatch mode finds only kernels that are registered by name.
    ops.impl(aten.empty_strided.default, partial(_kernel, aten.empty_strided.default), "PrivateUse1")
    for key in ("AutogradPrivateUse1", "PrivateUse1"):
        ops.impl(aten.scaled_dot_product_attention.default, _attention, key)
    ops.impl(aten._flash_attention_forward.default, _varlen, "PrivateUse1")
    ops.impl(aten._flash_attention_backward.default, _varlen_backward, "PrivateUse1")

    everything.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for op, policy in _cuda_autocast_lists():
        ops.impl(op, partial(_autocast, op, policy), "AutocastPrivateUse1")
