"""The engine checks a user's model, and then takes the whole batch's step, stops, or says what it depends on."""

import copy
import json
import random

import numpy as np
import pytest
import torch
from torch import distributions, nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, IterableDataset, default_collate

from samestep.engine import start_run
from samestep.utils import UserError
from samestep.utils.options import TrainOptions
from tests.engine import losses
from tests.engine.habits import assert_same_weights, fit, plain_loop, sgd
from tests.engine.losses import MASK, X, Y
from tests.engine.test_launches import ZERO
from tests.support.processes import FSDP, Job
from tests.support.runs import logged

BATCH = 12


def loader(count=24, **settings):
    return DataLoader(losses.data(count), BATCH, **settings)


def trained(folder, kind, micro, **options):
    model = kind()
    fit(folder, model, **{"train": loader(), "batch_size": BATCH, "micro_batch_size": micro} | options)
    return model


def name_of(kind):
    return kind.__name__


@pytest.mark.parametrize("kind", losses.EXACT, ids=name_of)
def test_a_loss_whose_count_can_be_known_takes_the_step_of_the_whole_batch(kind, tmp_path, capsys):
    expected = kind()
    expected_losses = plain_loop(expected, [sgd(expected)], [*loader()] * 2)
    model = trained(tmp_path, kind, 5, val=loader(BATCH))
    assert_same_weights(model, expected, 1e-10)
    assert list(logged(tmp_path, "train/loss").values()) == pytest.approx(expected_losses, rel=1e-9)
    whole = expected(next(iter(loader(BATCH))))["loss"].item()
    assert logged(tmp_path, "val/loss")[4] == pytest.approx(whole, rel=1e-9)
    assert "warning" not in capsys.readouterr().out


def test_an_unknown_count_stops_the_run_and_the_method_that_is_shown_fixes_it(tmp_path):
    with pytest.raises(UserError, match="def count") as stopped:
        trained(tmp_path, losses.MaskedByHand, 5)
    method = {}
    exec(str(stopped.value).partition("\n\n")[2].strip().replace("\n    ", "\n"), method)
    fixed = type("Fixed", (losses.MaskedByHand,), {"count": method["count"]})
    whole = trained(tmp_path / "whole", losses.MaskedByHand, BATCH)  # in one piece there is nothing to stop
    assert_same_weights(trained(tmp_path, fixed, 5), whole, 1e-10)


class InBlocks(losses.ClassWeights):
    """The class weights reach only the layers outside the blocks, which FSDP keeps gathered after a forward pass."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(3, 3).double()) for _ in range(2))

    def forward(self, batch):
        extra = sum(block(batch[X]).square().mean() for block in self.blocks)
        return {"loss": super().forward(batch)["loss"] + extra}


class OneRow(nn.Module):
    """The second rank's shards are empty."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer = nn.Linear(3, 1).double()

    def forward(self, batch):
        return {"loss": (self.layer(batch[X]) - batch[Y]).square().sum() / 20}


def under_fsdp(folder, kinds):
    accelerator, _ = start_run(TrainOptions(checkpoint_dir=str(folder / "start")))
    for kind in kinds:
        expected = kind()
        plain_loop(expected, [sgd(expected)], [*loader()] * 2)
        model = trained(folder / kind.__name__, kind, 5, accelerator=accelerator)
        found = {name: each.full_tensor() for name, each in model.named_parameters()}
        torch.testing.assert_close(found, dict(expected.named_parameters()), rtol=0, atol=1e-9)
    with pytest.raises(UserError, match="def count"):
        trained(folder / "stopped", losses.MaskedByHand, 5, accelerator=accelerator)


@pytest.mark.parametrize(
    "kinds",
    [[losses.ClassWeights, InBlocks, OneRow], pytest.param(losses.EXACT, marks=pytest.mark.slow)],
    ids=["few", "all"],
)
def test_under_fsdp_the_check_sees_every_parameter(kinds, tmp_path):
    assert "warning" not in Job(under_fsdp, tmp_path, kinds, processes=2, env=FSDP).finish()


class InFloat32(losses.ClassWeights):
    def __init__(self):
        super().__init__()
        self.float()

    def outputs(self, x):
        return super().outputs(x.float())


def under_deepspeed(folder):
    accelerator, _ = start_run(TrainOptions(checkpoint_dir=str(folder / "start")))
    expected = InFloat32()
    plain_loop(expected, [sgd(expected)], [*loader()] * 2)
    assert_same_weights(trained(folder / "run", InFloat32, 5, accelerator=accelerator), expected, 1e-5)


@pytest.mark.slow
def test_and_so_it_does_under_deepspeed(tmp_path):
    assert "warning:" not in Job(under_deepspeed, tmp_path, processes=2, env=ZERO).finish()


