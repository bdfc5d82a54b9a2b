"""Signals for the demo: a caricature of four-electrode EEG, with one rhythm for each class."""

import numpy as np

from samestep.readers.series.signal.recording import Recording, Signal

CHANNELS = ("TP9", "AF7", "AF8", "TP10")
RATE = 128
RHYTHMS = {"drowsy": (4, 7), "relaxed": (8, 12), "focused": (15, 22)}  # Hz


def simulate(count: int, seed: int, seconds: int = 8) -> list[Recording]:
    """Bursts of the class's rhythm, mixed into each channel under drift, noise and blinks."""
    random = np.random.default_rng(seed)
    time = np.arange(seconds * RATE) / RATE
    recordings = []
    for index in range(count):
        label = list(RHYTHMS)[index % len(RHYTHMS)]
        bursts = 1 + 0.6 * np.sin(2 * np.pi * (random.uniform(0.2, 0.6) * time + random.random()))
        rhythm = bursts * np.sin(2 * np.pi * (random.uniform(*RHYTHMS[label]) * time + random.random()))
        blinks = np.exp(-(((time - random.uniform(0, seconds, (2, 1))) / 0.1) ** 2)).sum(0)
        noise = random.normal(size=(2, len(time), len(CHANNELS)))
        values = np.outer(rhythm, random.uniform(4, 12, len(CHANNELS))) + np.outer(blinks, [10, 40, 40, 10])
        values += 0.4 * noise[0].cumsum(0) + 3 * noise[1]
        signal = Signal(values.astype(np.float32))
        recordings.append(Recording(signal, CHANNELS, "simulated", f"{seed}-{index}", label, rate=RATE))
        recordings[-1].survey()
    return recordings
