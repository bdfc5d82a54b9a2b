"""Learning rates, schedulers, callbacks, criteria and losses as a script of a user's own hands them over."""

import argparse
import json
import math
import os

import pytest
import torch
from accelerate import Accelerator
from torch import nn
from torch.optim import lr_scheduler

from samestep.engine import do_train
from samestep.utils import Logger
from samestep.utils.errors import UserError
from tests.engine.habits import Regression, assert_same_weights, data, fit, loader, plain_loop, sgd
from tests.support.processes import Job
from tests.support.runs import assert_identical, logged, tensors


def one_cycle(steps=12):
    model = Regression()
    optimizer = sgd(model)
    return model, optimizer, lr_scheduler.OneCycleLR(optimizer, max_lr=0.2, total_steps=steps)


def with_one_cycle(folder):
    for crash_after in (5, None):
        model, optimizer, scheduler = one_cycle()
        scheduler = Accelerator(cpu=True).prepare(scheduler)
        fit(folder, model, optimizer, crash_after=crash_after, batch_size=4, more={"scheduler": scheduler})
    expected, optimizer, scheduler = one_cycle()
    plain_loop(expected, [optimizer], 2 * list(loader()), [scheduler])
    assert_same_weights(model, expected, 1e-12)


@pytest.mark.parametrize("processes", [1, 2])
def test_a_scheduler_is_stepped_once_a_step_and_resumes(tmp_path, processes):
    Job(with_one_cycle, tmp_path, processes=processes).finish()
    assert max(logged(tmp_path, "train/lr").values()) == pytest.approx(0.2, rel=0.01)


def test_a_plateau_scheduler_follows_the_criterion(tmp_path):
    for crash_after in (6, None):
        model = Regression()
        optimizer = sgd(model)
        never_better = lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0, threshold=0.999)
        more = {"scheduler": never_better}
        fit(tmp_path, model, optimizer, val=loader(8), crash_after=crash_after, eval_every_iteration=3, more=more)
    assert list(logged(tmp_path, "train/lr").values()) == [0.1] * 6 + [0.05] * 3 + [0.025] * 3


def test_a_scheduler_that_cannot_be_followed_is_refused(tmp_path):
    model, optimizer, _ = one_cycle()
    with pytest.raises(UserError, match=r"scheduler that do_train was not given.*scheduler=scheduler"):
        fit(tmp_path, model, optimizer)
    model, optimizer, short = one_cycle(steps=5)
    with pytest.raises(UserError, match="ends after 5 steps, and this run has 12"):
        fit(tmp_path, model, optimizer, more={"scheduler": short})
    with pytest.raises(UserError, match="belongs to another optimizer"):
        fit(tmp_path, Regression(), more={"scheduler": short})


def test_groups_keep_their_learning_rates_when_the_first_is_zero(tmp_path):
    def script():
        model = Regression()
        groups = [{"params": model.body.parameters(), "lr": 0.0}, {"params": model.head.parameters(), "lr": 0.1}]
        return model, torch.optim.SGD(groups)

    (model, optimizer), (expected, plain) = script(), script()
    fit(tmp_path, model, optimizer)
    plain_loop(expected, [plain], 2 * list(loader()))
    assert_same_weights(model, expected)
    assert (logged(tmp_path, "train/lr")[1], logged(tmp_path, "train/lr_group_0")[1]) == (0.1, 0.0)


def test_the_logged_learning_rate_is_the_one_that_the_optimizer_used(tmp_path):
    model = Regression()
    optimizer = sgd(model)
    model.begin_step = lambda step, total: optimizer.param_groups[0].update(lr=1 / (10 + step))
    fit(tmp_path, model, optimizer)
    assert logged(tmp_path, "train/lr") == {step: 1 / (10 + step) for step in range(1, 13)}


def test_the_run_says_what_it_chose_for_a_bare_namespace(tmp_path, capsys):
    model, accelerator = Regression(), Accelerator(cpu=True, gradient_accumulation_steps=3)
    args, loaders = argparse.Namespace(criterion=nn.MSELoss()), {"train": loader(), "test": [loader(8)], "val": 1}
    best = do_train(args, model, accelerator, sgd(model), loaders, {}, Logger(tmp_path, accelerator))
    assert best["loss"] == min(logged(tmp_path, "val/loss").values())
    output = capsys.readouterr().out
    for said in ("then cosine decay to 1e-06", "has 10 epochs", "args.criterion is a MSELoss", '["val"] is not used'):
        assert output.count(said) == 1


def test_the_callers_accumulation_steps_come_back(tmp_path):
    model, accelerator = Regression(), Accelerator(cpu=True, gradient_accumulation_steps=4)
    args = argparse.Namespace(max_epoch=1)
    do_train(args, model, accelerator, sgd(model), {"train": loader()}, {}, Logger(tmp_path, accelerator))
    assert (accelerator.gradient_accumulation_steps, accelerator.gradient_state.sync_with_dataloader) == (4, True)


def test_callbacks_follow_steps_evaluations_and_saves(tmp_path):
    events = []

    def halve(event):
        if event.kind == "step":
            event.model.head.bias.data.mul_(0.5)

    for crash_after in (8, None):
        model = Regression()
        more = {"callbacks": [halve, events.append]}
        fit(tmp_path, model, val=loader(8), crash_after=crash_after, save_every=4, save_every_epochs=0, more=more)
    by_kind = {kind: [each for each in events if each.kind == kind] for kind in ("step", "evaluation", "save")}
    assert {each.step: each.metrics["loss"] for each in by_kind["step"]} == logged(tmp_path, "train/loss")
    assert {each.step: each.metrics["loss"] for each in by_kind["evaluation"]} == logged(tmp_path, "val/loss")
    assert {int(each.path.name[5:]) for each in by_kind["save"]} == {4, 6, 8, 12}
    expected = Regression()
    optimizer = sgd(expected)
    optimizer.register_step_post_hook(lambda *_: expected.head.bias.data.mul_(0.5))
    plain_loop(expected, [optimizer], 2 * list(loader()))
    assert_same_weights(model, expected)


