"""One cast of an input that several linear layers read.

Autocast would cast it for each of them, keep each copy for the backward pass, and cast each gradient back.
"""

from typing import Any

from torch import nn

from samestep.engine.toolkit import computing_dtype

_READERS = ({"q_proj", "k_proj", "v_proj"}, {"query", "key", "value"}, {"q_lin", "k_lin", "v_lin"})
_GATED = {"gate_proj", "up_proj"}
_HOOK = "shared_cast"


def share_cast(layer: nn.Module, enabled: bool) -> None:
    """For transformers' attention and gated feed-forward layers, which hand their input to nothing else."""
    if not enabled and _HOOK in vars(layer):
        vars(layer).pop(_HOOK).remove()
    elif enabled and _HOOK not in vars(layer) and _has_several_readers(layer):
        vars(layer)[_HOOK] = layer.register_forward_pre_hook(_cast, with_kwargs=True)


def _has_several_readers(layer: nn.Module) -> bool:
    kind = type(layer)
    if not kind.__module__.startswith("transformers.") or not kind.__name__.endswith(("Attention", "MLP")):
        return False
    children = {name for name, _ in layer.named_children()}
    return any(names <= children for names in (*_READERS, _GATED))


def _cast(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if args:
        return (args[0].to(computing_dtype(args[0])), *args[1:]), kwargs
    if (states := kwargs.get("hidden_states")) is not None:
        return args, kwargs | {"hidden_states": states.to(computing_dtype(states))}
    return None
