"""From a float32 ONNX export to one in int8 that has kept its score."""

import math
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from samestep.tasks.common.dual_encoder.encoder import pixels_ahead
from samestep.tasks.common.dual_encoder.objectives import unit
from samestep.tasks.common.speedups import use_speedups
from samestep.tasks.contrastive.comparison.neighbours import nearest_kept
from samestep.tasks.contrastive.comparison.scorecard import Scorecard, measure_costs, score_model
from samestep.tasks.contrastive.comparison.table import scorecard_table
from samestep.tasks.contrastive.exports.check import Expected
from samestep.tasks.contrastive.exports.from_onnx import write_card
from samestep.tasks.contrastive.exports.int8.calibration import Layer, choose_layers, measure_layers
from samestep.tasks.contrastive.exports.int8.data import CheckData
from samestep.tasks.contrastive.exports.int8.graph import write_rounded
from samestep.tasks.contrastive.inference import ImageEmbedder, TextEmbedder
from samestep.tasks.contrastive.model import ContrastiveModel
from samestep.utils.errors import UserError
from samestep.utils.text.terminal import say

# What rounding may add to a tower's embeddings, as a share of their variance. The second is for a second attempt.
_ALLOWED_ERRORS = (0.005, 0.001)
_NEIGHBOURS = "neighbour_agreement"
_SHOWN = ("top1", "text_to_image_r1", "image_to_text_r1", "mean_recall", _NEIGHBOURS)


@dataclass
class Quantizing:
    model: ContrastiveModel
    data: CheckData
    probes: Expected  # stand in for a tower that the data has no inputs for
    load: Callable[[Path], ContrastiveModel]

    def replace_graphs(self, folder: Path, max_loss: float) -> None:
        """`folder` holds the model's float32 export. `max_loss` is in points."""
        data = self.data
        counts = (f"{len(each)} {name}" for name, each in (("images", data.images), ("texts", data.texts)) if each)
        say(f"Calibrating on {' and '.join(counts)}, and scoring on {data.description}.", file=sys.stderr)
        layers, before = self._measure(), self._score("model", self.model)
        with tempfile.TemporaryDirectory(dir=folder) as name:
            for file in list(folder.glob("*.onnx*")):
                file.rename(Path(name, file.name))
            for attempt, chosen in enumerate(_choices(layers)):
                if attempt:
                    say("That loses too much. Trying again with more layers in floating point.", file=sys.stderr)
                shares = {x: write_rounded(Path(name, f"{x}.onnx"), folder / f"{x}.onnx", chosen[x]) for x in chosen}
                after = self._score("int8", self.load(folder).eval())
                say(self._report(layers, chosen, shares, [before, after]), flush=True)
                losses = {
                    each: round(100 * (before.scores[each] - after.scores[each]), 4) for each in self._judged_by()
                }
                if all(loss <= max_loss for loss in losses.values()):
                    scores = {each: {"model": before.scores[each], "int8": after.scores[each]} for each in losses}
                    return write_card(self.model, folder, quantization={"type": "int8", "shares": shares, **scores})
        metric = max(losses, key=losses.__getitem__)
        raise UserError(
            f"In int8, {metric} falls from {before.scores[metric]:.3f} to {after.scores[metric]:.3f} on "
            f"{data.description}, by {losses[metric]:.1f} points, so nothing was written. Accept that with --max_loss "
            f"{math.ceil(10 * losses[metric]) / 10:g}, score on more data, or leave out --quantize."
        )

    def _judged_by(self) -> tuple[str, ...]:
        """Folders' names may be no classes at all, and then the accuracy has nothing to lose."""
        if self.data.pairs is None:
            return (_NEIGHBOURS,)
        return ("top1", _NEIGHBOURS) if self.data.pairs.examples.kinds == {"label"} else ("text_to_image_r1",)

    def _measure(self) -> dict[str, list[Layer]]:
        """A tower without inputs in the data has only its weights rounded, which needs no calibration."""
        model, data = self.model, self.data

        def images(pixels: list[np.ndarray]) -> Tensor:
            return unit(model.image_head(model.image_tower(torch.from_numpy(np.stack(pixels)))))

        def texts(some: list[str]) -> Tensor:
            tokens = model.text_tower.tokenizing(some)
            return unit(model.text_head(model.text_tower.of_padded(tokens["ids"], tokens["mask"].long())))

        pixels = list(pixels_ahead(model, data.images or self.probes.inputs["images"], 0, 1))
        model.requires_grad_(False)
        use_speedups(model, False)  # they would hide the linear layers
        layers = {
            "image": measure_layers(images, pixels, bool(data.images)),
            "text": measure_layers(texts, data.texts or self.probes.inputs["texts"], bool(data.texts)),
        }
        use_speedups(model, True)
        return layers

    def _score(self, name: str, model: ContrastiveModel) -> Scorecard:
        inputs = list(self.data.scored.values())
        if pairs := self.data.pairs:
            card = score_model(name, model, pairs.examples, model.classes.among(pairs.classes), pairs.groups_match)
        else:
            card = measure_costs(name, model, *((inputs, []) if self.data.images else ([], inputs)))
        card.scores[_NEIGHBOURS] = nearest_kept(self._vectors(self.model), self._vectors(model))
        return card

    def _vectors(self, model: ContrastiveModel) -> Tensor:
        """Through the cache, so each model computes them once."""
        scored = self.data.scored
        if self.data.images:
            return ImageEmbedder(model)(list(scored.values()), list(scored))
        return TextEmbedder(model)(list(scored))

    def _report(
        self,
        layers: dict[str, list[Layer]],
        chosen: dict[str, list[Layer]],
        shares: dict[str, float],
        cards: list[Scorecard],
    ) -> str:
        lines = []
        for tower, inputs in (("image", self.data.images), ("text", self.data.texts)):
            kept = (
                f"{len(layers[tower]) - len(chosen[tower])} of its {len(layers[tower])} layers stay in floating point"
            )
            how = "" if inputs else f" With no {tower}s to calibrate on, it is smaller but computes in float32."
            lines.append(f"The {tower} tower has {shares[tower]:.0%} of its weights in int8; {kept}.{how}")
        return "\n".join([*lines, "", scorecard_table(cards, [name for name in _SHOWN if name in cards[0].scores]), ""])


def _choices(layers: dict[str, list[Layer]]) -> Iterator[dict[str, list[Layer]]]:
    """The layers of each tower to round, for each attempt that would differ from the one before."""
    tried = None
    for allowed in _ALLOWED_ERRORS:
        chosen = {tower: choose_layers(each, allowed) for tower, each in layers.items()}
        keys = [each.key for tower in chosen.values() for each in tower]
        if keys != tried:
            yield chosen
        tried = keys
