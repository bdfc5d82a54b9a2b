"""Distinct images, and an `embed` that continues, shares its work and runs in any precision."""

import json
import shutil
import tarfile
import threading
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image

import samestep
from samestep.tasks.common.dual_encoder import encoder
from samestep.tasks.contrastive.index import Index
from samestep.tasks.contrastive.index.images import IndexImages
from samestep.tasks.contrastive.model import ContrastiveModel
from samestep.utils import progress
from tests.support import processes
from tests.support.commands import RELEASED, enter_copy
from tests.tasks.contrastive.test_afterwards import refusal, run

# What release 0.2 recorded in an index of this model.
RELEASED_SPACE = "b98c3f049987da690917e830cc57dc35"


@pytest.fixture(autouse=True)
def inside(tmp_path, monkeypatch):
    enter_copy("contrastive", tmp_path, monkeypatch)
    monkeypatch.setenv("SAMESTEP_CACHE", str(tmp_path / "cache"))


def found(capsys, *words):
    capsys.readouterr()
    run("search", *words, "--jsonl")
    return list(map(json.loads, capsys.readouterr().out.splitlines()))


def vectors_in(path):
    return np.array(pq.read_table(path)["embedding"].to_pylist())


def test_search_lists_each_image_once(capsys):
    model, paths = samestep.load("run"), sorted(Path("data/pictures").glob("*.png"))
    order = (model.encode_images(paths) @ model.encode_texts("red")[0]).argsort(descending=True)
    expected = [paths[at].name for at in order]
    shutil.copy(f"data/pictures/{expected[0]}", "data/pictures/copy.png")
    rows = [f"{name},caption {number}" for number in range(5) for name in [*(each.name for each in paths), "copy.png"]]
    Path("data/pictures/five.csv").write_text("\n".join(["file_name,text", *rows]))
    run("embed", "run", "data/pictures/five.csv", "--out", "index.parquet")
    results = found(capsys, "run", "index.parquet", "red")
    assert [each["row"]["file_name"] for each in results] == expected[:5]
    assert [len(each["other_rows"]) for each in results] == [9, 4, 4, 4, 4]
    assert [Path(each["row"]["path"]).name for each in found(capsys, "run", "data/pictures", "red")] == expected[:5]
    everything = found(capsys, "run", "index.parquet", "red", "--all_rows", "--top", 10)
    assert {each["row"]["file_name"] for each in everything} == {expected[0], "copy.png"}
    run("embed", "run", "data/pictures/five.csv", "--of", "texts", "--out", "texts.parquet")
    assert len(Index.open("texts.parquet")) == len(rows)


def test_an_index_of_the_last_release_opens_and_its_rounding_makes_no_second_image():
    vectors = pa.array([[1, 0], [0, 1], [1, 1e-4], [0, 1]], pa.list_(pa.float32(), 2))
    columns = {"text": list("abcd"), "embedded_file": ["/x.png", "/y.png", "/x.png", "/y.png"], "embedding": vectors}
    pq.write_table(pa.table(columns, metadata={"samestep_model": RELEASED_SPACE}), "old.parquet")
    (results,) = Index.open("old.parquet", samestep.load("run")).search(torch.tensor([[3.0, 4.0]]))
    assert [(round(score, 4), row["text"]) for score, row in results] == [(0.8, "b"), (0.6, "a")]


def test_an_index_serves_any_precision_and_any_model_of_its_space(capsys):
    run("embed", "run", "data/pictures", "--out", "exact.parquet")
    run("embed", "run", "data/pictures", "--out", "rounded.parquet", "--mixed_precision", "bf16")
    assert 0 < np.abs(vectors_in("exact.parquet") - vectors_in("rounded.parquet")).max() < 0.03
    assert found(capsys, "run", "rounded.parquet", "red")
    assert found(capsys, "run", "exact.parquet", "red", "--mixed_precision", "bf16")
    student = samestep.load("run")
    student.image_head.weight.data += 0.01
    Path("student").mkdir()
    student.export(Path("student"))
    assert "by another model" in refusal(capsys, "search", "student", "exact.parquet", "red")
    card = Path("student/samestep.json")
    card.write_text(json.dumps(json.loads(card.read_text()) | {"space": RELEASED_SPACE}))
    assert found(capsys, "student", "exact.parquet", "red")


