"""The contrastive demo from the command to its end, against release 0.1."""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from benchmarks.chat_speed import ROOT
from benchmarks.harness import spread
from samestep.utils.script import run_script


@dataclass
class Options:
    """The two take turns. A first run of one step draws each one's glyphs, and is not timed."""

    released: Path
    """A checkout of release 0.1."""
    pairs: int = 3


def run_demo(root: Path, folder: Path, *flags: str) -> tuple[float, float, float]:
    """The command's seconds, its examples a second while training, and its recall."""
    environment = os.environ | {"PYTHONPATH": str(root.absolute() / "src"), "SAMESTEP_CACHE": str(folder / "cache")}
    run = Path(tempfile.mkdtemp(dir=folder))
    command = [sys.executable, str(root.absolute() / "train/contrastive.py"), "--checkpoint_dir", str(run), *flags]
    began = time.perf_counter()
    output = subprocess.run(command, env=environment, cwd=folder, stdout=subprocess.PIPE, text=True, check=True).stdout
    seconds = time.perf_counter() - began
    rate = re.findall(r"([\d,.]+) a second", output)[-1].replace(",", "")
    return seconds, float(rate), json.loads((run / "results.json").read_text())["val/text_to_image_r1"]


def main(options: Options) -> None:
    with tempfile.TemporaryDirectory() as name:
        for root in (ROOT, options.released):
            run_demo(root, Path(name), "--max_steps", "1")
        turns = [[run_demo(root, Path(name)) for root in (ROOT, options.released)] for _ in range(options.pairs)]
    for side, runs in zip(("now", "release 0.1"), zip(*turns, strict=True), strict=True):
        seconds, rates, recalls = map(list, zip(*runs, strict=True))
        print(f"{side}: {spread(seconds, 1)} s, {spread(rates, 0)} examples a second, recall at 1 {recalls[0]:.3f}")
    print(f"Training is {spread([now[1] / before[1] for now, before in turns])} times as fast,")
    print(f"and the command {spread([before[0] / now[0] for now, before in turns])}.")


if __name__ == "__main__":
    run_script(main, Options)
