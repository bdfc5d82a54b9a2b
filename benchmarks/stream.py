"""What each of several processes reads of a stream of plain shards, and how fast each makes the order. Needs Linux."""

import json
import os
import re
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from benchmarks.shards import make_jpegs, write_shards
from samestep.engine.data.loading import StepReader, make_loader
from samestep.engine.data.order import LoaderSpec, Position
from samestep.readers.image_text.options import ImageTextOptions
from samestep.readers.image_text.reader import load_splits
from samestep.utils.errors import RunError, UserError
from samestep.utils.script import run_script
from tests.support.processes import Job

BATCH = 4096
MOST_BYTES, FEWEST_RECORDS = 0.25, 100_000  # the share that one of eight may read, and records per CPU-second


@dataclass
class Options:
    """Every process goes through one epoch and reads its examples' bytes: first with an empty cache, and then again."""

    data: str
    """A folder of photos, from which the JPEGs are made."""
    processes: int = 8
    """They share one cache."""
    shards: int = 64
    """How many shards."""
    samples: int = 1500
    """In each shard."""
    side: int = 256
    """Of the JPEGs. 256 is img2dataset's default."""


def bytes_read() -> int:
    """All that this process has asked the system for, the cache's files included."""
    return int(re.findall(r"rchar: (\d+)", Path("/proc/self/io").read_text())[0])


def one_process(shards: str, results: Path) -> None:
    rank, processes = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))
    before, began = bytes_read(), time.process_time()
    source = LoaderSpec(make_loader(load_splits(ImageTextOptions(train_data=(shards,), streaming=True)).train, len))
    reader = StepReader(source, 0, processes, rank, BATCH)
    examples = sum(reader.load(step).examples for step in source.steps(0, BATCH, Position(), training=False))
    found = {"bytes": bytes_read() - before, "examples": examples, "seconds": time.process_time() - began}
    began = time.process_time()
    records = sum(len(step.items) for step in source.steps(0, BATCH, Position(epoch=1), training=False))
    found |= {"records": records, "rate": records / (time.process_time() - began)}
    (results / f"{rank}.json").write_text(json.dumps(found))


def main(options: Options) -> None:
    if min(options.processes, options.shards, options.samples, options.side) < 1:
        raise UserError("--processes, --shards, --samples and --side must be at least 1.")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        jpegs = make_jpegs(options.data, (options.side, options.side), quality=95)
        shards = write_shards(folder / "shards", jpegs, options.shards, options.samples)
        total = sum(path.stat().st_size for path in folder.glob("shards/*.tar"))
        print(f"\nStreaming {options.shards * options.samples:,} samples, {total / 1e9:.1f} GB, on {options.processes}")
        print(f"  {'the worst process':20}{'share of the bytes':>20}{'CPU seconds':>13}{'order: records/s':>18}")
        for title in ("with an empty cache", "again"):
            job = Job(one_process, shards, folder, processes=options.processes, env={"SAMESTEP_CACHE": f"{name}/cache"})
            if any(job.wait(timeout=3600)):
                raise RunError(f"A process failed:\n{job.output}")
            found = [json.loads(path.read_text()) for path in folder.glob("*.json")]
            if sum(each["examples"] for each in found) != found[0]["records"]:
                raise RunError("The processes' examples do not add up to an epoch.")
            share, seconds = max(each["bytes"] for each in found) / total, max(each["seconds"] for each in found)
            rate = min(each["rate"] for each in found)
            print(f"  {title:20}{share:20.1%}{seconds:13.1f}{rate:18,.0f}", flush=True)
    if rate < FEWEST_RECORDS or (options.processes >= 8 and share > MOST_BYTES):
        raise RunError(f"An indexed stream should cost a process {MOST_BYTES:.0%} of the bytes, at 100,000 records/s.")


if __name__ == "__main__":
    run_script(main, Options)
