"""Randomness as a function of where the run is, so that no generator's state has to survive a restart."""

import os
import random
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import xxhash

from samestep.engine.devices import repeatable_resizing


def derive_seed(*place: int | str) -> int:
    return xxhash.xxh3_64_intdigest(" ".join(map(str, place)).encode()) >> 1


def content_keys(inputs: Iterable[np.ndarray]) -> torch.Tensor:
    """For `dropout_keys`, where equal inputs are run once in a micro-batch and so must have equal masks."""
    return torch.tensor([xxhash.xxh3_64_intdigest(np.ascontiguousarray(each).data) >> 1 for each in inputs])


def seed_globals(*place: int | str, device: torch.device | None = None) -> None:
    """Seed Python's, NumPy's and torch's global generators, and the device's if one is given."""
    seed = seed_python_and_numpy(*place)
    torch.default_generator.manual_seed(seed)
    if device is not None and device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


def seed_python_and_numpy(*place: int | str) -> int:
    seed = derive_seed(*place)
    random.seed(seed)
    np.random.seed(seed % 2**32)
    return seed


def host_generators() -> dict[str, object]:
    """Their states, to compare."""
    _, key, *position = np.random.get_state()
    numpy = (np.asarray(key).tobytes(), *position)
    return {"random": random.getstate(), "numpy.random": numpy, "torch": torch.get_rng_state().numpy().tobytes()}


class RandomState:
    """torch's generators as they are now, for drawing the same dropout masks again."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.on_cpu, self.seed = torch.get_rng_state(), torch.initial_seed()
        self.on_device = None if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device)

    def has_advanced(self) -> bool:
        """Whether anything was drawn since. To seed the CPU's generator anew is not to draw from it."""
        now = RandomState(self.device)
        on_cpu = now.seed == self.seed and not now.on_cpu.equal(self.on_cpu)
        return on_cpu or not (now.on_device is None or self.on_device is None or now.on_device.equal(self.on_device))

    def restore(self) -> None:
        torch.set_rng_state(self.on_cpu)
        if self.on_device is not None:
            torch.get_device_module(self.device).set_rng_state(self.on_device, self.device)


@contextmanager
def borrowed_globals(device: torch.device) -> Iterator[None]:
    """Leave the caller's generators as they were."""
    python, numpy, state = random.getstate(), np.random.get_state(), RandomState(device)
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        state.restore()


@contextmanager
def repeatable_kernels(device: torch.device, asked: bool) -> Iterator[None]:
    """Even a CPU's indexing sums its gradient in the order that threads arrive, unless told not to."""
    if torch.are_deterministic_algorithms_enabled() or not (asked or device.type == "cpu"):
        yield
        return
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    settings: Any = torch.utils.deterministic
    fills, settings.fill_uninitialized_memory = settings.fill_uninitialized_memory, False
    torch.use_deterministic_algorithms(True, warn_only=not asked)
    try:
        with repeatable_resizing(device):
            yield
    finally:
        torch.use_deterministic_algorithms(False)
        settings.fill_uninitialized_memory = fills