class WrongCount(losses.MaskedByHand):
    def count(self, batch):
        return len(batch[MASK])


@pytest.mark.parametrize(("kind", "words"), [(losses.TwoMeansByHand, "Its terms"), (WrongCount, "does not give")])
def test_several_counts_and_a_wrong_count_stop_the_run(kind, words, tmp_path):
    with pytest.raises(UserError, match=words):
        trained(tmp_path, kind, 5)
    assert not (tmp_path / "checkpoints").exists()


class WithBatchNorm(losses.WithPenalty):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(self.body, nn.BatchNorm1d(6).double())


def accumulated(kind, micro):
    """A plain loop with gradient accumulation."""
    model = kind()
    optimizer = sgd(model)
    for batch in [*loader()] * 2:
        for piece in zip(*(each.split(micro) for each in batch), strict=True):
            (model(piece)["loss"] * len(piece[X]) / BATCH).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def on_processes(folder, kinds):
    for kind in kinds:
        assert_same_weights(trained(folder / kind.__name__, kind, 5), accumulated(kind, 5), 1e-9)


def test_a_model_that_mixes_examples_keeps_its_micro_batches_on_any_number_of_processes(tmp_path, capsys):
    kinds = [*losses.MIXING, WithBatchNorm]
    on_processes(tmp_path / "one", kinds)
    assert capsys.readouterr().out.count("hyperparameter") == len(kinds)
    assert Job(on_processes, tmp_path / "two", kinds, processes=2).finish().count("hyperparameter") == len(kinds)


def test_mixing_in_only_some_steps_is_found_and_no_size_is_searched_for(tmp_path):
    with pytest.raises(UserError, match="in place of auto"):
        trained(tmp_path, losses.MixupNowAndThen, "auto")


NOISE = {
    "rand": lambda x: torch.rand(x.shape),
    "randn_like": lambda x: torch.randn_like(x),
    "randint": lambda x: torch.randint(2, 9, (len(x), 1)),
    "randint_like": lambda x: torch.randint_like(x, high=5),
    "bernoulli": lambda x: torch.bernoulli(x.sigmoid()) + x.sigmoid().bernoulli() + torch.empty_like(x).bernoulli_(0.2),
    "multinomial": lambda x: torch.multinomial(x.softmax(1), 1) + x.exp().multinomial(3),
    "timesteps": lambda x: torch.multinomial(torch.arange(1.0, 9), len(x), replacement=True)[:, None],
    "normal": lambda x: distributions.Normal(x, 2).sample() + distributions.Normal(x, x.exp()).rsample(),
    "categorical": lambda x: distributions.Categorical(logits=x).sample()[:, None],
    "samples of one": lambda x: distributions.Categorical(torch.ones(5)).sample((len(x), 1)),
    "beta": lambda x: distributions.Beta(0.4, 0.4).sample((len(x), 1)) + distributions.Gamma(x.exp(), 1).rsample(),
    "poisson": lambda x: distributions.Poisson(x.exp()).sample() + distributions.Laplace(x, 1).rsample(),
    "gumbel": lambda x: nn.functional.gumbel_softmax(x),
    "once a batch": lambda x: torch.rand(1) + torch.randn(()) + torch.randn(14, 3).sum(0) + torch.randperm(3),
    "from the host": lambda x: random.random() + np.random.beta(1, 1),
    "checkpointed": lambda x: checkpoint(lambda y: y * torch.randn_like(y), x, use_reentrant=False),
    "stacked": lambda x: sum(nn.functional.dropout(torch.cat([x, x.sin()]), 0.5).chunk(2)),
}


class Noisy(losses.Net):
    def __init__(self, noise):
        super().__init__()
        self.noise = noise

    def loss(self, outputs, batch):
        return (outputs[:, 0, :3] + self.noise(outputs[:, 1, :3]) - batch[Y]).square().mean()


@pytest.mark.parametrize("name", NOISE)
def test_noise_is_keyed_by_example_in_training_and_the_same_at_every_validation(name, tmp_path, capsys):
    def run(micro, **more):
        folder = tmp_path / f"{micro} {more}"
        return trained(folder, lambda: Noisy(NOISE[name]), micro, val=loader(9), **more), logged(folder, "val/loss")

    (whole, whole_scores), (pieces, scores) = run(BATCH), run(1)
    assert_same_weights(pieces, whole, 1e-6)
    assert "warning" not in capsys.readouterr().out
    if name != "stacked":  # a functional dropout that ignores the mode
        assert scores == pytest.approx(whole_scores, rel=1e-5)
    assert not torch.allclose(run(BATCH, seed=1)[0].head.weight, whole.head.weight)
    assert len(set(run(5, base_lr=0, final_lr=0)[1].values())) == 1


