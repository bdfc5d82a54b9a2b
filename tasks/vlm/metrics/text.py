"""Scores of generated text against all of its references.

CIDEr-D and BLEU-4 give the figures of pycocoevalcap for the same words. That package needs Java to split the words.
"""

import math
import re
from collections import Counter
from collections.abc import Sequence
from statistics import fmean

import numpy as np

from samestep.tasks.vlm.detection.boxes import parse_boxes
from samestep.tasks.vlm.metrics.boxes import matched_iou
from samestep.tasks.vlm.metrics.intervals import Draws
from samestep.utils.uncertainty import MOST_PARTS, POSITIVE, SHARE

Words = Sequence[str]
_ORDERS = (1, 2, 3, 4)
# Chinese and Japanese have no spaces, and are scored by the character.
_UNSPACED = "\u3040-\u30ff\u3400-\u9fff"
# Combining marks are not `\w`, but they are the vowels of the Indic scripts and of Thai.
_WORD = re.compile(f"[{_UNSPACED}]|(?:(?![{_UNSPACED}])[\\w\u0300-\u036f\u0900-\u0963\u0966-\u0e4e])+")


def score(
    answers: Sequence[str], references: Sequence[Sequence[str]], boxes: bool = False, draws: Draws | None = None
) -> dict[str, float]:
    """`references[i]` holds every text that is right for `answers[i]`. `boxes` adds `iou` for detection."""
    pairs = list(zip(answers, references, strict=True))
    split_answers = [words(answer) for answer in answers]
    split_references = [[words(text) for text in texts] for texts in references]
    draws = draws or Draws.unused(len(answers))
    counts = _bleu_counts(split_answers, split_references)
    scores = {
        **draws.mean("exact_match", [normalised(answer) in map(normalised, texts) for answer, texts in pairs]),
        **draws.mean("cider", _ciders(split_answers, split_references), POSITIVE),
        "bleu4": _bleu_of(counts),
    }
    uncertainty = draws.uncertainty
    uncertainty.add_statistics(
        lambda kept: {"bleu4": _bleu_of(counts[kept])}, draws.groups, {"bleu4": SHARE}, MOST_PARTS
    )
    # Always giving the commonest answer.
    right_for = Counter(text for texts in references for text in set(map(normalised, texts)))
    uncertainty.chance["exact_match"] = max(right_for.values()) / len(answers)
    if boxes:
        found = [(parse_boxes(answer), [parse_boxes(text) for text in texts]) for answer, texts in pairs]
        # Captions mixed into detection data have no box on either side, and would each score 1.
        boxed = [index for index, (ours, all_) in enumerate(found) if ours or any(all_)]
        ious = [max(matched_iou(found[index][0], true) for true in found[index][1]) for index in boxed]
        scores |= draws.of(boxed).mean("iou", ious)
    return scores


def words(text: str) -> list[str]:
    """Lower-cased, without punctuation."""
    return _WORD.findall(text.lower())


def normalised(text: str) -> str:
    """Letter case, spacing and a final full stop do not make another answer. Other punctuation does: -1.5 is not 15."""
    return " ".join(text.casefold().split()).removesuffix(".").rstrip()


def _grams(text: Words, order: int) -> Counter[tuple[str, ...]]:
    return Counter(tuple(text[start : start + order]) for start in range(len(text) - order + 1))


def cider(answers: Sequence[Words], references: Sequence[Sequence[Words]]) -> float:
    """CIDEr-D: tf-idf cosines of 1- to 4-grams, clipped, with a Gaussian penalty on the difference in length."""
    return fmean(_ciders(answers, references))


def _ciders(answers: Sequence[Words], references: Sequence[Sequence[Words]]) -> list[float]:
    totals = [0.0] * len(answers)
    for order in _ORDERS:
        images = Counter(gram for texts in references for gram in {g for text in texts for g in _grams(text, order)})
        for index, (answer, texts) in enumerate(zip(answers, references, strict=True)):
            ours, *others = (
                {gram: count * math.log(len(answers) / (images[gram] or 1)) for gram, count in grams.items()}
                for grams in (_grams(text, order) for text in (answer, *texts))
            )
            for text, theirs in zip(texts, others, strict=True):
                if shared := sum(min(ours[gram], theirs[gram]) * theirs[gram] for gram in ours if gram in theirs):
                    cosine = shared / math.hypot(*ours.values()) / math.hypot(*theirs.values())
                    totals[index] += cosine * math.exp(-((len(answer) - len(text)) ** 2) / (2 * 6**2)) / len(texts)
    return [10 * total / len(_ORDERS) for total in totals]


def bleu4(answers: Sequence[Words], references: Sequence[Sequence[Words]]) -> float:
    """Corpus BLEU without smoothing. The brevity penalty uses each answer's nearest reference length."""
    return _bleu_of(_bleu_counts(answers, references))


def _bleu_counts(answers: Sequence[Words], references: Sequence[Sequence[Words]]) -> np.ndarray:
    """[answers, orders + 1, 2]: the right and the written n-grams, and last the wanted and the written length."""
    rows = []
    for answer, texts in zip(answers, references, strict=True):
        row = []
        for order in _ORDERS:
            allowed: Counter[tuple[str, ...]] = Counter()
            for text in texts:
                allowed |= _grams(text, order)
            grams = _grams(answer, order)
            row.append(((grams & allowed).total(), grams.total()))
        wanted = min((abs(len(text) - len(answer)), len(text)) for text in texts)[1]
        rows.append([*row, (wanted, len(answer))])
    return np.array(rows)


def _bleu_of(counts: np.ndarray) -> float:
    *grams, (wanted, length) = counts.sum(0).tolist()
    if not all(right for right, _ in grams):
        return 0.0
    return math.exp(min(0.0, 1 - wanted / length) + fmean(math.log(right / written) for right, written in grams))
