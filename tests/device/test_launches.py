"""The bounds on what `python -m benchmarks.launches` counts."""

import pytest

from benchmarks import launches
from tests.device.child import on_pretend_device
from tests.support import pretend_device
from tests.support.commands import mostly_slow


@pytest.mark.parametrize("name", mostly_slow(launches.CASES, "mesh", "smolvlm", "contrastive", "finetune"))
@on_pretend_device
def test_a_default_step_has_few_launches_one_synchronisation_and_only_fused_attention(name, tmp_path):
    pretend_device.rules.capacity = 2**36
    ours, plain = launches.CASES[name](tmp_path)
    assert [wait.partition(":")[0] for wait in ours.waits.elements()] == ["to host reporting/step_result.py"]
    assert ours.attention.total() > 0
    assert ours.attention.keys() <= {"cudnn", "flash", "efficient", "varlen"}
    if plain is not None:
        assert ours.launches <= 1.1 * plain.launches
        assert ours.attention.total() == plain.attention.total()  # one call a layer
    if name in ("contrastive", "paligemma", "smolvlm", "gemma3", "llava"):  # an image tower of one size
        assert ours.attention["cudnn"] > 0
