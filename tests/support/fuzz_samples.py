"""Small intact files of each format that samestep parses itself, for the fuzzer to damage."""

import io
import json
import struct
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np
from PIL import ExifTags, Image
from PIL.TiffImagePlugin import IFDRational

_CORNERS = [(0, 0, 0), (2, 0, 0), (2, 2, 0), (1, 0.5, 0), (0, 2, 0), (1, 1, 1.5)]
_FACES = [(4, 3, 2, 1, 0), (0, 1, 5), (1, 2, 5), (2, 3, 5), (3, 4, 5), (4, 0, 5)]  # the first is concave


@dataclass
class Sample:
    """`command` follows `samestep inspect`, and is run in the folder that holds `name` and the files `beside` it."""

    name: str
    content: bytes
    command: str
    beside: dict[str, bytes] = field(default_factory=dict)
    header: int | None = None  # the bytes that are ours to parse, where the rest is a library's


def tables() -> Iterator[Sample]:
    pictures = {f"{number}.png": _picture("PNG", number) for number in range(3)}
    rows = [{"file_name": name, "text": f'a "red" shoe, size {name[0]}', "split": "train"} for name in pictures]
    chat = [{"role": "user", "content": "<image>What is it?"}, {"role": "assistant", "content": "A shoe."}]
    parts = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Which?"}]}, chat[1]]
    coco = {
        "images": [{"id": n, "file_name": name, "width": 48, "height": 48} for n, name in enumerate(pictures)],
        "annotations": [{"id": n, "image_id": n, "category_id": 1, "bbox": [2, 3, 20.5, 10]} for n in range(3)],
        "categories": [{"id": 1, "name": "shoe"}],
    }
    captions = {"images": coco["images"], "annotations": [{"image_id": n, "caption": "a shoe"} for n in range(3)]}
    texts = {
        "contrastive a.csv": 'file_name,text,sku\n0.png,"a ""red"" shoe,\nnew",1\n1.png,a hat,2\n2.png,a cap,2\n',
        "contrastive b.csv": "Export of May\n\nImage;Caption;Split\r\n0.png;a shoe;train\r\n1.png;ein Hut;train\r\n",
        "contrastive a.tsv": "image\tcaption\n0.png\ta shoe\n1.png\t['a hat', 'a cap']\n",
        "contrastive a.jsonl": _lines(rows),
        "contrastive a.json": json.dumps({"data": rows}, indent=1),
        "contrastive captions.json": json.dumps(captions, indent=1),
        "vlm a.jsonl": _lines([{"image": "0.png", "messages": chat}, {"images": ["1.png"], "messages": parts}]),
        "vlm coco.json": json.dumps(coco, indent=1),
    }
    for command, text in texts.items():
        yield Sample(command.split()[1], text.encode(), command, pictures)


def series() -> Iterator[Sample]:
    values = np.random.default_rng(0).normal(size=(24, 2)).round(3).tolist()
    rows = [f"{step / 8},{a},{b},{'rest' if step < 12 else 'work'}" for step, (a, b) in enumerate(values)]
    dated = [f"2024-03-01 10:00:{step:02d};{a};{b}".replace(".", ",") for step, (a, b) in enumerate(values)]
    marked = [f"{step / 8},{a},{b},{step % 8 // 7 * (1 + step // 12)}" for step, (a, b) in enumerate(values)]
    ts = "@problemName a\n@timeStamps false\n@univariate false\n@classLabel true up down\n@data\n"
    texts = {
        "finetune a.csv --window 4": "\n".join(["time,Fp1,Fp2,label", *rows]),
        "pretrain a.csv": "\r\n".join(["Date;x;y", *dated]),
        "finetune a.csv --events marker --event_window -0.25 0.25": "\n".join(["time,C3,C4,marker", *marked]),
        "pretrain a.txt": "\n".join(["%Sample Rate = 250 Hz", *(f"{n}, {a}, {b}" for n, (a, b) in enumerate(values))]),
        "finetune a.ts": ts + "1,2,?,4:5,6,7,8:up\n4,3,2:1,0.5,2e-1:down\n",
        "finetune b.ts": "@timeStamps true\n@targetLabel true\n@data\n(0,1.5),(1,2),(2,3):0.5\n(0,2),(1,1),(2,0):1.5\n",
        "finetune a_TRAIN.tsv": "1\t0.1\t0.2\t0.3\tNaN\n2\t0.4\t0.3\t0.1\t0.2\n1\t0.2\t0.2\t0.5\t0.1\n",
    }
    for command, text in texts.items():
        yield Sample(command.split()[1], text.encode(), command)


