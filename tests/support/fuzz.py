"""Damage small files at random, and check that `samestep inspect` reads each one or refuses it with a message."""

import io
import os
import random
import re
import resource
import signal
import tempfile
import time
import traceback
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import chdir, contextmanager, redirect_stderr, redirect_stdout
from copy import copy
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest import mock

import psutil

from samestep.cli import TASKS
from samestep.utils.errors import RunError, UserError
from samestep.utils.options.parsing import parse_options
from tests.support.fuzz_samples import PARSERS, Sample

READ, REFUSED = "read", "refused"
_SECONDS = 5  # of CPU time for one file, which is a few hundred times what an intact one takes
_VALUES = [
    *(b"0", b"-1", b"-0", b"255", b"65536", b"2147483648", b"999999999", b"9" * 20, b"9" * 5000, b"1e308", b"-1e308"),
    *(b"1e999", b"1e-320", b"1e39", b"NaN", b"Infinity", b"1/0", b"0x10", b"1_0", b"1,5", b"", b"null", b"true"),
    *(b"[]", b"{}", b"[[1]]", b'""', b'"\\ud800"', b'"\\u0000"', b"[" * 2000, b"x" * 5000, b"..", "٣²".encode()),
]
_BYTES = b"\0\xff\x80\x7f\1\r\n\t \"',;:#%@\\/-.e()[]{}?"
_WORD = re.compile(rb'"[^"\n]*"|\[[^][]*\]|[\w.+-]+')
_PYTHON_ERROR = re.compile(r"\b\w+(Error|Iteration|Warning):|invalid literal|could not convert|values to unpack")


@dataclass
class Options:
    """A fault is a traceback, a warning or a message in Python's own words, or running out of time or memory."""

    parsers: tuple[str, ...] = tuple(PARSERS)
    minutes: float = 3
    """Of CPU time, for each parser."""
    memory_gb: float = 1
    """What reading a file may add to the process."""
    seed: int = 0
    out: Path = Path("runs/fuzz")
    """Gets the first file of each kind of fault."""


class _TooSlow(BaseException):
    """No reader catches this."""


def damaged(sample: Sample, draw: random.Random) -> bytes:
    ours, rest = sample.content[: sample.header], sample.content[sample.header or len(sample.content) :]
    for _ in range(draw.choice((1, 1, 2, 3, 8))):
        ours = _overwritten(ours, draw) if sample.header else _changed(ours, draw)
    return ours + rest


def _overwritten(data: bytes, draw: random.Random) -> bytes:
    """Offsets in a binary header stay valid."""
    at = draw.randrange(len(data))
    new = bytes([draw.choice((draw.choice(_BYTES), draw.randrange(13), draw.randrange(256)))]) * draw.choice((1, 1, 4))
    return (data[:at] + new + data[at + len(new) :])[: len(data)]


def _changed(data: bytes, draw: random.Random) -> bytes:
    words, lines, kind = list(_WORD.finditer(data)), data.splitlines(keepends=True), draw.random()
    if not words:
        return data + draw.choice(_VALUES)
    at, line, word = draw.randrange(len(data)), draw.randrange(len(lines)), draw.choice(words)
    if kind < 0.5:
        return data[: word.start()] + draw.choice((*_VALUES, *(each[0] for each in words[:20]))) + data[word.end() :]
    if kind < 0.55:
        return data.replace(word[0], draw.choice(_VALUES[:8] + _VALUES[9:24]))
    if kind < 0.7:
        lines[line] = draw.choice((b"", lines[line] * 2, lines[line] * 30, draw.choice(lines)))
        return b"".join(lines)
    if kind < 0.85:
        return _overwritten(data, draw)
    return data[:at] + draw.choice((b"", data[at + 1 :], bytes([draw.choice(_BYTES)]) + data[at:]))


def outcome(sample: Sample, content: bytes, folder: Path) -> str:
    """READ, REFUSED, or the kind of fault."""
    for name, data in {**sample.beside, sample.name: content}.items():
        (folder / name).write_bytes(data)
    main, options = _command(sample.command)
    printed, said = io.StringIO(), io.StringIO()
    try:
        with chdir(folder), redirect_stdout(printed), redirect_stderr(said), _time_limit():
            main(copy(options))
    except UserError as error:
        said.write(str(error))
    except (Exception, _TooSlow) as error:
        places = [each for each in traceback.extract_tb(error.__traceback__) if "site-packages" not in each.filename]
        return f"{type(error).__name__} in {Path(places[-1].filename).name}, {places[-1].name}"
    if exposed := _PYTHON_ERROR.search(said.getvalue()):
        return f"a message with {exposed[0]!r}"
    return READ if printed.getvalue() else REFUSED


@cache
def _command(words: str) -> tuple[Any, Any]:
    task, *flags = words.split()
    script = import_module(f"samestep.tasks.{TASKS[task]}.inspection")
    options = script.FinetuneOptions if task == "finetune" else script.Options
    return script.main, parse_options(options, [*flags, "--jsonl", "--val_fraction", "0"])


@contextmanager
def _time_limit() -> Iterator[None]:
    def stop(*_: object) -> None:
        raise _TooSlow

    before = signal.signal(signal.SIGPROF, stop)
    signal.setitimer(signal.ITIMER_PROF, _SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, before)


@contextmanager
def memory_cap(more: float) -> Iterator[None]:
    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + int(more * 2**30), before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)


def fuzz(parser: str, args: Options) -> Counter[str]:
    samples, draw, counts = list(PARSERS[parser]()), random.Random(f"{parser} {args.seed}"), Counter[str]()

    def read(sample: Sample, content: bytes) -> str:
        with tempfile.TemporaryDirectory() as name, mock.patch.dict(os.environ, SAMESTEP_CACHE=f"{name}/cache"):
            (folder := Path(name, "data")).mkdir()
            return outcome(sample, content, folder)

    for sample in samples:  # which also imports and starts whatever the cap should not count
        if (found := read(sample, sample.content)) != READ:
            raise RunError(f"The intact sample for `{sample.command}` is not read: {found}.")
    deadline = time.process_time() + 60 * args.minutes
    with memory_cap(args.memory_gb), warnings.catch_warnings(action="error", category=RuntimeWarning):
        while time.process_time() < deadline:
            sample = draw.choice(samples)
            content = damaged(sample, draw)
            counts[found := read(sample, content)] += 1
            if found not in (READ, REFUSED) and counts[found] == 1:
                folder = args.out / f"{parser}-{args.seed}-{counts.total()}"
                folder.mkdir(parents=True, exist_ok=True)
                outcome(sample, content, folder)
                print(f"  {found}: cd {folder}; samestep inspect {sample.command}", flush=True)
    return counts
