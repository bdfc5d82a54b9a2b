"""WebDataset shards of JPEGs, made from photos, for the benchmarks of loading."""

import io
import random
import tarfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from PIL import Image, ImageOps

from samestep.readers.images.files import find_images, open_image

_CAPTION = "a small brown dog runs on the beach near a child with a red ball in front of the white house"


def make_jpegs(photos: str, size: tuple[int, int], quality: int) -> list[bytes]:
    """Each photo under `photos`, scaled and cropped to `size`."""
    jpegs = []
    for path in find_images([photos])[:256]:
        file = io.BytesIO()
        ImageOps.fit(open_image(path, max(size)), size, Image.Resampling.LANCZOS).save(file, "JPEG", quality=quality)
        jpegs.append(file.getvalue())
    return jpegs


def write_shard(path: Path, samples: Iterable[Mapping[str, bytes]], first: int = 0) -> Path:
    """Each sample has its files by their suffixes."""
    with tarfile.open(path, "w") as archive:
        for number, sample in enumerate(samples, first):
            for suffix, data in sample.items():
                header = tarfile.TarInfo(f"{number:09d}.{suffix}")
                header.size = len(data)
                archive.addfile(header, io.BytesIO(data))
    return path


def write_shards(folder: Path, jpegs: Sequence[bytes], shards: int, samples: int) -> str:
    """The JPEGs take turns. Bytes after each one's end, which decoders ignore, make every sample distinct."""
    draw = random.Random(0)
    folder.mkdir(parents=True, exist_ok=True)

    def sample(number: int) -> dict[str, bytes]:
        image = jpegs[number % len(jpegs)] + draw.randbytes(draw.randrange(8, 1000))
        return {"jpg": image, "txt": " ".join(draw.choices(_CAPTION.split(), k=12)).encode()}

    for shard in range(shards):
        numbers = range(shard * samples, (shard + 1) * samples)
        write_shard(folder / f"{shard:05d}.tar", map(sample, numbers), numbers.start)
    return f"{folder}/{{00000..{shards - 1:05d}}}.tar"
