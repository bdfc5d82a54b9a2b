"""Time and memory of reading a table as its rows grow. Memory is read from /proc, so this needs Linux."""

import gc
import io
import json
import multiprocessing
import os
import re
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from itertools import pairwise
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
from PIL import Image

from samestep.readers.image_text.examples import Examples
from samestep.readers.image_text.options import ImageTextOptions
from samestep.readers.image_text.reader import load_splits
from samestep.utils.errors import RunError, UserError
from samestep.utils.script import run_script

_ORIGINALS, _WORKER_READS = 32, 50_000
_NOISE = 1.25  # how far a ratio of times may pass the ratio of rows


@dataclass
class Options:
    """Read made-up tables of each size in a fresh process with an empty cache, and then again."""

    rows: tuple[int, ...] = (100_000, 1_000_000)
    """The sizes to compare."""
    formats: tuple[Literal["csv", "jsonl", "parquet"], ...] = ("csv",)
    """The kinds of table."""
    rows_per_image: int = 50
    """Each image is a file of its own, which is decoded."""
    data: str | None = None
    """Measure this data instead."""


@dataclass
class Costs:
    rows: int
    first: float  # CPU seconds
    again: float
    peak: float  # MB above the imports, with the mapped cache files
    held: float  # MB still allocated afterwards
    worker: float  # MB that a loader worker does not share

    def __str__(self) -> str:
        return f"{self.rows:11,}{self.first:9.1f}{self.again:9.1f}{self.peak:9.0f}{self.held:9.0f}{self.worker:11.1f}"


def megabytes(name: str, file: str = "status") -> float:
    return int(re.findall(rf"{name}:\s*(\d+)", Path("/proc/self", file).read_text())[0]) / 1024


def write_data(folder: Path, rows: int, images: int, side: int, format: str) -> Path:
    """The images are hard links to a few files, which the readers cannot know."""
    random = np.random.default_rng(0)
    folder.mkdir()
    for index in range(images):
        if index < _ORIGINALS:
            Image.fromarray(random.integers(0, 256, (side, side, 3), np.uint8)).save(folder / f"{index:07d}.jpg")
        else:
            os.link(folder / f"{index % _ORIGINALS:07d}.jpg", folder / f"{index:07d}.jpg")
    names = [f"{row % images:07d}.jpg" for row in range(rows)]
    texts = [f"picture number {row}, in which a brown dog runs along a sandy beach" for row in range(rows)]
    path, table = folder / f"metadata.{format}", pa.table({"file_name": names, "text": texts})
    if format == "jsonl":
        with path.open("w") as file:
            file.writelines(json.dumps({"file_name": a, "text": b}) + "\n" for a, b in zip(names, texts, strict=True))
    else:
        (pyarrow.csv.write_csv if format == "csv" else pyarrow.parquet.write_table)(table, path)
    return path


def read_as_a_worker(examples: Examples, pipe: Connection) -> None:
    before = megabytes("Private_Dirty", "smaps_rollup")
    for position in range(0, len(examples), -(-len(examples) // _WORKER_READS)):
        _ = examples[position], examples.image_ids[position], examples.text_ids[position]
    pipe.send(megabytes("Private_Dirty", "smaps_rollup") - before)


def measure(source: str, cache: str) -> Costs:
    os.environ["SAMESTEP_CACHE"] = cache
    # Load what the libraries load on first use.
    pa.array([0]).to_numpy()
    Image.new("RGB", (1, 1)).save(io.BytesIO(), "JPEG")
    resident, allocated, seconds = megabytes("VmRSS"), megabytes("RssAnon"), []
    for _ in range(2):
        splits, began = None, time.process_time()
        splits = load_splits(ImageTextOptions(train_data=(source,)))
        seconds.append(time.process_time() - began)
    assert splits is not None and isinstance(splits.train, Examples)
    peak, held = megabytes("VmHWM") - resident, megabytes("RssAnon") - allocated

    os.sync()  # or the pages of the new cache files would count as the worker's own
    gc.freeze()
    mine, theirs = multiprocessing.Pipe()
    worker = multiprocessing.get_context("fork").Process(target=read_as_a_worker, args=(splits.train, theirs))
    worker.start()
    theirs.close()
    own = mine.recv()
    worker.join()
    rows = sum(len(each) for each in (splits.train, splits.val, splits.test) if each)
    return Costs(rows, seconds[0], seconds[1], peak, held, own)


def apart(function: Callable[..., Any], *args: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def main(options: Options) -> None:
    if min([*options.rows, options.rows_per_image]) < 1 or not options.rows or not options.formats:
        raise UserError("Give --formats, and --rows and --rows_per_image of at least 1.")

    def report(title: str, source: str | None = None, rows: int = 0, side: int = 16, format: str = "csv") -> Costs:
        with tempfile.TemporaryDirectory() as folder:
            images = -(-rows // options.rows_per_image)
            source = source or str(write_data(Path(folder, "data"), rows, images, side, format))
            if rows:
                size = sum(each.stat().st_size for each in Path(folder, "data").glob("*.jpg")) / 2**20
                title = f"{title}, {images:,} images of {size:,.0f} MB"
            # A short run is the noisier, so it is the median of three.
            turns = 3 if 0 < rows < max(options.rows) and side == 16 else 1
            runs: list[Costs] = [apart(measure, source, f"{folder}/{turn}") for turn in range(turns)]
        costs = sorted(runs, key=lambda each: each.first)[turns // 2]
        print(f"  {title:38}{costs}", flush=True)
        return costs

    print(f"\nReading data; seconds are CPU time\n  {'':38}{'rows':>11}  first s  again s  peak MB  held MB  worker MB")
    if options.data:
        report(options.data[-38:], options.data)
        return
    sizes = sorted(set(options.rows))
    report(options.formats[0], rows=sizes[0], side=512, format=options.formats[0])
    for format in options.formats:
        for few, many in pairwise([report(format, rows=rows, format=format) for rows in sizes]):
            rows, slower, larger = many.rows / few.rows, many.first / few.first, many.peak / few.peak
            print(f"  {rows:.1f} times the rows: {slower:.1f} times the time, {larger:.1f} times the peak memory")
            if max(slower / _NOISE, larger) > rows:
                raise RunError("The cost of reading grows faster than the rows.")


if __name__ == "__main__":
    run_script(main, Options)
