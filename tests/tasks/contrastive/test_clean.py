"""`samestep clean`, with a model that reads what an image and a text are about, and adds noise."""

import csv
import io
import json
import re
import shutil
import tarfile
import zlib
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from samestep.cli import main
from samestep.readers.image_text.options import ImagePairOptions
from samestep.readers.image_text.reader import load_splits
from samestep.tasks.contrastive import saving
from samestep.tasks.contrastive.cleaning import scores
from samestep.tasks.contrastive.cleaning.threshold import choose_threshold
from samestep.utils.text.csv_output import csv_text
from tests.support.commands import enter_copy, refusal
from tests.support.runs import snapshot
from tests.support.stand_in import StandIn

WIDTH = 48
TOPICS = np.random.default_rng(0).normal(size=(128, WIDTH))


def vector(topic, seed, noise):
    return TOPICS[topic] + noise * np.random.default_rng(seed).normal(size=WIDTH) + 1  # all cosines are high


def photo(topic, seed=0, side=32):
    """Its red level is its topic, and the rest a smooth pattern of its own."""
    pixels = np.random.default_rng([topic, seed]).integers(256, size=(4, 4, 3), dtype=np.uint8)
    pixels[..., 0] = 2 * topic
    return Image.fromarray(pixels).resize((side, side), Image.Resampling.BILINEAR)


@pytest.fixture
def clean(tmp_path, monkeypatch, capsys):
    """Runs the command in `tmp_path`, and gives the kept rows, the dropped rows and all that it printed."""
    monkeypatch.chdir(tmp_path)

    def run(*words, noise=0.6, knows_words=True, out="kept.csv"):
        def of_pixels(pixels):
            return np.stack([vector(round(each[0].mean() / 2), zlib.crc32(each.tobytes()), noise) for each in pixels])

        def of_texts(texts):
            topics = [int(re.findall(r"\d+", text)[0]) + 64 * (not knows_words) for text in texts]
            return np.stack([vector(*each, noise) for each in zip(topics, map(zlib.crc32, map(str.encode, texts)))])  # noqa: B905

        monkeypatch.setattr(saving, "open_model", lambda *_: StandIn(of_pixels, of_texts, WIDTH))
        main(["clean", "model", *map(str, words), "--out", out])
        kept = rows_of(out) if out.endswith(".csv") else []
        return kept, rows_of(Path(out).with_suffix(".dropped.csv")), "".join(capsys.readouterr())

    return run


def rows_of(path):
    with Path(path).open(newline="") as file:
        return list(csv.DictReader(file))


def save(path, image):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    image.save(path)


