"""The demo's data: glyphs of the DejaVu fonts, captioned with their Unicode names."""

import random
import unicodedata
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from fontTools.ttLib import TTFont
from PIL import Image, ImageDraw, ImageFont

from samestep.readers.image_text.options import ImageTextOptions
from samestep.readers.image_text.reader import load_splits
from samestep.readers.io.cache import cached
from samestep.readers.splits.policy import Splits
from samestep.utils.logger import Logger
from samestep.utils.text.csv_output import csv_text
from samestep.utils.text.fonts import font_folder

_FONTS = [f"DejaVu{family}{weight}" for family in ("Sans", "Serif", "SansMono") for weight in ("", "-Bold")]
_SIDE = 48


def load_splits_or_demo(
    args: ImageTextOptions, logger: Logger, load: Callable[[ImageTextOptions], Splits[Any]] = load_splits
) -> Splits[Any]:
    """Read and report the images and texts that the options name or, where they name none, the glyphs."""
    if args.is_demo:
        logger.log_messages("No --train_data, so this is the demo: glyphs of the DejaVu fonts and their Unicode names.")
    splits = load(replace(args, train_data=(str(glyph_folder()),)) if args.is_demo else args)
    splits.report(logger, args)
    return splits


def glyph_folder() -> Path:
    """train/ and validation/ with a metadata.csv each. A tenth of the names are only in validation/."""
    return cached("demo", "glyphs", _draw_all)


def _draw_all(folder: Path) -> None:
    pictures: dict[str, dict[str, Image.Image]] = {}
    # Latin A, Greek Alpha and Cyrillic A are one picture. It keeps its first name, so no held-out one is trained on.
    seen = {Image.new("L", (_SIDE, _SIDE), 255).tobytes()}
    for font_name in _FONTS:
        path = font_folder() / f"{font_name}.ttf"
        font = ImageFont.truetype(path, 32, layout_engine=ImageFont.Layout.BASIC)
        with TTFont(path, lazy=True) as tables:
            letters = [chr(code) for code in sorted(tables.getBestCmap())]
        for letter in letters:
            name = unicodedata.name(letter, "").lower()
            if name and unicodedata.category(letter)[0] in "LNPS":
                picture = Image.new("L", (_SIDE, _SIDE), 255)
                ImageDraw.Draw(picture).text((_SIDE / 2, _SIDE * 0.75), letter, 0, font, anchor="ms")
                if picture.tobytes() not in seen:
                    seen.add(picture.tobytes())
                    pictures.setdefault(name, {})[f"{ord(letter):04x}-{font_name}.png"] = picture
    # An unseen name can be guessed only from words that other names have taught.
    uses = Counter(word for name in pictures for word in set(name.split()))
    names = sorted(name for name in pictures if all(uses[word] >= 8 for word in name.split()))
    held_out = set(random.Random(0).sample(names, len(names) // 10))
    for split, chosen in (
        ("train", [name for name in names if name not in held_out]),
        ("validation", sorted(held_out)),
    ):
        (folder / split).mkdir()
        rows = [(file, name) for name in chosen for file in pictures[name]]
        for file, name in rows:
            pictures[name][file].save(folder / split / file, compress_level=1)
        (folder / split / "metadata.csv").write_text(csv_text(["file_name", "text"], rows), encoding="utf-8")
