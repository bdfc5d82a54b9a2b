"""An epoch of five-turn chats, against a release in which each answer is an example."""

import csv
import json
import os
import subprocess
import sys
import tempfile
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from samestep.utils.script import run_script

ROOT = Path(__file__).parents[1]
TURNS = 5
# Run by either release. It prints the CPU time at each optimizer step, and leaves at the second.
TIMED = """
import os, time
from torch.optim.optimizer import register_optimizer_step_post_hook
from samestep.cli import main

times = []

def note(*_):
    times.append(time.process_time())
    if len(times) == 2:
        print("seconds", times[1] - times[0], flush=True)
        os._exit(0)

register_optimizer_step_post_hook(note)
main()
"""


@dataclass
class Options:
    """An epoch is one step on both sides, so that their losses and gradients must be equal. The second is timed."""

    released: Path
    """A checkout of release 0.1."""
    data: Path = Path("data/daquar")
    """A folder whose train/metadata.csv has file_name, question and answer."""
    chats: int = 8
    flags: str = ""
    """More options for both sides, such as '--image_size 512'."""


def questions_by_image(folder: Path) -> dict[str, list[tuple[str, str]]]:
    found = defaultdict(list)
    with (folder / "metadata.csv").open(newline="") as file:
        for row in csv.DictReader(file):
            found[str((folder / row["file_name"]).absolute())].append((row["question"], row["answer"]))
    return found


def chats_of(data: Path, length: int, count: int) -> str:
    """JSON Lines: for each of the first photos with enough questions, one chat of `length` of them."""
    lines = []
    for image, pairs in questions_by_image(data / "train").items():
        if len(pairs) >= length:
            turns = [zip(("user", "assistant"), pair, strict=True) for pair in pairs[:length]]
            messages = [{"role": role, "content": text} for turn in turns for role, text in turn]
            lines.append(json.dumps({"image": image, "messages": messages}) + "\n")
    return "".join(lines[:count])


def measure(root: Path, examples: int, table: Path, run: Path, flags: str) -> tuple[float, float, float]:
    """The epoch's seconds, and the first step's loss and gradient norm."""
    words = [
        *("train", "vlm", "--config", ROOT / "recipes/vlm_smolvlm_lora.yaml", "--mixed_precision", "no"),
        *("--train_data", table, "--val_fraction", 0, "--checkpoint_dir", run, "--save_every_epochs", 0),
        *("--batch_size", examples, "--micro_batch_size", 4, "--max_epoch", 4, "--log_every", 1, "--num_workers", 0),
    ]
    environment = os.environ | {"PYTHONPATH": str(root.absolute() / "src"), "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-c", TIMED, *map(str, words), *flags.split()]
    output = subprocess.run(command, env=environment, cwd=run.parent, stdout=subprocess.PIPE, text=True, check=True)
    step = json.loads((run / "metrics.jsonl").read_text().splitlines()[0])
    return float(output.stdout.rpartition("seconds")[2]), step["train/loss"], step["train/grad_norm"]


def main(options: Options) -> None:
    with tempfile.TemporaryDirectory() as name:
        table = Path(name) / "chats.jsonl"
        table.write_text(chats_of(options.data, TURNS, options.chats))
        now = measure(ROOT, options.chats, table, Path(name) / "now", options.flags)
        before = measure(options.released, TURNS * options.chats, table, Path(name) / "before", options.flags)
    for side, (seconds, loss, norm) in (("an example an answer", before), ("a sequence a chat", now)):
        print(f"{side}: {seconds:.1f} CPU seconds an epoch, loss {loss:.6f}, gradient norm {norm:.6f}")
    print(f"{before[0] / now[0]:.2f} times as fast")


if __name__ == "__main__":
    run_script(main, Options)
