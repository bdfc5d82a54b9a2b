"""The scores of JSON answers, against counting by hand."""

import pytest

from samestep.tasks.vlm.generation import decoding
from samestep.tasks.vlm.metrics.json_answers import json_scores
from tests.tasks.vlm.test_training import NEW, train, write_rows

ROOM = '{"room": "Office", "size": {"width": 3, "lit": true}}'


def test_each_field_is_scored_and_an_answer_that_does_not_parse_has_none_right():
    answers = [
        '```json\n{"size": {"lit": true, "width": 3.0}, "room": "office"}\n```',
        '{"room": "hall", "size": {"width": 3, "lit": 1}, "extra": 0}',
        '{"room": "Office", "size": {"width": 3',
        '{"room": "Office", "size": "3"}',
        "a caption among them",
    ]
    assert json_scores(answers, [[ROOM]] * 4 + [["a cat"]]) == {
        "json_valid": 3 / 4,
        "json_match": 1 / 4,
        "json_fields": 5 / 12,
        "field_room": 2 / 4,
        "field_size.width": 2 / 4,
        "field_size.lit": 1 / 4,
    }


@pytest.mark.parametrize("answer", ["{'a': 1}", '{"a": NaN}', '{"a": 1,}', 'Sure: {"a": 1}', "1", "", "[" * 5000])
def test_what_a_strict_parser_refuses_is_not_valid(answer):
    assert json_scores([answer], [['{"a": 1}']])["json_valid"] == 0


def test_null_is_a_value_and_the_nearest_reference_counts():
    scores = json_scores(['{"b": [2, 1]}'], [['{"a": 1, "b": [1, 2]}', '{"a": null, "b": [2, 1]}']])
    assert (scores["field_a"], scores["field_b"]) == (0, 1)


def test_lists_have_no_fields_and_plain_text_no_json_scores():
    assert json_scores(["[]", '["a"]'], [["[]"], ['["b"]']]) == {"json_valid": 1, "json_match": 0.5}
    assert json_scores(["{}"], [["3"]]) == {}


def test_a_run_reports_them_and_picks_its_best_model_by_them(tmp_path, monkeypatch):
    monkeypatch.setattr(decoding, "_answer", lambda _, asked, *more: ['{"room": "office"}' for _ in asked])
    data = write_rows(tmp_path, [{"question": "where?", "answer": ROOM} for _ in range(4)])
    more = ("--criterion", "json_fields", "--test_data", data, "--max_steps", 1)
    results = train(data, tmp_path / "run", *NEW, *more)
    assert (results["val/json_fields"], results["test/field_room"], results["test/field_size.lit"]) == (1 / 3, 1, 0)
