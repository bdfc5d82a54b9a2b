"""Exact search in a table of random embeddings: the time to open it, and to answer a query."""

import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from benchmarks.harness import spread
from samestep.utils.script import run_script


@dataclass
class Options:
    rows: int = 1_000_000
    width: int = 768
    queries: int = 5


def main(options: Options) -> None:
    import numpy as np
    import pyarrow as pa
    import pyarrow.parquet as pq
    import torch

    from samestep.tasks.contrastive.index import Index

    random = np.random.default_rng(0)
    schema = pa.schema({"sku": pa.string(), "embedding": pa.list_(pa.float32(), options.width)})
    with tempfile.TemporaryDirectory() as folder:
        with pq.ParquetWriter(path := Path(folder, "index.parquet"), schema, use_dictionary=False) as writer:
            for rows in np.array_split(np.arange(options.rows), max(1, options.rows // 50_000)):
                values = random.random(len(rows) * options.width, np.float32) - 0.5
                vectors = pa.FixedSizeListArray.from_arrays(values, options.width)
                writer.write_table(pa.table([[f"sku-{row}" for row in rows], vectors], schema=schema))
        began = time.process_time()
        index = Index.open(path)
    print(
        f"{options.rows:,} vectors of {options.width}, in CPU seconds: opening takes {time.process_time() - began:.1f},"
    )
    seconds = []
    for row in random.integers(options.rows, size=options.queries).tolist():
        began = time.process_time()
        ((_, found), *_), *_ = index.search(index.vectors[row : row + 1] + 0.01 * torch.randn(options.width))
        seconds.append(time.process_time() - began)
        assert found == {"sku": f"sku-{row}"}
    print(f"and a query {spread(seconds)}.")


if __name__ == "__main__":
    run_script(main, Options)
