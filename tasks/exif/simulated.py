"""Simulated cameras for the demo, and splices made by script. No real camera is modelled."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw
from PIL.ExifTags import IFD, Base
from PIL.TiffImagePlugin import IFDRational
from scipy import ndimage

from samestep.readers.io.cache import cached

Pixels = NDArray[np.uint8]


@dataclass(frozen=True)
class Camera:
    name: str
    iso: int  # decides the noise
    sharpening: float  # below 0 it blurs
    quality: int
    bayer: bool  # records one colour at each pixel and interpolates the others

    def develop(self, scene: NDArray[np.float64], rng: np.random.Generator) -> Pixels:
        pixels = scene + rng.normal(0, self.iso**0.5 / 3, scene.shape)
        if self.bayer:
            filters = np.tile([[0, 1], [1, 2]], (len(scene) // 2, len(scene) // 2))
            seen = (filters[..., None] == np.arange(3)).astype(np.float64)
            kernel = np.outer([1, 2, 1], [1, 2, 1])[..., None]
            pixels = ndimage.convolve(pixels * seen, kernel) / ndimage.convolve(seen, kernel)
        pixels += self.sharpening * (pixels - ndimage.gaussian_filter(pixels, (1, 1, 0)))
        developed: Pixels = pixels.round().clip(0, 255).astype(np.uint8)
        return developed

    def shoot(self, path: Path, size: int, rng: np.random.Generator) -> None:
        exif = Image.Exif()
        exif.update({Base.Make: "Simulated", Base.Model: self.name})
        exif.get_ifd(IFD.Exif).update(
            {
                Base.ISOSpeedRatings: self.iso,
                Base.Sharpness: 0 if self.sharpening == 0 else 1 if self.sharpening < 0 else 2,
                Base.SensingMethod: 2 if self.bayer else 4,
                Base.CompressedBitsPerPixel: IFDRational(self.quality - 50, 10),
            }
        )
        photo = Image.fromarray(self.develop(_scene(size, rng), rng))
        photo.save(path, exif=exif, quality=self.quality, subsampling=2 if self.bayer else 0)


CAMERAS = (
    Camera("Alder", 100, 0.0, 97, bayer=False),
    Camera("Birch", 1600, 1.5, 95, bayer=True),
    Camera("Cedar", 400, -1.0, 90, bayer=True),
    Camera("Elm", 3200, 0.0, 96, bayer=False),
    Camera("Hazel", 200, 1.5, 60, bayer=True),
    Camera("Larch", 6400, -1.0, 98, bayer=False),
    Camera("Maple", 800, 1.5, 80, bayer=False),
    Camera("Rowan", 6400, 0.0, 70, bayer=True),
)


def _scene(size: int, rng: np.random.Generator) -> NDArray[np.float64]:
    """Discs on a gradient. Every camera draws from the same scenes, so the scene gives no camera away."""
    image = Image.fromarray(rng.integers(50, 206, (3, 3, 3), dtype=np.uint8)).resize((size, size))
    draw = ImageDraw.Draw(image)
    for _ in range(12):
        draw.circle(rng.uniform(0, size, 2).tolist(), rng.uniform(4, size / 5), tuple(rng.integers(40, 216, 3)))
    return np.asarray(image, dtype=np.float64)


def simulate_photos(folder: Path, per_camera: int, size: int, seed: int = 0) -> list[Path]:
    """Write JPEGs with EXIF. `size` is even."""
    folder.mkdir(parents=True, exist_ok=True)
    paths = []
    for shot in range(per_camera):
        for number, camera in enumerate(CAMERAS):
            paths.append(folder / f"simulated_{camera.name.lower()}_{shot:03}.jpg")
            camera.shoot(paths[-1], size, np.random.default_rng([seed, number, shot]))
    return paths


def make_splice(
    host: Pixels, guest: Pixels, rng: np.random.Generator, grid: int = 1
) -> tuple[Pixels, NDArray[np.bool_]]:
    """Paste an ellipse of `guest`, unscaled and unblended, into `host`. It covers 5 to 25% of the smaller photo.

    It is cut and pasted at multiples of `grid` pixels. With 16 it keeps its place on the JPEG blocks.
    """
    height, width = np.minimum(host.shape[:2], guest.shape[:2])
    share, stretch = rng.uniform(0.05, 0.25), rng.uniform(0.7, 1 / 0.7)
    tall, wide = (int(2 * np.sqrt(share / np.pi) * side) for side in (height * stretch, width / stretch))
    ellipse = np.hypot(np.linspace(-1, 1, tall)[:, None], np.linspace(-1, 1, wide)) <= 1

    def place(photo: Pixels) -> tuple[slice, slice]:
        top, left = rng.integers(photo.shape[0] - tall + 1), rng.integers(photo.shape[1] - wide + 1)
        top, left = top // grid * grid, left // grid * grid
        return slice(top, top + tall), slice(left, left + wide)

    spliced, mask = host.copy(), np.zeros(host.shape[:2], dtype=bool)
    mask[place(host)] = ellipse
    spliced[mask] = guest[place(guest)][ellipse]
    return spliced, mask


def write_splice_set(
    folder: Path, pairs: Iterable[tuple[Pixels, Pixels]], rng: np.random.Generator, grid: int = 1
) -> None:
    """One splice for each host and guest, as PNG files with a `metadata.csv` that `samestep splice` reads."""
    rows = ["file_name,mask"]
    folder.mkdir(parents=True, exist_ok=True)
    for number, (host, guest) in enumerate(pairs):
        names = f"splice_{number:03}.png", f"truth_{number:03}.png"
        for name, pixels in zip(names, make_splice(host, guest, rng, grid), strict=True):
            Image.fromarray(pixels).save(folder / name, compress_level=1)
        rows.append(",".join(names))
    (folder / "metadata.csv").write_text("\n".join(rows) + "\n", encoding="utf-8")


def demo_folders() -> tuple[Path, Path, Path]:
    """The demo's photos, splices between larger ones from the same cameras, and such larger ones to calibrate on."""

    def write(root: Path) -> None:
        simulate_photos(root / "photos", per_camera=30, size=128)
        photos = [np.asarray(Image.open(path)) for path in simulate_photos(root / "sources", 1, size=320, seed=1)]
        simulate_photos(root / "untouched", 3, size=320, seed=2)
        pairs = list(zip(photos, photos[1:] + photos[:1], strict=True))
        write_splice_set(root / "splices", pairs, np.random.default_rng(0))

    root = cached("demo", "simulated cameras", write)
    return root / "photos", root / "splices", root / "untouched"
