"""The scores of preference tuning, from each example's two log-probabilities."""

from typing import Any

import numpy as np
import torch

from samestep.tasks.vlm.data.preferences import PreferenceDataset
from samestep.tasks.vlm.objectives.preference import Compared, Preference, is_ahead
from samestep.utils.uncertainty import POSITIVE, SHARE, UNLIMITED, Uncertainty

_LIMITS = {"loss": POSITIVE, "reward_accuracy": SHARE, "preference_accuracy": SHARE}


def compare_answers(evaluation: Any, model: Any) -> tuple[list[int], Compared, list[list[int]]]:
    """The examples that were read and their numbers, on all processes; and those of this process's micro-batches."""
    is_validation = not (evaluation.args.test_only or evaluation.split.startswith("test"))
    # The reference's own scores are exact, where another pass would show only how it rounds.
    is_reference = is_validation and not evaluation.logger.step and evaluation.dataset.reference is not None
    parts, batch_indices = [], []
    for batch in evaluation:
        if is_reference:
            parts.append(Compared(batch["reference"], batch["reference"], batch["answer_sizes"], batch["desirable"]))
        else:
            parts.append(Compared(**model(batch, by_answer=True)))
        batch_indices.append(batch["index"])
    columns = [torch.cat(column).tolist() for column in zip(*parts, strict=True)]
    own = zip([index for indices in batch_indices for index in indices], *columns, strict=True)
    indices, *found = zip(*evaluation.gather(list(own)), strict=True)
    return list(indices), Compared(*(torch.tensor(each, dtype=torch.float64) for each in found)), batch_indices


def preference_scores(
    objective: Preference, dataset: PreferenceDataset, indices: list[int], compared: Compared, uncertainty: Uncertainty
) -> dict[str, float]:
    """The data is one batch, so KTO's baseline is that of all its examples."""
    everyone, is_good = np.ones(len(indices)), compared.desirable.numpy()
    first, second = compared.log_probabilities.unbind(1)
    weighted = {str(name): (values, everyone) for name, values in objective.by_example(compared).items()}
    if dataset.is_rated:
        weighted |= {"chosen_logp": (first, is_good), "rejected_logp": (first, 1 - is_good)}
        chance = max(is_good.mean(), 1 - is_good.mean())
    else:
        weighted["preference_accuracy"] = is_ahead(first - second), everyone
        weighted |= {"chosen_logp": (first, everyone), "rejected_logp": (second, everyone)}
        chance = 0.5
    scores, draws = {}, dataset.examples.draws[indices]
    for name, (values, weights) in weighted.items():
        if weights.any():
            scores[name] = float(np.average(values.numpy(), weights=weights))
        if weights.any() and name != "kl":  # which is one number, and no mean
            limits = _LIMITS.get(name, UNLIMITED)
            uncertainty.add_mean(name, values.numpy(), weights, draws, limits, chance if limits == SHARE else None)
    return scores


def rated_answers(
    objective: Preference, dataset: PreferenceDataset, indices: list[int], compared: Compared
) -> list[dict[str, Any]]:
    """For each example: its place in the data, and each of its own answers' log-probability and reward."""
    lines = []
    numbers = zip(compared.log_probabilities.tolist(), objective.rewards(compared).tolist(), strict=True)
    for index, (log_probabilities, rewards) in zip(indices, numbers, strict=True):
        example = dataset.examples[index]
        line: dict[str, Any] = {"file": example.file, "row": example.row, "prompt": example.prompt}
        sides = ["chosen" if dataset.desirable[index] else "rejected"] if dataset.is_rated else ["chosen", "rejected"]
        texts = example.text, example.rejected_text
        for side, text, log_probability, reward in zip(sides, texts, log_probabilities, rewards, strict=False):
            line |= {side: text, f"{side}_logp": log_probability, f"{side}_reward": reward}
        lines.append(line)
    return lines
