"""--bitwise: the micro-batches' gradients are summed in one fixed binary tree, whichever process ran them.

Each process has a run of neighbouring leaves, and sums the subtrees that lie within it. The rest are summed as their
parts arrive. Unlike a sum in fixed point, this has no limit of range, and it takes no addition more than accumulation.
"""

from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from samestep.engine.digests import describe_values, tensors_digest
from samestep.engine.distributed.backends import Backend
from samestep.engine.distributed.collectives import all_gather_objects
from samestep.engine.modules import batch_norms, layers_with_extra_state, start_training, state_tensors
from samestep.engine.protocols import Window
from samestep.engine.weights.placement import align
from samestep.utils.errors import UserError

Gradients = list[Tensor | None]  # for each trainable parameter


class Bitwise(Backend):
    def _set_up(self) -> None:
        start_training(self.module, self.optimizers.parameters())
        align(self.module)
        if self.sparse or batch_norms(self.module):
            what = "an embedding with sparse=True" if self.sparse else "BatchNorm's batch statistics"
            raise UserError(f"--bitwise cannot cover {what}. Leave out one of the two.")
        for parameter in self.outside if self.accelerator.num_processes > 1 else ():
            dist.broadcast(parameter.data, src=0)
        self.model = self.module  # DDP has copied the first process's weights, and has no more to do
        self._is_first_step = True

    def _wrap_again(self) -> None:
        pass

    def begin_window(self, window: Window, closures: int) -> int:
        assert window.places is not None
        if closures != len(window.batches):
            raise UserError("--bitwise needs a plan_window that returns one closure for each micro-batch.")
        self._places, self._done = window.places, 0
        self._subtrees: dict[range, Gradients] = {}
        self._losses: list[dict[str, Tensor]] = []
        self._state_before = self._forward_state() if self._is_first_step else None
        return 1  # so that Accelerate divides by nothing

    def _averaged_over(self, micro_batches: int) -> float:
        return 1.0

    def add_micro_batch(self, losses: Mapping[str, Tensor]) -> None:
        gradients: Gradients = [each.grad for each in self.trainable]
        self.zero_grad()
        if self._done == len(self._places):  # this process had no micro-batch, and ran a dummy batch
            return
        self._losses.append({name: loss.detach() for name, loss in losses.items()})
        leaves = self._places[self._done : self._done + 1]
        self._done += 1
        while (
            leaves.start % (2 * len(leaves))
            and (left := range(leaves.start - len(leaves), leaves.start)) in self._subtrees
        ):
            gradients, leaves = _added(self._subtrees.pop(left), gradients), range(left.start, leaves.stop)
        self._subtrees[leaves] = gradients

    def end_window(self) -> dict[str, Tensor]:
        after = self._forward_state() if self._state_before is not None else {}
        changed = [name for name in after if after[name] != (self._state_before or {}).get(name)]
        own = [{name: float(loss) for name, loss in each.items()} for each in self._losses]
        everyone = all_gather_objects(self.accelerator, (own, changed))
        self._is_first_step = False
        if changed := [name for _, names in everyone for name in names]:
            raise UserError(
                f"--bitwise cannot cover {changed[0]}, which the forward pass changes. Update it in begin_step."
            )

        owners = [rank for rank, (parts, _) in enumerate(everyone) for _ in parts]
        total = self._sum(range(len(owners)), owners)
        if self.accelerator.num_processes > 1:
            total = self._moved(total, dist.broadcast, is_sender=self.accelerator.is_main_process, src=0)
        for parameter, gradient in zip(self.trainable, total or (), strict=True):
            # The norm's sum follows the memory layout.
            same_layout = gradient is None or gradient.stride() == parameter.stride()
            parameter.grad = gradient if same_layout else torch.empty_like(parameter).copy_(gradient)  # type: ignore[arg-type]

        totals = {"loss": 0.0}
        for losses in (each for parts, _ in everyone for each in parts) if self.accelerator.is_main_process else ():
            totals |= {name: totals.get(name, 0.0) + loss for name, loss in losses.items()}
        return {name: torch.tensor(value, dtype=torch.float64) for name, value in totals.items()}

    def reduced_parameters(self) -> list[Tensor]:
        return [self._clippable(each) for each in self.trainable if each.grad is not None]

    def _sum(self, leaves: range, owners: list[int]) -> Gradients | None:
        """All processes walk the tree alike. A subtree's sum ends on the process that ran its first leaf."""
        rank, first = self.accelerator.process_index, owners[leaves.start]
        if leaves in self._subtrees or not first <= rank <= owners[leaves[-1]]:
            return self._subtrees.pop(leaves, None)
        half = 1 << (len(leaves) - 1).bit_length() - 1
        left, right = self._sum(leaves[:half], owners), self._sum(leaves[half:], owners)
        second = owners[leaves[half]]
        if rank == second != first:
            self._moved(right, dist.send, is_sender=True, dst=first)
        elif rank == first != second:
            right = self._moved(None, dist.recv, is_sender=False, src=second)
        return _added(left, right) if left is not None and right is not None else None

    def _moved(self, gradients: Gradients | None, move: Any, is_sender: bool, **peer: int) -> Gradients:
        """A parameter that no micro-batch used keeps a gradient of None, which optimizers tell from zero."""
        parameters = self.trainable
        given = gradients if is_sender and gradients else [None] * len(parameters)
        used = torch.tensor([each is not None for each in given], dtype=torch.uint8, device=self.accelerator.device)
        move(used, **peer)
        moved: Gradients = []
        for parameter, gradient, is_used in zip(parameters, given, used.tolist(), strict=True):
            tensor = (
                (parameter.new_empty(parameter.shape) if gradient is None else gradient.contiguous())
                if is_used
                else None
            )
            if tensor is not None:
                move(tensor, **peer)
            moved.append(tensor)
        return moved

    def _forward_state(self) -> dict[str, str]:
        """What a forward pass might change. Each process would change it by other micro-batches."""
        tensors = state_tensors(self.module).items()
        untrained = {
            name: each for name, each in tensors if not (isinstance(each, nn.Parameter) and each.requires_grad)
        }
        extra = {name: layer.get_extra_state() for name, layer in layers_with_extra_state(self.module).items()}
        digests = {name: tensors_digest([each]) for name, each in untrained.items()}
        return digests | {name: describe_values(state) for name, state in extra.items()}


def _added(left: Gradients, right: Gradients) -> Gradients:
    return [b if a is None else a if b is None else a.add_(b) for a, b in zip(left, right, strict=True)]


class Alone:
    """An Accelerator as if there were no other process, so that each makes the whole evaluation in the same order."""

    num_processes, process_index = 1, 0

    def __init__(self, accelerator: Any) -> None:
        self.accelerator = accelerator

    def __getattr__(self, name: str) -> Any:
        return getattr(self.accelerator, name)
