"""A column or a placeholder that changes what a row means is honoured, or stops the run by name."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from samestep.readers.image_text.detection.records import boxes_of
from samestep.readers.image_text.schema.ratings import PreferenceData
from samestep.tasks.vlm.detection.examples import BoxWriter
from tests.readers.formats import load, picture, write, write_csv, write_jsonl

QUESTION = {"image": "a.jpg", "prompt": "What is it?"}


@pytest.fixture
def read(tmp_path):
    write(tmp_path / "a.jpg", picture(24))  # 40 x 20 pixels
    write(tmp_path / "b.jpg", picture(1))
    return lambda *rows, **options: load(write_jsonl(tmp_path / "a.jsonl", rows), **{"prompts": True} | options)


def chat(question="What is it?", answer="A mug.", **more):
    return {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer} | more]}


def told(example):
    names = (f"[{image.name}]" for image in example.images)
    return ["".join(part.get("text") or next(names) for part in each["content"]) for each in example.messages]


@pytest.mark.parametrize(
    "row",
    [
        QUESTION | {"chosen": "A mug.", "rejected": "No."},
        QUESTION | {"response": "A mug.", "rejected_response": "No."},
        QUESTION | {"response_a": "A mug.", "response_b": "No.", "winner": "a"},
        {"chosen": chat()["messages"], "rejected": chat()["messages"]},
        chat() | {"preferred_output": [], "non_preferred_output": []},
    ],
)
def test_preference_pairs_stop_the_run(read, tmp_path, row):
    with pytest.raises(PreferenceData, match="holds preference pairs"):
        read(row)
    with pytest.raises(PreferenceData):
        load(tmp_path, prompts=True)


def test_the_better_answers_of_pairs_can_be_learned(read):
    (example,) = read(QUESTION | {"chosen": "A mug.", "rejected": "No."}, text_column="chosen").train
    assert (example.prompt, example.text) == ("What is it?", "A mug.")


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("label", True, False),
        ("label", 1, 0),
        ("kto_tag", "true", "False"),
        ("is_correct", 1, 0),
        ("rejected", False, True),
        ("feedback", "thumbs_up", "thumbs_down"),
        ("rating", 5, 1),
        ("reward", 0.7, -0.2),
    ],
)
def test_an_answer_that_is_marked_as_bad_stops_the_run(read, name, good, bad):
    assert len(read(chat() | {name: good}, chat() | {name: good}).train) == 2
    for rows in ([chat() | {name: good}, chat() | {name: bad}], [chat(**{name: good}), chat(**{name: bad})]):
        with pytest.raises(PreferenceData, match=rf"\(row 2\) has '{name}'"):
            read(*rows)
        assert len(read(*rows, literal_rows=True).train) == 2


def test_marks_are_found_in_csv_and_in_parquet_that_holds_its_images(read, tmp_path):
    rows = [("image", "prompt", "completion", "label"), ("a.jpg", "Who?", "No.", "FALSE")]
    pq.write_table(pa.table({"image": [picture(1)], "text": ["a mug"], "label": [False]}), tmp_path / "t.parquet")
    for table in (write_csv(tmp_path / "t.csv", rows), tmp_path / "t.parquet"):
        with pytest.raises(PreferenceData, match="has 'label'"):
            load(table, prompts=True)


def test_classes_and_scores_of_the_picture_are_no_marks(read):
    rows = [
        {"image": "a.jpg", "text": "a mug", "label": number, "score": number, "rating": number} for number in (0, 1)
    ]
    assert len(read(*rows).train) == 2
    assert len(read(*(chat() | {"label": number, "score": 7 + number} for number in range(3))).train) == 3
    assert len(read({"image": "a.jpg", "question": "Is it red?", "label": False}).train) == 1


@pytest.mark.parametrize(
    ("question", "images", "meant"),
    [
        ("Is <img>b.jpg</img> like <img>a.jpg</img>?", [], "Is [b.jpg] like [a.jpg]?"),
        ("Is <|image_2|> like <|image_1|>?", ["a.jpg", "b.jpg"], "Is [b.jpg] like [a.jpg]?"),
        ("See <Img><ImageHere></Img> now", ["a.jpg"], "See [a.jpg] now"),
        ("See <|vision_start|><|image_pad|><|vision_end|> now", ["a.jpg"], "See [a.jpg] now"),
        ([{"type": "image_url", "value": "a.jpg"}, {"type": "text", "value": "Who?"}], [], "[a.jpg]Who?"),
        ('What do <img> and <img src="a.jpg"> do?', [], 'What do <img> and <img src="a.jpg"> do?'),
    ],
)
def test_each_family_s_image_markers_place_the_images(read, question, images, meant):
    rows = [chat(question), *([{"question": question, "answer": "A mug."}] if isinstance(question, str) else [])]
    for row in rows:
        (example,) = read(row | {"images": images}).train
        assert told(example) == [meant, "A mug."]


def test_an_answer_with_a_loss_weight_of_zero_is_only_context(read):
    (example,) = read({"messages": chat(answer="No.", loss_weight=0.0)["messages"] + chat()["messages"]}).train
    assert [each.get("weight") for each in example.messages] == [None, 0, None, None]


@pytest.mark.parametrize(
    "objects",
    [
        {"ref": ["mug"], "bbox": [[4, 5, 30, 10]]},
        {"ref": ["mug"], "bbox": [[0.1, 0.25, 0.75, 0.5]], "bbox_type": "norm1"},
        '[{"caption": "mug", "bbox": [100, 250, 750, 500], "bbox_type": "norm_1000"}]',
    ],
)
def test_placeholders_are_filled_and_boxes_written_in_the_model_s_format(read, objects):
    rows = [chat("Find the <ref-object>.", "<bbox>"), chat("What is at <bbox>?", "A <ref-object>.")]
    alone, within = read(*(row | {"image": "a.jpg", "objects": objects} for row in rows)).train
    assert (alone.prompt, [(box.label, box.pixels((40, 20))) for box in boxes_of(alone)]) == (
        "Find the mug.",
        [("mug", (4, 5, 30, 10))],
    )
    written = {
        "loc": "<loc0256><loc0102><loc0512><loc0767>",
        "json_1000": "[100, 250, 750, 500]",
        "qwen2_vl": "<|box_start|>(100,250),(750,500)<|box_end|>",
    }
    for format, box in written.items():
        assert told(BoxWriter(format).written(within)) == [f"[a.jpg]What is at {box}?", "A mug."]


@pytest.mark.parametrize(
    ("answer", "objects", "reason"),
    [
        ("<bbox>", None, "the placeholder <bbox>"),
        ("At <boxes>.", None, "the placeholder <boxes>"),
        ("<bbox>", {"bbox": [[1, 1, 5, 5], [2, 2, 6, 6]]}, "has 1 <bbox>, and its `objects` have 2"),
        ("<bbox>", {"bbox": [[100, 100, 500, 500]]}, "within 40 x 20"),
        ("<bbox>", {"bbox": [3]}, "are not a list"),
    ],
)
def test_a_placeholder_that_cannot_be_filled_is_never_learned(read, answer, objects, reason):
    written = chat(answer="<ref>mug</ref><box>(1,2),(3,4)</box>")
    splits = read(chat(answer=answer) | {"image": "a.jpg", "objects": objects}, written)
    assert reason in splits.all_bad[0].reason
    assert list(splits.train.texts()) == [written["messages"][1]["content"]]


@pytest.mark.parametrize(
    "more",
    [
        {"choices": ["a lamp", "a mug"], "answer": 1},
        {"options": "['a lamp', 'a mug']", "answer": "B"},
        {"A": "a lamp", "B": "a mug", "C": "", "answer": "B"},
        {"option1": "a lamp", "option2": "a mug", "answer": "2"},
    ],
)
def test_a_multiple_choice_question_is_asked_with_its_choices(read, more):
    (example,) = read(QUESTION | more).train
    assert (example.prompt, example.text) == ("What is it?\nA. a lamp\nB. a mug", "B")
