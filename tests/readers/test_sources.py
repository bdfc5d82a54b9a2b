import base64
import json
import pickle

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from samestep.readers.io.paths import expand_braces
from samestep.utils.errors import UserError
from tests.readers import formats
from tests.readers.formats import FORMATS, contents, expected, load, pairs, write, write_csv, write_images, write_jsonl

PAIRS = pairs()
TWINS = {"images": [{"id": 1, "file_name": name} for name in "ab"], "annotations": [{"image_id": 1, "caption": "x"}]}
PARTS = {"train": pairs(4), "validation": pairs(2, 4), "test": pairs(2, 6)}


@pytest.mark.parametrize("format", FORMATS)
def test_every_format_gives_the_same_examples(tmp_path, format):
    splits = load(format(tmp_path / "data", PAIRS))
    assert contents(splits.train) == expected(PAIRS)
    assert (splits.train.widths.tolist(), set(splits.train.heights)) == (list(range(16, 24)), {20})
    assert all(each.image.name.endswith(pair.name) for each, pair in zip(splits.train, PAIRS, strict=True))
    assert (splits.bad, splits.warnings) == ({"train": []}, [])
    assert splits.train.fingerprint == load(formats.metadata_csv(tmp_path / "plain", PAIRS)).train.fingerprint


def test_sources_of_different_formats_combine(tmp_path):
    sources = formats.coco(tmp_path / "a", PAIRS[:3]), formats.shards(tmp_path / "b", PAIRS[3:])
    assert contents(load(*sources).train) == expected(PAIRS)


def subfolders(format):
    def write_all(folder):
        for name, some in PARTS.items():
            format(folder / name, some)

    return write_all


def split_column(folder):
    write_images(folder, PAIRS)
    rows = [(name.title(), *each[:2]) for name, some in PARTS.items() for each in some]
    write_csv(folder / "metadata.csv", [("Split", "file_name", "text"), *rows])


def one_table_above_subfolders(folder):
    subfolders(write_images)(folder)
    rows = [(f"{name}/{each.name}", each.text) for name, some in PARTS.items() for each in some]
    write_csv(folder / "metadata.csv", [("file_name", "text"), *rows])


def a_table_for_each(folder):
    write_images(folder / "images", PAIRS)
    for name, some in PARTS.items():
        write_csv(folder / f"{name}.csv", [("image", "caption"), *(each[:2] for each in some)])


def hub_snapshot(folder):
    for name, some in PARTS.items():
        formats.parquet_of_bytes(folder / "data", some, f"{name}-00000-of-00001.parquet")


def dataset_dict(folder):
    import datasets

    datasets.DatasetDict({name: formats.as_dataset(some) for name, some in PARTS.items()}).save_to_disk(folder)


def split_in_each_sample(folder):
    records = [(each, json.dumps({"split": name, "text": each.text})) for name, some in PARTS.items() for each in some]
    members = [item for each, record in records for item in (each[::2], (each.name[:-3] + "json", record.encode()))]
    formats.write_tar(folder / "all.tar.gz", members)


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize(
    "layout",
    [
        *map(subfolders, (formats.metadata_csv, formats.metadata_jsonl, formats.text_files, formats.shards)),
        *(split_column, one_table_above_subfolders, a_table_for_each, hub_snapshot, dataset_dict),
        split_in_each_sample,
    ],
)
def test_a_source_keeps_its_own_splits(tmp_path, layout, streaming):
    layout(tmp_path)
    splits = load(tmp_path, val_fraction=0.5, streaming=streaming)
    assert sorted(contents(splits.train.sample(99) if streaming else splits.train)) == sorted(expected(PARTS["train"]))
    assert [contents(splits.val), contents(splits.test)] == [expected(PARTS["validation"]), expected(PARTS["test"])]


def test_named_validation_data_replaces_the_sources_own(tmp_path):
    split_column(tmp_path / "a")
    other = pairs(2, 20)
    splits = load(tmp_path / "a", val_data=[formats.text_files(tmp_path / "b", other)], test_data=[tmp_path / "a"])
    assert [contents(each) for each in (splits.train, splits.val, splits.test)] == [
        expected(some) for some in (PARTS["train"], other, PARTS["test"])
    ]


def test_validation_is_held_out_by_image_whatever_the_order_of_the_rows(tmp_path):
    some = [each._replace(text=f"{each.text} {again}") for again in range(3) for each in pairs(20)]
    one, other = (load(formats.metadata_csv(tmp_path / str(way), some[::way]), val_fraction=0.25) for way in (1, -1))
    assert (len(one.train), len(one.val), one.warnings) == (45, 15, [])
    assert not {data for _, data in contents(one.train)} & {data for _, data in contents(one.val)}
    assert sorted(contents(one.val)) == sorted(contents(other.val))


@pytest.mark.parametrize("streaming", [False, True])
def test_a_validation_image_that_is_in_training_under_another_name_is_reported(tmp_path, streaming):
    val = formats.metadata_csv(tmp_path / "b", [*pairs(2, 20), PAIRS[3]._replace(name="copy.jpg")])
    (warning,) = load(formats.shards(tmp_path / "a", PAIRS), val_data=[val], streaming=streaming).warnings
    assert "1 of 3 validation images also occur in the training data" in warning
    assert "copy.jpg" in warning


