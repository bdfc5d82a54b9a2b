"""Writing one EXIF value readably. Each writer returns None for a value that says nothing, such as 0/0."""

import math
import re
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from numbers import Real

Writer = Callable[[object], str | None]
MAX_LENGTH = 80
_NUMBER = re.compile(r"(?:f/?)?\s*([-+]?\d{1,12}(?:\.\d+)?(?:e[-+]?\d+)?)(?:/(\d{1,12}))?\s*(mm|s|sec|m|ev)?", re.I)
_NOT_A_VALUE = {"nan", "NaN", "inf", "-inf", "undef", "null", "n/a", "N/A"}


def text(value: object) -> str | None:
    """Cameras pad strings with NULs and spaces, and leave old memory after the first NUL."""
    if isinstance(value, list | tuple):
        value = " ".join(str(part) for part in value[:MAX_LENGTH] if isinstance(part, str | Real))
    if isinstance(value, bytes):
        value = value.decode("latin-1")
    if not isinstance(value, str | Real):
        return None
    string = str(value).partition("\0")[0]
    # Pillow reads every string as Latin-1, and many are UTF-8.
    with suppress(UnicodeError):
        string = string.encode("latin-1").decode()
    string = unicodedata.normalize("NFKC", string[: 10 * MAX_LENGTH])
    words = "".join(c for c in string if c.isprintable() or c.isspace()).split()
    string = " ".join(words)[:MAX_LENGTH].rstrip()
    return string if any(c.isalnum() for c in string) and string not in _NOT_A_VALUE else None


def number(value: object) -> float | None:
    """From a rational, the first of several, one byte, or text such as `1/60 sec` and `f/2.8`."""
    if isinstance(value, list | tuple | bytes):
        value = value[0] if value and (not isinstance(value, bytes) or len(value) == 1) else None
    try:
        if isinstance(value, str) and (match := _NUMBER.fullmatch(value.strip("\0 []"))):
            value = float(match[1]) / float(match[2] or 1)
        result = float(value) if isinstance(value, Real) else math.nan
    except (ArithmeticError, ValueError, TypeError):
        return None
    return result if math.isfinite(result) else None


def is_worded(value: object) -> bool:
    """True of text that a tool has already made readable, such as `Aperture priority`."""
    words = text(value) if isinstance(value, str) else None
    return words is not None and any(c.isalpha() for c in words)


def short(value: float) -> str:
    return f"{round(value, 2) + 0.0:.10g}"


def quantity(write: Callable[[float], str] = short, positive: bool = False) -> Writer:
    def writer(value: object) -> str | None:
        amount = number(value)
        if amount is None:
            return text(value) if is_worded(value) else None
        try:
            return None if positive and amount <= 0 else write(amount)
        except ArithmeticError:
            return None

    return writer


def _seconds(time: float) -> str:
    return f"1/{round(1 / time)} sec" if time < 0.3 else f"{short(time)} sec"


seconds = quantity(_seconds, positive=True)
f_number = quantity(lambda ratio: f"f/{ratio:.1f}", positive=True)
millimetres = quantity(lambda length: f"{length:.1f} mm", positive=True)


def apex(writer: Writer, power: float) -> Writer:
    """EXIF stores these as logarithms. A value with a unit has been converted already."""

    def write(value: object) -> str | None:
        if is_worded(value):
            return writer(value)
        stops = number(value)
        return writer(2 ** (power * stops)) if stops is not None and abs(stops) < 32 else None

    return write


def choice(names: Mapping[int, str] | Sequence[str]) -> Writer:
    table = dict(names.items() if isinstance(names, Mapping) else enumerate(names))
    return quantity(lambda code: table.get(int(code), f"Unknown ({int(code)})"))


def _flash(code: float) -> str:
    bits = int(code)
    parts = (
        "No flash function" if bits & 32 else "Flash fired" if bits & 1 else "Flash did not fire",
        ("", "", "return not detected", "return detected")[bits >> 1 & 3],
        ("", "forced", "suppressed", "auto")[bits >> 3 & 3],
        "red-eye reduction" if bits & 64 else "",
    )
    # Not commas, which separate one tag from the next.
    return "; ".join(filter(None, parts))


flash = quantity(_flash)


def version(value: object) -> str | None:
    digits = text(f"{value:04}" if isinstance(value, int) else value)
    return f"{int(digits[:2])}.{digits[2:]}" if digits and re.fullmatch(r"[0-9]{4}", digits) else digits


def components(value: object) -> str | None:
    if is_worded(value):
        return re.sub(r"[-,\s]", "", text(value) or "")
    if isinstance(value, str):
        value = [int(code) for code in re.findall("[0-9]", value)] or value.encode(errors="ignore")
    codes = value[:4] if isinstance(value, bytes | list | tuple) else ()
    names = {1: "Y", 2: "Cb", 3: "Cr", 4: "R", 5: "G", 6: "B"}
    return "".join(names.get(code, "") for code in codes if isinstance(code, int)) or None


def colour_pattern(value: object) -> str | None:
    """The sensor's colour filters, such as RGGB. The bytes begin with the pattern's two sides."""
    if isinstance(value, bytes):
        return "".join("RGBCMYW"[code] for code in value[4:20] if code < 7) or None
    return text(value)


def date(value: object) -> str | None:
    match = re.match(r"([1-9]\d{3})[-:/](\d\d)[-:/](\d\d)(?:[ T](\d\d:\d\d:\d\d))?", text(value) or "")
    return f"{match[1]}-{match[2]}-{match[3]} {match[4] or ''}".strip() if match else None
