"""Tune SmolVLM by DPO on DAQUAR, and see what it prefers on other photos, and what plain transformers answers."""

import json
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from benchmarks import RECIPES
from benchmarks.chat_answers import in_transformers, write
from benchmarks.daquar import pairs_of
from samestep.tasks.vlm.options import PreferenceOptions
from samestep.utils.script import run_script


@dataclass
class Options:
    """The rejected answer is that of another question of the same kind."""

    data: Path = Path("data/daquar")
    """A folder whose train/metadata.csv and test/metadata.csv have file_name, question and answer."""
    out: Path = Path("runs/preference_answers")
    pairs: int = 1100
    """To train and validate on."""
    test_pairs: int = 300
    questions: int = 12
    """For the comparison with transformers."""


def main(options: Options) -> None:
    from samestep.cli import main as samestep

    out, run = options.out, str(options.out / "run")
    out.mkdir(parents=True, exist_ok=True)
    test = pairs_of(options.data / "test")[: options.test_pairs]
    data = ["--train_data", write(out / "pairs.jsonl", pairs_of(options.data / "train")[: options.pairs])]
    data += ["--test_data", write(out / "test.jsonl", test)]
    samestep(["train", "vlm", "--config", str(RECIPES / "vlm_dpo.yaml"), *data, "--checkpoint_dir", run])

    lines = list(map(json.loads, Path(run, "test_preferences.jsonl").read_text().splitlines()))
    after = [line["chosen_logp"] - line["rejected_logp"] for line in lines]
    gained = [(line["chosen_reward"] - line["rejected_reward"]) / PreferenceOptions.beta for line in lines]
    before = [lead - gain for lead, gain in zip(after, gained, strict=True)]
    shares = [fmean(lead > 0 for lead in leads) for leads in (before, after)]
    changes = [(now > 0) - (then > 0) for then, now in zip(before, after, strict=True)]
    print(f"The true answer is the likelier in {shares[0]:.1%} of the test pairs before, and {shares[1]:.1%} after.")
    print(f"{changes.count(1)} pairs have become right, and {changes.count(-1)} wrong.")

    rows = []
    for pair in test[:: max(1, len(test) // options.questions)][: options.questions]:
        asked = [{"type": "image"}, {"type": "text", "text": pair["prompt"]}]
        rows.append({"images": [pair["image"]], "messages": [{"role": "user", "content": asked}]})
    table, answered = write(out / "questions.jsonl", rows), out / "answers.jsonl"
    samestep(["caption", run, table, "--out", str(answered), "--max_new_tokens", "16", "--mixed_precision", "no"])
    ours = [json.loads(line)["answer"] for line in answered.read_text().splitlines()]
    theirs = list(in_transformers(out / "run/best", rows))
    for own, other in zip(ours, theirs, strict=True):
        print(own + ("" if own == other else f"    transformers: {other}"))
    print(f"{sum(map(str.__eq__, ours, theirs))} of {len(rows)} answers are equal.")


if __name__ == "__main__":
    run_script(main, Options)
