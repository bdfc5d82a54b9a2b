"""The same few pairs, written in each source format by the tools that people use."""

import csv
import io
import json
import tarfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from samestep.readers.image_text.options import ImagePromptOptions, ImageTextOptions
from samestep.readers.image_text.reader import load_splits

TEXTS = ["NA", "null", "007", 'a sign, "open"; late', "café €5", "=1+1", "[not a list]", "a\ttab"]


class Pair(NamedTuple):
    name: str
    text: str
    data: bytes


def picture(seed, format="JPEG"):
    """Its width is 16 + `seed`."""
    file = io.BytesIO()
    Image.fromarray(np.random.default_rng(seed).integers(0, 256, (20, 16 + seed, 3), np.uint8)).save(file, format)
    return file.getvalue()


def pairs(count=8, start=0):
    numbers = range(start, start + count)
    return [Pair(f"{n:03d}.jpg", TEXTS[n] if n < len(TEXTS) else f"picture {n}", picture(n)) for n in numbers]


def load(*sources, prompts=False, **options):
    kind = ImagePromptOptions if prompts else ImageTextOptions
    options = {name: tuple(map(str, each)) if isinstance(each, list) else each for name, each in options.items()}
    return load_splits(kind(train_data=tuple(map(str, sources)), **{"val_fraction": 0} | options))


def contents(examples):
    return [(each.text, each.image.read_bytes()) for each in examples]


def expected(some):
    return [(each.text, each.data) for each in some]


def write(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data if isinstance(data, bytes) else data.encode())
    return path


def write_images(folder, some):
    for each in some:
        write(folder / each.name, each.data)


def write_csv(path, rows, delimiter=","):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows(rows)
    return write(path, text.getvalue())


def write_jsonl(path, records):
    return write(path, "".join(json.dumps(record) + "\n" for record in records))


def write_tar(path, members):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w:gz" if path.suffix == ".gz" else "w") as archive:
        for name, data in members:
            header = tarfile.TarInfo(name)
            header.size = len(data)
            archive.addfile(header, io.BytesIO(data))
    return path


def members(some):
    return [item for each in some for item in ((each.name, each.data), (each.name[:-3] + "txt", each.text.encode()))]


def metadata_csv(folder, some):
    write_images(folder, some)
    return write_csv(folder / "metadata.csv", [("file_name", "text"), *(each[:2] for each in some)]).parent


def metadata_jsonl(folder, some):
    write_images(folder, some)
    return write_jsonl(folder / "metadata.jsonl", ({"file_name": each.name, "text": each.text} for each in some)).parent


def csv_with_windows_paths(folder, some):
    write_images(folder / "my photos", some)
    rows = [(each.text, f"..\\my photos\\{each.name}") for each in some]
    return write_csv(folder / "tables" / "list.csv", [("Caption", "Image"), *rows], ";")


def tsv_with_absolute_paths(folder, some):
    write_images(folder / "x", some)
    return write_csv(folder / "list.tsv", [("filepath", "title"), *((folder / "x" / a, b) for a, b, _ in some)], "\t")


def parquet_of_paths(folder, some):
    write_images(folder, some)
    names, texts, _ = zip(*some, strict=True)
    pq.write_table(pa.table({"PATH": names, "caption": [[text] for text in texts]}), folder / "list.parquet")
    return folder / "list.parquet"


def parquet_of_bytes(folder, some, name="data.parquet"):
    folder.mkdir(parents=True, exist_ok=True)
    rows = [{"image": {"bytes": each.data, "path": each.name}, "text": each.text} for each in some]
    pq.write_table(pa.Table.from_pylist(rows), folder / name, row_group_size=3)
    return folder / name


def text_files(folder, some):
    for name, data in members(some):
        write(folder / name, data)
    return folder


def coco(folder, some):
    write_images(folder / "train2017", some)
    images = [{"id": n, "file_name": each.name, "coco_url": "http://localhost/"} for n, each in enumerate(some)]
    annotations = [{"id": 50 + n, "image_id": n, "caption": each.text} for n, each in enumerate(some)]
    document = {"info": {}, "licenses": [{"id": 1}], "images": images[::-1], "annotations": annotations}
    return write(folder / "annotations" / "captions_train2017.json", json.dumps(document))


def coco_folder(folder, some):
    return coco(folder, some).parent.parent


def shards(folder, some, suffix="tar"):
    starts = range(0, len(some), 3)
    for number, start in enumerate(starts):
        write_tar(folder / f"part-{number:04d}.{suffix}", members(some[start : start + 3]))
    return f"{folder}/part-{{0000..{len(starts) - 1:04d}}}.{suffix}"


def compressed_shards(folder, some):
    return Path(shards(folder, some, "tar.gz")).parent


def shard_with_json(folder, some):
    records = [(each.name[:-3] + "json", json.dumps({"caption": each.text}).encode()) for each in some]
    return write_tar(folder / "all.tar", [*((each.name, each.data) for each in some), *records])


def as_dataset(some):
    import datasets

    rows = [{"image": {"bytes": each.data, "path": each.name}, "text": each.text} for each in some]
    return datasets.Dataset.from_list(rows).cast_column("image", datasets.Image())


def saved_to_disk(folder, some):
    as_dataset(some).save_to_disk(folder, num_shards=2)
    return folder


FORMATS = [
    *(metadata_csv, metadata_jsonl, csv_with_windows_paths, tsv_with_absolute_paths, parquet_of_paths),
    *(parquet_of_bytes, text_files, coco, coco_folder, shards, compressed_shards, shard_with_json, saved_to_disk),
]
