"""embed, search, mine and export."""

import csv
import json
import re
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

import samestep
from samestep.cli import main
from samestep.tasks.contrastive.exports import to_sentence_transformers
from tests.cases.contrastive import write_catalogue
from tests.tasks.contrastive.test_towers import PICTURES, TEXTS, save_image_tower, save_whole
from tests.test_docs import ROOT, commands


def run(*words):
    main(list(map(str, words)))


def refusal(capsys, *words):
    with pytest.raises(SystemExit, match="2"):
        run(*words)
    return capsys.readouterr().err


@pytest.fixture(scope="module")
def shop(files, tmp_path_factory):
    folder = tmp_path_factory.mktemp("shop")
    table = write_catalogue(shutil.copytree(files / "pictures", folder / "pictures"))
    flags = ["--image_model", files / "vit", "--text_model", files / "bert", "--embed_dim", 8, "--head", "mlp"]
    flags += ["--matryoshka_dims", 4]
    flags += ["--image_pooling", "own_and_mean", "--max_steps", 2, "--base_lr", 0.01, "--num_workers", 0]
    run("train", "contrastive", "--train_data", table, *flags, "--checkpoint_dir", folder / "run")
    return folder / "run", table, list(csv.DictReader(table.read_text().splitlines()))


def test_embed_keeps_the_columns_and_search_finds_rows_by_text_image_or_file(shop, tmp_path, capsys):
    folder, table, rows = shop
    model, paths = samestep.load(folder), [table.parent / row["file_name"] for row in rows]
    broken = table.with_name("broken.csv")
    broken.write_text(table.read_text() + "missing.png,a text,x,,\n")
    run("embed", folder, broken, "--out", tmp_path / "images.parquet")
    assert "left out" in capsys.readouterr().err
    written = pq.read_table(tmp_path / "images.parquet")
    assert written.select(list(rows[0])).to_pylist() == rows
    np.testing.assert_allclose(written["embedding"].to_pylist(), images := model.encode_images(paths), atol=1e-5)

    (queries := tmp_path / "queries.txt").write_text(f"a red ellipse\n\n{paths[7]}\n", encoding="utf-16")
    asked = ["--queries", queries, "--encoding", "utf-16"]
    run("search", folder, tmp_path / "images.parquet", *asked, "--top", 2, "--sheet", tmp_path / "s.png")
    found = list(csv.DictReader(capsys.readouterr().out.splitlines(), delimiter="\t"))
    nearest = (images @ model.encode_texts("a red ellipse")[0]).topk(2).indices.tolist()
    assert [each["file_name"] for each in found[:3]] == [rows[index]["file_name"] for index in (*nearest, 7)]
    assert (found[2]["query"], found[2]["sku"], found[2]["score"]) == (str(paths[7]), rows[7]["sku"], "1.0000")
    for query in ([paths[7]], ["--image", paths[7]]):
        run("search", folder, table.parent, *query, "--top", 1)
        assert capsys.readouterr().out == f"1.0000\t{paths[7]}\n"

    assert "--matryoshka_dims 2" in refusal(capsys, "embed", folder, table, "--dim", 2, "--out", tmp_path / "2.parquet")
    run("embed", folder, table, "--of", "texts", "--dim", 4, "--out", tmp_path / "texts.parquet")
    assert len(pq.read_table(tmp_path / "texts.parquet")["embedding"][0]) == 4
    run("search", folder, tmp_path / "texts.parquet", rows[11]["text"], "--top", 1, "--jsonl")
    assert json.loads(capsys.readouterr().out)["row"] == rows[11]


