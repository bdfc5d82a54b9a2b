import re
import signal
import time

import pytest

from samestep.utils.script import run_script
from tests.engine import toy
from tests.support.processes import Job


def hang_after_slow_data(folder):
    data = toy.Data
    toy.Data = lambda *args: (time.sleep(1.5 * toy.rank()), data(*args))[1]
    flags = toy.flags(folder, collective_timeout_minutes=0.04, fault="SIGSTOP", fault_steps=(2,), fault_rank=1)
    run_script(toy.main, toy.Options, flags)


@pytest.mark.slow
def test_a_hung_process_ends_the_run_soon_though_reading_the_data_may_take_longer(tmp_path):
    job = Job(hang_after_slow_data, tmp_path, processes=2)
    job.ranks[0].join(60)
    job.send(signal.SIGKILL)
    assert job.wait()[0] == 1
    assert "step 1/9" in job.output
    assert re.search("error: Process 0 waited too long .+ --collective_timeout_minutes", job.output)
    assert "Traceback" not in job.output
