"""Which of its position embeddings a SigLIP text tower keeps when it is given fewer tokens.

SigLIP pads every text to one length, and uses some of the padding as scratch space. So a tower whose words land on
those positions, or that has lost them, starts far from the teacher. Where they lie differs from model to model.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from samestep.engine.toolkit import evaluation_mode
from samestep.tasks.common.towers.text import TextTower

PROBED_TEXTS = 16
_FIRST_SHARES, _WINDOWS = (0.2, 0.3, 0.45, 0.75), 5


@torch.no_grad()
def best_positions(tower: TextTower, length: int, texts: Sequence[str]) -> list[int]:
    """Of some choices, the one that changes these texts' embeddings least. Without texts, any."""
    choices = list(_choices(tower.tokenizing.max_length, length))
    if not texts or len(choices) == 1:
        return choices[0]
    ids = torch.tensor(tower.tokenizing.encode(texts))

    def embedded(positions: list[int]) -> Tensor:
        output: Tensor = tower.model(input_ids=ids[:, : len(positions)], position_ids=torch.tensor([positions]))[1]
        return output

    with evaluation_mode(tower):
        teachers = embedded(list(range(ids.shape[1])))
        return max(choices, key=lambda each: float(functional.cosine_similarity(embedded(each), teachers).mean()))


def _choices(own_length: int, length: int) -> Iterator[list[int]]:
    """The first few positions, a stretch of later ones, and the last, at which SigLIP reads its embedding."""
    cuts = own_length - length
    gaps = dict.fromkeys(round(cuts * (1 - step / _WINDOWS)) for step in range(_WINDOWS))
    for first in dict.fromkeys(int(share * length) for share in _FIRST_SHARES) if cuts else (0,):
        for gap in gaps:
            yield [*range(first), *range(first + gap, length - 1 + gap), own_length - 1]