def test_embed_takes_stored_images_loose_images_and_lines(shop, tmp_path):
    folder, table, rows = shop
    model, paths = samestep.load(folder), [table.parent / row["file_name"] for row in rows[:2]]
    stored = [{"bytes": path.read_bytes(), "path": None} for path in paths]
    pq.write_table(pa.table({"image": stored, "price": [1.5, 2.5]}), tmp_path / "stored.parquet")
    (tmp_path / "lines.txt").write_text("red\ngreen, blue\n")
    for sources, expected, column, values in (
        ([tmp_path / "stored.parquet"], model.encode_images(paths), "price", [1.5, 2.5]),
        (paths, model.encode_images(paths), "file_name", list(map(str, paths))),
        ([tmp_path / "lines.txt"], model.encode_texts(["red", "green, blue"]), "text", ["red", "green, blue"]),
    ):
        run("embed", folder, *sources, "--out", tmp_path / "out.parquet")
        written = pq.read_table(tmp_path / "out.parquet").to_pydict()
        assert written[column] == values
        np.testing.assert_allclose(written["embedding"], expected, atol=1e-5)


def test_another_models_index_and_a_taken_folder_are_refused(shop, tmp_path, capsys):
    folder, table, _ = shop
    run("embed", folder, table, "--out", tmp_path / "index.parquet")
    run("export", folder, "--interpolate", 0.25, "--out", tmp_path / "blend")
    assert "by another model" in refusal(capsys, "search", tmp_path / "blend", tmp_path / "index.parquet", "red")
    assert "replaces nothing" in refusal(capsys, "export", folder, "--out", tmp_path / "blend")
    assert "does not apply" in refusal(capsys, "embed", folder, table, "--window", 5, "--out", tmp_path / "a.csv")


@pytest.mark.parametrize("kind", ["texts", "images"])
def test_mined_negatives_are_the_nearest_of_other_groups_below_the_margin(kind, shop, tmp_path):
    folder, table, rows = shop
    run("mine", folder, table, "--group_column", "sku", "--of", kind, "--margin", 0.01, "--out", tmp_path / "mined.csv")
    model, mined = samestep.load(folder), list(csv.DictReader((tmp_path / "mined.csv").read_text().splitlines()))
    scores = model.encode_images([table.parent / row["file_name"] for row in rows])
    scores = scores @ model.encode_texts([row["text"] for row in rows]).T
    expected = []
    for own, (row, line) in enumerate(zip(rows, scores if kind == "texts" else scores.T, strict=True)):
        allowed = [at for at in range(30) if rows[at]["sku"] != row["sku"] and line[at] <= line[own] - 0.01]
        expected.append(
            mined[max(allowed, key=line.__getitem__)][{"texts": "text"}.get(kind, "file_name")] if allowed else ""
        )
    assert [row["negative"] for row in mined] == expected
    assert any(expected)
    assert (tmp_path / mined[0]["file_name"]).samefile(table.parent / rows[0]["file_name"])


@pytest.mark.slow
def test_the_page_leads_from_a_table_of_products_to_onnx_and_a_query(files, shop, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "photos").mkdir()
    lines = ["file_name,title,sku"]
    for number, row in enumerate(shop[2]):
        name = f"photos/{number % 10:04d}-{['front', 'side', 'back'][number // 10]}.jpg"
        Image.open(files / "pictures" / row["file_name"]).save(name)
        lines.append(f"{name},{row['text']},{row['sku']}")
    (tmp_path / "products.csv").write_text("\n".join(lines))
    base, page = save_whole("siglip", files, tmp_path / "base", layers=3), ROOT / "docs/catalogue.md"
    for module, words in commands(page):
        words = [base if "google/" in word else ROOT / word if "recipes/" in word else word for word in words]
        if module.startswith("samestep.train"):
            run("train", "contrastive", *words, "--model", base, "--max_steps", 2, "--num_workers", 0)
        else:
            run(*(["inspect", "contrastive"] if "inspection" in module else [module.rpartition(".")[2]]), *words)
    assert "1.0000\tphotos/0001-side.jpg" in capsys.readouterr().out
    names = {}
    for code in re.findall(r"```python\n(.*?)```", page.read_text() + (ROOT / "docs/exporting.md").read_text(), re.S):
        exec(code, names)
    np.testing.assert_allclose(names["query"], names["model"].encode_texts("red boots"), atol=1e-5)
    assert names["best"] == names["found"][0][1]["sku"]
    before, tuned, blended = (load_file(f"{each}/model.safetensors") for each in (base, "runs/shop/best", "blended"))
    torch.testing.assert_close(blended, {name: (before[name] + tuned[name]) / 2 for name in before})


