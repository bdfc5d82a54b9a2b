"""Supervised tuning: the cross-entropy of the answers' tokens, as a mean over them."""

import math
from collections.abc import Mapping

from torch import Tensor

from samestep.tasks.vlm.data.batches import Batch
from samestep.tasks.vlm.objectives.cross_entropy import plain_cross_entropy, summed_cross_entropy
from samestep.tasks.vlm.objectives.outputs import Predicts


class NextToken:
    def terms(self, model: Predicts, batch: Batch) -> dict[str, Tensor]:
        outputs = model.outputs(batch)
        if outputs.pointed is None:
            cross_entropy = summed_cross_entropy if model.speedups else plain_cross_entropy
            total = cross_entropy(outputs.hidden, outputs.targets, outputs.head)
        else:
            total = -outputs.log_probabilities().sum()
        return {"loss": total / max(len(outputs.targets), 1)}

    def count(self, batch: Batch) -> dict[str, int]:
        return {"loss": len(batch["answer_ids"])}

    def scores(self, losses: Mapping[str, float]) -> dict[str, float]:
        return {"perplexity": math.exp(min(losses["loss"], 700))}
