"""What a channel's name says: which electrode it is, however the recorder spells it, and whether it is on the head."""

import re
from collections.abc import Sequence
from functools import lru_cache

from samestep.readers.tables.table import plain_name

_KIND = re.compile(r"^(eeg|raw|pol)[\W_]+|^eeg(?=[a-z]{1,3}[\dz])")
_COMMON_REFERENCE = re.compile(r"[-_: ]+(ref\d?|le|ar|avg?|car|org)\W*$")
_EAR_REFERENCE = re.compile(r"(?<=[\dz])[-:] ?([am][12]){1,2}$")
_UNIT = re.compile(r"[-_ ]*[(\[_ ][uµμ]v[)\]]?$")
_RENAMED = {"t3": "t7", "t4": "t8", "t5": "p7", "t6": "p8"}  # from the 10-20 system to the 10-10 system
_POSITION = re.compile(r"[afctpoin]{1,3}(\d|z)")
_POSITIONS = re.compile(r"(([amio]|af[fp]?|[fctp][fctpo]{0,2})(10|[1-9]|z)h?)+")  # a bipolar channel has two
_NOT_BRAIN = re.compile(
    r"e[cko]g|emg|^[lr]oc\b|(?<![a-z])(aux|acc(el\w*|[xyz])?|gyro\w*|resp\w*|temp\w*|pleth|ppg|gsr|eda|pulse|snore"
    r"|(air)?flow|chin|thor\w*|abd\w*|photic|audio|s[ap]o2|status|trig(ger)?|marker|sti)(?![a-z])"
)


@lru_cache(maxsize=4096)
def electrode(name: str) -> str:
    """`EEG Fp1-REF`, `FP1` and `Fp1.` are one electrode, and so are T3 and T7. `Fp1-F7` is another channel."""
    bare = _COMMON_REFERENCE.sub("", _UNIT.sub("", _KIND.sub("", name.strip().lower())))
    # A bare number, as of `EEG 1`, would be taken for a position.
    if not re.search("[a-z]", bare):
        return plain_name(name)
    return plain_name(re.sub(r"\bt[3-6]\b", lambda old: _RENAMED[old[0]], bare))


def site(name: str) -> str:
    """As `electrode`, and whichever ear or mastoid it is measured against: `C3-A2` and `C3-M2` lie at C3."""
    return electrode(_EAR_REFERENCE.sub("", name.strip().lower()))


def mirrored(names: Sequence[str]) -> list[int]:
    """Each channel's twin over the other hemisphere, as F4 is F3's and Fp2-F8 is Fp1-F7's, or else its own place."""

    def other_side(number: re.Match[str]) -> str:
        return str(int(number[0]) + (1 if int(number[0]) % 2 else -1))

    own = list(map(electrode, names))
    places = {name: place for place, name in enumerate(own) if _POSITIONS.fullmatch(name) and own.count(name) == 1}
    twins = (re.sub(r"\d+", other_side, name) if name in places else "" for name in own)
    return [places.get(twin, place) for place, twin in enumerate(twins)]


def is_on_scalp(name: str) -> bool:
    """Whether the name starts with a position of the 10-5 system, or with EEG."""
    return bool(_POSITION.match(electrode(name)) or name.lower().startswith("eeg"))


def is_brain(name: str) -> bool:
    """False where the name is that of the eyes, the heart, a muscle or another sensor."""
    return not _NOT_BRAIN.search(name.lower())
