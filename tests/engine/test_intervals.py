"""Final scores come with their intervals, and what is written about a model describes best/."""

import json

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import stats
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from samestep.cli import main
from samestep.engine import build_optimizer, do_test, do_train, start_run
from samestep.utils.options import TrainOptions
from samestep.utils.overlaps import Overlap


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 2)

    def forward(self, batch):
        logits = self.linear(batch[0])
        accuracy = (logits.argmax(1) == batch[1]).float().mean()
        return {"loss": nn.functional.cross_entropy(logits, batch[1]), "accuracy": accuracy, "logits": logits}


def points(count, seed):
    inputs = torch.randn(count, 4, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(inputs, (inputs[:, 0] > 0).long())


def train(folder, model=None, test_size=60, compute_metrics=None, **options):
    args = TrainOptions(checkpoint_dir=str(folder), batch_size=16, **{"max_steps": 8, "base_lr": 0.2} | options)
    accelerator, logger = start_run(args)
    logger.overlaps.append(Overlap("val", "points", 3, 40))
    model = model or Classifier()
    loaders = {"train": DataLoader(points(64, 0), 16), "test": [DataLoader(points(40, 1), 16)]}
    do_train(args, model, accelerator, build_optimizer(args, model), loaders, {}, logger)
    test = DataLoader(points(test_size, 2), 16)
    return model, do_test(args, model, accelerator, test, logger, lambda _: model, compute_metrics=compute_metrics)


def interval(results, key):
    return results[f"ci95_low/{key}"], results[f"ci95_high/{key}"]


def wilson(share, count):
    return pytest.approx(tuple(stats.binomtest(round(share * count), count).proportion_ci(method="wilson")), abs=1e-6)


def test_a_users_means_have_their_intervals_in_the_results_the_summary_and_the_card(tmp_path, capsys):
    model, results = train(tmp_path, micro_batch_size=5)
    inputs, labels = points(60, 2).tensors
    losses = nn.functional.cross_entropy(model.linear(inputs), labels, reduction="none").detach().numpy()
    assert interval(results, "test/loss") == pytest.approx(
        tuple(stats.ttest_1samp(losses, 0).confidence_interval()), 1e-4
    )
    assert interval(results, "test/accuracy") == wilson(results["test/accuracy"], 60)
    assert interval(results, "val/accuracy") == wilson(results["val/accuracy"], 40)
    assert json.loads((tmp_path / "results.json").read_text()) == results
    assert results["overlap/val/points_in_training"] == 3

    shown = "{:.4g} to {:.4g}".format(*interval(results, "val/accuracy"))
    for text in (capsys.readouterr().out, (tmp_path / "best/README.md").read_text()):
        assert shown in text and "3 of 40 validation points also occur in the training data" in text


def test_a_large_set_is_judged_by_a_sample_and_compute_metrics_by_its_parts(tmp_path):
    def compute_metrics(logits, labels):
        return {"margin": float(np.mean(logits[:, 1] - logits[:, 0]))}

    model, results = train(tmp_path, test_size=1000, compute_metrics=compute_metrics)
    logits = model.linear(points(1000, 2).tensors[0]).detach()
    losses = nn.functional.cross_entropy(logits, points(1000, 2).tensors[1], reduction="none")
    assert interval(results, "test/accuracy") == wilson(results["test/accuracy"], 1000)
    for key, values, tolerance in (("test/loss", losses, 0.15), ("test/margin", logits[:, 1] - logits[:, 0], 0.4)):
        assert np.ptp(interval(results, key)) == pytest.approx(2 * 1.96 * stats.sem(values.numpy()), rel=tolerance)


def test_compare_tells_a_gain_from_noise(tmp_path, capsys):
    for name, rate in (("first", 0.2), ("same", 0.2), ("untrained", 1e-6)):
        train(tmp_path / name, base_lr=rate)
    capsys.readouterr()
    main(["compare", *(str(tmp_path / name) for name in ("first", "same", "untrained")), "--out", f"{tmp_path}/c.svg"])
    _, same, untrained = (line for line in capsys.readouterr().out.splitlines() if line.startswith("test/accuracy"))
    assert same.split()[-3:] == ["yes", "within", "noise"]
    assert untrained.split()[-4:] == ["yes", "more", "than", "noise"]


def test_the_images_and_the_intervals_are_those_of_the_best_step(tmp_path):
    class Scripted(Classifier):
        def evaluate(self, evaluation):
            step = evaluation.logger.step
            evaluation.log_image("step", Image.new("L", (2, 2), step))
            evaluation.uncertainty.add_mean("loss", abs(step - 2) + np.array([0.0, 2.0]))
            return {"loss": abs(step - 2) + 1}

    _, results = train(tmp_path, Scripted(), max_steps=4, eval_every_iteration=1)
    assert Image.open(tmp_path / "pictures/val_step.png").getpixel((0, 0)) == results["best_step"] == 2
    assert np.mean(interval(results, "val/loss")) == pytest.approx(1)
    assert f"{3 + stats.t.ppf(0.975, 1):.4g}" in (tmp_path / "model/README.md").read_text()