def captioned(count=60, swapped=0):
    """Two captions an image. Gives the numbers of the rows whose caption is another image's."""
    wrong = range(0, 2 * count, 2 * count // swapped) if swapped else []
    for topic in range(count):
        save(f"data/{topic}.png", photo(topic))
    topics = [(row // 2 + 7 * (row in wrong)) % count for row in range(2 * count)]
    rows = [(f"{row // 2}.png", f"thing {topic}, seen {row}", row, "=1+1") for row, topic in enumerate(topics)]
    Path("data/metadata.csv").write_text(csv_text(["file_name", "text", "number", "note"], rows))
    return set(map(str, wrong))


def as_trained(data, **options):
    splits = load_splits(ImagePairOptions(train_data=(str(data),), val_fraction=0, checkpoint_dir="-", **options))
    assert not splits.all_bad
    return sorted(
        (split, example.kind, example.text, example.image.read_bytes())
        for split, examples in splits.as_read.items()
        for example in examples
    )


@pytest.mark.parametrize("swapped", [0, 12, 40])
def test_swapped_captions_are_dropped_and_clean_ones_kept(clean, swapped, monkeypatch):
    monkeypatch.setattr(scores, "_ROWS_IN_A_BLOCK", 50)
    wrong = captioned(swapped=swapped)
    before = snapshot(Path("data"))
    kept, dropped, _ = clean("data", out="elsewhere/kept.csv")
    found = {row["number"] for row in dropped}
    assert len(found & wrong) >= 0.9 * len(wrong) and len(found - wrong) <= 0.03 * len(wrong) + bool(wrong)
    assert sorted(int(row["number"]) for row in kept + dropped) == list(range(120))
    assert all(row["reason"] == "mismatch" and float(row["score"]) < 3 for row in dropped)
    assert list(kept[0]) == ["file_name", "text", "number", "note"] and kept[0]["note"] == "'=1+1"
    texts = {row["text"] for row in kept}
    assert as_trained("elsewhere/kept.csv") == [each for each in as_trained("data") if each[2] in texts]
    assert snapshot(Path("data")) == before and Image.open("elsewhere/kept.worst.png").width > 1000


def test_keep_gives_the_share_and_a_poor_model_drops_nothing(clean):
    wrong = captioned(swapped=12)
    kept, dropped, _ = clean("data", "--keep", 0.75)
    assert len(kept) == 90 and wrong <= {row["number"] for row in dropped}
    _, dropped, printed = clean("data", noise=20)
    assert not dropped and "too poorly" in printed


@pytest.mark.parametrize(("count", "share"), [(200, 0), (100_000, 0), (2000, 0.02), (2000, 0.3), (2000, 0.7)])
def test_the_threshold_follows_the_share_of_wrong_pairs_on_any_scale(count, share):
    random = np.random.default_rng(0)
    is_wrong = np.arange(count) < share * count
    own, wrong = 0.2 + 0.01 * random.normal(4.5 * ~is_wrong), 0.2 + 0.01 * random.normal(size=count)
    found = choose_threshold(own, wrong, own)
    assert found.wrong_share == pytest.approx(share, abs=0.01)
    assert np.mean(own[~is_wrong] < found.score) < 0.001 + min(share / 2, 0.03)
    assert not share or np.mean(own[is_wrong] < found.score) > 0.9


@pytest.mark.parametrize(("classes", "knows_words"), [(2, True), (5, False)])
def test_class_folders_lose_misfiled_images_copies_and_contradictions(clean, classes, knows_words):
    for number in range(60):
        save(f"data/kind_{number % classes}/{number}.png", photo(number % classes, number))
    assert clean("data", knows_words=knows_words)[1] == []
    for number in range(100, 106):
        save(f"data/kind_{(number + 1) % classes}/{number}.png", photo(number % classes, number))
    save("data/kind_0/copy.png", photo(0, 0).resize((24, 24)))
    save("data/kind_0/twice.png", photo(1, 1).resize((48, 48)))
    shutil.copy("data/kind_0/10.png", "data/kind_0/same.png")
    Path("data/kind_1/broken.png").write_text("no image")
    kept, dropped, _ = clean("data", knows_words=knows_words)
    assert {Path(row["file_name"]).stem: row["reason"] for row in dropped} == {
        **{str(number): "mismatch" for number in range(100, 106)},
        **{"copy": "near copy", "twice": "two classes", "1": "two classes", "same": "duplicate", "broken": "unusable"},
    }
    assert [row["detail"] for row in dropped if "101" in row["file_name"]] == ["looks like: kind 1"]
    assert kept[0] == {"file_name": "data/kind_0/0.png", "label": "kind_0"}
    assert {kind for _, kind, _, _ in as_trained("kept.csv")} == {"label"}


def test_a_test_image_stays_and_its_copy_leaves_the_training_data(clean):
    for topic in range(12):
        split = "test" if topic < 2 else "train"
        save(f"data/{split}/{topic}.png", photo(topic))
        Path(f"data/{split}/{topic}.txt").write_text(f"thing {topic}")
    save("data/train/leak.png", photo(0).resize((64, 64)))
    Path("data/train/leak.txt").write_text("a large thing 0")
    _, dropped, _ = clean("data")
    assert [(row["file_name"], row["reason"]) for row in dropped] == [("data/train/leak.png", "near copy")]
    assert as_trained("kept.csv") == [each for each in as_trained("data") if "large" not in each[2]]


def png(topic):
    photo(topic).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def write_source(kind):
    """Twelve images. Gives the path and the options that it needs."""
    rows = [{"file_name": f"{topic}.png", "text": f"thing {topic}", "shelf": topic} for topic in range(12)]
    for topic in range(12):
        save(f"data/{topic}.png", photo(topic))
    options = {}
    if kind == "parquet":
        images = [{"bytes": png(topic), "path": None} for topic in range(12)]
        pq.write_table(pa.Table.from_pylist(rows).append_column("image", [images]), "data/all.parquet")
        return "data/all.parquet", options
    if kind == "shard":
        with tarfile.open("data/all.tar", "w") as shard:
            for topic in range(12):
                Path(f"data/{topic}.json").write_text(json.dumps({"caption": f"thing {topic}", "shelf": topic}))
                for name in (f"{topic}.json", f"{topic}.png"):
                    shard.add(f"data/{name}", name)
        return "data/all.tar", options
    if kind == "lists":
        rows = [row | {"text": [row["text"], f"{row['text']} again"]} for row in rows]
    if kind == "named":
        rows = [{"pic": row["file_name"], "note": row["text"], "text": "not this", "shelf": 1} for row in rows]
        options = {"image_column": "pic", "text_column": "note"}
    if kind == "numbers":
        rows = [{"file_name": row["file_name"], "label": row["shelf"], "shelf": 1} for row in rows]
        Path("data/classnames.txt").write_text("".join(f"kind {topic}\n" for topic in range(12)))
    Path("data/all.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return "data/all.jsonl", options


@pytest.mark.parametrize("kind", ["parquet", "shard", "lists", "named", "numbers"])
def test_what_is_kept_trains_without_flags_and_has_the_other_columns(clean, kind):
    source, options = write_source(kind)
    flags = [word for name, value in options.items() for word in (f"--{name}", value)]
    for out in ("out/kept.csv", "out/kept.parquet", "out/kept.jsonl"):
        clean(source, *flags, out=out, noise=0.2)
        assert as_trained(out) == as_trained(source, **options)
    assert pq.read_table("out/kept.parquet")["shelf"].to_pylist()[-1] in (1, 11)


def test_several_labels_in_a_row_are_no_contradiction(clean):
    for topic in range(12):
        save(f"data/{topic}.png", photo(topic))
    rows = [
        {"file_name": f"{topic}.png", "label": [f"kind {topic}", "kind 0"][: 1 + (topic == 3)]} for topic in range(12)
    ]
    Path("data/metadata.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    assert "two classes" not in {row["reason"] for row in clean("data")[1]}


def test_a_real_model_cleans_and_no_input_is_replaced(tmp_path, monkeypatch, capsys):
    enter_copy("contrastive", tmp_path, monkeypatch)
    before = snapshot(Path("data"))
    assert "did not write" in refusal(capsys, "clean run data/pictures --out data/pictures/metadata.csv")
    main(["clean", "run", "data/pictures", "--out", "kept.csv", "--keep", "0.5"])
    assert len(as_trained("kept.csv")) == round(len(as_trained("data/pictures")) / 2)
    assert "is an input" in refusal(capsys, "clean run kept.csv --out kept.csv")
    assert snapshot(Path("data")) == before