DISTRIBUTIONS = {
    "uniform": (lambda n: torch.rand(n, 500), "uniform", ()),
    "normal": (lambda n: torch.empty(n, 500).normal_(1, 3), "norm", (1, 3)),
    "one each": (lambda n: torch.stack([torch.randn(n) for _ in range(500)], 1), "norm", ()),
    "exponential": (lambda n: torch.empty(n, 500).exponential_(2), "expon", (0, 0.5)),
    "gamma": (lambda n: distributions.Gamma(torch.full((n, 500), 2.5), 1).sample(), "gamma", (2.5,)),
    "integers": (lambda n: torch.randint(3, 8, (n, 500)) + torch.rand(n, 500), "uniform", (3, 5)),
    "classes": (lambda n: torch.ones(n, 4).multinomial(500, True) + torch.rand(n, 500), "uniform", (0, 4)),
}


@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_keyed_noise_has_its_distribution_and_is_independent_between_examples_and_steps(name, tmp_path):
    from scipy import stats

    draw, distribution, parameters = DISTRIBUTIONS[name]
    drawn = []

    def noise(x):
        values = draw(len(x))
        drawn.extend(values if len(x) == BATCH else ())
        return 0

    trained(tmp_path, lambda: Noisy(noise), BATCH)
    rows = torch.stack(drawn[-4 * BATCH :]).double()
    assert stats.kstest(rows.flatten(), distribution, parameters).pvalue > 0.001
    assert (rows.corrcoef() - torch.eye(len(rows))).abs().max() < 5 / 500**0.5


class OwnGenerators(losses.Net):
    def __init__(self):
        super().__init__()
        self.for_torch, self.for_numpy = torch.Generator().manual_seed(5), np.random.default_rng()

    def loss(self, outputs, batch):
        noise = torch.randn(len(outputs), 1, generator=self.for_torch) + self.for_numpy.normal()
        return (outputs[..., 0] - batch[Y] - noise).square().mean()


class Jittered(torch.utils.data.Dataset):
    def __init__(self):
        chance = np.random.default_rng()
        self.rows, self.transforms = losses.data(), [lambda x: x + chance.normal()]

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        x, *rest = self.rows[index]
        return self.transforms[0](x), *rest


def test_generators_that_the_model_and_the_data_set_hold_resume_exactly_and_keep_the_step(tmp_path):
    def run(name, micro, **more):
        return trained(tmp_path / name, OwnGenerators, micro, train=DataLoader(Jittered(), BATCH), **more)

    run("killed", 5, crash_after=2)
    calm = run("calm", 5)
    assert_same_weights(run("killed", 5), calm)
    assert_same_weights(run("whole", BATCH), calm, 1e-6)


class Once(IterableDataset):
    def __init__(self):
        self.rows = iter(losses.data(48))

    def __iter__(self):
        return self.rows


class Counting(losses.IgnoredTokens):
    def __init__(self):
        super().__init__()
        self.register_buffer("seen", torch.zeros(()))
        self.numbers = []

    def loss(self, outputs, batch):
        self.seen += len(outputs)
        self.numbers += batch[losses.NUMBER].tolist()
        return super().loss(outputs, batch)


def test_the_check_leaves_no_trace_in_the_model_or_in_a_stream_that_gives_each_example_once(tmp_path):
    model = trained(tmp_path, Counting, 5, train=DataLoader(Once(), BATCH), max_epoch=1, max_steps=4)
    assert (model.seen, model.numbers) == (48, list(range(48)))


def test_validation_data_that_is_drawn_from_a_held_generator_is_not_the_training_data(tmp_path):
    class Drawn:
        def __init__(self, seed):
            self.generator, self.seen = np.random.default_rng(seed), set()

        def __len__(self):
            return BATCH

        def __getitem__(self, index):
            self.seen.add(self.generator.random())
            return losses.data(BATCH)[index]

    train, val = Drawn(0), Drawn(1)
    trained(tmp_path, losses.IgnoredTokens, 5, train=DataLoader(train, BATCH), val=DataLoader(val, BATCH))
    assert len(val.seen) >= BATCH and train.seen.isdisjoint(val.seen)


def hiding(draw):
    def collate(examples):
        batch = default_collate(examples)
        batch[losses.TOKENS][:, 1:].masked_fill_(torch.as_tensor(draw(len(examples), 3)) < 0.5, -100)
        return batch

    return collate


