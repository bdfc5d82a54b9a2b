"""The gradient cache runs twice only the micro-batches whose graphs do not fit."""

import weakref

import pytest
import torch
from accelerate import Accelerator

from samestep.engine import Window, gradient_cache
from tests.cases import contrastive as case
from tests.support.processes import samestep
from tests.support.runs import assert_identical


@pytest.mark.parametrize(("graphs", "passes"), [(0, 7), (1.9, 7), (2, 6), (3.5, 5), (99, 4)])
def test_as_many_graphs_are_kept_as_fit_and_the_others_hold_no_memory(graphs, passes):
    torch.manual_seed(0)
    layer, batches = torch.nn.Linear(4, 3).double(), [torch.randn(5, 4).double() for _ in range(4)]
    inputs, alive = [], []

    def embed(batch):
        inputs.append(weakref.ref((copy := batch.clone()).untyped_storage()))
        return {"rows": layer(copy)}

    def loss(whole):
        alive.append(sum(each() is not None for each in inputs))
        return (whole["rows"] @ whole["rows"].T).logsumexp(1).mean()

    # A linear layer saves its input: 5 x 4 doubles.
    window = Window(layer, layer, batches, [5] * 4, Accelerator(), graph_memory=int(graphs * 160))
    for closure in gradient_cache(window, embed, loss):
        closure().backward()
    assert (len(inputs), alive) == (passes, [8 - passes])
    expected = torch.autograd.grad(loss({"rows": layer(torch.cat(batches))}), layer.weight)[0]
    torch.testing.assert_close(layer.weight.grad, expected, rtol=1e-12, atol=0)


@pytest.mark.parametrize(
    ("processes", "flags"),
    [
        (1, ["--native_dropout", "--mixed_precision", "bf16"]),
        (1, ["--batch_norm", "batch"]),
        pytest.param(2, [], marks=pytest.mark.slow),
    ],
)
def test_the_number_of_kept_graphs_changes_no_bit(processes, flags, files, tmp_path):
    flags = [*case.flags(files), *flags, *(["--image_model", "tiny"] if "batch" in flags else [])]
    for memory in (0, 1):
        words = ["--batch_size", 12, "--micro_batch_size", 2, "--max_steps", 2, "--graph_memory_gb", memory]
        words += ["--dropout", 0.1, "--num_workers", 0, "--checkpoint_dir", tmp_path / str(memory)]
        samestep("train", "contrastive", *flags, *words, processes=processes).finish()
    assert_identical(tmp_path / "0", tmp_path / "1")
