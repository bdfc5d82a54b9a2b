"""What cleaning found, for a person: the words beside a dropped row, the sheet of the worst, and the summary."""

import math
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageOps

from samestep.readers.image_text.rewriting import ReadData
from samestep.readers.images.depth import Levels
from samestep.readers.splits.names import SPLITS
from samestep.tasks.contrastive.cleaning.scores import PairScores
from samestep.tasks.contrastive.cleaning.threshold import LEAST_PAIRS, Threshold
from samestep.tasks.contrastive.cleaning.verdicts import Reason, Verdicts
from samestep.utils.sheets import contact_sheet

_COLUMNS, _WORST, _SIDE = 6, 24, 176


@dataclass
class Report:
    data: ReadData
    scores: PairScores
    threshold: Threshold
    verdicts: Verdicts
    keep: float | None

    def detail(self, row: int) -> str:
        """Why that example is dropped, beyond its reason."""
        examples, reason = self.data.examples, self.verdicts.reasons[row]
        if reason == Reason.MISMATCH:
            rival = int(self.scores.rivals[row])
            return f"looks like: {examples[rival].text}" if rival >= 0 and self.scores.own[row] < 0 else ""
        other = examples[int(self.verdicts.others[row])]
        if reason == Reason.TWO_CLASSES:
            return f"also filed under {other.text}, as {other.image.name}"
        place = f" ({other.file}, row {other.row})" if other.row else ""
        return f"{'copies' if reason == Reason.NEAR_COPY else 'repeats'} {other.image.name}{place}"

    def sheet(self, white: Levels) -> Image.Image:
        """The lowest scores, in red if they are dropped. Then copies, each beside the image that it copies."""
        own, verdicts = self.scores.own, self.verdicts

        def cell(row: int, title: str) -> tuple[Image.Image, str]:
            example, colour = self.data.examples[row], "red" if verdicts.reasons[row] else "gainsboro"
            picture = ImageOps.contain(example.open(_SIDE, white=white), (_SIDE, _SIDE))
            return ImageOps.expand(picture, 4, colour), f"{title}\n{example.text}"

        judged = np.flatnonzero((verdicts.reasons <= Reason.MISMATCH) & ~np.isnan(own))
        worst = judged[np.argsort(own[judged], kind="stable")[:_WORST]].tolist()
        cells: list[tuple[Image.Image | None, str]] = [
            cell(row, f"{own[row]:.2f}, {Reason(verdicts.reasons[row])!s}") for row in worst
        ]
        for reason in (Reason.TWO_CLASSES, Reason.NEAR_COPY):
            rows = verdicts.rows(reason)
            rows = rows[rows < verdicts.others[rows]] if reason == Reason.TWO_CLASSES else rows
            distinct = np.sort(np.unique(self.data.examples.image_ids[rows], return_index=True)[1])
            cells += [(None, "")] * (-len(cells) % _COLUMNS if len(rows) else 0)
            for row in rows[distinct[: _COLUMNS // 2]].tolist():
                other = int(verdicts.others[row])
                cells += [cell(row, str(reason)), cell(other, str(Reason(verdicts.reasons[other])))]
        return contact_sheet(cells or [(None, "No pair has a score")], _COLUMNS, _SIDE, max_lines=5)

    def counts(self) -> list[list[str]]:
        """A row of a table for each reason that has dropped any."""
        bad, own = self.data.bad, self.scores.own
        mismatches = self.verdicts.rows(Reason.MISMATCH)
        if self.keep is None:
            below = f"{self.threshold.score:.2f}; about {self.threshold.wrong_share:.1%} of the pairs look wrong"
        else:
            below = f"{np.nanmax(own[mismatches], initial=-np.inf):.2f} or at it, for --keep {self.keep:g}"
        meanings = {
            Reason.MISMATCH: f"a score below {below}",
            Reason.TWO_CLASSES: "the image, or a copy of it, has another label too",
            Reason.NEAR_COPY: "another copy of the image is kept",
            Reason.DUPLICATE: "the same image with the same text is kept",
            Reason.UNUSABLE: f"the first is {bad[0]}" if bad else "",
        }
        counts = {reason: len(self.verdicts.rows(reason)) for reason in meanings} | {Reason.UNUSABLE: len(bad)}
        width = len(f"{max(counts.values()):,}")
        return [["", f"{count:{width},}", str(reason), meanings[reason]] for reason, count in counts.items() if count]

    def warnings(self, model: str) -> list[str]:
        found = []
        outcome = "so no pair is dropped for its score" if self.keep is None else "so --keep may drop the wrong ones"
        if math.isnan(self.threshold.wrong_share):
            found.append(f"Judging takes {LEAST_PAIRS} pairs, of different images and texts, {outcome}.")
        elif not self.threshold.is_reliable:
            advice = "Name a better model" + (", or a share to keep with --keep" if self.keep is None else "")
            found.append(f"{model} tells this data's right pairs from wrong ones too poorly, {outcome}. {advice}.")
        if self.verdicts.is_multi_label:
            found.append("The data seems to give an image several labels on purpose, so none is dropped for that.")
        kept = len(self.verdicts.rows(Reason.KEPT))
        if self.keep is not None and kept < round(self.keep * len(self.data.examples)):
            found.append(f"Copies and images in two classes leave fewer pairs than --keep {self.keep:g} asks for.")
        codes = self.data.split_codes
        is_scored = codes > 1 + SPLITS.index("train")
        if not is_scored.all() and (scored := int(is_scored[self.verdicts.rows(Reason.MISMATCH)].sum())):
            found.append(
                f"{scored:,} of the mismatches are validation or test pairs. Scores on the rest favour models like "
                "this one, so report those of the original splits."
            )
        return found
