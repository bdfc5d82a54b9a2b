"""WebDataset shards of JPEGs, made from photos, for the benchmarks of loading."""

import io
import random
import tarfile
from collections.abc import Sequence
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


def write_shards(folder: Path, jpegs: Sequence[bytes], shards: int, samples: int) -> str:
    """The JPEGs take turns. Bytes after each one's end, which decoders ignore, make every sample distinct."""
    draw = random.Random(0)
    folder.mkdir(parents=True, exist_ok=True)
    for shard in range(shards):
        with tarfile.open(folder / f"{shard:05d}.tar", "w") as archive:
            for number in range(shard * samples, (shard + 1) * samples):
                image = jpegs[number % len(jpegs)] + draw.randbytes(draw.randrange(8, 1000))
                caption = " ".join(draw.choices(_CAPTION.split(), k=12)).encode()
                for suffix, data in (("jpg", image), ("txt", caption)):
                    header = tarfile.TarInfo(f"{number:09d}.{suffix}")
                    header.size = len(data)
                    archive.addfile(header, io.BytesIO(data))
    return f"{folder}/{{00000..{shards - 1:05d}}}.tar"
