"""What using a trained model takes in every task: a device, and inputs as training would have read them."""

import io
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, redirect_stderr
from itertools import islice
from pathlib import Path
from typing import IO, Any, TypeVar

import numpy as np
import torch
from accelerate import Accelerator
from PIL.Image import Image
from PIL.ImageFile import ImageFile
from torch import Tensor

from samestep.engine.toolkit import avoid_planned_attention, join_processes, resolve_precision
from samestep.readers.image_text.schema.cells import text_in
from samestep.readers.images.arrays import image_of_array
from samestep.readers.images.checks import check_images
from samestep.readers.images.depth import EACH_ITS_OWN, Levels
from samestep.readers.images.files import ImageRef, as_shown, open_image
from samestep.utils.errors import BadExample, UserError
from samestep.utils.text.terminal import say

Picture = Image | ImageRef | str | os.PathLike[str] | bytes | IO[bytes] | np.ndarray | Tensor
T = TypeVar("T")


def pick_device(name: str | None) -> torch.device:
    """What --device means. Without it, the accelerator if there is one."""
    try:
        probe = torch.zeros(1, device=name or torch.accelerator.current_accelerator(check_available=True))
        probe.cpu()  # the meta device holds no values
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = str(error).partition("\n")[0][:200]
        raise UserError(f"--device {name} cannot be used ({cause}). Try --device cpu.") from None
    avoid_planned_attention()
    return probe.device


def pick_precision(name: str | None, device: torch.device) -> str:
    """What --mixed_precision means: no, bf16 or fp16. Without it, bf16 on a GPU that has it."""
    precision = resolve_precision(name, device)
    if precision == "fp16" and device.type == "cpu":
        raise UserError("--mixed_precision fp16 needs a GPU. On a CPU, use bf16 or no.")
    return precision


def autocast(precision: str | None, device: torch.device) -> AbstractContextManager[object]:
    """For --mixed_precision. The weights stay in float32, so a model's fingerprint is the same in any precision."""
    dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(pick_precision(precision, device))
    return nullcontext() if dtype is None else torch.autocast(device.type, dtype)


@contextmanager
def sharing_work(device: str | None) -> Iterator[Accelerator | None]:
    """Under `accelerate launch`, joins the other processes. Each uses its own device, and only the first one talks."""
    if int(os.environ.get("WORLD_SIZE") or 1) == 1:
        yield None
        return
    if device and pick_device(device).type != "cpu" and ":" in device:
        raise UserError(f"--device {device} would put all processes on one device. Leave it out.")
    accelerator = join_processes(on_cpu=device is not None and pick_device(device).type == "cpu")
    with nullcontext() if accelerator.is_main_process else redirect_stderr(io.StringIO()):
        yield accelerator


def readable_images(paths: Sequence[Path]) -> tuple[list[Path], list[int]]:
    """With their content ids. A bad file among good ones costs a warning, and no good one is an error."""
    usable, ids, bad = [], [], []
    for path, facts in zip(paths, check_images(map(ImageRef.of, paths)), strict=True):
        if isinstance(facts, BadExample):
            bad.append(facts)
        else:
            usable.append(path)
            ids.append(facts.id)
    if not usable:
        raise bad[0] if bad else UserError("There are no images there. Name image files, or a folder of them.")
    for each in bad:
        say(f"warning: left out {each}", file=sys.stderr)
    return usable, ids


def open_pictures(
    pictures: Picture | Iterable[Picture], shrink_to: int | None = None, white: Levels = EACH_ITS_OWN
) -> Iterator[Image]:
    """Upright, 8-bit RGB and on white, as `open_image` gives them to training. One picture is a batch of one."""
    return (decoded(picture, shrink_to, white) for picture in undecoded(pictures, white))


def undecoded(pictures: Picture | Iterable[Picture], white: Levels) -> Iterator[Image | ImageRef]:
    """The caller's own Pillow images are touched only here, so other threads may decode what this gives."""
    several: Any = [pictures] if _is_one(pictures) else pictures
    for number, picture in enumerate(several, 1):
        name = f"Image {number}"
        if isinstance(picture, ImageRef):
            yield picture
        elif isinstance(picture, Image):
            yield _undecoded_file(picture) or as_shown(picture, white)
        elif isinstance(picture, str | os.PathLike):
            yield ImageRef.of(Path(picture).expanduser())
        elif isinstance(picture, bytes | bytearray | memoryview):
            yield ImageRef(name, "", data=bytes(picture))
        elif isinstance(picture, Tensor):
            yield image_of_array((picture.float() if picture.is_floating_point() else picture).numpy(force=True), white)
        elif isinstance(picture, np.ndarray):
            yield image_of_array(picture, white)
        elif hasattr(picture, "read"):
            yield ImageRef(name, "", data=picture.read())
        else:
            raise UserError(f"{name} is a {type(picture).__name__}. Give a path, bytes, a Pillow image or an array.")


def _is_one(pictures: object) -> bool:
    if isinstance(pictures, np.ndarray | Tensor):
        return pictures.ndim in (2, 3)  # an array of one dimension may hold paths
    is_file = hasattr(pictures, "read")
    return is_file or isinstance(pictures, str | bytes | bytearray | memoryview) or not isinstance(pictures, Iterable)


def decoded(picture: Image | ImageRef, shrink_to: int | None, white: Levels) -> Image:
    return open_image(picture, shrink_to, white) if isinstance(picture, ImageRef) else picture


def _undecoded_file(picture: Image) -> ImageRef | None:
    """Only the decoder can shrink a JPEG as training does, or see that colours have 16 bits."""
    if not isinstance(picture, ImageFile) or picture.format not in ("JPEG", "MPO", "PNG", "TIFF"):
        return None
    if not picture.tile or picture.fp is None or picture.tell():  # decoded and perhaps edited, or at a later frame
        return None
    picture.fp.seek(0)
    return ImageRef(str(picture.filename or "The image"), "", data=picture.fp.read())


def clean_texts(texts: str | Iterable[str]) -> list[str]:
    """As a table's cells are read for training. One text is a batch of one, and not a batch of its letters."""
    return [text_in(text) for text in ([texts] if isinstance(texts, str) else texts)]


def batches(items: Iterable[T], size: int) -> Iterator[list[T]]:
    remaining = iter(items)
    while batch := list(islice(remaining, size)):
        yield batch
