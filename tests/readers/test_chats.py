"""Chats as TRL, LLaMA-Factory and OpenAI write them, with any number of images."""

import json
import os
import pickle
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from samestep.cli import main
from samestep.utils.errors import UserError
from tests.readers.formats import load, pairs, write_csv, write_images, write_jsonl

PAIRS = pairs(12)
A, B, C = (f"00{number}.jpg" for number in range(3))


@pytest.fixture(autouse=True)
def in_a_folder_of_images(tmp_path, monkeypatch):
    write_images(tmp_path, PAIRS)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def read(tmp_path):
    return lambda *rows, **options: load(write_jsonl(tmp_path / "a.jsonl", rows), prompts=True, **options)


def turns(*texts):
    return [{"role": ("user", "assistant")[place % 2], "content": text} for place, text in enumerate(texts)]


def told(example):
    """The chat on one line, with each image's name in its place, and answers that are not learned in brackets."""
    names, said = (f"<{image.name}>" for image in example.images), []
    for message in example.messages:
        text = "".join(next(names) if part["type"] == "image" else part["text"] for part in message["content"])
        said.append(f"({text})" if message.get("weight") == 0 else text)
    assert next(names, None) is None
    return "|".join(said)


def image(**keys):
    return {"type": "image", **keys}


def text(words):
    return {"type": "text", "text": words}


WRITTEN = [
    ({"messages": turns("q", "a")}, "q|a"),
    ({"messages": turns("q\r\nr\0", "a")}, "q\nr|a"),
    ({"images": [], "messages": turns("q", "a", "r", "b")}, "q|a|r|b"),
    ({"images": [A, B], "messages": turns("q", "a")}, f"<{A}><{B}>q|a"),
    ({"images": [A, B], "messages": turns("Is <image> like <image>?", "a")}, f"Is <{A}> like <{B}>?|a"),
    ({"images": [A, B], "messages": turns("<image>\nq", "a", "r\n<image>", "b")}, f"<{A}>q|a|r\n<{B}>|b"),
    ({"image": A, "messages": turns("q", "a", [image(), text("r")], "b")}, f"q|a|<{A}>r|b"),
    ({"messages": turns([image(path=B), text("q"), image(image=A)], "a")}, f"<{B}>q<{A}>|a"),
    ({"images": [A], "messages": turns([image(path=B), image()], "a")}, f"<{B}><{A}>|a"),
    ({"images": [A, B], "messages": turns([image(index=1), image(index=0)], "a")}, f"<{B}><{A}>|a"),
    ({"images": [A], "prompt": turns("q"), "completion": turns("", "a")[1:]}, f"<{A}>q|a"),
    ({"prompt": turns("q", "a", "r"), "completion": turns("", "b", "s", "c")[1:]}, "q|(a)|r|b|s|c"),
    ({"prompt": turns("q"), "completion": "a"}, "q|a"),
    ({"prompt": "q", "completion": "a"}, "q|a"),
    ({"images": [A, B], "prompt": "q", "completion": "a"}, f"<{A}><{B}>q|a"),
    ({"images": [A], "instruction": "Name", "input": "<image> now", "output": "a"}, f"Name\n<{A}> now|a"),
    ({"instruction": "q", "input": "i", "output": "a", "system": "s", "history": [["p", "b"]]}, "s|p|b|q\ni|a"),
    ({"messages": [{"user": "q", "assistant": "a", "weight": 0}, *turns("r", "b")]}, "q|(a)|r|b"),
    ({"messages": turns("q", {"room": "büro", "type": "x"})}, 'q|{"room": "büro", "type": "x"}'),
    ({"messages": turns("q", [{"label": "a"}, {"label": "b"}])}, 'q|[{"label": "a"}, {"label": "b"}]'),
    ({"question": "q", "answer": [{"text": "a", "box": [1]}]}, 'q|[{"text": "a", "box": [1]}]'),
    ({"question": "q", "answer": {"answer": "a"}}, 'q|{"answer": "a"}'),
]


