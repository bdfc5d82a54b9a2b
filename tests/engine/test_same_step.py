import math

import pytest
import torch
from torch.utils.data import default_collate

from samestep.engine.randomness.seeding import seed_globals
from samestep.utils.options.parsing import parse_options
from tests.engine import toy
from tests.support.runs import logged, tensors


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    """Nine steps of full-batch autograd and torch's AdamW, on the batches that a run reads: 10, 10 and 3 examples."""
    folder = tmp_path_factory.mktemp("order")
    order = toy.train(folder, double=True)[1].reads
    assert all(sorted(order[at : at + 23]) == list(range(23)) for at in (0, 23, 46))
    assert order[:23] != order[23:46]
    seed_globals(0, "model")
    model, data = toy.Model(parse_options(toy.Options, ["--double"])), toy.Data(23, 0)
    trained = {name: each for name, each in model.named_parameters() if each.requires_grad}
    decayed = {"blocks.0.0.weight", "blocks.1.0.weight", "head.weight"}
    groups = [{"params": [each], "weight_decay": 0.05 if name in decayed else 0.0} for name, each in trained.items()]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.98), eps=1e-6)
    rates = [1e-6, (1e-6 + 0.01) / 2, *(1e-6 + (0.01 - 1e-6) * math.cos(math.pi * k / 12) ** 2 for k in range(7))]
    batches = [order[23 * epoch :][:23][at : at + 10] for epoch in range(3) for at in (0, 10, 20)]
    losses, norms = [], []
    for rate, indices in zip(rates, batches, strict=True):
        loss = model(default_collate([data[index] for index in indices]))["loss"]
        loss.backward()
        losses.append(loss.item())
        norms.append(torch.nn.utils.clip_grad_norm_(trained.values(), 0.5).item())
        for group in optimizer.param_groups:
            group["lr"] = rate
        optimizer.step()
        optimizer.zero_grad()
    assert max(norms) > 0.5
    held_out = model(default_collate(list(toy.Data(7, 100))))
    return losses, norms, rates, model.state_dict(), held_out


@pytest.mark.parametrize(
    ("processes", "micro"),
    [
        (1, 10),
        (1, 3),
        (1, 1),
        (2, 2),
        (3, 3),
        *(pytest.param(*each, marks=pytest.mark.slow) for each in [(2, 5), (4, 1)]),
    ],
)
def test_any_split_takes_the_steps_of_full_batch_autograd(tmp_path, plain, processes, micro):
    output = toy.start(tmp_path, processes, micro_batch_size=micro, double=True).finish()
    assert output.count(f"processes={processes} ") == 1  # and so one process speaks
    losses, norms, rates, weights, held_out = plain
    for name, expected in (("loss", losses), ("grad_norm", norms), ("lr", rates)):
        assert list(logged(tmp_path, f"train/{name}").values()) == pytest.approx(expected, rel=1e-10)
    saved = {name.split()[1]: each for name, each in tensors(tmp_path / "model").items()}
    torch.testing.assert_close(saved, weights, rtol=0, atol=1e-10)
    # Seven examples divide by none of these process counts, and each counts once.
    assert logged(tmp_path, "val/loss")[9] == pytest.approx(held_out["loss"].item(), rel=1e-10)
    assert logged(tmp_path, "val/mean_x")[9] == pytest.approx(held_out["mean_x"].item(), rel=1e-10)


def test_augmentation_does_not_depend_on_processes_or_workers(tmp_path):
    toy.train(tmp_path / "one", noise=1, double=True)
    toy.train(tmp_path / "still", double=True)
    toy.start(tmp_path / "two", 2, noise=1, double=True, micro_batch_size=2, num_workers=2).finish()
    one, two, still = (logged(tmp_path / name, "train/loss") for name in ("one", "two", "still"))
    assert two == pytest.approx(one, rel=1e-10)
    assert still != pytest.approx(one, rel=1e-2)


def test_gradient_checkpointing_recomputes_and_keeps_the_step(tmp_path, monkeypatch):
    calls, tanh = [], torch.tanh
    monkeypatch.setattr(torch, "tanh", lambda x: calls.append(torch.is_grad_enabled()) or tanh(x))
    toy.train(tmp_path / "kept", dropout=0.3)
    kept = sum(calls)
    toy.train(tmp_path / "recomputed", dropout=0.3, gradient_checkpointing=True)
    assert sum(calls) == 3 * kept
    assert logged(tmp_path / "recomputed", "train/grad_norm") == logged(tmp_path / "kept", "train/grad_norm")


def test_bf16_is_really_used_and_stays_close(tmp_path):
    toy.start(tmp_path / "bf16", mixed_precision="bf16").finish()
    toy.train(tmp_path / "fp32")
    half, full = (logged(tmp_path / name, "train/loss") for name in ("bf16", "fp32"))
    assert half != pytest.approx(full, rel=1e-5)
    assert half == pytest.approx(full, rel=0.05)
