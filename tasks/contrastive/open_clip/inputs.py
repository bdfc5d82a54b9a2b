"""open_clip's own preprocessing and tokenizers, in the form that the loaders take."""

import json
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
from PIL import Image

from samestep.tasks.common.towers.pixels import Preprocessing
from samestep.tasks.common.towers.text import Tokenizing, load_tokenizer, save_tokenizer
from samestep.tasks.contrastive.open_clip.source import CONFIG, Config, library, quiet_open_clip
from samestep.utils.errors import UserError

_LONGEST_STRIP = 16  # a picture of a greater aspect ratio would be enlarged to gigabytes before it is cropped
# Which padding a text tower never reads: all of it, what follows the pooled token, or none.
Unread = Literal["all", "after_greatest", "after_eos", "none"]


@dataclass(frozen=True)
class OpenClipPreprocessing(Preprocessing):
    """open_clip rounds a centre crop in its own way, and can also pad a picture to fit."""

    resize_mode: str = "shortest"
    fill_color: int | tuple[int, ...] = 0

    @classmethod
    def from_settings(cls, settings: dict[str, Any]) -> "OpenClipPreprocessing":
        """From a model's `preprocess_cfg`."""
        height, width = np.broadcast_to(settings["size"], 2).tolist()
        mean, std = (tuple(np.broadcast_to(settings[name], 3).tolist()) for name in ("mean", "std"))
        resample = Image.Resampling.BILINEAR if settings["interpolation"] == "bilinear" else Image.Resampling.BICUBIC
        mode, fill = settings["resize_mode"], settings["fill_color"]
        side = max(height, width) if mode == "shortest" else None
        return cls(height, width, side, resample.value, mean, std, resize_mode=mode, fill_color=fill)

    def __post_init__(self) -> None:
        if not isinstance(self.fill_color, int):  # JSON gives a list
            object.__setattr__(self, "fill_color", tuple(self.fill_color))

    def __call__(self, picture: Image.Image) -> np.ndarray:
        if self.shorter_side and max(picture.size) > _LONGEST_STRIP * min(picture.size):
            return super().__call__(picture)
        for step in _resizing((self.height, self.width), self.resize_mode, self.resample, self.fill_color):
            picture = step(picture)
        return np.asarray(picture).transpose(2, 0, 1)

    def augmented(self, picture: Image.Image, min_area: float, flip: bool) -> np.ndarray:
        if self.resize_mode == "longest" and min_area < 1:  # the crop is padded too, and not squashed
            left, top, right, bottom = map(round, self._random_box(*picture.size, min_area))
            picture, min_area = picture.crop((left, top, max(right, left + 1), max(bottom, top + 1))), 1.0
        return super().augmented(picture, min_area, flip)


@cache
def _resizing(
    size: tuple[int, int], mode: str, resample: int, fill: int | tuple[int, ...]
) -> list[Callable[[Image.Image], Image.Image]]:
    """The transform's steps before the last two, which make a tensor and normalise it."""
    settings = {"resize_mode": mode, "interpolation": Image.Resampling(resample).name.lower(), "fill_color": fill}
    return list(library().image_transform(size, is_train=False, **settings).transforms[:-2])


class _ByteTokenizer:
    """What is asked of a tokenizer of transformers, for one of open_clip's own. Those can read any text."""

    unk_token_id = None

    def __init__(self, own: Any) -> None:
        self.own, self.pad_token_id = own, own.pad_token_id

    def __call__(self, texts: str | Sequence[str], **_: Any) -> dict[str, Any]:
        encode = partial(self.own.encode, add_special_tokens=True)
        return {"input_ids": encode(texts) if isinstance(texts, str) else list(map(encode, texts))}

    def get_vocab(self) -> dict[str, int]:
        return getattr(self.own, "encoder", {})


@dataclass
class OpenClipTokenizing(Tokenizing):
    """`own` is open_clip's tokenizer, and `tokenizer` the one of transformers inside it, or a stand-in."""

    own: Any = None
    unread: Unread = "none"

    @classmethod
    def of(cls, own: Any, unread: Unread, max_length: int | None = None) -> "OpenClipTokenizing":
        is_fixed = unread == "none"
        limit = own.context_length if is_fixed else min(own.context_length, max_length or own.context_length)
        return cls(
            own.tokenizer if hasattr(own, "tokenizer") else _ByteTokenizer(own), limit, is_fixed, own=own, unread=unread
        )

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        rows: list[list[int]] = self.own(list(texts), context_length=self.max_length).tolist()
        return rows if self.fixed_length else [row[: self._length_read(row)] for row in rows]

    def _length_read(self, row: list[int]) -> int:
        pad = self.own.pad_token_id or 0
        last = max((place for place, token in enumerate(row) if token != pad), default=0)
        pooled = {"after_greatest": max(row), "after_eos": self.own.eot_token_id}.get(self.unread)
        return 1 + max(last, row.index(pooled) if pooled in row else 0)

    def count_cut(self, texts: Sequence[str]) -> int:
        with quiet_open_clip():
            return sum(len(self.own.encode(text, add_special_tokens=True)) > self.max_length for text in texts)


def open_tokenizer(config: Config, folder: Path | None) -> Any:
    """From the files in `folder` if it has them, and otherwise from where the configuration says."""
    named = config["model_cfg"]["text_cfg"].get("hf_tokenizer_name")
    has_files = folder is not None and (not named or any([*folder.glob("tokenizer*"), *folder.glob("vocab*")]))
    with tempfile.TemporaryDirectory() as name, quiet_open_clip():
        if not has_files:
            write_config(config, folder := Path(name))
            if named:
                save_tokenizer(load_tokenizer(named), folder)
        elif named:
            load_tokenizer(str(folder))  # refuses one that needs code from the folder, which open_clip would offer
        try:
            tokenizer = library().get_tokenizer(f"local-dir:{folder}")
        except (OSError, ValueError, TypeError, ImportError) as error:
            raise UserError(f"open_clip cannot make this model's tokenizer: {' '.join(str(error).split())}") from None
    # Some configurations shorten a long text at random. Here a text always gives the same tokens.
    tokenizer.reduction_fn = None
    return tokenizer


def write_config(config: Config, folder: Path, tokenizer: Any = None) -> None:
    """And the tokenizer's files. CLIP's own tokenizer has none, since it comes with open_clip."""
    model = config["model_cfg"]
    if hasattr(tokenizer, "tokenizer"):
        save_tokenizer(tokenizer.tokenizer, folder)
    elif hasattr(tokenizer, "save_pretrained"):
        model = model | {"text_cfg": model["text_cfg"] | tokenizer.save_pretrained(folder)}
    (folder / CONFIG).write_text(json.dumps(config | {"model_cfg": model}, indent=2) + "\n", encoding="utf-8")
