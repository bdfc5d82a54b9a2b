"""What surrounds every command: its options before it, and its exit status after."""

import os
import sys
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

from samestep.utils.config import parse_options
from samestep.utils.errors import RunError, UserError

T = TypeVar("T")
# Read when torch is imported. Huge pages make a large tensor's first touch several times cheaper.
_ENVIRONMENT = {"HF_HUB_DISABLE_TELEMETRY": "1", "TORCH_CPP_LOG_LEVEL": "ERROR", "THP_MEM_ALLOC_ENABLE": "1"}
_PEER_GONE = ("Connection closed by peer", "Connection reset by peer", "Broken pipe", "remote process exited")


def prepare_environment() -> None:
    for name, value in _ENVIRONMENT.items():
        os.environ.setdefault(name, value)


def run_script(
    main: Callable[[T], object], options: type[T], argv: Sequence[str] | None = None, prog: str | None = None
) -> None:
    """Parse the options and call `main`. Known errors end in one message and no traceback."""
    prepare_environment()
    try:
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
