"""A new model whose location tokens come from a `Pointer`. Its decoder only says that a location comes next."""

import math
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from samestep.engine import dropout_keys
from samestep.engine.toolkit import write_tensors
from samestep.tasks.common.towers.image import ImageTower
from samestep.tasks.vlm.boxes import LOCATION_TOKENS
from samestep.tasks.vlm.data.batches import Batch
from samestep.tasks.vlm.families.composite import Assembled
from samestep.tasks.vlm.families.pointer import Cells, Pointer
from samestep.tasks.vlm.model import image_keys
from samestep.tasks.vlm.objectives.cross_entropy import Head, log_probabilities
from samestep.utils.errors import UserError

POINTER = "pointer.safetensors"
_STOP = 0.3  # the probability of the end of the answer, above which a search takes it
ONE_IMAGE = "A model with --box_pointer takes one image and one question at a time"


class Pointing(Assembled):
    """The pointer has the tower's full grid, whatever `grid` the decoder sees."""

    def __init__(self, tower: ImageTower, network: Any, tokenizer: Any, grid: int | None) -> None:
        super().__init__(tower, network, tokenizer, grid)
        self.pointer = Pointer(tower.token_width, self.projector.out_features, tower.grid)
        self.first_location: int = tokenizer.convert_tokens_to_ids(LOCATION_TOKENS[0])

    @property
    def shares_rows(self) -> bool:
        return False

    @property
    def cached_tokens(self) -> int:
        return 1 + self.tower.grid[0] * self.tower.grid[1]

    def cache_key(self) -> str:
        return f"assembled {self.tower.cache_key()} {self.tower.grid}"

    def image_features(self, batch: Batch) -> Tensor:
        return self.tower_tokens(batch)

    def project(self, features: Tensor) -> Tensor:
        return super().project(self.pooled(features))

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        return {"loss": -self.answer_log_probabilities(batch).sum() / max(self.count(batch), 1)}

    def answer_log_probabilities(self, batch: Batch) -> Tensor:
        ids, positions, targets = batch["input_ids"], batch["answer_positions"], batch["answer_ids"]
        batch, cells = self._with_cells(batch)
        hidden = self.hidden(batch | {"input_ids": self._as_first_location(ids)})
        states, mixture = self.pointer(cells, hidden, self._locations(ids).masked_fill(batch["in_prompt"], -1))
        states = states.flatten(0, 1).index_select(0, positions)
        of_token = log_probabilities(states, self._as_first_location(targets), Head.of(self.network))
        locations = self._locations(targets)
        following = ids.new_zeros(ids.numel()).index_copy(0, positions, locations).view_as(ids)
        of_location: Tensor = mixture.log_probability(following).flatten().index_select(0, positions)
        return of_token + of_location * (locations >= 0)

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

    def card(self) -> dict[str, Any]:
        return super().card() | {"box_pointer": True}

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