@pytest.mark.parametrize(("row", "expected"), WRITTEN, ids=[expected for _, expected in WRITTEN])
def test_a_row_is_read_whole_with_each_image_in_its_place(read, row, expected):
    splits = read(row)
    assert (list(map(told, splits.train)), splits.warnings) == ([expected], [])


def test_lists_and_chats_may_be_written_into_the_cells_of_a_csv_file(tmp_path):
    rows = [([A, B], json.dumps(turns("q")), json.dumps(turns("", "a")[1:])), ("", "r", "b")]
    table = write_csv(tmp_path / "a.csv", [("images", "prompt", "completion"), *rows])
    assert list(map(told, load(table, prompts=True).train)) == [f"<{A}><{B}>q|a", "r|b"]


@pytest.mark.parametrize("streaming", [False, True])
def test_parquet_may_hold_any_number_of_images_in_a_row(streaming):
    held = [[PAIRS[2].data, PAIRS[1].data, PAIRS[0].data], [], [PAIRS[1].data]]
    images = [[{"bytes": data, "path": None} for data in row] for row in held]
    pq.write_table(pa.table({"images": images, "messages": [turns("q", answer) for answer in "abc"]}), "a.parquet")
    train = load("a.parquet", prompts=True, streaming=streaming).train
    found = [train[record] for _, record in train.records(0, 0)] if streaming else pickle.loads(pickle.dumps(train))
    assert [[each.read_bytes() for each in row.images] for row in sorted(found, key=lambda row: row.text)] == held


def test_the_first_image_may_come_after_many_rows_and_lie_in_a_folder_nearby(read, tmp_path):
    (tmp_path / "images").mkdir()
    (tmp_path / A).rename(tmp_path / "images" / A)
    splits = read(*[{"messages": turns("q", "a")}] * 1001, {"image": A, "messages": turns("q", "a")})
    assert splits.train[1001].image.read_bytes() == PAIRS[0].data
    assert splits.counts()["train"] == "1,002 training examples of 1 images, 1,001 without an image"


CALL = {
    "role": "assistant",
    "content": "Let me see.",
    "tool_calls": [{"function": {"name": "look", "arguments": "{a"}}],
}


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ({"messages": turns("<image>q", "a")}, "places for 1 images, and it names 0"),
        ({"images": [A, B, C], "messages": turns("<image><image>q", "a")}, "places for 2 images, and it names 3"),
        ({"images": [A, "gone.jpg"], "messages": turns("q", "a")}, "gone.jpg is missing"),
        ({"messages": [*turns("q"), CALL]}, "is not valid JSON"),
        ({"messages": [*turns("q"), {"role": "critic", "content": "1"}]}, "the role 'critic'"),
        ({"messages": turns("q", [{"type": "refusal", "refusal": "no"}, text("a")])}, "holds refusal"),
        ({"messages": [{"user": "q", "assistant": "a", "weight": 0.5}]}, "the weight 0.5"),
        ({"messages": [{"user": "q", "assistant": "a", "loss": False}]}, "an answer to learn"),
        ({"messages": turns(None, "a")}, "a user's turn is empty"),
        ({"video": "a.mp4", "messages": turns("q", "a")}, "it has video"),
        ({"videos": ["a.mp4"], "messages": turns("<video>q", "a")}, "it has videos"),
        ({"scan": A, "messages": turns("q", "a")}, "add --image_column scan"),
        ({"image_id": 7, "messages": turns("q", "a")}, "add --image_column image_id"),
    ],
)
def test_a_row_that_cannot_be_read_whole_is_left_out_with_the_reason(read, row, reason):
    (bad,) = read({"messages": turns("q", "a")}, row).bad["train"]
    assert reason in bad.reason


def test_questions_beside_an_unknown_image_column_are_not_learned_as_text_alone(read):
    with pytest.raises(UserError, match="--image_column"):
        read({"image_id": 70, "question": "q", "answer": "a"})


