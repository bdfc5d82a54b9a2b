"""What surrounds every command: its options before it, and its exit status after."""

import errno
import os
import re
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields
from typing import Any, TypeVar

from samestep.utils.config import parse_options
from samestep.utils.errors import RunError, UserError
from samestep.utils.option_values import SIZES

T = TypeVar("T")
# Read when torch is imported. Huge pages make a large tensor's first touch several times cheaper.
_ENVIRONMENT = {"HF_HUB_DISABLE_TELEMETRY": "1", "TORCH_CPP_LOG_LEVEL": "ERROR", "THP_MEM_ALLOC_ENABLE": "1"}
_PEER_GONE = ("Connection closed by peer", "Connection reset by peer", "Broken pipe", "remote process exited")
# On a CPU, torch reports these as plain RuntimeErrors, and NumPy as a ValueError.
_NO_MEMORY = ("out of memory", "can't allocate memory", "size calculation overflowed", "array is too big")


def prepare_environment() -> None:
    for name, value in _ENVIRONMENT.items():
        os.environ.setdefault(name, value)


def run_script(
    main: Callable[[T], object], options: type[T], argv: Sequence[str] | None = None, prog: str | None = None
) -> None:
    """Parse the options and call `main`. Known errors end in one message and no traceback."""
    prepare_environment()
    try:
        with _explaining_limits(options):
            main(parse_options(options, sys.argv[1:] if argv is None else argv, prog))
    except (UserError, RunError) as error:
        if int(os.environ.get("LOCAL_RANK", "0")) > 0:
            # When all processes meet the error, the first one speaks and the launcher ends the others in this pause.
            time.sleep(3)
        print(f"error: {error}", file=sys.stderr, flush=True)
        raise SystemExit(error.status) from None
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        raise SystemExit(130) from None
    except BrokenPipeError:
        # The reader, such as `head`, has all that it wants. Python would otherwise complain as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise SystemExit(141) from None
    except RuntimeError as error:
        if "RANK" not in os.environ or not any(sign in str(error) for sign in _PEER_GONE):
            raise
        print(f"Process {os.environ['RANK']} stops because another one ended; see that one's error.", file=sys.stderr)
        raise SystemExit(1) from None


def _explained(error: Exception, options: Any) -> str | None:
    """The system refuses an allocation or a path wherever it is first used, so these are explained here."""
    number, text = getattr(error, "errno", None), str(error)
    if isinstance(error, MemoryError) or number == errno.ENOMEM or any(sign in text for sign in _NO_MEMORY):
        return _out_of_memory(error, options)
    if isinstance(error, OSError) and number in (errno.ENAMETOOLONG, errno.ELOOP):
        path = str(error.filename)
        return f"The path {path[:100]}{'...' if path[100:] else ''} cannot be used: {error.strerror}. Name another."
    if number == errno.EMFILE:
        return "Too many files are open. Lower --num_workers, or raise the limit with `ulimit -n`."
    if text == "Could not determine home directory.":
        return "A path starts with ~NAME, and no such user has a home folder. For your own, write ~/NAME."
    return None


@contextmanager
def _explaining_limits(options: Any) -> Iterator[None]:
    try:
        yield
    except (MemoryError, OSError, RuntimeError, ValueError) as error:
        if message := _explained(error, options):
            raise UserError(message) from None
        raise


def _out_of_memory(error: Exception, options: Any) -> str:
    names = [field.name for field in fields(options)]
    amount = re.search(r"allocate ([\d.]+ \w+)", str(error))
    message = f"Out of memory: {amount[1]} could not be allocated." if amount else "Out of memory."
    if "micro_batch_size" in names:
        message += " A lower --micro_batch_size (or auto) and --gradient_checkpointing save memory and keep the step."
    if sizes := [f"--{name}" for name in names if name in SIZES or name == "batch_size"]:
        message += f" Memory grows with {', '.join(sizes)}."
    return message
