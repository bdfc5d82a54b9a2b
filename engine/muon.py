"""Muon for the matrices of hidden layers, and AdamW for all other parameters."""

import re
from typing import Any

import torch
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
        for group in groups:
            for parameter in group["params"] if group.get("muon") else ():
                if parameter.grad is not None:
                    self._update(parameter, parameter.grad, float(group["lr"]), group["weight_decay"])
        return loss

    @torch.no_grad()
    def _update(self, parameter: Tensor, gradient: Tensor, lr: float, weight_decay: float) -> None:
        state = self.state[parameter]
        if not state:
            state.update(step=torch.zeros(()), momentum_buffer=torch.zeros_like(parameter))  # AdamW loads a `step`
        momentum = state["momentum_buffer"].lerp_(gradient, 1 - _MOMENTUM)
        nesterov = gradient.lerp(momentum, _MOMENTUM)
        matrix = (nesterov.full_tensor() if isinstance(nesterov, DTensor) else nesterov).flatten(1)
        update = orthogonalize(matrix).reshape(parameter.shape)
        if isinstance(parameter, DTensor):
            update = distribute_tensor(update, parameter.device_mesh, parameter.placements, src_data_rank=None)
        parameter.mul_(1 - lr * weight_decay).add_(update, alpha=-lr * 0.2 * max(matrix.shape) ** 0.5)


def orthogonalize(matrix: Tensor) -> Tensor:
    """Newton-Schulz iteration in full float32. In bf16 or TF32 it would amplify the gradient's rounding errors."""
    is_tall = matrix.shape[0] > matrix.shape[1]
    x = (matrix.T if is_tall else matrix).to(torch.promote_types(matrix.dtype, torch.float32)).contiguous()
    x = x / x.norm().clamp(min=1e-7)
    precision = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    try:
        for _ in range(_ITERATIONS):
            gram = x @ x.T
            x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    finally:
        torch.set_float32_matmul_precision(precision)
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