@pytest.mark.parametrize(
    "kind", ["siglip", "towers", *(pytest.param(k, marks=pytest.mark.slow) for k in ("clip", "resnet"))]
)
@pytest.mark.parametrize("format", ["sentence-transformers", pytest.param("onnx", marks=pytest.mark.slow)])
def test_an_export_gives_the_models_vectors(format, kind, shop, train, files, tmp_path):
    if kind in ("clip", "siglip"):
        folder = train("--model", save_whole(kind, files, tmp_path / "base"), "--max_steps", 1)
    elif kind == "resnet":
        towers = "--image_model", save_image_tower(kind, tmp_path / "base"), "--text_model", files / "bert"
        folder = train(*towers, "--max_steps", 1)
    else:
        folder = shop[0]
    run("export", folder, "--format", format, "--out", out := tmp_path / "out")
    if format == "onnx":
        import onnxruntime
        import transformers

        tokens = transformers.AutoTokenizer.from_pretrained(out)(TEXTS, padding=True, return_tensors="np")
        pixels = transformers.AutoImageProcessor.from_pretrained(out)(PICTURES, return_tensors="np")
        tokens.pop("token_type_ids", None)
        given = {"image": pixels, "text": tokens}.items()
        found = [onnxruntime.InferenceSession(out / f"{name}.onnx").run(None, dict(each))[0] for name, each in given]
    else:
        from sentence_transformers import SentenceTransformer

        found = list(map(SentenceTransformer(str(out)).encode, (PICTURES, TEXTS)))
    model = samestep.load(folder)
    np.testing.assert_allclose(found[0], model.encode_images(PICTURES), atol=1e-4)
    np.testing.assert_allclose(found[1], model.encode_texts(TEXTS), atol=1e-4)


def test_an_export_that_differs_is_not_kept(files, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(to_sentence_transformers, "_tokenizing", lambda tower: {"max_seq_length": 32})  # no padding
    base = save_whole("siglip", files, tmp_path / "base")
    error = refusal(capsys, "export", base, "--format", "sentence-transformers", "--out", tmp_path / "out")
    assert "vectors of texts have a cosine of" in error
    assert [path.name for path in tmp_path.iterdir()] == ["base"]


@pytest.mark.parametrize("kind", ["texts", "images"])
def test_no_caption_of_an_image_is_its_negative(kind, shop, tmp_path):
    folder, table, rows = shop
    images = [str(table.parent / name) for name in dict.fromkeys(row["file_name"] for row in rows)][:3]
    lines = [(0, ["- red"]), (0, ["round", "- Blue"]), (1, ["- blue"]), (2, ["green"])]
    text = "".join(json.dumps({"file_name": images[image], "text": texts}) + "\n" for image, texts in lines)
    (tmp_path / "a.jsonl").write_text(text)
    run("mine", folder, tmp_path / "a.jsonl", "--of", kind, "--margin", -2, "--count", 9, "--out", tmp_path / "b.jsonl")
    mined = list(map(json.loads, (tmp_path / "b.jsonl").read_text().splitlines()))
    if kind == "texts":
        assert mined[0]["negative"] == mined[1]["negative"] == ["green"]
    else:
        assert mined[2]["negative"] == [mined[3]["file_name"]]


@pytest.mark.parametrize("option", ["--image_model", "--model", "--pretrained_weights"])
def test_a_blend_refuses_a_starting_model_that_has_changed(option, files, train, shop, tmp_path, capsys):
    start = tmp_path / "start"
    shutil.copytree(files / "vit" if option == "--image_model" else shop[0] / "model", start)
    more = ("--text_model", files / "bert") if option == "--image_model" else ()
    folder = train(option, start, *more, "--max_steps", 1)
    run("export", folder, "--interpolate", 0.5, "--out", tmp_path / "blend")
    assert not capsys.readouterr().err
    file = min(start.rglob("model.safetensors"))
    save_file({name: each + 0.01 for name, each in load_file(file).items()}, file, {"format": "pt"})
    assert "has changed since" in refusal(capsys, "export", folder, "--interpolate", 0.5, "--out", tmp_path / "other")
