"""Locations by pointing: each cell of the image's grid proposes a box, and the decoder chooses among the cells.

To a new decoder the location tokens are 1,024 unrelated words, and a few hundred images do not teach it which goes with
which place. Here a location's probability is a mixture, over the cells, of a logistic distribution around the edge that
each cell proposes. A cell's weight rises with how well it fits the edges that the box has so far, and falls where an
earlier box covers its own.
"""

import math
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from samestep.engine import dropout_keys
from samestep.engine.toolkit import write_tensors
from samestep.tasks.common.towers.image import ImageTower
from samestep.tasks.vlm.data.batches import Batch, image_keys
from samestep.tasks.vlm.detection.boxes import LAST_LOCATION, LOCATION_TOKENS
from samestep.tasks.vlm.families.composite import CompositeVLM
from samestep.tasks.vlm.objectives.cross_entropy import Head
from samestep.tasks.vlm.objectives.outputs import AnswerOutputs
from samestep.utils.errors import UserError

EDGES = 4  # top, left, bottom, right
_FIRST_REACH = 0.1  # of the image, from a cell's centre to the edges that it proposes before training
_FIRST_SPREAD = 0.03
_COVERED = 10.0  # how far a cell's score falls, before training, for an IoU of 1 with an earlier box
_LIKELIEST_CELLS = 64  # generation leaves out the others
POINTER = "pointer.safetensors"
_STOP = 0.3  # the probability of the end of the answer, above which a search takes it
ONE_IMAGE = "A model with --box_pointer takes one image and one question at a time"


class Cells(NamedTuple):
    keys: Tensor  # [batch, cells, width], for the decoder to choose by
    values: Tensor  # [batch, cells, width], of what a cell shows
    scores: Tensor  # [batch, cells], for holding an object
    edges: Tensor  # [batch, 4, cells], as fractions of the image
    spreads: Tensor  # [batch, 4, cells]


class Mixture(NamedTuple):
    """Of the next location. Each part is [batch, tokens, cells]."""

    log_weights: Tensor
    middles: Tensor
    spreads: Tensor

    def log_probability(self, locations: Tensor) -> Tensor:
        """Of one location for each token, [batch, tokens]."""
        return (self.log_weights + _log_logistic(locations[..., None], self.middles, self.spreads)).logsumexp(2)

    def probabilities(self) -> Tensor:
        """Of every location, [batch, tokens, 1024]."""
        log_weights, cells = self.log_weights.topk(min(_LIKELIEST_CELLS, self.log_weights.shape[2]))
        middles, spreads = (each.gather(2, cells)[..., None] for each in (self.middles, self.spreads))
        borders = (torch.arange(LAST_LOCATION, device=cells.device) + 0.5) / LAST_LOCATION
        below = (log_weights.softmax(2)[..., None] * ((borders - middles) / spreads).sigmoid()).sum(2)
        return functional.pad(functional.pad(below, (1, 0)), (0, 1), value=1.0).diff().clamp(min=0)

    def near_best_cell(self) -> Tensor:
        """Which locations lie at the edge that the likeliest cell proposes, [batch, tokens, 1024]."""
        best = self.log_weights.argmax(2, keepdim=True)
        middle, spread = self.middles.gather(2, best).clamp(0, 1), self.spreads.gather(2, best)
        places = torch.arange(LAST_LOCATION + 1, device=best.device) / LAST_LOCATION
        return (places - middle).abs() <= spread


