"""Windows, as far as it can be imitated: the modules and functions that it lacks, and its rules for files."""

import errno
import os
import shutil
import sys
from contextlib import chdir
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest

from tests.device.checks import COMMANDS
from tests.support.commands import RELEASED
from tests.support.processes import Job

MISSING = {
    "os": "fork getuid killpg setsid getpgid sched_getaffinity statvfs pread posix_fadvise O_NOFOLLOW O_DIRECTORY",
    "signal": "SIGKILL SIGHUP SIGUSR1 SIGALRM SIGPIPE SIGSTOP pthread_sigmask",
}


def imitate_windows():
    """Our modules are imported anew. The libraries, which have their own support, are loaded already."""
    fcntl, open_file, fsync = import_module("fcntl"), os.open, os.fsync

    def locking(descriptor, mode, length):
        try:
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            raise PermissionError(errno.EACCES, "Permission denied") from None

    def open_no_folder(path, *args, **kwargs):
        if Path(path).is_dir():
            raise PermissionError(errno.EACCES, "Permission denied", path)
        return open_file(path, *args, **kwargs)

    def fsync_writable(descriptor):
        if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
            raise OSError(errno.EBADF, "Bad file descriptor")
        fsync(descriptor)

    for name in [name for name in sys.modules if name.startswith("samestep")]:
        del sys.modules[name]
    sys.modules.update(dict.fromkeys(("fcntl", "resource", "pwd", "grp", "termios", "pty")))
    sys.modules["msvcrt"] = SimpleNamespace(LK_NBLCK=2, locking=locking)
    for module, names in MISSING.items():
        for name in names.split():
            vars(sys.modules[module]).pop(name, None)
    os.open, os.fsync, shutil._use_fd_functions = open_no_folder, fsync_writable, False
    with mock.patch("sys.platform", "win32"):
        import_module("samestep.utils.files")
    return import_module("samestep.cli").main


def run_commands(folder):
    main = imitate_windows()
    for task, lines in COMMANDS.items():
        with chdir(shutil.copytree(RELEASED / task, folder / task)):
            for line in lines:
                main(line.split())
                print("ran", line.split()[0], flush=True)
    with chdir(folder / "mesh"):
        main(["train", "mesh", "--config", "run/config.yaml"])


def test_every_command_runs_and_a_run_resumes(tmp_path):
    output = Job(run_commands, tmp_path).finish()
    assert all(f"ran {name}" in output for name in ("search", "classify", "splice", "caption", "predict", "sample"))
    assert "Resuming from" in output


def claim(folder):
    imitate_windows()
    import_module("samestep.engine.checkpoints.run_folder").lock(folder)


def test_a_run_folder_in_use_is_refused(tmp_path):
    from samestep.engine.checkpoints import run_folder

    run_folder.lock(tmp_path)
    with pytest.raises(RuntimeError, match="is in use by another run"):
        Job(claim, tmp_path).finish()
    run_folder.unlock(tmp_path)
    Job(claim, tmp_path).finish()
