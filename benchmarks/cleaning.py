"""What `samestep clean` finds of swapped captions and wrong labels, and its memory on a million rows.

python -m benchmarks.cleaning --data flickr8k/validation --vectors siglip.npz
python -m benchmarks.cleaning --rows 1000000
"""

import csv
import io
import os
import re
import tempfile
import threading
import time
import zlib
from collections.abc import Sequence
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import numpy as np

from benchmarks.harness import peak_bytes
from samestep.cli import main as run_command
from samestep.tasks.contrastive.options import TEMPLATES
from samestep.utils.errors import UserError
from samestep.utils.options import OptionGroup
from samestep.utils.script import run_script
from samestep.utils.text.csv_output import csv_text

# A photo is of a class if three of its captions name that, and no two name another.
_CLASSES = {
    **{"dog": "dog", "bicycle": "bicycl|bike", "snow": "snow", "beach": "beach", "child": "child|boy|girl"},
    **{"crowd": "crowd", "football": "football|soccer", "skateboard": "skateboard", "climbing": "climb"},
    **{"horse": "horse", "motorcycle": "motorcy", "pool": "pool"},
}
_WIDTH = 768


@dataclass
class Options(OptionGroup):
    data: Path | None = None
    """A folder with a metadata.csv of file_name and text. Each photo's first caption is used."""
    model: str = "google/siglip-base-patch16-224"
    """It embeds each photo and text once, in bf16, and all trials look those vectors up."""
    vectors: Path = Path("cleaning.npz")
    """Where they are stored for the next time."""
    seeds: int = 5
    """Trials of each kind."""
    rows: int = 0
    """In place of --data: so many made-up rows, a tenth of them wrong, and a stand-in model of SigLIP's width."""
    images: int = 50_000
    """The distinct images among those rows."""


def dropped_rows(model: object, table: Path) -> np.ndarray:
    """Runs the command, and gives the column `number` of the mismatches."""
    with mock.patch("samestep.tasks.contrastive.saving.open_model", lambda *_: model):
        run_command(["clean", "model", str(table), "--out", str(table.with_name("kept.csv"))])
    with table.with_name("kept.dropped.csv").open(newline="") as file:
        return np.array([int(row["number"]) for row in csv.DictReader(file) if row["reason"] == "mismatch"], int)


def remembering_model(args: Options, paths: list[Path], texts: list[str]) -> object:
    from samestep.tasks.common.dual_encoder.encoder import pixels_ahead
    from samestep.tasks.contrastive.saving import open_model
    from tests.support.stand_in import StandIn

    if not args.vectors.exists():
        real = open_model(args.model, "cpu", "bf16")
        np.savez(args.vectors, images=real.encode_images(paths).numpy(), texts=real.encode_texts(texts, 32).numpy())
    stored = dict(np.load(args.vectors))
    of_text = dict(zip(texts, stored["texts"], strict=True))
    of_image: dict[bytes, np.ndarray] = {}
    model = StandIn(
        lambda pixels: np.stack([of_image[each.tobytes()] for each in pixels]),
        lambda some: np.stack([of_text[each] for each in some]),
        stored["texts"].shape[1],
    )
    seen = pixels_ahead(model, paths, 0, 1)
    of_image |= {pixels.tobytes(): vector for pixels, vector in zip(seen, stored["images"], strict=True)}
    return model


def trials(model: object, title: str, paths: Sequence[Path], texts: Sequence[str], column: str, seeds: int) -> None:
    classes = sorted(set(texts))
    for share in (0, 0.02, 0.1, 0.3):
        found, lost = [], []
        for random in map(np.random.default_rng, range(seeds if share else 1)):
            wrong, given = random.choice(len(paths), round(share * len(paths)), replace=False), list(texts)
            for row, other in zip(wrong, np.roll(wrong, 1), strict=True):
                given[row] = (
                    texts[other] if column == "text" else random.choice([c for c in classes if c != texts[row]])
                )
            with tempfile.TemporaryDirectory() as folder, redirect_stdout(log := io.StringIO()), redirect_stderr(log):
                table = Path(folder, "pairs.csv")
                rows = zip(paths, given, range(len(paths)), strict=True)
                table.write_text(csv_text(["file_name", column, "number"], rows))
                is_wrong = np.isin(dropped_rows(model, table), wrong)
            found.append(100 * is_wrong.sum() / max(1, len(wrong)))
            lost.append(100 * (~is_wrong).sum() / (len(paths) - len(wrong)))
        print(f"{title}, {share:.0%} wrong: found {_spread(found)}, dropped of the rest {_spread(lost)}", flush=True)