class Pointer(nn.Module):
    def __init__(self, feature_width: int, width: int, grid: tuple[int, int]) -> None:
        super().__init__()
        self.grid = grid
        self.neighbours = nn.Sequential(
            nn.Conv2d(feature_width, width, 1), nn.GELU(), nn.Conv2d(width, width, 3, padding=1), nn.GELU()
        )
        self.proposal = nn.Linear(width, 1 + 2 * EDGES)
        # Apart from the layers above, whose far larger gradient for the edges would make them blind to classes.
        self.shown = nn.Linear(feature_width, width)
        self.query = nn.Linear(width, width, bias=False)
        self.context = nn.Sequential(nn.Linear(2 * width + 1 + EDGES, width), nn.GELU(), nn.Linear(width, width))
        self.covered = nn.Parameter(torch.ones(1))
        nn.init.zeros_(self.query.weight)

    def cells(self, features: Tensor) -> Cells:
        """From the tower's grid, [batch, rows * columns, width]."""
        found = self.neighbours(features.transpose(1, 2).unflatten(2, self.grid)).flatten(2).transpose(1, 2)
        found = functional.layer_norm(found, found.shape[2:])
        scores, reach, spread = _wide(self.proposal(found)).transpose(1, 2).split([1, EDGES, EDGES], 1)
        rows, columns = self.grid
        number = torch.arange(rows * columns, device=found.device, dtype=scores.dtype)
        centres = torch.stack([(number // columns + 0.5) / rows, (number % columns + 0.5) / columns])
        reach = _FIRST_REACH * (reach / 2).clamp(max=3).exp()
        edges = torch.cat([centres - reach[:, :2], centres + reach[:, 2:]], 1)
        spreads = 1 / LAST_LOCATION + _FIRST_SPREAD * functional.softplus(spread)
        return Cells(found, self.shown(features), scores[:, 0], edges, spreads)

    def forward(self, cells: Cells, hidden: Tensor, written: Tensor) -> tuple[Tensor, Mixture]:
        """The states from which to predict the next token, and where it points if it is a location.

        `written` [batch, tokens] has each token's location, or -1. `hidden` is the decoder's, for the last of them.
        """
        boxes = _boxes(written)
        count = (written >= 0).cumsum(1)[:, -hidden.shape[1] :]  # of locations so far
        edge = functional.one_hot(count % EDGES, EDGES).to(cells.edges.dtype)  # the next one

        # How well each cell fits the last box, as far as that is written: [batch, tokens, cells]
        last = (count - 1).clamp(min=0) // EDGES
        present = torch.arange(EDGES, device=count.device) < (count - EDGES * last)[..., None]
        fits = _log_logistic(_rows(boxes, last)[..., None], cells.edges[:, None], cells.spreads[:, None])
        fit = (fits * present[..., None]).sum(2)
        free = cells.scores[:, None] - _COVERED * self.covered * _rows(_coverage(cells, boxes), count // EDGES)

        # A label needs what is in its box, and the end of the answer needs to know what is left.
        inside = (cells.scores[:, None] + fit).softmax(2).to(cells.values.dtype) @ cells.values * (count > 0)[..., None]
        known = [hidden, inside, free.logsumexp(2, keepdim=True), edge]
        states = hidden + inside + self.context(torch.cat([each.to(hidden.dtype) for each in known], 2))

        asked = self.query(hidden) @ cells.keys.transpose(1, 2) / hidden.shape[2] ** 0.5
        weights = free + asked + fit * (1 - edge[..., :1])
        middles, spreads = ((edge[..., None] * each[:, None]).sum(2) for each in (cells.edges, cells.spreads))
        return states, Mixture(weights.log_softmax(2), middles, spreads)


class PointerVLM(CompositeVLM):
    """A new model whose decoder only says that a location comes next, and whose `Pointer` says which.

    The pointer has the tower's full grid, whatever `grid` the decoder sees.
    """

    def __init__(self, tower: ImageTower, network: Any, tokenizer: Any, grid: int | None) -> None:
        super().__init__(tower, network, tokenizer, grid)
        self.pointer = Pointer(tower.token_width, self.projector.out_features, tower.grid)
        self.first_location: int = tokenizer.convert_tokens_to_ids(LOCATION_TOKENS[0])

    @property
    def shares_rows(self) -> bool:
        return False

    @property
    def cached_tokens(self) -> int:
        return 1 + math.prod(self.tower.grid)

    def cache_key(self) -> str:
        return f"assembled {self.tower.cache_key()} {self.tower.grid}"

    def image_features(self, batch: Batch) -> Tensor:
        return self.tower_tokens(batch)

    def project(self, features: Tensor) -> Tensor:
        return super().project(self.pooled(features))

    def outputs(self, batch: Batch) -> AnswerOutputs:
        ids, positions, targets = batch["input_ids"], batch["answer_positions"], batch["answer_ids"]
        batch, cells = self._with_cells(batch)
        hidden = self.hidden(batch | {"input_ids": self._as_first_location(ids)})
        states, mixture = self.pointer(cells, hidden, self._locations(ids).masked_fill(batch["in_prompt"], -1))
        states = states.flatten(0, 1).index_select(0, positions)
        locations = self._locations(targets)
        following = ids.new_zeros(ids.numel()).index_copy(0, positions, locations).view_as(ids)
        of_location = mixture.log_probability(following).flatten().index_select(0, positions)
        pointed = of_location * (locations >= 0)
        return AnswerOutputs(states, Head.of(self.network), self._as_first_location(targets), pointed)

    def generate(self, batch: Batch, config: Any, processors: Any = ()) -> Tensor:
        batch, found = self._with_cells(batch)
        cells = Cells(*(each.repeat_interleave(config.num_beams, 0) for each in found))
        start, head = batch["input_ids"].shape[1], Head.of(self.network)
        latest: list[Tensor] = []

        def keep_hidden(_: nn.Module, inputs: tuple[Tensor, ...]) -> None:
            latest[:] = [inputs[0][:, -1:]]

        def point(ids: Tensor, _: Tensor) -> Tensor:
            written = functional.pad(self._locations(ids[:, start:]), (1, 0), value=-1)
            states, mixture = self.pointer(cells, latest[0], written)
            of_tokens, of_locations = head.logits(states[:, 0]).log_softmax(1), mixture.probabilities()[:, 0]
            if self.sampling is None:
                of_tokens = self._decided(of_tokens)
                # The first and last location hold the tails of all cells, and would win for a box already written.
                of_locations = of_locations * mixture.near_best_cell()[:, 0]
            return self._next_token(of_tokens, of_locations)

        embedding, output = self.network.get_input_embeddings(), self.network.get_output_embeddings()
        with (
            embedding.register_forward_pre_hook(lambda _, inputs: self._as_first_location(inputs[0])),
            output.register_forward_pre_hook(keep_hidden),
        ):
            return super().generate(batch, config, [point, *processors])

    def export(self, folder: Path) -> None:
        write_tensors(self.pointer.state_dict(), folder / POINTER)
        super().export(folder)

    def model_config(self) -> dict[str, Any]:
        return super().model_config() | {"box_pointer": True}

    def _with_cells(self, batch: Batch) -> tuple[Batch, Cells]:
        """The batch gets the tower's output, so that the tower runs once for both of its readers."""
        if [tuple(each) for each in batch["image_sources"]] != [(row, 0) for row in range(len(batch["input_ids"]))]:
            raise UserError(f"{ONE_IMAGE}. Leave out the rows with none or several.")
        with dropout_keys("pointer", image_keys(batch)):
            features = batch["features"] if "features" in batch else self.image_features(batch)
            grid = features[:, 1:].to(self.projector.weight.dtype)
            cells = self.pointer.cells(self.image_dropout(functional.layer_norm(grid, grid.shape[2:])))
        return batch | {"features": features}, cells

    def _locations(self, ids: Tensor) -> Tensor:
        """Each token's location, or -1."""
        numbers = ids - self.first_location
        return numbers.masked_fill((numbers < 0) | (numbers >= len(LOCATION_TOKENS)), -1)

    def _as_first_location(self, ids: Tensor) -> Tensor:
        return ids.masked_fill(self._locations(ids) >= 0, self.first_location)

    def _decided(self, of_tokens: Tensor) -> Tensor:
        """Greedy search needs two decisions taken for it, since the likeliest token is not the likeliest choice.

        Each single location is unlikely, so where they win together, no other token may win against one of them. And
        the chance to stop is spread over the last few boxes, so that it may never be the likeliest.
        """
        stops = of_tokens[:, self.format.stop] > math.log(_STOP)
        best = of_tokens.argmax(1).masked_fill(stops, self.format.stop)[:, None]
        is_decided = stops[:, None] | (best == self.first_location)
        others = torch.arange(of_tokens.shape[1], device=best.device) != best
        return of_tokens.masked_fill(is_decided & others, -torch.inf)

    def _next_token(self, of_tokens: Tensor, of_locations: Tensor) -> Tensor:
        """Log-probabilities over the vocabulary, from the decoder's and from the pointer's probabilities."""
        first = self.first_location
        scores = of_tokens.clone()
        scores[:, first : first + len(LOCATION_TOKENS)] = of_tokens[:, first, None] + of_locations.log()
        return scores


def _wide(values: Tensor) -> Tensor:
    """bf16 cannot tell neighbouring locations apart."""
    return values.to(torch.promote_types(values.dtype, torch.float32))


def _rows(table: Tensor, numbers: Tensor) -> Tensor:
    return table.gather(1, numbers[..., None].expand(-1, -1, table.shape[2]))


def _boxes(written: Tensor) -> Tensor:
    """The locations in fours, [batch, boxes, 4], followed by -1. The shape does not depend on the values."""
    order = (written < 0).to(torch.uint8).argsort(dim=1, stable=True)
    padding = (0, EDGES - written.shape[1] % EDGES)
    result: Tensor = functional.pad(written.gather(1, order), padding, value=-1).unflatten(1, (-1, EDGES))
    return result


def _log_logistic(locations: Tensor, middles: Tensor, spreads: Tensor) -> Tensor:
    """The log of a logistic distribution's mass at a location. The first and last take its tails."""
    low, high = (((locations.to(middles.dtype) + side) / LAST_LOCATION - middles) / spreads for side in (-0.5, 0.5))
    is_first, is_last = locations <= 0, locations >= LAST_LOCATION
    # sigmoid(high) - sigmoid(low) = sigmoid(high) * sigmoid(-low) * (1 - exp(low - high)), which does not underflow.
    between = (-torch.expm1(-1 / (LAST_LOCATION * spreads))).log() * ~(is_first | is_last)
    mass: Tensor = functional.logsigmoid(high) * ~is_last + functional.logsigmoid(-low) * ~is_first + between
    return mass


@torch.no_grad()
def _coverage(cells: Cells, boxes: Tensor) -> Tensor:
    """After no box, one box and so on: the largest IoU of each cell's own box with them. [batch, 1 + boxes, cells]"""
    own, others = cells.edges[:, None].clamp(0, 1), boxes[..., None].to(cells.edges.dtype) / LAST_LOCATION

    def area(starts: Tensor, ends: Tensor) -> Tensor:
        height, width = (ends[:, :, 2:] - starts[:, :, :2]).clamp(min=0).unbind(2)
        return height * width

    shared = area(torch.maximum(own, others), torch.minimum(own, others))
    overlaps = shared / (area(own, own) + area(others, others) - shared).clamp(min=1e-9)
    return functional.pad(overlaps.cummax(1).values, (0, 0, 1, 0))
