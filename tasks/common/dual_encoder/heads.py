"""The projections from a tower's features into the shared space."""

from typing import Any

from torch import Tensor, nn


class MlpHead(nn.Module):
    """A linear map with a hidden layer beside it, for frozen towers, where the head is all that learns."""

    def __init__(self, in_features: int, out_features: int, dropout: float = 0.0) -> None:
        super().__init__()
        self.in_features, self.out_features = in_features, out_features
        self.norm = nn.LayerNorm(in_features)
        self.direct = nn.Linear(in_features, out_features)
        self.hidden = nn.Linear(in_features, 4 * out_features)
        self.output = nn.Linear(4 * out_features, out_features, bias=False)
        self.activation, self.dropout = nn.GELU(), nn.Dropout(dropout)

    def forward(self, features: Tensor) -> Tensor:
        features = self.dropout(self.norm(features))
        projected: Tensor = self.direct(features) + self.output(self.dropout(self.activation(self.hidden(features))))
        return projected


def make_head(kind: str, in_features: int = 0, out_features: int = 0, bias: bool = False) -> nn.Module:
    if kind == "none":
        return nn.Identity()
    return MlpHead(in_features, out_features) if kind == "mlp" else nn.Linear(in_features, out_features, bias=bias)


def describe_head(head: nn.Module) -> dict[str, Any]:
    """The arguments with which `make_head` makes another like it."""
    if not isinstance(head, MlpHead | nn.Linear):
        return {"kind": "none"}
    sizes = {"in_features": head.in_features, "out_features": head.out_features}
    return (
        {"kind": "mlp", **sizes}
        if isinstance(head, MlpHead)
        else {"kind": "linear", **sizes, "bias": head.bias is not None}
    )
