"""Groups, hard negatives, mixed sources, Matryoshka widths, zero-shot sets and each query's rank."""

import csv
import json
import shutil
from collections import Counter

import numpy as np
import pytest
import torch
from sklearn.metrics import top_k_accuracy_score
from torch.nn import functional

import samestep
from samestep.readers.image_text.reader import load_splits
from samestep.tasks.common.dual_encoder.evaluation import recalls
from samestep.tasks.contrastive.building import build_model
from samestep.tasks.contrastive.mixture import Mixture
from samestep.train.contrastive import Options
from samestep.utils.errors import UserError
from tests.cases.contrastive import write_catalogue
from tests.support.runs import logged


@pytest.fixture(scope="module")
def catalogue(files):
    return write_catalogue(files / "pictures")


def rows_of(table):
    return list(csv.DictReader(table.read_text().splitlines()))


def test_a_group_stays_on_one_side_of_the_hold_out(catalogue):
    sku = {row["file_name"]: row["sku"] for row in rows_of(catalogue)}

    def shared(**options):
        splits = load_splits(Options(train_data=(str(catalogue),), val_fraction=0.3, **options))
        train, val = ({sku[example.image.name] for example in split} for split in (splits.train, splits.val))
        return len(train & val), " ".join(splits.warnings)

    assert shared(group_column="SKU") == (0, "")
    assert shared() == (0, "")
    assert shared(hold_out_column="ignore")[0] > 0


@pytest.mark.parametrize("option", [{"group_column": "skew"}, {"negative_column": ("skew",)}])
def test_a_mistyped_column_is_refused(option, catalogue):
    with pytest.raises(UserError, match=r"skew: the training data has no such column.*sku"):
        load_splits(Options(train_data=(str(catalogue),), **option))


def test_any_image_of_a_group_is_a_hit():
    images, texts, ids = torch.eye(3), torch.eye(3)[[1, 1, 0]], torch.arange(3)
    assert recalls(images, texts, ids, ids)["text_to_image_r1"] == pytest.approx(1 / 3)
    assert recalls(images, texts, ids, ids, torch.tensor([5, 5, 6]))["text_to_image_r1"] == pytest.approx(2 / 3)


def loss_by_hand(model, rows, folder, kind, width):
    """Each image against every distinct wrong text and each row's text, and the same for the texts."""
    scale, bias, terms = model.scale().item(), model.logit_bias.item(), []
    images = {row["file_name"]: model.encode_images(folder / row["file_name"])[0] for row in rows}
    images |= {
        row["wrong_image"]: model.encode_images(folder / row["wrong_image"])[0] for row in rows if row["wrong_image"]
    }
    texts = {text: model.encode_texts(text)[0] for row in rows for text in (row["text"], row["wrong_text"]) if text}
    for query, candidate, wrong in (("file_name", "text", "wrong_text"), ("text", "file_name", "wrong_image")):
        vectors = {name: functional.normalize(each[:width].double(), dim=0) for name, each in (images | texts).items()}
        extra = {row[wrong] for row in rows if row[wrong]} - {row[candidate] for row in rows}
        for row in rows:
            names = [*(each[candidate] for each in rows), *extra]
            logits = torch.stack([scale * vectors[row[query]] @ vectors[name] for name in names])
            right = torch.tensor([each["sku"] == row["sku"] for each in rows] + [False] * len(extra))
            if kind == "infonce":
                terms.append(-logits.log_softmax(0)[right].mean() / 2)
            else:  # the matrix of the rows counts once, and each negative once
                each_pair = -functional.logsigmoid(torch.where(right, 1, -1) * (logits + bias))
                terms.append(each_pair[: len(rows)].sum() / 2 + each_pair[len(rows) :].sum())
    return sum(terms).item() / len(rows)


@pytest.mark.parametrize(("kind", "flags"), [("infonce", ["--freeze", "both"]), ("sigmoid", ["--no_speedups"])])
def test_the_loss_has_groups_negatives_and_each_width(kind, flags, train, catalogue, files):
    some = catalogue.with_name(f"some-{kind}.csv")
    some.write_text("".join(catalogue.read_text().splitlines(keepends=True)[:13]))
    flags = [*flags, "--train_data", some, "--val_fraction", 0, "--batch_size", 12, "--micro_batch_size", 5]
    flags += ["--group_column", "sku", "--negative_column", "wrong_text", "wrong_image", "--matryoshka_dims", 3]
    run = train(*flags, "--loss", kind, "--max_steps", 1, "--base_lr", 0, "--warm_lr", 0, "--final_lr", 0)
    model = samestep.load(run / "model")
    expected = [loss_by_hand(model, rows_of(some), files / "pictures", kind, width) for width in (3, None)]
    assert logged(run, "train/loss")[1] == pytest.approx(np.mean(expected), rel=1e-4)


