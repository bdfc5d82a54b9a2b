"""What surrounds every command: its options before it, and its exit status after."""

import errno
import gc
import os
import re
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from samestep.utils.errors import RunError, UserError, is_disk_full
from samestep.utils.memory import explain_out_of_memory, is_out_of_memory
from samestep.utils.options.parsing import parse_options
from samestep.utils.redaction import redacted
from samestep.utils.text.terminal import say

T = TypeVar("T")
# Read when torch is imported. Huge pages make a large tensor's first touch several times cheaper.
_ENVIRONMENT = {"HF_HUB_DISABLE_TELEMETRY": "1", "TORCH_CPP_LOG_LEVEL": "ERROR", "THP_MEM_ALLOC_ENABLE": "1"}
# How long a thread of torch's spins before it sleeps. OpenMP's own 300,000 take a busy core from the awaited thread.
_SPINS = 1000
_PAUSE_SECONDS = 3.0
_PEER_GONE = ("Connection closed by peer", "Connection reset by peer", "Broken pipe", "remote process exited")
# gloo's words. NCCL's watchdog prints its own and ends the process.
_TIMED_OUT = ("Timed out waiting", "Application timeout caused pair closure")


def prepare_environment() -> None:
    for name, value in _ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", str(_SPINS))


@contextmanager
def starting_up() -> Iterator[None]:
    """For importing torch and opening a model, which make millions of objects that last as long as the process.

    Python's collector would walk them again and again, and once more at the exit: a third of a short command's time.
    """
    if "torch" in sys.modules:  # then the process is another program's
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def run_script(
    main: Callable[[T], object], options: type[T], argv: Sequence[str] | None = None, prog: str | None = None
) -> None:
    """Parse the options and call `main`. Known errors end in one message and no traceback."""
    prepare_environment()
    try:
        with explaining_errors(options):
            args = parse_options(options, sys.argv[1:] if argv is None else argv, prog)
        with explaining_errors(args):
            main(args)
            sys.stdout.flush()
    except (UserError, RunError) as error:
        _speak(redacted(str(error)))
        _drop_unwritable_output()
        raise SystemExit(error.status) from None
    except KeyboardInterrupt:
        say("Interrupted.", file=sys.stderr)
        raise SystemExit(130) from None
    except BrokenPipeError:
        # The reader, such as `head`, has all that it wants. Python would otherwise complain as it exits.
        _drop_output()
        raise SystemExit(141) from None
    except RuntimeError as error:
        if "RANK" not in os.environ or not any(sign in str(error) for sign in _PEER_GONE):
            raise
        say(f"Process {os.environ['RANK']} stops because another one ended; see that one's error.", file=sys.stderr)
        raise SystemExit(1) from None


@contextmanager
def explaining_errors(args: Any) -> Iterator[None]:
    """Raises known errors as `UserError` or `RunError`. `args` are the command's options, or their class."""
    try:
        yield
    except (UserError, RunError):
        raise
    except Exception as error:
        if is_disk_full(error):
            place = getattr(error, "filename", None) or "A file"
            raise RunError(
                f"{place} could not be written: the disk is full or a size limit was reached. Free some space, then "
                "run the same command."
            ) from None
        if message := _explained(error, args):
            raise UserError(message) from None
        if "RANK" in os.environ and any(sign in str(error) for sign in _TIMED_OUT):
            raise RunError(
                f"Process {os.environ['RANK']} waited too long for another one, which may have hung. The same command "
                "continues from the last checkpoint. If a step or an evaluation is slow, raise "
                "--collective_timeout_minutes."
            ) from None
        raise


def _explained(error: Exception, args: Any) -> str | None:
    """The system refuses an allocation or a path wherever it is first used, so these are explained here."""
    number, text = getattr(error, "errno", None), str(error)
    if is_out_of_memory(error):
        return explain_out_of_memory(error, args)
    if unrepeatable := re.match(r"(.+?) does not have a deterministic implementation", text):
        flags = " and ".join(f"--{name}" for name in ("deterministic", "bitwise") if getattr(args, name, False))
        fix = f"Leave out {flags}" if flags else "Turn off torch's deterministic algorithms"
        return f"The model uses {unrepeatable[1]}, which has no deterministic GPU kernel. {fix}."
    if isinstance(error, OSError) and number in (errno.ENAMETOOLONG, errno.ELOOP):
        path = str(error.filename)
        return f"The path {path[:100]}{'...' if path[100:] else ''} cannot be used: {error.strerror}. Name another."
    if number == errno.EMFILE:
        return "Too many files are open. Lower --num_workers, or raise the limit with `ulimit -n`."
    if text == "Could not determine home directory.":
        return "A path starts with ~NAME, and no such user has a home folder. For your own, write ~/NAME."
    return None


def _drop_output() -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _drop_unwritable_output() -> None:
    """Standard output may be a file on the full disk, and Python would complain of it as it exits."""
    try:
        sys.stdout.flush()
    except OSError:
        _drop_output()


def _speak(message: str) -> None:
    """When several processes of a machine fail, one says why, and the launcher ends the others while they pause."""
    is_first = int(os.environ.get("LOCAL_RANK", "0")) == 0
    # torchrun names a file in a new folder for each process: ATTEMPT/RANK/error.json.
    if error_file := os.environ.get("TORCHELASTIC_ERROR_FILE"):
        try:
            Path(error_file).parent.with_name("samestep-has-spoken").touch(exist_ok=False)
            is_first = True
        except FileExistsError:
            time.sleep(_PAUSE_SECONDS)
            return
        except (OSError, ValueError):
            pass
    if not is_first:
        time.sleep(_PAUSE_SECONDS)
    say(f"error: {message}", file=sys.stderr, flush=True)
