"""Compare runs: the options that differ, the scores, and the curves."""

import json
import warnings
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from tyro.conf import Positional

from samestep.utils.errors import UserError
from samestep.utils.files import read_json
from samestep.utils.options import OptionGroup
from samestep.utils.outputs import check_replaceable, replacing_output
from samestep.utils.redaction import redacted_options
from samestep.utils.script import run_script
from samestep.utils.sheets import literal
from samestep.utils.text.terminal import aligned, say
from samestep.utils.text.yaml_files import load_yaml
from samestep.utils.uncertainty import CHANCE, HIGH, LOW, Estimate, difference, jackknife_file

_MOST_PANELS, _PANELS_IN_A_ROW = 12, 3
_DETAILS = ("cv/fold_", "cv/pooled/")  # of a cross-validation, whose means and deviations are shown
_NOISE = "Noise here is the choice of the scored examples. Another seed changes a score besides."
_LEFT_OUT = ("train/lr_group_", "train/skipped_steps")


@dataclass
class Options(OptionGroup):
    """Print the options that differ between runs beside their scores, and draw their curves."""

    runs: Positional[tuple[Path, ...]]
    """Run folders, finished or not."""
    out: Path = Path("compare.png")
    """Where to draw the curves: a .png, .svg or .pdf file."""
    metrics: tuple[str, ...] = ()
    """The curves to draw, such as val/loss. Default: the first twelve, validation first."""


@dataclass
class Run:
    name: str
    options: dict[str, Any]
    results: dict[str, Any]
    curves: dict[str, dict[int, float | None]]  # each metric by step
    jackknives: dict[str, Any]  # by score

    @classmethod
    def read(cls, folder: Path) -> "Run":
        place = folder.expanduser()
        try:
            options = redacted_options(dict(load_yaml((place / "config.yaml").read_bytes(), place / "config.yaml")))
        except (OSError, TypeError, ValueError, yaml.YAMLError):
            raise UserError(f"{folder} has no readable config.yaml. Name a run's --checkpoint_dir.") from None
        options.pop("checkpoint_dir", None)
        curves: dict[str, dict[int, float | None]] = {}
        log = place / "metrics.jsonl"
        for text in log.read_bytes().splitlines() if log.exists() else ():
            with suppress(ValueError):  # a run that is going may have written half a line
                line = json.loads(text)
                for name in (name for name in line if "/" in name):
                    curves.setdefault(name, {})[line["step"]] = line[name]
        jackknives = {key: each for path in place.glob(jackknife_file("*")) for key, each in read_json(path).items()}
        return cls(str(folder), options, read_json(place / "results.json") or _latest(curves), curves, jackknives)

    def estimate(self, score: str) -> Estimate | None:
        value, low, high = (self.results.get(prefix + score) for prefix in ("", LOW, HIGH))
        if value is None or low is None or high is None:
            return None
        own = self.jackknives.get(score, {})
        is_of_this_score = (own.get("low"), own.get("high")) == (low, high)
        return Estimate(value, low, high, *((own["left_out"], own["parts"]) if is_of_this_score else ([], "")))


def _latest(curves: dict[str, dict[int, float | None]]) -> dict[str, Any]:
    """In place of the results of a run that has not finished."""
    step = max((max(curve) for curve in curves.values()), default=0)
    scores = {name: curve[max(curve)] for name, curve in curves.items() if name.startswith("val/")}
    return {"step": f"{step} (unfinished)", **scores}


def table(runs: list[Run]) -> str:
    options = dict.fromkeys(name for run in runs for name in run.options)
    differing = [name for name in options if any(run.options.get(name) != runs[0].options.get(name) for run in runs)]
    scores = dict.fromkeys(
        name for run in runs for name in run.results if not name.startswith((*_DETAILS, LOW, HIGH, CHANCE))
    )
    rows = [["", *(run.name for run in runs)]]
    rows += [[f"--{name}", *(_cell(run.options.get(name), "") for run in runs)] for name in differing]
    rows += [[name, *(_cell(run.results.get(name), ".4g") for run in runs)] for name in scores]
    return aligned(rows)


