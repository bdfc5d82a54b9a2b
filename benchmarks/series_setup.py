"""Set-up time on a long EEG recording: CPU seconds until training begins, on the first start and on the next."""

import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil

from samestep.utils.script import run_script

_CHANNELS = ("Fp1", "Fp2", "C3", "C4", "O1", "O2", "T3", "T4")
_RATE, _STAGE = 256, 30
_CASES = (
    "finetune --events annotations --window 30s --band 0.5 35 --resample 100",
    "pretrain",
    "finetune --events annotations --window 30s",
)


@dataclass
class Options:
    """Write an EDF file of noise with sleep stages, and time the start of runs on it. Each run is then killed."""

    hours: int = 24
    """The recording's length."""


def write_recording(path: Path, hours: int) -> None:
    import edfio

    random, seconds = np.random.default_rng(0), 3600 * hours
    signals = [
        edfio.EdfSignal.from_digital(
            random.integers(-2000, 2000, seconds * _RATE, np.int16), _RATE, label=name, physical_dimension="uV"
        )
        for name in _CHANNELS
    ]
    stages = [edfio.EdfAnnotation(onset, _STAGE, f"N{random.integers(5)}") for onset in range(0, seconds, _STAGE)]
    edfio.Edf(signals, annotations=stages).write(path)


def seconds_until_training(words: list[str], folder: Path) -> float:
    command = [sys.executable, "-u", "-m", "samestep.cli", "train", *words, "--train_data", "day.edf"]
    environment = os.environ | {"SAMESTEP_CACHE": str(folder / "cache"), "OMP_NUM_THREADS": "1"}
    with subprocess.Popen(command, cwd=folder, env=environment, stdout=subprocess.PIPE, text=True) as run:
        assert run.stdout
        if not any(line.startswith("Training ") for line in run.stdout):
            raise RuntimeError(f"{' '.join(command)} did not begin to train.")
        times = psutil.Process(run.pid).cpu_times()
        run.kill()
    return float(times.user + times.system)


def main(args: Options) -> None:
    with tempfile.TemporaryDirectory() as name:
        write_recording(Path(name) / "day.edf", args.hours)
        print("| command | first start | second start |\n| --- | --- | --- |")
        for words in _CASES:
            flags = [*words.split(), "--num_workers", "0"]
            first, second = (seconds_until_training(flags, Path(name)) for _ in range(2))
            print(f"| `{words}` | {first:.0f} | {second:.1f} |", flush=True)


if __name__ == "__main__":
    run_script(main, Options)
