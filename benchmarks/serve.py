"""`samestep serve` under load: clients that each ask again as soon as they are answered, on random vectors."""

import http.client
import json
import random
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from urllib.parse import urlencode

import psutil

from samestep.utils.script import run_script

_WORDS = "a two dog child woman man red blue small runs jumps plays on in near the beach grass snow street ball bicycle"


@dataclass
class Options:
    model: str = "google/siglip-base-patch16-224"
    width: int = 768
    """Of the vectors. It is at most the model's."""
    rows: int = 100_000
    clients: tuple[int, ...] = (16, 1)
    seconds: float = 20
    """For each kind of query and each number of clients."""
    mixed_precision: str = "no"


def _write_index(path: Path, rows: int, width: int) -> None:
    import numpy as np
    import pyarrow as pa
    import pyarrow.parquet as pq

    values = np.random.default_rng(0).random(rows * width, np.float32) - 0.5
    columns = {
        "sku": [f"sku-{row}" for row in range(rows)],
        "embedding": pa.FixedSizeListArray.from_arrays(values, width),
    }
    pq.write_table(pa.table(columns), path, use_dictionary=False, compression="none")


def _client(port: int, query: Callable[[], dict[str, object]], until: float) -> list[float | None]:
    """Each request's seconds, or None for one that failed."""
    times: list[float | None] = []
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=120)) as connection:
        while (began := time.perf_counter()) < until:
            try:
                connection.request("GET", f"/search?{urlencode(query())}")
                is_right = len(json.load(connection.getresponse())["results"]) == 10
            except (OSError, http.client.HTTPException, ValueError, KeyError):
                is_right = False
                connection.close()
            times.append(time.perf_counter() - began if is_right else None)
    return times


def _measure(
    server: psutil.Process, port: int, query: Callable[[], dict[str, object]], clients: int, seconds: float
) -> str:
    began, cpu = time.perf_counter(), sum(server.cpu_times()[:2])
    with ThreadPoolExecutor(clients) as pool:
        each_client = pool.map(partial(_client, port, query), [began + seconds] * clients)
        asked = [each for times in each_client for each in times]
    wall, cpu = time.perf_counter() - began, sum(server.cpu_times()[:2]) - cpu
    times = sorted(each for each in asked if each is not None) or [float("nan")]
    median, slow = (1000 * times[int(share * len(times))] for share in (0.5, 0.95))
    counts = f"{len(asked):,} | {asked.count(None)} | {len(asked) / wall:.1f}"
    return f"{counts} | {median:.0f} | {slow:.0f} | {1000 * cpu / len(asked):.1f}"


def main(options: Options) -> None:
    chance = random.Random(0)
    queries: dict[str, Callable[[], dict[str, object]]] = {
        "a new text": lambda: {"q": " ".join(chance.choices(_WORDS.split(), k=8))},
        "like a result": lambda: {"like": chance.randrange(options.rows)},
    }
    with tempfile.TemporaryDirectory() as folder:
        _write_index(index := Path(folder, "index.parquet"), options.rows, options.width)
        words = ["serve", options.model, str(index), "--port", "0", "--mixed_precision", options.mixed_precision]
        with subprocess.Popen([sys.executable, "-m", "samestep.cli", *words], stdout=subprocess.PIPE, text=True) as run:
            try:
                assert run.stdout is not None
                if not (address := re.search(r"127\.0\.0\.1:(\d+)", run.stdout.readline())):
                    raise SystemExit("The server did not start.")
                print("| query | clients | requests | failed | a second | median ms | 95th percentile ms | CPU ms |")
                print("| --- " * 8 + "|")
                for name, query in queries.items():
                    for clients in options.clients:
                        cells = _measure(psutil.Process(run.pid), int(address[1]), query, clients, options.seconds)
                        print(f"| {name} | {clients} | {cells} |", flush=True)
            finally:
                run.terminate()


if __name__ == "__main__":
    run_script(main, Options)
