"""Runs the report's parts in processes of their own, within a limit of time, and prints what each found."""

import math
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from benchmarks.gpu import sides
from benchmarks.harness import OutOfTime, Process, Side, Timings, take_turns
from samestep.utils.cores import usable_cores
from samestep.utils.errors import RunError, UserError
from samestep.utils.script import run_script
from tests.device.report import CASES as CHECKED

PARTS = ("checks", *sides.CASES)
_MOST_SECONDS = 240  # for one process, so that one which hangs leaves time for the others
_LIBRARIES = ("torch._dynamo", "accelerate", "datasets", "peft", "transformers.modeling_utils")


@dataclass
class Options:
    """Checks this machine's GPU, and times samestep's defaults beside its peers. Downloads nothing."""

    parts: tuple[str, ...] = PARTS
    """Any of checks, clip, resnet, frozen, smolvlm, dpo, paligemma and mesh."""
    minutes: float = 7.5
    """The limit of time. The parts that it leaves undone are named at the end."""
    profile: bool = False
    """Also write a trace and a table of operators for each side of each case, to --out."""
    out: Path = Path("runs/gpu-report")
    """The folder for report.txt and any profiles."""
    rehearse: bool = False
    """Without a GPU: the checks on the pretend device, and shrunken cases on the CPU."""


