"""Ways to spend little on padding, for texts sorted by falling length: grouping by length, and sequence packing."""

from collections.abc import Sequence
from itertools import groupby, pairwise

import torch
from torch import Tensor


def length_groups(lengths: Sequence[int], group_cost: int) -> list[tuple[int, int]]:
    """The ranges that cost least: their padded tokens, plus `group_cost` for each."""
    cuts = [0]
    for _, same in groupby(lengths):
        cuts.append(cuts[-1] + len(list(same)))
    best: dict[int, tuple[int, list[int]]] = {0: (0, [0])}
    for end in cuts[1:]:
        cost, start = min((best[s][0] + (end - s) * lengths[s] + group_cost, s) for s in best)
        best[end] = (cost, [*best[start][1], end])
    return list(pairwise(best[len(lengths)][1]))


def pack(ids: Tensor, mask: Tensor, lengths: Sequence[int], pad: int) -> dict[str, Tensor]:
    """Several texts to a row, each in the fullest row that has room for it.

    `ids`, `positions` and `owners` (-1 for padding) are [rows, width]. `slots` is like `mask`, and says where each
    token went. Short texts get rows of twice their length, which leave less over.
    """
    longest = lengths[0]
    width = min(sum(lengths), max(longest, min(2 * longest, 48)))
    with_room: list[list[int]] = [[] for _ in range(width + 1)]  # rows, by the slots that they have left
    starts, rows = [], 0
    for length in lengths:
        room = next((room for room in range(length, width) if with_room[room]), width)
        row, rows = (with_room[room].pop(), rows) if room < width else (rows, rows + 1)
        starts.append((row + 1) * width - room)
        with_room[room - length].append(row)
    positions, owners = torch.arange(longest).expand_as(ids), torch.arange(len(ids))[:, None].expand_as(ids)
    slots = (torch.tensor(starts)[:, None] + positions) * mask

    def packed(values: Tensor, filler: int) -> Tensor:
        return torch.full((rows * width,), filler).index_put_((slots[mask],), values[mask]).view(rows, width)

    return {"ids": packed(ids, pad), "positions": packed(positions, 0), "owners": packed(owners, -1), "slots": slots}