def test_what_a_collate_function_draws_for_each_example_is_keyed(tmp_path, capsys):
    def run(micro):
        loaders = {name: loader(collate_fn=hiding(lambda *shape: torch.rand(shape))) for name in ("train", "val")}
        model = trained(tmp_path / str(micro), losses.IgnoredTokens, micro, **loaders)
        return model, logged(tmp_path / str(micro), "val/loss")[4]

    (whole, whole_loss), (cut, cut_loss) = run(BATCH), run(5)
    assert_same_weights(cut, whole, 1e-10)
    assert cut_loss == pytest.approx(whole_loss, rel=1e-9)
    assert "warning" not in capsys.readouterr().out
    assert "bernoulli_" not in vars(torch.Tensor)


def test_a_collate_function_that_draws_otherwise_keeps_its_micro_batches_and_its_tokens_are_counted(tmp_path, capsys):
    trained(tmp_path, losses.IgnoredTokens, 5, train=loader(collate_fn=hiding(np.random.rand)))
    assert "collate_fn draws random numbers, so the step depends on the micro-batch size" in capsys.readouterr().out
    state = json.loads((tmp_path / "checkpoints/step-00000004/state.json").read_text())
    assert len(state["traits"]["counted"]) == 1


class Wide(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.kind = kind().float()
        self.kind.body = nn.Sequential(nn.Linear(3, 64), nn.ReLU(), nn.Dropout(), nn.Linear(64, 6))

    def forward(self, batch):
        return self.kind([each.to(self.kind.head.weight.dtype) if each.is_floating_point() else each for each in batch])


@pytest.mark.parametrize("in_weights", [False, True], ids=["autocast", "bf16 weights"])
def test_in_bf16_there_is_no_false_alarm_and_a_fault_is_still_found(in_weights, tmp_path, capsys):
    from accelerate import Accelerator

    def run(kind):
        accelerator = Accelerator(cpu=True, mixed_precision="bf16")
        model = Wide(kind).to(torch.bfloat16 if in_weights else torch.float32)
        trained(tmp_path / kind.__name__, lambda: model, 5, accelerator=accelerator, prepare=True, max_epoch=1)

    for kind in (losses.IgnoredTokens, losses.WithPenalty, losses.Sum):
        run(kind)
    assert "warning" not in capsys.readouterr().out
    with pytest.raises(UserError, match="def count"):
        run(losses.MaskedByHand)


def test_a_frozen_teacher_stays_in_evaluation_mode(tmp_path):
    class Student(losses.Net):
        def __init__(self):
            super().__init__()
            self.teacher = WithBatchNorm().requires_grad_(False).eval()

        def loss(self, outputs, batch):
            return (outputs - self.teacher.outputs(batch[X])).square().mean()

    before = copy.deepcopy(Student().teacher.state_dict())
    model = trained(tmp_path, Student, 5, val=loader(9))
    torch.testing.assert_close(model.teacher.state_dict(), before, rtol=0, atol=0)
    assert model.training and not model.teacher.training


class RarelyLabelled(losses.Net):
    """Only three examples count, so a sample has one of them or none."""

    def loss(self, outputs, batch):
        counts = torch.isin(batch[2], torch.tensor([1, 4, 13]))
        return (outputs[:, 0, 0].square() * counts).sum() / counts.sum().clamp(min=1)


def test_a_mean_over_rare_labels_passes_neither_as_it_is_nor_for_a_sum(tmp_path):
    with pytest.raises(UserError, match="def count"):
        trained(tmp_path, RarelyLabelled, 5, train=loader(48))


class RarelySummed(losses.Net):
    def loss(self, outputs, batch):
        return (outputs[:, 0, 0].square() * torch.isin(batch[2], torch.tensor([1, 4, 13]))).sum()


def test_a_sum_over_rare_labels_stays_a_sum(tmp_path):
    model, expected = RarelySummed(), RarelySummed()
    fit(tmp_path, model, train=loader(48), batch_size=BATCH, micro_batch_size=5, max_epoch=1)
    plain_loop(expected, [sgd(expected)], list(loader(48)))
    assert_same_weights(model, expected, 1e-10)


class Annealed(losses.ClassWeights):
    begun = 0

    def begin_step(self, step, total_steps):
        self.begun += 1
        self.factor = 1 / self.begun

    def loss(self, outputs, batch):
        return self.factor * super().loss(outputs, batch)


def test_a_model_that_needs_its_begin_step_is_checked_and_begins_each_step_once(tmp_path):
    model, expected = Annealed(), Annealed()
    fit(tmp_path, model, train=loader(), batch_size=BATCH, micro_batch_size=5, max_epoch=1)
    plain_loop(expected, [sgd(expected)], list(loader()))
    assert model.begun == 2
    assert_same_weights(model, expected, 1e-10)
