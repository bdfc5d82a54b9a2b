"""Scores of generated text against all of its references.

CIDEr-D and BLEU-4 give the figures of pycocoevalcap for the same words. That package needs Java to split the words.
"""

import math
import re
from collections import Counter
from collections.abc import Sequence
from statistics import fmean

from samestep.tasks.vlm.detection.boxes import parse_boxes
from samestep.tasks.vlm.metrics.boxes import matched_iou

Words = Sequence[str]
_ORDERS = (1, 2, 3, 4)
# Chinese and Japanese have no spaces, and are scored by the character.
_UNSPACED = "\u3040-\u30ff\u3400-\u9fff"
# Combining marks are not `\w`, but they are the vowels of the Indic scripts and of Thai.
_WORD = re.compile(f"[{_UNSPACED}]|(?:(?![{_UNSPACED}])[\\w\u0300-\u036f\u0900-\u0963\u0966-\u0e4e])+")


def score(answers: Sequence[str], references: Sequence[Sequence[str]], boxes: bool = False) -> dict[str, float]:
    """`references[i]` holds every text that is right for `answers[i]`. `boxes` adds `iou` for detection."""
    pairs = list(zip(answers, references, strict=True))
    split_answers = [words(answer) for answer in answers]
    split_references = [[words(text) for text in texts] for texts in references]
    scores = {
        "exact_match": fmean(normalised(answer) in map(normalised, texts) for answer, texts in pairs),
        "cider": cider(split_answers, split_references),
        "bleu4": bleu4(split_answers, split_references),
    }
    if boxes:
        found = [(parse_boxes(answer), [parse_boxes(text) for text in texts]) for answer, texts in pairs]
        # Captions mixed into detection data have no box on either side, and would each score 1.
        ious = [max(matched_iou(ours, true) for true in all_) for ours, all_ in found if ours or any(all_)]
        scores["iou"] = fmean(ious or [0.0])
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
    total = 0.0
    for order in _ORDERS:
        images = Counter(gram for texts in references for gram in {g for text in texts for g in _grams(text, order)})
        for answer, texts in zip(answers, references, strict=True):
            ours, *others = (
                {gram: count * math.log(len(answers) / (images[gram] or 1)) for gram, count in grams.items()}
                for grams in (_grams(text, order) for text in (answer, *texts))
            )
            for text, theirs in zip(texts, others, strict=True):
                if shared := sum(min(ours[gram], theirs[gram]) * theirs[gram] for gram in ours if gram in theirs):
                    cosine = shared / math.hypot(*ours.values()) / math.hypot(*theirs.values())
                    total += cosine * math.exp(-((len(answer) - len(text)) ** 2) / (2 * 6**2)) / len(texts)
    return 10 * total / len(_ORDERS) / len(answers)


def bleu4(answers: Sequence[Words], references: Sequence[Sequence[Words]]) -> float:
    """Corpus BLEU without smoothing. The brevity penalty uses each answer's nearest reference length."""
    pairs = list(zip(answers, references, strict=True))
    precisions = []
    for order in _ORDERS:
        right = written = 0
        for answer, texts in pairs:
            allowed: Counter[tuple[str, ...]] = Counter()
            for text in texts:
                allowed |= _grams(text, order)
            grams = _grams(answer, order)
            right, written = right + (grams & allowed).total(), written + grams.total()
        if not right:
            return 0.0
        precisions.append(right / written)
    wanted = sum(min((abs(len(text) - len(answer)), len(text)) for text in texts)[1] for answer, texts in pairs)
    return math.exp(min(0.0, 1 - wanted / sum(map(len, answers))) + fmean(map(math.log, precisions)))