def obj() -> Iterator[Sample]:
    vertices = _words(("v", *corner) for corner in _CORNERS)
    plain = _words(("f", *(index + 1 for index in face)) for face in _FACES)
    relative = _words(("f", *(f"{index - 6}/1/1" for index in face)) for face in _FACES)
    for text in (vertices + plain, f"# a roof\no roof\n{vertices}vt 0 1\nvn 0 0 1\n{relative}f 1 2 \\\n 3\n"):
        yield Sample("a.obj", text.encode(), "mesh a.obj")


def off() -> Iterator[Sample]:
    for start in ("OFF\n6 6 0\n", "# a roof\nCOFF6 6 10\n"):
        yield Sample("a.off", (start + _counted_text()).encode(), "mesh a.off")


def ply() -> Iterator[Sample]:
    header = (
        "ply\nformat {} 1.0\ncomment a roof\nelement vertex 6\nproperty float x\nproperty float y\nproperty float z\n"
        "element face {}\nproperty list {} int vertex_indices\nend_header\n"
    )
    yield Sample("a.ply", (header.format("ascii", 6, "uchar") + _counted_text()).encode(), "mesh a.ply")
    for order, name, faces, counter in (("<", "little", _FACES, "B"), (">", "big", _FACES[1:], "i")):
        body = [struct.pack(f"{order}3f", *corner) for corner in _CORNERS]
        body += [struct.pack(f"{order}{counter}{len(face)}i", len(face), *face) for face in faces]
        start = header.format(f"binary_{name}_endian", len(faces), {"B": "uchar", "i": "int"}[counter])
        yield Sample("a.ply", start.encode() + b"".join(body), "mesh a.ply")


def exif() -> Iterator[Sample]:
    tags, base = Image.Exif(), ExifTags.Base
    tags.update({base.Make: "Canon", base.Model: "Canon EOS 5D", base.Orientation: 1, base.Software: "Firmware 1.1"})
    tags.get_ifd(ExifTags.IFD.Exif).update(
        {
            base.ExposureTime: IFDRational(1, 250),
            base.FNumber: IFDRational(28, 10),
            base.ShutterSpeedValue: IFDRational(8, 1),
            base.ApertureValue: IFDRational(3, 1),
            base.FocalLength: IFDRational(50, 1),
            base.ISOSpeedRatings: 200,
            base.Flash: 16,
            base.ExifVersion: b"0230",
            base.ComponentsConfiguration: b"\1\2\3\0",
            base.BodySerialNumber: "12345678",
        }
    )
    command, photo = "exif . --patch_size 16", _picture("JPEG", 0, exif=tags)
    yield Sample("a.jpg", photo, command, header=photo.index(b"\xff\xdb"))
    values = {"Make": "Canon", "Model": "EOS 5D", "ExposureTime": "1/250", "FNumber": [28, 10], "ISO": 200}
    values |= {"ShutterSpeedValue": 8.0, "ApertureValue": 3.0, "Flash": 16, "FocalLength": "50 mm", "37380": -0.7}
    for document in ({"exif": values}, [{"SourceFile": "a.jpg", **values}], {"exif": json.dumps(values)}):
        yield Sample("a.json", json.dumps(document, indent=1).encode(), command, {"a.jpg": _picture("JPEG", 0)})


def _picture(kind: str, seed: int, **settings: object) -> bytes:
    file = io.BytesIO()
    Image.fromarray(np.random.default_rng(seed).integers(0, 256, (48, 48, 3), np.uint8)).save(file, kind, **settings)
    return file.getvalue()


def _lines(rows: Iterable[object]) -> str:
    return "".join(json.dumps(row) + "\n" for row in rows)


def _words(rows: Iterator[tuple[object, ...]]) -> str:
    return "".join(" ".join(map(str, row)) + "\n" for row in rows)


def _counted_text() -> str:
    return _words(iter(_CORNERS)) + _words((len(face), *face) for face in _FACES)


PARSERS: dict[str, Callable[[], Iterator[Sample]]] = {
    each.__name__: each for each in (tables, series, obj, off, ply, exif)
}
