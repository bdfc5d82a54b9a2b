"""Text is UTF-8 unless --encoding names another, in every source. A file in another one is never misread."""

import json

import pytest

from samestep.cli import main
from samestep.readers.image_text.detection.records import boxes_of
from samestep.readers.image_text.listing import list_rows
from samestep.readers.image_text.options import SourceOptions
from samestep.utils.errors import UserError
from tests.readers import formats
from tests.readers.formats import load, pairs, write, write_images, write_tar
from tests.support.commands import refusal

IMAGE = pairs(1)[0]
WORDS = {"cp1250": "żółta łódź", "cp1254": "ağaçta kuş", "cp1251": "собака бежит", "utf-16": "łódź kuş собака"}
ADVICE = "line [12] .*--encoding cp1252 or --encoding utf-16"
FILES = {
    "metadata.csv": "file_name,text\n000.jpg,WORDS\n",
    "captions.tsv": "file_name\ttext\n000.jpg\tWORDS\n",
    "captions.txt": "image,caption\n000.jpg,WORDS\n",
    "tokens.txt": "000.jpg#0\tWORDS\n",
    "metadata.jsonl": '{"file_name": "000.jpg", "text": "WORDS"}\n',
    "captions.json": '[{"file_name": "000.jpg", "text": "WORDS"}]',
    "000.txt": "WORDS",
}


def texts(source, **options):
    splits = load(source, **options)
    splits.check(max_bad_fraction=0)
    return list(splits.train.texts())


@pytest.mark.parametrize("encoding", WORDS)
@pytest.mark.parametrize("name", [*FILES, "shard.tar"])
def test_a_source_in_another_encoding_is_refused_until_that_is_named(tmp_path, name, encoding):
    words = WORDS[encoding]
    if name in FILES:
        write_images(tmp_path, [IMAGE])
        write(tmp_path / name, FILES[name].replace("WORDS", words).encode(encoding))
    else:
        write_tar(tmp_path / name, [("000.jpg", IMAGE.data), ("000.txt", words.encode(encoding))])
    with pytest.raises(UserError, match=ADVICE):
        texts(tmp_path)
    assert texts(tmp_path, encoding=encoding) == [words]


def test_rows_that_were_cached_in_one_encoding_do_not_serve_another(tmp_path):
    write_images(tmp_path, [IMAGE])
    write(tmp_path / "metadata.csv", "file_name,text\n000.jpg,łąka\n".encode("cp1250"))
    assert [texts(tmp_path, encoding=each) for each in ("cp1252", "cp1250")] == [["³¹ka"], ["łąka"]]
    with pytest.raises(UserError, match=ADVICE):
        texts(tmp_path)


def test_a_stream_of_shards_in_another_encoding_is_other_data(tmp_path):
    shards = formats.shards(tmp_path, pairs())
    streams = [load(shards, streaming=True, encoding=each).train for each in ("utf-8", "cp1252")]
    assert streams[0].fingerprint != streams[1].fingerprint


def test_class_folders_do_not_stand_in_for_a_table_that_does_not_decode(tmp_path):
    for name in ("cats", "dogs"):
        write_images(tmp_path / name, [IMAGE])
    write(tmp_path / "README.txt", "Café".encode("cp1252"))
    assert texts(tmp_path) == ["cats", "dogs"]
    write(tmp_path / "captions.csv", "file_name,text\ncats/000.jpg,café\n".encode("cp1252"))
    with pytest.raises(UserError, match=ADVICE):
        texts(tmp_path)
    with pytest.raises(UserError, match=ADVICE):
        list_rows([str(tmp_path)], SourceOptions(), images_suffice=True)
    (listing,) = list_rows([str(tmp_path)], SourceOptions(encoding="cp1252"), images_suffice=True)
    assert [entry.texts for entry in listing.entries()] == [["café"]]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_formats_with_an_encoding_of_their_own_keep_it_beside_a_table_in_another(tmp_path, encoding):
    for folder in ("table", "voc", "yolo/train"):
        write_images(tmp_path / folder, [IMAGE])
    write(tmp_path / "table/captions.csv", "file_name,text\n000.jpg,café\n".encode(encoding))
    write(tmp_path / "table/about.json", '{"author": "Łucja"}')
    record = json.dumps({"caption": "łódź"}, ensure_ascii=False).encode()
    write_tar(tmp_path / "shard.tar", [("000.jpg", IMAGE.data), ("000.json", record)])
    box = "<bndbox><xmin>1</xmin><ymin>1</ymin><xmax>9</xmax><ymax>9</ymax></bndbox>"
    write(tmp_path / "voc/000.xml", f"<annotation><object><name>żuraw</name>{box}</object></annotation>")
    write(tmp_path / "yolo/data.yaml", "train: train\nnames: [kuş]\n")
    write(tmp_path / "yolo/train/000.txt", "0 0.5 0.5 0.2 0.2\n".encode(encoding))

    sources = [tmp_path / name for name in ("table", "shard.tar", "voc", "yolo")]
    table, shard, voc, yolo = load(*sources, prompts=True, encoding=encoding).train
    assert [table.text, shard.text, boxes_of(voc)[0].label, boxes_of(yolo)[0].label] == ["café", "łódź", "żuraw", "kuş"]


@pytest.mark.parametrize("task", ["contrastive", "vlm"])
def test_the_flag_reaches_the_readers(tmp_path, capsys, task):
    write_images(tmp_path, [IMAGE])
    write(tmp_path / "metadata.csv", "file_name,text\n000.jpg,собака\n".encode("cp1251"))
    assert "--encoding" in refusal(capsys, f"inspect {task} {tmp_path} --jsonl")
    main(["inspect", task, str(tmp_path), "--jsonl", "--encoding", "cp1251"])
    assert json.dumps("собака") in capsys.readouterr().out
