"""Image-text data as LLaMA-Factory, img2dataset, Roboflow and labelling tools export it."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from samestep.cli import main
from samestep.utils.errors import UserError
from tests.readers.formats import (
    load,
    members,
    pairs,
    text_files,
    write,
    write_csv,
    write_images,
    write_jsonl,
    write_tar,
)

PAIRS = pairs(2)


@pytest.fixture(autouse=True)
def in_a_folder_of_images(tmp_path, monkeypatch):
    write_images(tmp_path, PAIRS)
    monkeypatch.chdir(tmp_path)


def chats(path, *records):
    examples = load(write_jsonl(path / "a.jsonl", [{"images": ["000.jpg"]} | each for each in records]), prompts=True)
    return [[(turn["role"], turn["content"][-1]["text"]) for turn in each.messages] for each in examples.train]


def inspected(capsys, *arguments):
    main(["inspect", *arguments])
    return "".join(capsys.readouterr())


@pytest.mark.parametrize("answer", ['["red", "teal"]', "[]", "['a']"])
def test_an_answer_that_looks_like_a_list_is_one_answer(tmp_path, answer):
    assert chats(tmp_path, {"prefix": "colours", "suffix": answer}) == [[("user", "colours"), ("assistant", answer)]]
    write_csv(tmp_path / "a.csv", [("image", "question", "answer", "answers"), ("000.jpg", "q", answer, "['x', 'y']")])
    assert list(load("a.csv", prompts=True).train.texts()) == [answer]
    assert list(load("a.csv", prompts=True, text_column="answers").train.texts()) == ["x", "y"]


def test_an_answer_that_is_an_object_is_not_reduced_to_one_field(tmp_path):
    rows = [{"image": "000.jpg", "question": "q", "answer": each} for each in ("a", {"text": "STOP", "colour": "red"})]
    train = load(write_jsonl(tmp_path / "a.jsonl", rows), prompts=True).train
    assert list(train.texts()) == ["a", '{"text": "STOP", "colour": "red"}']


def test_alpacas_input_system_and_history_reach_the_prompt(tmp_path):
    plain = {"instruction": "<image>Be brief.", "input": "Colour?", "output": "Red.", "system": "", "history": []}
    full = plain | {"instruction": "Be brief.", "system": "In English.", "history": [["<image>Shape?", "Round."]]}
    last = [("user", "Be brief.\nColour?"), ("assistant", "Red.")]
    earlier = [("system", "In English."), ("user", "Shape?"), ("assistant", "Round.")]
    assert chats(tmp_path, plain, full) == [last, earlier + last]
    assert chats(tmp_path, {"input": "Colour?", "output": "Red."}) == [[("user", "Colour?"), ("assistant", "Red.")]]


def test_a_system_field_opens_a_chat_on_whichever_row_it_first_comes(tmp_path):
    turns = [{"from": "human", "value": "Colour?"}, {"from": "gpt", "value": "Rouge."}]
    own = {"system": "Unused.", "conversations": [{"from": "system", "value": "Mine."}, *turns]}
    found = chats(tmp_path, *[{"conversations": turns}] * 1000, {"system": "In French.", "conversations": turns}, own)
    assert [each[0] for each in found[-3:]] == [("user", "Colour?"), ("system", "In French."), ("system", "Mine.")]


def test_every_field_that_is_not_used_is_named(tmp_path, capsys):
    row = {"image": "000.jpg", "question": "q", "answer": "a", "history": "smoker"}
    write_jsonl(tmp_path / "a.jsonl", [*[row] * 1000, row | {"hint": "late"}])
    assert "ignored: history, hint" in inspected(capsys, "vlm", "a.jsonl")
    pq.write_table(pa.table({"jpg": [PAIRS[0].data], "text": ["a"], "German": ["ein"]}), "a.parquet")
    assert "ignored: German" in inspected(capsys, "contrastive", "a.parquet")
    write_tar(tmp_path / "a.tar", [*members(PAIRS), ("001.npy", b"")])
    assert "ignored: .npy" in inspected(capsys, "contrastive", "a.tar")


def test_failed_downloads_are_counted_and_are_no_bad_examples():
    status = ["success", "failed_to_download", "failed_to_resize"]
    pq.write_table(
        pa.table({"caption": list("abc"), "status": status, "jpg": [PAIRS[0].data, None, None]}), "0.parquet"
    )
    splits = load("0.parquet")
    assert (list(splits.train.texts()), splits.bad["train"]) == (["a"], [])
    assert "failed downloads: 2" in splits.warnings[0]


def test_flickrs_token_file_has_no_header_and_no_quoting(tmp_path):
    write(tmp_path / "tokens.txt", '000.jpg#0\t" Stop " , it says , twice\n000.jpg#1\tA sign\n\n001.jpg#0\tA dog\n')
    found = [(each.image.name, each.text) for each in load("tokens.txt").train]
    assert found == [("000.jpg", '" Stop " , it says , twice'), ("000.jpg", "A sign"), ("001.jpg", "A dog")]


def test_one_hot_columns_are_classes(tmp_path):
    write(tmp_path / "_classes.csv", "cat, text, filename, sea_lion\n0, 1, 000.jpg, 0\n1, 0, 001.jpg, 1\n")
    assert list(load(tmp_path, class_template="a {}").train.texts()) == ["a text", "a cat", "a sea lion"]


COCO = {"images": [{"id": 1, "file_name": "000.jpg"}], "annotations": [{"image_id": 1, "bbox": [1, 2, 3, 4]}]}

BOX = "0 0.5 0.5 0.25 0.5\n"


@pytest.mark.parametrize(
    ("name", "text", "source", "message"),
    [
        ("coco.json", json.dumps(COCO), "coco.json", "holds detection boxes"),
        ("a.csv", "filename,class,xmin,ymin\n000.jpg,cat,1,2\n", "a.csv", "boxes.*--text_column class learns only"),
        ("a.csv", "question_id,image,question\n1,000.jpg,Why?\n", "a.csv", "no answers .* samestep caption"),
        ("a.csv", "image,question,truth\n000.jpg,Why?,So\n", "a.csv", "--text_column truth"),
    ],
)
def test_what_is_not_read_is_refused_for_what_it_is(tmp_path, name, text, source, message):
    write(tmp_path / name, text)
    with pytest.raises(UserError, match=message):
        load(source, prompts=True)


@pytest.mark.parametrize(
    ("name", "text"),
    [("labels/train/000.txt", BOX), ("000.txt", BOX), ("Annotations/000.xml", "<annotation><object><bndbox>")],
)
def test_boxes_are_no_captions_or_classes_for_contrastive_training(tmp_path, name, text):
    write(tmp_path / name, text)
    with pytest.raises(UserError, match=r"000.(txt|xml) holds detection boxes, which only `train vlm` reads"):
        load(".")


def test_split_folders_one_level_down_are_no_classes(tmp_path):
    write_images(tmp_path / "set/images/train", PAIRS[:1])
    write_images(tmp_path / "set/images/val", PAIRS[1:])
    with pytest.raises(UserError, match="images has subfolders that are splits"):
        load("set")


@pytest.mark.parametrize(
    ("source", "flag", "value"),
    [
        *(("classes", "text_column", "note"), ("classes", "whole_txt", True), ("beside", "image_root", ".")),
        *(("beside", "class_template", "a {}"), ("a.csv", "class_template", "a {}"), ("a.tar", "image_root", ".")),
    ],
)
def test_a_flag_that_applies_to_no_source_is_refused_by_name(tmp_path, source, flag, value):
    for pair in PAIRS:
        write_images(tmp_path / "classes" / pair.text, [pair])
    text_files(tmp_path / "beside", PAIRS)
    write_tar(tmp_path / "a.tar", members(PAIRS))
    write_csv(tmp_path / "a.csv", [("image", "text", "note"), ("000.jpg", "a", "b")])
    with pytest.raises(UserError, match=f"--{flag} does not apply"):
        load(source, **{flag: value})
    assert len(load("classes", "beside", "a.csv", **{flag: value}).train) == 5