def test_whatever_else_a_chat_holds_is_named(read):
    asked = {"role": "user", "name": "Ann", "content": [image(path=A, detail="low"), text("q")], "tool_calls": None}
    messages = [{"role": "system", "content": "s"}, asked, *turns("", "a", "r")[1:]]
    (warning,) = read({"system": "t", "messages": messages}).warnings
    for name in ("'name'", "'detail'", "messages after the last answer", "the system column"):
        assert name in warning
    assert "tool_calls" not in warning


def test_rows_that_share_any_image_are_held_out_together_and_a_leak_is_named(read, tmp_path):
    names = [f"{number:03d}.jpg" for number in range(12)]
    rows = [{"images": names[first : first + 2], "question": "q", "answer": "a"} for first in range(0, 12, 2)]
    rows += [{"images": [name], "question": "q", "answer": "a"} for name in names[1::2]]
    splits = read(*rows, val_fraction=0.5)
    train, val = ({each.name for row in part for each in row.images} for part in (splits.train, splits.val))
    assert (len(train), len(val), train & val) == (6, 6, set())
    test = write_jsonl(tmp_path / "b.jsonl", [{"images": [C, B], "question": "q", "answer": "a"}])
    assert (
        f"1 of 2 test images also occur in the training data, so the scores will be too optimistic. The first is {B}."
        in (read(rows[0], test_data=[test]).warnings)
    )


def test_an_image_in_every_row_does_not_prevent_validation(read):
    rows = [{"images": [f"{number:03d}.jpg", A], "question": "q", "answer": "a"} for number in range(1, 9)]
    splits = read(*rows, val_fraction=0.25)
    assert len(splits.val) == 2
    assert "held out by their first image" in splits.warnings[0]


@pytest.mark.parametrize("streaming", [False, True])
def test_rows_without_images_are_held_out_too(read, streaming):
    splits = read(
        *({"messages": turns(f"q{number}", "a")} for number in range(8)), val_fraction=0.25, streaming=streaming
    )
    train = splits.train.sample(9) if streaming else splits.train
    assert sorted(each.prompt for each in (*train, *splits.val)) == [f"q{number}" for number in range(8)]
    assert len(splits.val) == 2


def test_the_fingerprint_covers_every_image(read):
    prints = {read({"images": [A, last], "messages": turns("q", "a")}).train.fingerprint for last in (B, C)}
    assert len(prints) == 2


def test_contrastive_data_still_needs_one_image_and_a_string(tmp_path):
    rows = [{"images": each, "answer": "a"} for each in ([A], [], [A, B])] + [{"images": A, "answer": {"a": 1, "b": 2}}]
    splits = load(write_jsonl(tmp_path / "a.jsonl", rows), text_column="answer")
    assert [bad.row for bad in splits.bad["train"]] == [2, 3, 4]


def test_inspect_lists_a_rows_images_and_draws_them(tmp_path, capsys):
    rows = [{"images": each, "messages": turns("q", "a")} for each in ([], [A], [B, C])]
    main(["inspect", "vlm", str(write_jsonl(tmp_path / "a.jsonl", rows)), "--jsonl", "--sheet", "sheet.png"])
    lines = map(json.loads, capsys.readouterr().out.splitlines())
    assert [(line["image"], line.get("images")) for line in lines] == [(None, []), (A, None), (B, [B, C])]
    assert (tmp_path / "sheet.png").exists()


def test_an_accented_file_name_is_found_in_an_ascii_locale(tmp_path):
    (tmp_path / A).rename(os.fsdecode("é.jpg".encode()))
    table = write_jsonl(tmp_path / "a.jsonl", [{"images": ["é.jpg", "é.jpg"], "messages": turns("q", "a")}])
    command = [sys.executable, "-c", "from samestep.cli import main; main()", "inspect", "vlm", table, "--check"]
    locale = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    done = subprocess.run([*command, "--jsonl"], env=os.environ | locale, capture_output=True, check=True)
    assert json.loads(done.stdout)["images"] == ["é.jpg"] * 2
