"""Ways to spend little on padding, for texts sorted by falling length: grouping by length, and sequence packing."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import groupby, pairwise

import numpy as np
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


def best_fit(lengths: Sequence[int], width: int) -> tuple[int, list[int]]:
    """How many rows the texts need, and where in [rows * width] each starts: in the fullest row with room for it."""
    rooms: list[int] = []  # the slots that rows have left, in rising order
    with_room: list[int] = []  # those rows
    starts, rows = [], 0
    for length in lengths:
        if (at := bisect_left(rooms, length)) < len(rooms):
            at = bisect_right(rooms, rooms[at]) - 1
            room, row = rooms.pop(at), with_room.pop(at)
        else:
            room, row, rows = width, rows, rows + 1
        starts.append((row + 1) * width - room)
        at = bisect_right(rooms, room - length)
        rooms.insert(at, room - length)
        with_room.insert(at, row)
    return rows, starts


def row_width(lengths: Sequence[int]) -> int:
    """For rows under a mask. Short texts get rows of twice their length, which leave less over."""
    longest = lengths[0]
    return min(sum(lengths), max(longest, min(2 * longest, 48)))


def pack(ids: Tensor, mask: Tensor, lengths: Sequence[int], pad: int, width: int) -> dict[str, Tensor]:
    """Several texts to a row. If one row holds all of them, they follow each other in their order.

    `ids`, `positions` and `owners` (-1 for padding) are [rows, width]. `slots` is like `mask`, and says where each
    token went.
    """
    rows, starts = best_fit(lengths, width)
    real = mask.numpy()
    owners, positions = real.nonzero()
    slots = (np.array(starts)[:, None] + np.arange(lengths[0])) * real

    def packed(values: np.ndarray, filler: int) -> Tensor:
        row = np.full(rows * width, filler, np.int64)
        row[slots[real]] = values
        return torch.from_numpy(row).view(rows, width)

    return {
        "ids": packed(ids.numpy()[real], pad),
        "positions": packed(positions, 0),
        "owners": packed(owners, -1),
        "slots": torch.from_numpy(slots),
    }
