import gc
import os
import shutil

import pytest

# Set before torch and transformers are imported. One thread a process is fastest for models this small.
os.environ.update(OMP_NUM_THREADS="1", HF_HUB_OFFLINE="1", WANDB_MODE="offline", CUDA_VISIBLE_DEVICES="")
# Thousands of checkpoints are synced and deleted, which takes no time in memory.
if os.access("/dev/shm", os.W_OK) and not os.statvfs("/dev/shm").f_flag & os.ST_NOEXEC:  # some tests run scripts
    has_room = shutil.disk_usage("/dev/shm").free > 8 << 30
    os.environ.setdefault("PYTEST_DEBUG_TEMPROOT", "/dev/shm" if has_room else "")


@pytest.fixture(scope="module", autouse=True)
def freeze_imports():
    """Or each collection of garbage would walk all that the tests have imported."""
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def cache_folder(tmp_path_factory):
    os.environ["SAMESTEP_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def fresh_accelerate():
    """Also before the test, since a module's fixture may have just trained in another precision."""
    from accelerate.state import AcceleratorState, GradientState

    def reset():
        AcceleratorState._reset_state(reset_partial_state=True)
        GradientState._reset_state()

    reset()
    yield
    reset()