@pytest.mark.parametrize("kind", ["infonce", "sigmoid"])
def test_the_gradient_with_negatives_is_the_losss_and_a_rows_own_group_is_no_negative(kind, files):
    model = build_model(Options(image_model=str(files / "vit"), text_model=str(files / "bert"), loss=kind), None)
    torch.manual_seed(0)
    ids = torch.tensor([1, 2, 3])
    leaves = [torch.randn(count, 4, dtype=torch.float64, requires_grad=True) for count in (3, 3, 2, 0)]

    def loss(images, texts, wrong_texts, wrong_images, groups=(7, 8, 9), owner=0):
        rows = {"images": images, "texts": texts, "negative_texts": wrong_texts, "negative_images": wrong_images}
        rows |= {"image_ids": ids, "text_ids": ids, "group_ids": torch.tensor(groups)}
        rows |= {"negative_text_ids": torch.tensor([[0, 4, owner], [0, 5, owner]])[: len(wrong_texts)]}
        rows |= {"negative_image_ids": torch.empty(0, 3, dtype=torch.int64)}
        return model.losses(rows | {"scale": torch.tensor([2.0]).double(), "bias": torch.tensor([-1.0]).double()})[
            "loss"
        ]

    assert torch.autograd.gradcheck(loss, leaves)
    without = loss(*leaves[:2], leaves[3], leaves[3], groups=(7, 7, 7))
    torch.testing.assert_close(loss(*leaves, groups=(7, 7, 7), owner=7), without)
    assert loss(*leaves, groups=(7, 7, 7)) > without


def test_a_held_out_image_is_not_trained_on_as_a_negative(train, catalogue, capsys):
    flags = ["--train_data", catalogue, "--negative_column", "wrong_image", "--max_steps", 1]
    val = {each.image.name for each in load_splits(Options(train_data=(str(catalogue),), val_fraction=0.2)).val}
    named = [row["wrong_image"] for row in rows_of(catalogue) if row["wrong_image"]]
    leaks = sum(name in val for name in named)
    train(*flags)
    assert f"0 texts and {len(named) - leaks} images, without {leaks} that are validation" in capsys.readouterr().out


def test_sources_are_mixed_in_the_given_proportions_and_each_example_comes_equally_often():
    drawn = Counter(Mixture(np.repeat([0, 1, 2], [90, 10, 20]), [1, 3, 0]))
    assert Counter(drawn[index] for index in range(90)) == {1: 30, 0: 60}
    assert {drawn[index] for index in range(90, 100)} == {9}
    assert max(drawn) < 100


def test_class_folders_are_scored_as_zero_shot_classes_and_each_query_gets_its_rank(train, files, tmp_path):
    names = ["red", "green", "blue", "orange", "purple", "ellipse", "rectangle"]
    for number in range(28):
        (folder := tmp_path / "classes" / names[number % 7]).mkdir(parents=True, exist_ok=True)
        shutil.copy(files / "pictures" / f"{number:03d}.png", folder)
    flags = ["--val_data", f"shop={files / 'pictures'}", f"general={tmp_path / 'classes'}", "--matryoshka_dims", 2]
    run = train(
        *flags, "--zero_shot_templates", "a very {}", "{} picture", "--class_template", "a {}", "--max_steps", 2
    )
    model, results = samestep.load(run), json.loads((run / "results.json").read_text())
    paths = sorted((tmp_path / "classes").glob("*/*.png"))
    classes = sum(
        model.encode_texts([each.format(name) for name in names]) for each in ("a {}", "a very {}", "{} picture")
    )
    scores = model.encode_images(paths) @ functional.normalize(classes).T
    for k in (1, 5):
        expected = top_k_accuracy_score([names.index(path.parent.name) for path in paths], scores, k=k)
        assert results[f"val/general/top{k}"] == pytest.approx(expected)
    assert "val/shop/top1" not in results

    rows = rows_of(run / "val_shop_ranks.csv")
    pictures = sorted({row["image"] for row in rows})
    images = model.encode_images([files / "pictures" / name for name in pictures])
    hits = []
    for row, text in zip(rows, model.encode_texts([row["text"] for row in rows]), strict=True):
        right = {each["image"] for each in rows if each["text"] == row["text"]}
        order = [pictures[index] for index in (images @ text).argsort(descending=True)]
        assert int(row["text_to_image_rank"]) == 1 + min(map(order.index, right))
        assert row["nearest_wrong_image"] == next(name for name in order if name not in right)
        hits.append(pictures[(functional.normalize(images[:, :2]) @ text[:2]).argmax()] in right)
    assert results["val/shop/text_to_image_r1_dim2"] == pytest.approx(np.mean(hits))
    assert (run / "pictures" / "val_shop_mistakes.png").exists()