def test_subfolders_are_classes(tmp_path):
    write_images(tmp_path / "images" / "golden_retriever", PAIRS[:2])
    write_images(tmp_path / "images" / "train", PAIRS[2:3])
    write(tmp_path / "images" / "train" / "._002.jpg", b"resource fork")
    splits = load(tmp_path / "images", class_template="a {}")
    assert list(splits.train.texts()) == ["a golden retriever", "a golden retriever", "a train"]
    assert splits.bad == {"train": []}


def test_train_and_test_are_classes_among_other_classes_and_splits_where_they_have_captions(tmp_path):
    for name in ("cat", "test", "train"):
        write_images(tmp_path / "bare" / name, PAIRS[:1])
        formats.text_files(tmp_path / "captioned" / name, pairs(1, len(name)))
    assert list(load(tmp_path / "bare").train.texts()) == ["cat", "test", "train"]
    splits = load(tmp_path / "captioned")
    assert (contents(splits.train), contents(splits.test)) == (expected(pairs(1, 5)), expected(pairs(1, 4)))
    assert "cat is not named as a split" in splits.warnings[0]


@pytest.mark.parametrize(
    "document",
    [
        [{"image": "000.jpg", "caption": "NA"}, {"image": "001.jpg", "caption": "null"}],
        {"000.jpg": "NA", "001.jpg": ["null"]},
        {"image": {"0": "000.jpg", "1": "001.jpg"}, "text": {"0": "NA", "1": "null"}},
        {"images": [{"filepath": ".", "filename": a, "sentences": [{"raw": b}]} for a, b, _ in PAIRS[:2]]},
    ],
)
def test_json_is_read_as_a_list_a_mapping_a_data_frame_or_karpathys_splits(tmp_path, document):
    write_images(tmp_path, PAIRS[:2])
    assert contents(load(write(tmp_path / "c.json", json.dumps(document))).train) == expected(PAIRS[:2])


def test_a_checksum_in_parquet_is_not_taken_for_the_image(tmp_path):
    write_images(tmp_path, PAIRS[:1])
    pq.write_table(pa.table({"md5": [b"1234"], "file_name": ["000.jpg"], "text": ["NA"]}), tmp_path / "t.parquet")
    assert contents(load(tmp_path / "t.parquet").train) == expected(PAIRS[:1])


def test_class_names_do_not_replace_a_misread_table_in_silence(tmp_path):
    write_images(tmp_path / "a", PAIRS[:2])
    write_images(tmp_path / "b", PAIRS[2:4])
    write_csv(tmp_path / "captions.csv", [("file", "note"), ("a/000.jpg", "words")])
    with pytest.raises(UserError, match="--text_column note"):
        load(tmp_path)
    assert list(load(tmp_path, text_column="note").train.texts()) == ["words"]


def test_numbered_classes_get_their_names(tmp_path):
    import datasets

    dataset = formats.as_dataset(PAIRS[:2]).remove_columns("text").add_column("label", [1, 0])
    dataset.cast_column("label", datasets.ClassLabel(names=["cat", "dog"])).to_parquet(tmp_path / "a.parquet")
    assert list(load(tmp_path).train.texts()) == ["dog", "cat"]


@pytest.mark.parametrize("cell", ['["a, b", "it\'s"]', str(["a, b", "it's"]), "['a, b'\n \"it's\"]"])
def test_a_csv_cell_may_hold_a_list_as_json_pandas_or_numpy_write_it(tmp_path, cell):
    write_images(tmp_path, PAIRS[:1])
    table = write_csv(tmp_path / "t.csv", [("image", "captions"), ("000.jpg", cell)])
    assert list(load(table).train.texts()) == ["a, b", "it's"]


def test_each_line_of_a_text_file_is_a_caption_unless_told_otherwise(tmp_path):
    write_images(tmp_path, PAIRS[:1])
    write(tmp_path / "000.txt", "café\r\n\r\ntwo\r\n")
    splits = load(tmp_path)
    assert (list(splits.train.texts()), "--whole_txt" in splits.warnings[0]) == (["café", "two"], True)
    assert list(load(tmp_path, whole_txt=True).train.texts()) == ["café\n\ntwo"]


def test_chosen_columns_win_over_the_usual_ones(tmp_path):
    write_images(tmp_path / "x", PAIRS[:2])
    rows = [("image", "text", "Thumb Nail", "German"), ("000.jpg", "dog", "001.jpg", "Hund")]
    table = write_csv(tmp_path / "far" / "away" / "t.csv", rows)
    splits = load(table, image_column="thumb_nail", text_column="german", image_root=str(tmp_path / "x"))
    assert contents(splits.train) == [("Hund", PAIRS[1].data)]


