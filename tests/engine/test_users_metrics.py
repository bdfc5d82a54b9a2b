"""Validation scores of a user's model do not depend on its micro-batches."""

import pytest
from accelerate import Accelerator
from sklearn.metrics import f1_score
from torch.utils.data import DataLoader

from samestep.engine import do_eval
from samestep.utils import Logger, UserError
from tests.engine import losses
from tests.engine.habits import fit
from tests.engine.losses import CLASS, X
from tests.support.processes import Job
from tests.support.runs import lines, logged

DATA = losses.data(29)


def macro_f1(logits, labels):
    return {"macro_f1": f1_score(labels, logits.argmax(1), average="macro")}


class Classifier(losses.ClassWeights):
    def forward(self, batch):
        logits, labels = self.outputs(batch[X])[:, 0], batch[CLASS]
        scores = {"accuracy": (logits.argmax(1) == labels).double().mean(), "largest": logits.max()}
        scores["f1"] = float(macro_f1(logits.detach(), labels)["macro_f1"])
        return super().forward(batch) | scores | {"logits": logits, "labels": labels}


def train(folder, micro, compute_metrics=None, **options):
    model, loader = Classifier(), DataLoader(DATA, 12)
    more = {"compute_metrics": compute_metrics}
    fit(folder, model, train=loader, val=loader, batch_size=12, micro_batch_size=micro, more=more, **options)
    return model


def test_a_metric_that_is_no_mean_is_left_out_and_named_once(tmp_path, capsys):
    model = train(tmp_path, 2)
    assert {name for line in lines(tmp_path) for name in line if name.startswith("val/")} == {
        "val/loss",
        "val/accuracy",
    }
    assert logged(tmp_path, "val/accuracy")[6] == pytest.approx(model(DATA.tensors)["accuracy"].item())
    assert capsys.readouterr().out.count("compute_metrics") == 2


def test_such_a_metric_cannot_pick_the_best_model(tmp_path):
    with pytest.raises(UserError, match="compute_metrics"):
        train(tmp_path, 2, criterion="f1")


def with_all_predictions(folder):
    for name, compute in (("two", macro_f1), ("one", lambda found: macro_f1(found.predictions, found.label_ids))):
        outputs = train(folder / name, 5, compute, criterion="macro_f1")(DATA.tensors)
        expected = macro_f1(outputs["logits"].detach(), outputs["labels"])["macro_f1"]
        assert logged(folder / name, "val/macro_f1")[6] == pytest.approx(expected)


@pytest.mark.parametrize("processes", [1, 2])
def test_compute_metrics_gets_each_example_once(processes, tmp_path):
    Job(with_all_predictions, tmp_path, processes=processes).finish()


@pytest.mark.parametrize("kind", [losses.ThreeTerms, losses.ComputedLabels])
def test_do_eval_by_itself_gives_the_loss_of_all_examples_at_once(kind, tmp_path):
    accelerator, model = Accelerator(cpu=True), kind()
    found = do_eval({}, model, accelerator, DataLoader(DATA, 4), Logger(tmp_path, accelerator))
    assert found["loss"] == pytest.approx(model(DATA.tensors)["loss"].item(), rel=1e-9)
