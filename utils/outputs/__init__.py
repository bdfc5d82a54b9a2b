"""The guard of every command that writes: it may replace only what it wrote, and never what it reads."""

from samestep.utils.outputs.commands import (
    AnyPath,
    check_outputs,
    check_replaceable,
    explaining_writes,
    replacing_output,
    write_output,
)
from samestep.utils.outputs.listing import own_paths
from samestep.utils.outputs.runs import (
    DATA_COUNTS,
    HELD_OUT,
    RUN_FILES,
    check_run_files,
    claim_run_files,
    delete_run_file,
    free_place,
    replacing_run_file,
    write_run_file,
)

__all__ = [
    "DATA_COUNTS",
    "HELD_OUT",
    "RUN_FILES",
    "AnyPath",
    "check_outputs",
    "check_replaceable",
    "check_run_files",
    "claim_run_files",
    "delete_run_file",
    "explaining_writes",
    "free_place",
    "own_paths",
    "replacing_output",
    "replacing_run_file",
    "write_output",
    "write_run_file",
]