class Report:
    def __init__(self, options: Options, scratch: Path, card: str) -> None:
        self.options, self.scratch, self.card = options, scratch, card
        self.deadline = time.monotonic() + 60 * options.minutes
        # The cases' inputs are written while the checks run, and before anything is timed.
        self.writers, size = ThreadPoolExecutor(usable_cores()), "shrunken" if options.rehearse else "real"
        self.inputs = {
            name: self.writers.submit(self.run, "benchmarks.gpu.inputs", name, scratch / name, size)
            for name in dict.fromkeys(sides.CASES[each].inputs for each in options.parts if each != "checks")
        }
        # Each side's process imports its libraries meanwhile too, which would take as long as timing it.
        self.bench = sides.Options(threads=min(usable_cores(), 8), pairs=3, shrunken=options.rehearse)
        if not options.rehearse:
            self.bench = replace(self.bench, device="cuda", precision="bf16")
        count = sum(1 + len(sides.CASES[each].peers) for each in options.parts if each != "checks")
        self.waiting = [Process(self.bench, _LIBRARIES) for _ in range(count)]

    def close(self) -> None:
        self.writers.shutdown()
        for process in self.waiting:
            process.close()

    def say(self, text: str) -> None:
        print(text, flush=True)
        with (self.options.out / "report.txt").open("a", encoding="utf-8") as file:
            print(text, file=file)

    def limit(self) -> float:
        """For a process that starts now."""
        if time.monotonic() >= self.deadline:
            raise OutOfTime
        return min(self.deadline, time.monotonic() + _MOST_SECONDS)

    def run(self, module: str, *words: object) -> tuple[bool, str]:
        """Whether it went well, and its output."""
        command, limit = [sys.executable, "-m", module, *map(str, words)], self.limit()
        with tempfile.TemporaryFile("w+") as output:
            process = subprocess.Popen(command, stdout=output, stderr=output, start_new_session=True)
            try:
                with suppress(subprocess.TimeoutExpired):
                    process.wait(limit - time.monotonic())
                is_late = process.poll() is None
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)  # with its loader workers
            output.seek(0)
            return process.wait() == 0, output.read() + "(Ended at the limit of time.)\n" * is_late

    def checks(self) -> bool:
        """The scripts' checks take little of a GPU, so they run side by side."""
        check = partial(self.run, "tests.device.report", *["--pretend"] * self.options.rehearse, "--tasks")
        went_well = True
        with ThreadPoolExecutor(max(2, usable_cores() // 2)) as pool:
            for number, (passed, output) in enumerate(pool.map(check, CHECKED)):
                # Each begins with the same description of the machine.
                self.say(output.partition("\n\n")[2].strip() if number and passed else output.strip())
                went_well &= passed
        if not went_well:
            self.limit()
        return went_well

    def case(self, name: str) -> bool:
        case, is_small = sides.CASES[name], self.options.rehearse
        options = replace(self.bench, case=name, folder=self.scratch / case.inputs)
        if not is_small:
            options = replace(options, steps=case.steps, warm_up=2 * case.steps)
        self.limit()
        self.say(f"\n{name}: {case.title}, {'shrunken, ' * is_small}batch {options.batch_size}, on {self.card}")
        self.writers.shutdown()
        is_written, output = self.inputs[case.inputs].result()
        self.limit()
        if not is_written:
            self.say(f"  Its inputs could not be written:\n{output}")
            return False

        columns = f"{'examples/s':>12}{'range':>20}{'MFU':>8}{'peak GiB':>10}{'first step':>12}"
        self.say(f"  {'':12}{columns}  samestep is this many times as fast")
        ours = self._time("samestep", sides.samestep, options, None)
        peers = [self._time(peer, side, options, ours) for peer, side in case.peers.items()]
        return None not in (ours, *peers)

    def _time(self, name: str, side: Side, options: sides.Options, ours: Timings | None) -> Timings | None:
        """One side at a time, so that each has all of the GPU's memory."""
        from samestep.engine.reporting.throughput import peak_flops

        if self.options.profile:
            options = replace(options, profile=(self.options.out / f"{options.case}-{name}").absolute())
        try:
            found = take_turns(options, {name: side}, self.limit(), lambda _: self.waiting.pop(0))[name]
            if not all(map(math.isfinite, found.losses)):
                raise RunError("Its loss is not finite.")
        except (RunError, OutOfTime) as error:
            self.limit()
            self.say(f"  {name:12}FAILED. {str(error) or f'It took over {_MOST_SECONDS} s.'}")
            return None
        rate, peak = statistics.median(found.rates), peak_flops(self.card)
        extent = f"{min(found.rates):.1f}-{max(found.rates):.1f}"
        mfu = f"{rate * found.flops / peak:.1%}" if peak else "-"
        ratio = f"{statistics.median(ours.rates) / rate:.2f}" if ours else ""
        costs = f"{found.peak_bytes / 2**30:10.1f}{found.first_step:10.0f} s"
        self.say(f"  {name:12}{rate:12.1f}{extent:>20}{mfu:>8}{costs}  {ratio}".rstrip())
        return found


def _card(rehearses: bool) -> str:
    import torch

    if rehearses:
        return f"the CPU, torch {torch.__version__}"
    if not torch.cuda.is_available():
        raise UserError(f"torch {torch.__version__} finds no GPU. `make gpu-report FLAGS=--rehearse` needs none.")
    return f"{torch.cuda.get_device_name()}, torch {torch.__version__}"


def main(options: Options) -> None:
    if unknown := [name for name in options.parts if name not in PARTS]:
        raise UserError(f"--parts takes {', '.join(PARTS)}, and not {unknown[0]}.")
    began, failed, undone = time.monotonic(), [], []
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_PROGRESS_BARS="1", SAMESTEP_CACHE=f"{scratch}/cache")
        os.environ["USE_HUB_KERNELS"] = "NO"  # or the peers would try to download some
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each process would compile the libraries anew
        with closing(Report(options, Path(scratch), _card(options.rehearse))) as report:
            options.out.mkdir(parents=True, exist_ok=True)
            for name in options.parts:
                try:
                    failed += [] if (report.checks() if name == "checks" else report.case(name)) else [name]
                except OutOfTime:
                    undone.append(name)
    report.say(f"\nThis took {time.monotonic() - began:.0f} s, and was added to {options.out / 'report.txt'}.")
    if undone:
        flags = " ".join([*["--rehearse"] * options.rehearse, *["--profile"] * options.profile, "--parts", *undone])
        report.say(f'The time is up. For the rest, run: make gpu-report FLAGS="{flags}"')
    if failed:
        raise RunError(f"These parts failed: {', '.join(failed)}. Their errors are above.")


if __name__ == "__main__":
    run_script(main, Options)