@pytest.mark.parametrize(("of", "method"), [("images", "encode_pixels"), ("texts", "encode_texts")])
def test_embed_continues_after_an_interruption_with_the_same_result(of, method, tmp_path, monkeypatch, capsys):
    encode, sizes, limit = getattr(ContrastiveModel, method), [], 12

    def counting(model, inputs, *more):
        if sum(sizes) >= limit:
            raise KeyboardInterrupt
        sizes.append(len(inputs))
        return encode(model, inputs, *more)

    monkeypatch.setattr(ContrastiveModel, method, counting)
    monkeypatch.setattr(progress, "_FIRST_LINE_SECONDS", 0)
    words = ["embed", "run", "data/pictures", "--of", of, "--batch_size", 1, "--out"]
    with pytest.raises(SystemExit, match="130"):
        run(*words, "continued.parquet")
    assert "Embedding: 1 of " in capsys.readouterr().err
    assert not Path("continued.parquet").exists()
    limit, sizes = 1000, []
    run(*words, "continued.parquet")
    remaining, sizes = sum(sizes), []
    reported = capsys.readouterr().err
    monkeypatch.setenv("SAMESTEP_CACHE", str(tmp_path / "another"))
    run(*words, "at_once.parquet")
    assert 0 < remaining < sum(sizes) == len(np.unique(vectors_in("at_once.parquet"), axis=0))
    assert f"{sum(sizes) - remaining} of the {sum(sizes)} distinct {of} came from an earlier run" in reported
    assert pq.read_table("continued.parquet").equals(pq.read_table("at_once.parquet"))


def test_embed_decodes_the_next_batch_while_the_model_computes(monkeypatch):
    decode, encode, opened = encoder.decoded, ContrastiveModel.encode_pixels, threading.Semaphore(0)
    waits = [4]

    def noting(*arguments):
        opened.release()
        return decode(*arguments)

    def waiting(model, pixels):
        assert all(opened.acquire(timeout=20) for _ in range(waits.pop() if waits else 0))
        return encode(model, pixels)

    monkeypatch.setattr(encoder, "decoded", noting)
    monkeypatch.setattr(ContrastiveModel, "encode_pixels", waiting)
    run("embed", "run", "data/pictures", "--batch_size", 2, "--out", "index.parquet")
    assert not waits


def embed_and_count(folder, words):
    """On each rank, with a cache of its own, as on several machines."""
    import os

    os.chdir(folder)
    os.environ["SAMESTEP_CACHE"] += os.environ["RANK"]
    run(*words)
    made = sum(len(np.load(each)) for each in Path(os.environ["SAMESTEP_CACHE"]).rglob("vectors.npy"))
    Path(f"made-{os.environ['RANK']}").write_text(str(made))


@pytest.mark.parametrize("task", ["contrastive", "pretrain"])
def test_two_processes_share_the_work_and_write_the_table_of_one(task, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASED / task, tmp_path / "copy"))
    words = ["embed", "run", "data/pictures" if task == "contrastive" else "data/recordings", "--batch_size", 2]
    job = processes.Job(embed_and_count, Path.cwd(), [*words, "--out", "two.parquet"], processes=2)
    run(*words, "--out", "one.parquet")
    output = job.finish()
    assert output.count("Wrote two.parquet") == 1
    assert pq.read_table("two.parquet").equals(pq.read_table("one.parquet"))
    if task == "contrastive":
        shares = sorted(int(path.read_text()) for path in Path().glob("made-*"))
        assert sum(shares) == len(list(Path("data/pictures").glob("*.png"))) and shares[1] - shares[0] <= 4


def test_an_indexs_images_are_found_in_a_shard_in_the_index_and_after_a_move():
    originals = [path.read_bytes() for path in sorted(Path("data/pictures").glob("*.png"))[:3]]
    Path("shop").mkdir()
    with tarfile.open("shard.tar", "w") as shard:
        for number, data in enumerate(originals):
            Path(f"shop/{number}.png").write_bytes(data)
            Path(f"{number}.txt").write_text(f"caption {number}")
            shard.add(f"shop/{number}.png", f"{number}.png")
            shard.add(f"{number}.txt")
    pq.write_table(pa.table({"image": [{"bytes": each, "path": None} for each in originals]}), "stored.parquet")
    Path("shop/list.csv").write_text("shot,text\n0.png,a\n1.png,b\n2.png,c\n")
    run("embed", "run", "shard.tar", "--out", "of_shard.parquet")
    run("embed", "run", "stored.parquet", "--out", "of_stored.parquet")
    run("embed", "run", "shop/list.csv", "--image_column", "shot", "--out", "shop/index.parquet")
    Path("shop").rename("moved")
    for path in map(Path, ("of_shard.parquet", "of_stored.parquet", "moved/index.parquet")):
        images = IndexImages(path, Index.open(path).rows)
        assert [images.of(number).read_bytes() for number in range(3)] == originals
    run("search", "run", "of_stored.parquet", "red", "--sheet", "sheet.png")
    assert Image.open("sheet.png").convert("HSV").getextrema()[1][1] > 200  # it has the pictures' colours