def _spread(values: list[float]) -> str:
    return f"{np.mean(values):.1f}% ({min(values):.1f} to {max(values):.1f})"


def quality(args: Options, data: Path) -> None:
    captions: dict[Path, list[str]] = {}
    with (data / "metadata.csv").open(newline="") as file:
        for row in csv.DictReader(file):
            captions.setdefault(data.absolute() / row["file_name"], []).append(row["text"].strip())
    paths, first = list(captions), [each[0] for each in captions.values()]
    model = remembering_model(
        args, paths, first + [each.format(name) for each in ("{}", *TEMPLATES) for name in _CLASSES]
    )
    trials(model, f"{len(paths):,} captions", paths, first, "text", args.seeds)
    trials(model, "100 captions", paths[:100], first[:100], "text", args.seeds)
    labels = {}
    for path, texts in captions.items():
        counts = {name: sum(bool(re.search(words, text.lower())) for text in texts) for name, words in _CLASSES.items()}
        if len(named := [name for name in counts if counts[name] > 1]) == 1 and counts[named[0]] > 2:
            labels[path] = named[0]
    for names in (list(_CLASSES), ["dog", "child"], ["bicycle", "skateboard"]):
        some = {path: label for path, label in labels.items() if label in names}
        trials(
            model, f"{len(some)} photos in {len(names)} classes", list(some), list(some.values()), "label", args.seeds
        )


def many_rows(rows: int, images: int, folder: Path) -> None:
    """An image's first pixel is its topic, and a caption starts with its own. Both get noise from a pool."""
    from tests.support.stand_in import StandIn

    random = np.random.default_rng(0)
    topics, noise = random.normal(size=(2, 4096, _WIDTH)).astype(np.float32)
    for number in range(images):
        pixels = random.integers(256, size=(4, 4, 3), dtype=np.uint8)
        pixels[0, 0, :2] = divmod(number % 4096, 256)
        (folder / f"{number}.ppm").write_bytes(b"P6 4 4 255\n" + pixels.tobytes())
    with (folder / "pairs.csv").open("w") as file:
        file.write("file_name,text,number\n")
        for row in range(rows):
            topic = (row % images + 77 * (row * 7919 // images % 10 == 0)) % 4096
            file.write(f"{row % images}.ppm,{topic} is what a caption of the usual length is about {row},{row}\n")

    def vectors(about: Sequence[int], contents: Sequence[bytes]) -> np.ndarray:
        return np.asarray(topics[about] + 2 * noise[[zlib.crc32(each) % 4096 for each in contents]])

    model = StandIn(
        lambda pixels: vectors(
            256 * pixels[:, 0, 0, 0].astype(int) + pixels[:, 1, 0, 0], [*map(np.ndarray.tobytes, pixels)]
        ),
        lambda texts: vectors([int(each.split()[0]) for each in texts], [each.encode() for each in texts]),
        _WIDTH,
    )
    import samestep.tasks.contrastive.saving  # noqa: F401 - the libraries are not the command's own memory

    before, start, own = peak_bytes(), time.process_time(), [_own_bytes()]
    threading.Thread(target=_watch, args=[own], daemon=True).start()
    is_wrong = dropped_rows(model, folder / "pairs.csv") * 7919 // images % 10 == 0
    wrong = np.count_nonzero(np.arange(rows) * 7919 // images % 10 == 0)
    print(f"Found {is_wrong.sum() / wrong:.1%} of the wrong pairs, and dropped {(~is_wrong).sum():,} others")
    print(
        f"{time.process_time() - start:.0f} s of CPU. All vectors would take {(rows + images) * _WIDTH / 2**18:,.0f} MB"
    )
    print(f"Peak memory {peak_bytes() / 2**20:,.0f} MB, from {before / 2**20:,.0f} MB before the command")
    print(f"Without mapped files: {max(own) / 2**20:,.0f} MB, from {own[0] / 2**20:,.0f} MB")


def _own_bytes() -> int:
    return 1024 * int(re.findall(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def _watch(sizes: list[int]) -> None:
    while True:
        time.sleep(0.2)
        sizes.append(_own_bytes())


def main(args: Options) -> None:
    if args.data is None and not args.rows:
        raise UserError("Give --data or --rows.")
    with tempfile.TemporaryDirectory() as os.environ["SAMESTEP_CACHE"], tempfile.TemporaryDirectory() as folder:
        if args.data is None:
            many_rows(args.rows, min(args.rows, args.images), Path(folder))
        else:
            quality(args, args.data)


if __name__ == "__main__":
    run_script(main, Options)
