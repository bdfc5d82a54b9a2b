"""What is done to a continuous recording before it is cut. A model saves it, so that new data gets the same."""

import math
from dataclasses import dataclass, fields
from fractions import Fraction
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from samestep.readers.series.signal.electrodes import is_brain
from samestep.utils.errors import UserError, require

_BLOCK = 1 << 20  # values, which are worked on in float64
_NOTCH_SECONDS = 6.6
_LOWEST_EDGE = 0.001  # Hz, at which the filter lasts about an hour
_MOST_HARMONICS = 40  # MNE widens a notch with its frequency, and they must not meet
_ROOM = 1.02  # a notch's transition bands must lie below half the sampling rate too


@dataclass(frozen=True)
class SignalProcessing:
    """In this order: MNE's default notch and band-pass filters, polyphase resampling, and the reference."""

    rate: float | None = None  # of the recordings before resampling, and assumed for those that state none
    band: tuple[float, float] | None = None  # 0 leaves that side open
    notch: float | None = None
    resample: float | None = None
    reference: str | None = None

    def __post_init__(self) -> None:
        for name in ("rate", "notch", "resample"):
            if (value := getattr(self, name)) is not None and value < (least := 10 if name == "notch" else 1e-9):
                raise UserError(f"--{name} is in Hz and must be at least {least:g}, not {value:g}.")
        low, high = self.band or (0, 1)
        if min(low, high) < 0 or not (low < high or high == 0 < low):
            raise UserError(f"--band {low:g} {high:g}: give the low edge, then the high one, in Hz. 0 leaves one open.")
        if any(0 < edge < _LOWEST_EDGE for edge in (low, high)):
            raise UserError(
                f"--band {low:g} {high:g}: an edge must be at least {_LOWEST_EDGE} Hz, or 0 to leave it open."
            )

    @classmethod
    def of(cls, source: Any) -> "SignalProcessing":
        """From options, or from what a config holds."""
        values = source if isinstance(source, dict) else vars(source)
        given = {field.name: values.get(field.name) for field in fields(cls)}
        return cls(**given | {"band": tuple(given["band"] or ()) or None})  # type: ignore[arg-type]

    @property
    def steps(self) -> dict[str, str]:
        """Each step, by its name, as the flag that asks for it. Without any, the samples stay as they are."""
        values = {
            "band": self.band and f"{self.band[0]:g} {self.band[1]:g}",
            "notch": self.notch and f"{self.notch:g}",
            "resample": self.resample and f"{self.resample:g}",
            "reference": self.reference,
        }
        return {name: f"--{name} {value}" for name, value in values.items() if value}

    @property
    def needs_rate(self) -> bool:
        return bool(self.band or self.notch or self.resample)

    def ratio(self, rate: float | None) -> Fraction:
        """Samples afterwards for each sample before."""
        if not (self.resample and rate):
            return Fraction(1)
        smaller, larger = sorted((self.resample, rate))
        near = Fraction(larger / smaller).limit_denominator(1000)
        return near if self.resample > rate else 1 / near

    def check(self, rate: float, place: str) -> None:
        """An edge that only the resampled signal reaches is accepted: the recording has nothing there to remove."""
        low, high = self.band or (0, 0)
        widest = max(rate, self.resample or 0) / 2
        fits = {"band": low < rate / 2 and high < widest, "notch": (self.notch or 0) * _ROOM + 1 < widest}
        for name, flag in self.steps.items():
            if not fits.get(name, True):
                cause = f"{place} is sampled at {rate:g} Hz, so it holds only frequencies below {rate / 2:g} Hz"
                raise UserError(f"{flag}: {cause}. Lower it, or check the sampling rate.")
        if not 1e-4 <= self.ratio(rate) <= 100:
            raise UserError(f"{self.steps['resample']} is too far from the {rate:g} Hz of {place}. Check both.")

    def harmonics(self, rate: float) -> list[float]:
        count = math.ceil((rate / 2 - 1) / _ROOM / self.notch) - 1 if self.notch else 0
        return [(self.notch or 0) * (number + 1) for number in range(min(count, _MOST_HARMONICS))]

    def filter_seconds(self) -> float:
        """The length that MNE gives the high-pass filter, which is the one that drifts and offsets depend on."""
        low = self.band[0] if self.band else 0
        return 3.3 / min(max(low / 4, 2), low) if low else 0

    def apply(self, values: NDArray[Any], channels: tuple[str, ...], rate: float | None = None) -> NDArray[Any]:
        """`values` is one continuous recording, [channels, time]. A missing value (NaN) stays, and does not spread."""
        rate = rate or self.rate
        done = self._in_blocks(values, rate) if rate and self.needs_rate else np.array(values, np.float32)
        if self.reference:
            _subtract_average(done, [row for row, name in enumerate(channels) if is_brain(name)])
        return done

    def _in_blocks(self, values: NDArray[Any], rate: float) -> NDArray[Any]:
        """Blocks overlap by more than the filters reach, so their borders leave no trace. Small arrays are faster."""
        ratio = self.ratio(rate)
        done = np.empty((len(values), max(1, round(values.shape[1] * ratio))), np.float32)
        high = self.band[1] if self.band and self.band[1] < rate / 2 else 0
        reach = rate * (_NOTCH_SECONDS + self.filter_seconds() + 3.3 / min(2, rate / 2 - high)) + 20 / ratio
        # Each starts on a sample that resampling keeps.
        margin, size = (ratio.denominator * math.ceil(n / ratio.denominator) for n in (reach, max(_BLOCK, 8 * reach)))
        count = max(1, _BLOCK // values.shape[1])
        for first, start in product(range(0, len(values), count), range(0, values.shape[1], size)):
            before, rows = min(margin, start), slice(first, first + count)
            target = done[rows, int(start * ratio) : int((start + size) * ratio)]
            skipped = int(before * ratio)
            part = values[rows, start - before : start + size + margin]
            target[:] = self._filtered(part, rate, skipped + target.shape[1])[:, skipped:]
        return done

    def _filtered(self, values: NDArray[Any], rate: float, length: int) -> NDArray[Any]:
        from scipy.signal import resample_poly

        values, missing = np.array(values, np.float64, order="C"), ~np.isfinite(values)
        for row in np.flatnonzero(missing.any(1)):
            known, unknown = np.flatnonzero(~missing[row]), np.flatnonzero(missing[row])
            values[row, unknown] = np.interp(unknown, known, values[row, known]) if len(known) else 0
        if self.band or self.notch:
            filters = require("mne.filter", "mne", "Filtering with --band or --notch")
            if harmonics := self.harmonics(rate):
                values = filters.notch_filter(values, rate, harmonics, copy=False, verbose="error")
            low, high = (edge if 0 < edge < rate / 2 else None for edge in self.band or (0, 0))
            if low or high:
                values = filters.filter_data(values, rate, low, high, copy=False, verbose="error")
        if (ratio := self.ratio(rate)) != 1:
            # The filter's ripple would turn an amplifier's offset, of many millivolts, into a tone.
            level = values.mean(1, keepdims=True)
            padding = "reflect" if values.shape[1] > 1 else "edge"
            values = resample_poly(values - level, ratio.numerator, ratio.denominator, axis=1, padtype=padding)
            values = values[:, :length] + level
            nearest = (np.arange(length) / float(ratio)).round().astype(int)
            missing = missing[:, nearest.clip(max=missing.shape[1] - 1)]
        values[missing] = np.nan
        return values[:, :length]


def _subtract_average(values: NDArray[Any], rows: list[int]) -> None:
    """At each moment, of those of `rows` that have a value."""
    step = max(1, _BLOCK // len(values))
    for start in range(0, values.shape[1], step):
        part = values[rows, start : start + step].astype(np.float64)
        part[~np.isfinite(part)] = np.nan
        values[rows, start : start + step] = part - np.nansum(part, 0) / np.maximum(1, (~np.isnan(part)).sum(0))
