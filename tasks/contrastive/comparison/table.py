"""Scorecards as a table, with a column for each model."""

from collections.abc import Callable, Sequence

from samestep.tasks.contrastive.comparison.scorecard import Scorecard
from samestep.utils.text.terminal import aligned, one_line
from samestep.utils.uncertainty import difference

_HEADLINES = ("top1", "text_to_image_r1", "image_to_text_r1", "mean_recall")


def scorecard_table(cards: Sequence[Scorecard], metrics: Sequence[str] = ()) -> str:
    """The `metrics` with their 95% intervals, and then the costs. Default: all but the loss, with accuracies first."""
    found = dict.fromkeys(name for card in cards for name in card.scores if name != "loss")
    names = metrics or sorted(found, key=lambda name: not name.startswith("top"))
    rows = [[name, *(_score(card, name) for card in cards)] for name in names]
    costs: dict[str, Callable[[Scorecard], str]] = {
        "size": lambda card: _amount(card.size_bytes and card.size_bytes / 1e6, "MB"),
        "time an image": lambda card: _amount(card.ms_per_image, "ms"),
        "time a text": lambda card: _amount(card.ms_per_text, "ms"),
    }
    rows += [[name, *map(cell, cards)] for name, cell in costs.items()]
    return aligned([["", *(one_line(card.model) for card in cards)], *(row for row in rows if set(row[1:]) != {"-"})])


def differences_table(cards: Sequence[Scorecard]) -> str:
    """Each later model against the first, in the main scores. The intervals are paired, and so narrower."""
    first, *later = cards
    tables = []
    for card in later:
        rows = [["", "difference", "95% interval", ""]]
        before, after = first.uncertainty.estimates(), card.uncertainty.estimates()
        for name in (name for name in _HEADLINES if name in before and name in after):
            found = difference(before[name], after[name])
            verdict = "more than noise" if found.is_more_than_noise else "within noise"
            interval = f"{max(-1, found.low):+.3f} to {min(1, found.high):+.3f}"
            rows.append([name, f"{found.value:+.3f}", interval, verdict])
        title = one_line(f"{card.model} less {first.model}:")
        tables += [f"{title}\n{aligned(rows)}"] if rows[1:] else []
    return "\n\n".join(tables)


def _score(card: Scorecard, name: str) -> str:
    if name not in card.scores:
        return "-"
    estimate = card.uncertainty.estimates().get(name)
    return f"{card.scores[name]:.3f}" + (f" ({estimate.low:.3f} to {estimate.high:.3f})" if estimate else "")


def _amount(value: float | None, unit: str) -> str:
    return "-" if value is None else f"{value:,.0f} {unit}" if value >= 100 else f"{value:.3g} {unit}"