def test_questions_prefixes_and_whole_chats_are_examples(tmp_path):
    write_images(tmp_path, PAIRS[:1])
    inline = "data:image/jpeg;base64," + base64.b64encode(PAIRS[0].data).decode()
    asked = [{"type": "image_url", "image_url": {"url": inline}}, {"type": "text", "text": "q4"}]
    turns = [("human", "<image>\nq2"), ("gpt", "a2"), ("human", "q3"), ("gpt", "a3")]
    records = [
        {"image": "000.jpg", "question": "q1", "answer": 1},
        {"image": "000.jpg", "conversations": [{"from": who, "value": words} for who, words in turns]},
        {"conversations": [{"role": "user", "content": asked}, {"role": "assistant", "content": "a4"}]},
    ]
    prefixed = write_jsonl(tmp_path / "b.jsonl", [{"image": "000.jpg", "prefix": "q5", "suffix": "a5"}])
    train = load(write_jsonl(tmp_path / "a.jsonl", records), prefixed, prompts=True).train
    assert [(each.prompt, each.text, each.kind, len(each.messages)) for each in train] == [
        *(("q1", "1", "question", 2), ("q3", "a3", "chat", 4)),
        *(("q4", "a4", "chat", 2), ("q5", "a5", "prefix", 2)),
    ]
    assert len(set(train.image_ids)) == 1


def test_an_edited_table_or_image_is_read_again(tmp_path):
    first = load(formats.metadata_csv(tmp_path, PAIRS)).train
    write(tmp_path / "metadata.csv", (tmp_path / "metadata.csv").read_bytes().replace(b"null", b"bull"))
    write(tmp_path / "000.jpg", b"x" * len(PAIRS[0].data))
    assert load(tmp_path).train[0].text == "bull"
    assert first[1].text == "null"


def test_a_worker_is_sent_file_names_and_not_the_table(tmp_path):
    write_images(tmp_path, PAIRS[:1])
    train = load(write_csv(tmp_path / "t.csv", [("image", "text"), *(("000.jpg", n) for n in range(5000))])).train
    sent = pickle.dumps(train.select(range(4999, -1, -1)))
    assert len(sent) < 1000
    assert list(pickle.loads(sent).texts()) == [str(n) for n in range(4999, -1, -1)]


def test_braces_expand_as_in_a_shell():
    assert expand_braces("{a,b}-{08..10}.tar") == [f"{x}-{n}.tar" for x in "ab" for n in ("08", "09", "10")]
    assert [expand_braces(name) for name in ("a{b", "a\\{b}")] == [["a{b"], ["a\\{b}"]]
    for pattern in ("{0..99999999999999}", "{99999999999999..0}"):
        with pytest.raises(UserError, match="Check its range"):
            expand_braces(pattern)


@pytest.mark.parametrize(
    ("files", "source", "message"),
    [
        ({"photos/a.jpg": ""}, "fotos", "fotos does not exist. Did you mean photos"),
        ({"a.jpg": ""}, ".", "has 1 images but no captions. Add a metadata.csv"),
        ({"a.jpg": ""}, "a.jpg", "is one image"),
        ({}, ".", "holds no images, tables or shards"),
        ({"t.csv": "file,note\na.jpg,x"}, "t.csv", r"\(found: file, note\). Name it with --text_column note"),
        ({"t.csv": "url,text\nx,y"}, "t.csv", "no image column .* --image_column url"),
        ({"t.csv": "a.jpg\nb.jpg"}, "t.csv", "starts with 'a.jpg', not with column names"),
        ({"t.csv": "image,text,text\na,b,c"}, "t.csv", "has 2 columns named text"),
        ({"t.csv": "image,text\n"}, "t.csv", "holds no training examples"),
        ({"t.csv": 'image,text\na.jpg,"x\nb.jpg,y\nc.jpg,5"\n'}, "t.csv", "line 2: a stray quote"),
        ({"t.json": " "}, "t.json", "is empty"),
        ({"t.json": json.dumps(TWINS)}, "t.json", "gives two images the id 1"),
        ({"t.csv": bytes(range(256))}, "t.csv", "is not utf-8 text"),
        ({"t.xlsx": "PK\x03\x04"}, "t.xlsx", "not an intact Excel workbook"),
        ({"t.ods": "PK\x03\x04"}, "t.ods", "in the .ods format, which is not read. Save it as .xlsx or CSV"),
        ({"t.parquet": "PAR1"}, "t.parquet", "not an intact Parquet file"),
        ({"s-0.tar": "junk"}, "s-0.tar", "not a readable tar file"),
        ({"s-0.tar": ""}, "s-{0..1}.tar", "s-1.tar does not exist"),
        ({"a.csv": "image,text\na,b", "b.csv": "image,text\na,b"}, ".", r"several tables \(a.csv, b.csv\)"),
        ({}, "pipe:cat a.tar", "is a command, and none is run"),
    ],
)
def test_a_source_that_cannot_be_read_is_refused_with_the_cause(tmp_path, monkeypatch, files, source, message):
    monkeypatch.chdir(tmp_path)
    for name, text in files.items():
        write(tmp_path / name, text)
    with pytest.raises(UserError, match=message):
        load(source)
