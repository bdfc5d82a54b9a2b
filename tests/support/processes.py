"""Real training processes that start in a fraction of a second, forked from a server that has imported torch."""

import multiprocessing
import os
import signal
import socket
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

FSDP = {"ACCELERATE_USE_FSDP": "true", "FSDP_VERSION": "2", "FSDP_AUTO_WRAP_POLICY": "TRANSFORMER_BASED_WRAP"}
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["tests.support.preload"])


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


class Job:
    """`target(*args)` on each of `processes` CPU ranks, with the environment that torchrun would give them."""

    def __init__(
        self, target: Callable[..., object], *args: Any, processes: int = 1, env: Mapping[str, str] | None = None
    ) -> None:
        self._log = tempfile.NamedTemporaryFile("r", suffix=".log")  # noqa: SIM115 (lives as long as the job)
        shared = {**os.environ, "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", **(env or {})}
        if processes > 1:
            shared |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
            shared |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(processes))
            shared |= {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
        self.ranks = []
        for rank in range(processes):
            own = dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)) if processes > 1 else {}
            self.ranks.append(_CONTEXT.Process(target=_enter, args=(target, args, shared | own, self._log.name)))
            self.ranks[-1].start()

    @property
    def output(self) -> str:
        self._log.seek(0)
        return self._log.read()

    @property
    def running(self) -> bool:
        return any(each.is_alive() for each in self.ranks)

    def send(self, number: signal.Signals, rank: int | None = None) -> None:
        """To one rank or all, with their loader workers, as a terminal or a scheduler does."""
        for each in self.ranks if rank is None else [self.ranks[rank]]:
            if each.is_alive() and each.pid is not None:
                with suppress(ProcessLookupError):
                    (os.killpg if os.getpgid(each.pid) == each.pid else os.kill)(each.pid, number)

    def wait(self, timeout: float = 300) -> list[int | None]:
        """Each rank's exit status."""
        deadline = time.monotonic() + timeout
        for each in self.ranks:
            each.join(max(0, deadline - time.monotonic()))
        if self.running:
            self.send(signal.SIGKILL)
            raise TimeoutError(f"The job still ran after {timeout} seconds:\n{self.output}")
        return [each.exitcode for each in self.ranks]

    def finish(self) -> str:
        """The output of a job that must end well."""
        if any(statuses := self.wait()):
            raise RuntimeError(f"The job ended with {statuses}:\n{self.output}")
        return self.output


def samestep(*words: object, processes: int = 1, env: Mapping[str, str] | None = None) -> Job:
    """The `samestep` command."""
    from samestep.cli import main

    return Job(main, [str(word) for word in words], processes=processes, env=env)


def _enter(target: Callable[..., object], args: tuple[Any, ...], environment: dict[str, str], log: str) -> None:
    import torch

    os.setsid()
    descriptor = os.open(log, os.O_WRONLY | os.O_APPEND)
    for stream in (1, 2):
        os.dup2(descriptor, stream)
    os.environ.clear()
    os.environ.update(environment)
    torch.set_num_threads(int(environment["OMP_NUM_THREADS"]))
    multiprocessing.set_start_method("fork", force=True)
    target(*args)
