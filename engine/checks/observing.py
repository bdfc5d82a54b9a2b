"""One forward pass that is watched: which of torch's losses it calls, and where their labels come from."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from samestep.engine.checks.sample import Path, tensors_in
from samestep.engine.counting import LossCall, labels_in
from samestep.engine.data.order import examples_in
from samestep.engine.traits import Labels

# These move labels about, and never look at their values.
_REARRANGING = {"view", "reshape", "flatten", "ravel", "contiguous", "squeeze", "unsqueeze", "clone", "detach", "to"}
_REARRANGING |= {"long", "type", "cuda", "pad", "__getitem__"}
_USUAL_IGNORE_INDEX = -100


@dataclass(eq=False)
class Observer(TorchFunctionMode):
    batch: Any
    counted: dict[str, Labels] = field(default_factory=dict)
    has_sums: bool = False
    has_half_precision: bool = False

    def __post_init__(self) -> None:
        self._paths: dict[int, tuple[Path, Tensor]] = {id(each): (path, each) for path, each in tensors_in(self.batch)}
        self._as_loaded = {
            repr(path): each.clone() for path, each in tensors_in(self.batch) if not each.is_floating_point()
        }

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if isinstance(result, Tensor):
            self.has_half_precision |= result.dtype in (torch.bfloat16, torch.float16)
            is_rearranged = getattr(func, "__name__", "") in _REARRANGING and not any(tensors_in(args[1:]))
            if is_rearranged and args and id(args[0]) in self._paths:
                self._paths[id(result)] = self._paths[id(args[0])][0], result
        return result

    def note(self, call: LossCall) -> Tensor:
        self.has_sums |= call.is_sum
        if call.counts_labels and (labels := self._labels(call)):
            self.counted[call.name] = labels
        return call.run()

    def _labels(self, call: LossCall) -> Labels | None:
        """None for computed labels that are plainly one an example, which are not worth a pass to count them."""
        target, weights, ignored = (call.arguments[name] for name in ("target", "weight", "ignore_index"))
        classes = 0 if weights is None else len(weights)
        path = self._paths[id(target)][0] if id(target) in self._paths else None
        for is_shifted in (False, True) if repr(path) in self._as_loaded else ():
            found = labels_in(self._as_loaded[repr(path)], Labels([], is_shifted, ignored, classes))
            if found[found != ignored].tolist() == target[target != ignored].tolist():
                return Labels(path, is_shifted, ignored, classes)
        is_one_each = target.numel() == examples_in(self.batch) and not (target == ignored).any()
        is_plain = is_one_each and not classes and ignored == _USUAL_IGNORE_INDEX
        return None if is_plain else Labels(None, False, ignored, classes)
