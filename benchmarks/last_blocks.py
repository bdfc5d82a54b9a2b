"""Tuning the last block of ResNet-18 and of MiniLM, against open_clip with the same blocks unlocked."""

import os
import statistics
import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from unittest import mock

from benchmarks import open_clip_peer
from benchmarks.harness import Clock, compare
from benchmarks.pairs import read_pairs
from samestep.utils.errors import RunError
from samestep.utils.script import run_script

OURS, PEER = "samestep, once cached", "open_clip, bucketed"
_TRAINED = ("visual.trunk.layer4.", "visual.head.", "text.transformer.encoder.layer.5.", "text.proj.", "logit_scale")


@dataclass
class Options(open_clip_peer.Options):
    timing_file: str = ""
    """Where our side notes how long its cache took to fill. Default: a temporary file."""


def samestep(options: Options, clock: Clock) -> None:
    from samestep.tasks.contrastive import data

    os.environ["SAMESTEP_CACHE"] = str(clock.folder / "cache")
    make_loaders = data.make_loaders

    def timed(*arguments: Any) -> Any:
        began = time.process_time()
        loaders = make_loaders(*arguments)
        Path(options.timing_file).write_text(str(time.process_time() - began))
        return loaders

    with mock.patch.object(data, "make_loaders", timed):
        open_clip_peer.train_the_towers(options, clock, train_last_blocks=(1,))


def open_clip(options: Options, clock: Clock) -> None:
    def check(model: Any) -> None:
        wrong = [name for name, each in model.named_parameters() if each.requires_grad != name.startswith(_TRAINED)]
        if wrong:
            raise RunError(f"open_clip does not train the same parameters: {', '.join(wrong[:5])}")

    flags = ["--lock-image", "--lock-image-unlocked-groups", 3, "--lock-image-freeze-bn-stats"]
    flags += ["--lock-text", "--lock-text-unlocked-layers", 2]
    open_clip_peer.run_open_clip(options, clock, True, flags, check)


def main(options: Options) -> None:
    with tempfile.TemporaryDirectory() as folder:
        options = replace(options, timing_file=options.timing_file or f"{folder}/seconds")
        title = f"The last stage of ResNet-18 and the last layer of MiniLM, batch {options.batch_size}"
        timings = compare(title, options, {OURS: samestep, PEER: open_clip}, {OURS: PEER})
        filling = float(Path(options.timing_file).read_text())
    rows = len(read_pairs(options.data))
    ours, theirs = (rows / statistics.median(timings[name].cpu_rates) for name in (OURS, PEER))
    print(
        f"  The first epoch of {rows:,} pairs, in CPU seconds: {filling:.0f} to fill the cache and {ours:.0f} to train,"
    )
    print(f"  against {theirs:.0f}: {theirs / (filling + ours):.2f} times as fast.")


if __name__ == "__main__":
    run_script(main, Options)