def differences(runs: list[Run]) -> str:
    """Each later run against the first, for the scores that have intervals."""
    first, parts = runs[0], []
    for run in runs[1:]:
        rows = []
        for score in (name for name in first.results if not name.startswith(_DETAILS)):
            if (one := first.estimate(score)) and (other := run.estimate(score)):
                found = difference(one, other)
                verdict = "more than noise" if found.is_more_than_noise else "within noise"
                interval = f"{found.low:+.3g} to {found.high:+.3g}"
                rows.append([score, f"{found.value:+.3g}", interval, "yes" if found.is_paired else "no", verdict])
        title = f"{run.name} less {first.name}"
        header = [title, "difference", "95% interval", "paired", ""]
        parts.append(aligned([header, *rows]) if rows else f"{title}: no score has an interval in both runs.")
    return "\n\n".join([*parts, _NOISE]) if parts else ""


def _cell(value: Any, float_format: str) -> str:
    if isinstance(value, list):
        return " ".join(map(str, value)) or "-"
    return "-" if value is None else format(value, float_format) if isinstance(value, float) else str(value)


def chosen_metrics(runs: list[Run], asked: tuple[str, ...]) -> list[str]:
    logged = list(dict.fromkeys(name for run in runs for name in run.curves))
    if unknown := [name for name in asked if name not in logged]:
        raise UserError(f"--metrics {unknown[0]} is in none of the runs. They have: {', '.join(logged)}.")
    usual = [name for name in logged if not name.startswith(_LEFT_OUT)]
    usual.sort(key=lambda name: (name not in ("train/loss", "train/lr"), not name.startswith("val/")))
    return list(asked) or usual[:_MOST_PANELS]


def draw(runs: list[Run], metrics: list[str], path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D

    columns = min(len(metrics), _PANELS_IN_A_ROW)
    rows = -(-len(metrics) // columns)
    figure = Figure(figsize=(4.2 * columns, 2.8 * rows + 0.6), layout="constrained")
    styles: list[dict[str, Any]] = [
        {"color": f"C{index % 10}", "linestyle": ("-", "--", ":")[index // 10 % 3]} for index in range(len(runs))
    ]
    for place, metric in enumerate(metrics, 1):
        panel = figure.add_subplot(rows, columns, place, title=literal(metric), xlabel="step")
        panel.grid(alpha=0.3)
        panel.locator_params("x", integer=True)
        for run, style in zip(runs, styles, strict=True):
            curve = run.curves.get(metric, {})
            values = [float("nan") if each is None else each for each in curve.values()]
            panel.plot(list(curve), values, marker="." if len(curve) < 30 else "", **style)
        drawn = [each for run in runs for each in run.curves.get(metric, {}).values() if each is not None]
        if metric.endswith(("loss", "grad_norm", "perplexity")) and 0 < 100 * min(drawn, default=0) < max(drawn):
            panel.set_yscale("log")  # or one run's spike would flatten all other curves
    names = [f" {literal(run.name)}" for run in runs]  # matplotlib leaves out a label that starts with _
    figure.legend([Line2D([], [], **style) for style in styles], names, loc="outside lower center", ncols=columns)
    # It warns of each letter that the font lacks.
    with replacing_output("--out", "compare", path) as temporary, warnings.catch_warnings(action="ignore"):
        figure.savefig(temporary, format=path.suffix[1:].lower())


def main(args: Options) -> None:
    if not args.runs:
        raise UserError("Name the run folders to compare.")
    out = args.out.expanduser()
    if out.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise UserError(f"--out {args.out} must end in .png, .svg or .pdf.")
    runs = [Run.read(folder) for folder in args.runs]
    metrics = chosen_metrics(runs, args.metrics)
    say("\n\n".join(filter(None, [table(runs), differences(runs)])))
    if metrics:
        check_replaceable("--out", "compare", [out], args.runs)
        draw(runs, metrics, out)
        say(f"\nCurves: {args.out}")


if __name__ == "__main__":
    run_script(main, Options)
