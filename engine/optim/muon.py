"""Muon for the matrices of hidden layers, and AdamW for all other parameters."""

import re
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor

from samestep.engine.modules import blocks

_MOMENTUM, _ITERATIONS = 0.95, 5
_INPUT_OR_OUTPUT = re.compile(r"embed|classifier|(^|[._])heads?\.")


class Muon(torch.optim.AdamW):
    """Groups with `"muon": True` take orthogonalized steps, scaled so that AdamW's learning rate suits them too."""

    def step(self, closure: Any = None) -> Any:
        groups = self.param_groups
        self.param_groups = [group for group in groups if not group.get("muon")]
        try:
            loss = super().step(closure)
        finally:
            self.param_groups = groups
        matrices = [(each, group) for group in groups if group.get("muon") for each in group["params"]]
        matrices = [(parameter, group) for parameter, group in matrices if parameter.grad is not None]
        ranks = dist.get_world_size() if dist.is_initialized() else 1
        for start in range(0, len(matrices), ranks):
            self._update(matrices[start : start + ranks])
        return loss

    @torch.no_grad()
    def _update(self, matrices: list[tuple[Tensor, dict[str, Any]]]) -> None:
        """Every rank has the same gradients, so each orthogonalizes one of these and sends the others its result."""
        updates = [self._with_momentum(parameter) for parameter, _ in matrices]
        rank = dist.get_rank() if dist.is_initialized() else 0
        if rank < len(updates):
            updates[rank].copy_(orthogonalize(updates[rank]))
        for owner, (matrix, (parameter, group)) in enumerate(zip(updates, matrices, strict=True)):
            if dist.is_initialized():
                dist.broadcast(matrix, src=owner)
            update, lr = matrix.view(parameter.shape), float(group["lr"])
            if isinstance(parameter, DTensor):
                update = distribute_tensor(update, parameter.device_mesh, parameter.placements, src_data_rank=None)
            parameter.mul_(1 - lr * group["weight_decay"]).add_(update, alpha=-lr * 0.2 * max(matrix.shape) ** 0.5)

    def _with_momentum(self, parameter: Any) -> Tensor:
        """Nesterov's, as an unsharded matrix."""
        state = self.state[parameter]
        if not state:
            state.update(step=torch.zeros(()), momentum_buffer=torch.zeros_like(parameter))  # AdamW loads a `step`
        momentum = state["momentum_buffer"].lerp_(parameter.grad, 1 - _MOMENTUM)
        nesterov: Tensor = parameter.grad.lerp(momentum, _MOMENTUM)
        return (nesterov.full_tensor() if isinstance(nesterov, DTensor) else nesterov).flatten(1).contiguous()


def orthogonalize(matrix: Tensor) -> Tensor:
    """Newton-Schulz iteration in float32. On a GPU that is TF32, on tensor cores, unless the run has --no_tf32."""
    is_tall = matrix.shape[0] > matrix.shape[1]
    x = (matrix.T if is_tall else matrix).to(torch.promote_types(matrix.dtype, torch.float32)).contiguous()
    x = x / x.norm().clamp(min=1e-7)
    for _ in range(_ITERATIONS):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x.T if is_tall else x


def hidden_matrices(model: nn.Module) -> set[Tensor]:
    """The weights of linear and convolutional layers, but for embeddings and output heads.

    A head is known by its name, or by being the model's last linear layer and in none of its blocks.
    """
    others = embeddings(model)
    in_blocks = {layer for block in blocks(model) for layer in block.modules()}
    linear = [layer for layer in model.modules() if isinstance(layer, nn.Linear)]
    others |= {layer.weight for layer in linear[-1:] if layer not in in_blocks}
    return {
        parameter
        for name, parameter in model.named_parameters()
        if name.endswith("weight") and parameter.ndim >= 2
        if parameter not in others and not _INPUT_OR_OUTPUT.search(name)
    }


def embeddings(model: nn.Module) -> set[Tensor]:
    return {layer.weight for layer in model.modules() if isinstance(layer, nn.Embedding | nn.EmbeddingBag)}