class Scored(Regression):
    """Its one metric is 5, 2, 9 and 4 after the four epochs."""

    def __init__(self, name):
        super().__init__()
        self.name = name

    def begin_step(self, step, total):
        self.step = step

    def evaluate(self, evaluation):
        return {self.name: {6: 5, 12: 2, 18: 9, 24: 4}[self.step]}


@pytest.mark.parametrize(
    ("name", "declared", "option", "best", "said"),
    [
        *((name, None, None, 2, "lowest") for name in ("fid", "l1", "eer", "depth/abs_error", "lpips_score")),
        *((name, None, None, 9, "highest") for name in ("accuracy", "tpr_at_fpr", "gloss_accuracy")),
        ("wobble", None, None, 9, "warning: the model does not declare whether higher wobble is better"),
        ("wobble", "min", None, 2, ""),
        ("bits_error", "max", None, 9, ""),
        ("accuracy", "max", "min", 2, ""),
    ],
)
def test_the_best_model_is_best_in_its_metrics_direction(tmp_path, capsys, name, declared, option, best, said):
    model = Scored(name)
    if declared:
        model.metric_directions = {name: declared}
    assert fit(tmp_path, model, val=loader(4), max_epoch=4, criterion=name, criterion_direction=option) == {name: best}
    assert json.loads((tmp_path / "best" / "scores.json").read_text())["step"] == {2: 12, 9: 18}[best]
    assert said in capsys.readouterr().out


class Masked(Regression):
    """Only every fifth example counts."""

    def count(self, batch):
        return (batch[2] % 5 == 0).sum()

    def forward(self, batch):
        errors = (self.predict(batch[0]) - batch[1]).square()[:, 0]
        return {"loss": (errors * (batch[2] % 5 == 0)).sum() / self.count(batch)}


def with_empty_micro_batches(folder):
    model, expected = Masked(), Masked()
    best = fit(folder, model, val=loader(8, batch_size=2), batch_size=8, micro_batch_size=2, max_epoch=1)
    losses = plain_loop(expected, [sgd(expected)], list(loader(batch_size=8)))
    assert list(logged(folder, "train/loss").values()) == pytest.approx(losses, rel=1e-12)
    assert best["loss"] == pytest.approx(expected(data(8)[:])["loss"].item(), rel=1e-12)
    assert_same_weights(model, expected, 1e-12)


@pytest.mark.parametrize("processes", [1, 2])
def test_a_micro_batch_with_nothing_to_count_adds_nothing(tmp_path, processes):
    Job(with_empty_micro_batches, tmp_path, processes=processes).finish()


class Wide(nn.Sequential):
    def forward(self, batch):
        return {"loss": nn.functional.mse_loss(super().forward(batch[0].float()), batch[1].float())}


def with_a_prepared_model(folder):
    for name, crash_after in (("whole", None), ("resumed", 3), ("resumed", None)):
        torch.manual_seed(int(os.environ["RANK"]))
        model = Wide(nn.Linear(3, 64), nn.Tanh(), nn.Linear(64, 1))
        train, val = loader(60, batch_size=3), loader(6)
        fit(folder / name, model, torch.optim.AdamW(model.parameters()), train, val, crash_after, prepare=True)


@pytest.mark.slow
def test_a_prepared_model_resumes_bit_identically_on_three_processes(tmp_path):
    Job(with_a_prepared_model, tmp_path, processes=3).finish()
    assert_identical(tmp_path / "resumed", tmp_path / "whole")


class AveragingSgd(torch.optim.SGD):
    """Like a schedule-free optimizer, it shows other weights for evaluation: here, twice those that it trains."""

    def train(self, factor=0.5):
        if self.param_groups[0].get("evaluating", False) == (factor < 1):
            self.param_groups[0]["evaluating"] = factor > 1
            for parameter in self.param_groups[0]["params"]:
                parameter.data.mul_(factor)

    def eval(self):
        self.train(2.0)


def test_an_optimizer_with_modes_is_evaluated_and_exported_in_its_evaluation_mode(tmp_path):
    for crash_after in (8, None):
        model = Regression()
        fit(tmp_path, model, AveragingSgd(model.parameters(), lr=0.1), val=loader(8), crash_after=crash_after)
    expected = Regression()
    plain_loop(expected, [torch.optim.SGD(expected.parameters(), lr=0.1)], 2 * list(loader()))
    assert tensors(tmp_path / "model")["model.safetensors head.bias"] == 2 * expected.head.bias
    assert math.isfinite(logged(tmp_path, "val/loss")[12])


def test_a_step_with_nothing_to_count_is_skipped(tmp_path):
    """Of the six steps of four examples, the fifth has none that counts."""
    fit(tmp_path, Masked(), max_epoch=1)
    assert logged(tmp_path, "train/skipped_steps") == {5: 1, 6: 1}


def test_a_loss_that_falls_far_below_zero_is_no_divergence(tmp_path, capsys):
    model = Regression()
    model.forward = lambda batch: {"loss": 100 * model.head.bias.sum()}
    fit(tmp_path, model)
    assert logged(tmp_path, "train/loss")[12] < -100 * abs(logged(tmp_path, "train/loss")[1])
    assert "warning" not in capsys.readouterr().out
