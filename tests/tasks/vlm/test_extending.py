"""A family is a class and a row of the table, and an objective is a class beside the model."""

import pytest

from samestep.tasks.vlm.families import table
from samestep.tasks.vlm.families.chat import ChatModel
from samestep.tasks.vlm.families.smolvlm import SmolVLM
from samestep.tasks.vlm.model import VisionLanguageModel
from samestep.tasks.vlm.saving import open_model
from tests.cases.vlm import write_examples
from tests.support.runs import assert_same_steps
from tests.tasks.vlm.test_training import train


@pytest.mark.parametrize("is_accepted", [True, False])
def test_a_model_is_opened_by_the_first_family_that_accepts_it(folders, monkeypatch, is_accepted):
    class Other(ChatModel):
        box_format = "qwen2_vl"
        accepts = staticmethod(lambda config, processor: is_accepted)

    monkeypatch.setattr(table, "FAMILIES", [(["idefics3"], Other), *table.FAMILIES])
    model = open_model(folders["smolvlm"])
    assert (type(model), model.prompting.box_format) == ((Other, "qwen2_vl") if is_accepted else (SmolVLM, "json_1000"))


class ByTokenAndByAnswer:
    def terms(self, model, batch):
        total = -model.outputs(batch).log_probabilities().sum()
        return {name: total / count for name, count in self.count(batch).items()}

    def count(self, batch):
        return {"token_loss": len(batch["answer_ids"]), "answer_loss": len(batch["index"])}

    def scores(self, losses):
        return {"tokens_in_an_answer": losses["answer_loss"] / losses["token_loss"]}


def test_each_term_of_an_objective_is_a_mean_over_its_own_count(folders, tmp_path, monkeypatch):
    data = write_examples(tmp_path / "examples", 6)
    more = ("--model", folders["paligemma"], "--val_data", data, "--val_answers", 0, "--max_steps", 1)
    monkeypatch.setattr(VisionLanguageModel, "objective", ByTokenAndByAnswer())
    results = train(data, tmp_path / "run", *more)
    train(data, tmp_path / "split", *more, "--micro_batch_size", 1)
    assert_same_steps(tmp_path / "split", tmp_path / "run", 1e-4)
    assert results["val/loss"] == pytest.approx(results["val/token_loss"] + results["val/answer_loss"])
    # One token for each byte or location, and one that ends the answer.
    lengths = [len("a odd picture"), len("a very very very odd picture"), 3, 3, 4 + len(" spot"), 4 + len(" spot")]
    assert results["val/tokens_in_an_answer"] == pytest.approx(1 + sum(lengths) / 6)
