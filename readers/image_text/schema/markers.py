"""Where an image belongs in a user's text, as each family of models marks it."""

import re
from collections.abc import Iterator

PLAIN_MARKER = re.compile(r"<image>|<\|image\|>")
_PATH = r"(?P<{}>[^<>\"'\n]{{1,4096}}?\.(?i:jpe?g|png|webp|gif|bmp|tiff?|avif|heic)(?:\?[^<>\"'\s]*)?)"
MARKER = re.compile(
    rf"<(?P<tag>img|image)>\s*{_PATH.format('path')}\s*</(?P=tag)>"  # Qwen-VL, and ms-swift 2
    r"|<(?:Img|img|image)>(?:<ImageHere>|\./|)</(?:Img|img|image)>"  # MiniGPT-4, MiniCPM-V
    r"|<\|vision_start\|>(?:<\|image_pad\|>)+<\|vision_end\|>"  # Qwen2-VL
    r"|<\|?image[_ -]?(?P<number>\d{1,3})\|?>"  # Phi, MMMU
    r"|<ImageHere>|<image_placeholder>|<\|image_pad\|>|<start_of_image>|<IMG_CONTEXT>"
    rf"|{PLAIN_MARKER.pattern}"
)


def split_at_images(text: str, marker: re.Pattern[str]) -> Iterator[tuple[bool, str | int | None]]:
    """(False, words), and for each marker (True, the path or the number that it gives its image, if any)."""
    start = 0
    for match in marker.finditer(text):
        yield False, text[start : match.start()]
        named = match.groupdict()
        yield True, named.get("path") or (int(named["number"]) if named.get("number") else None)
        start = match.end()
    yield False, text[start:]
