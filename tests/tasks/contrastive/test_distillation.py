"""--teacher, against transformers, scikit-learn and plain autograd."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers
import yaml
from PIL import Image
from sklearn.linear_model import Ridge
from torch.nn import functional

import samestep
from samestep.cli import main
from samestep.tasks.common.towers.image import ImageTower
from samestep.tasks.contrastive.comparison.neighbours import nearest_kept
from samestep.tasks.contrastive.distillation import projection
from samestep.tasks.contrastive.distillation.inputs import Views
from samestep.tasks.contrastive.distillation.objectives import affinity_loss
from samestep.tasks.contrastive.distillation.positions import best_positions
from tests.support.commands import refusal
from tests.support.runs import assert_same_steps, logged, tensors
from tests.tasks.contrastive.test_towers import PICTURES, TEXTS, save_whole


@pytest.fixture(scope="module")
def teachers(files, tmp_path_factory):
    folder = tmp_path_factory.mktemp("teachers")
    torch.manual_seed(0)
    return {kind: save_whole(kind, files, folder / kind, layers=3) for kind in ("clip", "siglip")}


@pytest.fixture(scope="module")
def photos(files, tmp_path_factory):
    """Without captions, in folders whose names are none."""
    folder = tmp_path_factory.mktemp("photos")
    for number, file in enumerate(sorted((files / "pictures").glob("*.png"))):
        (folder / f"roll {number % 2}").mkdir(exist_ok=True)
        shutil.copy(file, folder / f"roll {number % 2}")
    return folder


def distil(folder, teacher, data, *flags):
    words = ["--teacher", teacher, "--train_data", data, "--val_fraction", 0.2, "--batch_size", 8, "--max_steps", 4]
    main(["train", "contrastive", *map(str, [*words, "--log_every", 1, "--checkpoint_dir", folder, *flags])])
    return folder


def in_transformers(folder, pictures, texts):
    tokenizer, model = (
        transformers.AutoTokenizer.from_pretrained(folder),
        transformers.AutoModel.from_pretrained(folder),
    )
    length = model.config.text_config.max_position_embeddings
    ids = tokenizer(texts, padding="max_length", max_length=length, truncation=True, return_tensors="pt")["input_ids"]
    pixels = transformers.AutoImageProcessor.from_pretrained(folder)(pictures, return_tensors="pt")
    outputs = model(input_ids=ids, **pixels)
    return outputs.image_embeds, outputs.text_embeds


@pytest.mark.parametrize("kind", ["clip", "siglip"])
def test_a_cut_student_loads_in_transformers_and_its_loss_is_one_less_the_cosine(kind, teachers, files, tmp_path):
    flags = ["--image_size", 16, "--image_layers", 2, "--text_layers", 2, "--max_text_length", 12]
    run = distil(tmp_path, teachers[kind], files / "pictures", *flags, "--val_data", files / "pictures")
    student = samestep.load(run / "model")
    images, texts = in_transformers(run / "model", PICTURES, TEXTS[:1])
    torch.testing.assert_close(student.encode_images(PICTURES), images, atol=1e-5, rtol=0)
    torch.testing.assert_close(student.encode_texts(TEXTS[:1]), texts, atol=1e-5, rtol=0)
    config = transformers.AutoConfig.from_pretrained(run / "model")
    assert (config.vision_config.image_size, config.text_config.num_hidden_layers) == (16, 2)

    rows = [line.split(",") for line in (files / "pictures/metadata.csv").read_text().splitlines()[1:]]
    inputs = [Image.open(files / "pictures" / name) for name, _ in rows], [text for _, text in rows]
    both = zip(in_transformers(run / "model", *inputs), in_transformers(teachers[kind], *inputs), strict=True)
    expected = sum(1 - functional.cosine_similarity(own, teachers).mean().item() for own, teachers in both)
    assert logged(run, "val/loss")[4] == pytest.approx(expected, rel=1e-3)


def test_images_alone_give_a_student_that_searches_the_teachers_index(teachers, photos, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("SAMESTEP_CACHE", str(tmp_path / "cache"))
    forward, seen = ImageTower.forward, []
    monkeypatch.setattr(ImageTower, "forward", lambda self, x: seen.append(x.shape) or forward(self, x))
    monkeypatch.setattr("samestep.tasks.contrastive.comparison.scorecard._milliseconds_each", lambda *_: 1.0)
    flags = ["--max_steps", 12, "--base_lr", 1e-3, "--augment", "crop", "--teacher_views", 3]
    run = distil(tmp_path / "run", teachers["siglip"], photos, *flags)
    held_out = len(next(iter(np.load(run / "held_out.npz").values())))
    assert sum(shape[0] for shape in seen if shape[-1] == 32) == 3 * (30 - held_out) + held_out
    assert yaml.safe_load((run / "config.yaml").read_text())["image_size"] == 16
    losses = logged(run, "val/loss")
    assert losses[12] < 0.7 * losses[0]
    table = capsys.readouterr().out.rpartition("Teacher and student")[2]
    assert "image_agreement" in table and "time an image" in table and "recall" not in table

    before, after = tensors(teachers["siglip"]), tensors(run / "model")
    assert all(before[name].equal(after[name]) for name in before if " vision" not in name)
    main(["embed", str(teachers["siglip"]), str(photos), "--out", str(tmp_path / "index.parquet")])
    main(["search", str(run), str(tmp_path / "index.parquet"), "--image", str(next(photos.rglob("*.png")))])
    assert ".png" in capsys.readouterr().out


def test_texts_alone_take_the_same_step_in_any_micro_batches(teachers, tmp_path):
    (tmp_path / "queries.txt").write_text("".join(f"a {'very ' * n}red\nblue {'very ' * n}green\n" for n in range(14)))
    whole = distil(tmp_path / "whole", teachers["siglip"], tmp_path / "queries.txt", "--dropout", 0.1)
    cut = distil(
        tmp_path / "cut", teachers["siglip"], tmp_path / "queries.txt", "--dropout", 0.1, "--micro_batch_size", 3
    )
    assert_same_steps(cut, whole, 1e-4)
    assert samestep.load(whole).text_tower.tokenizing.max_length == 14
    assert "val/text_agreement" in json.loads((whole / "results.json").read_text())


def test_a_students_text_tower_is_distilled_later_and_its_image_tower_stays(teachers, photos, files, tmp_path, capsys):
    first = distil(tmp_path / "first", teachers["siglip"], photos)
    (texts := tmp_path / "texts.txt").write_text("".join(f"{TEXTS[0]} {'a ' * n}\n" for n in range(12)))
    flags = ["--pretrained_weights", first, "--freeze", "image", "--val_data", files / "pictures"]
    second = distil(tmp_path / "second", teachers["siglip"], texts, *flags, "--max_text_length", 12)
    images, texts_then = in_transformers(first / "best", PICTURES, TEXTS[:1])
    images_now, texts_now = in_transformers(second / "model", PICTURES, TEXTS[:1])
    assert torch.equal(images_now, images) and not torch.allclose(texts_now, texts_then)
    assert logged(second, "val/image_agreement") and not logged(second, "train/image_loss")

    words = ["--teacher", teachers["siglip"], "--train_data", texts, *flags, "--checkpoint_dir", tmp_path / "third"]
    assert "nothing to learn" in refusal(capsys, " ".join(map(str, ["train contrastive", *words])))


def test_a_shorter_text_tower_keeps_the_positions_that_its_teacher_depends_on(teachers):
    """All that this teacher's embedding holds comes from one position."""
    tower = samestep.load(teachers["siglip"]).text_tower
    own_length, table = tower.tokenizing.max_length, tower.model.embeddings.position_embedding.weight
    for name, weights in tower.model.named_parameters():
        if name.endswith(("bias", "token_embedding.weight")):
            weights.data.zero_()
    for vital in (8, own_length - 2):
        with torch.no_grad():
            table.zero_()[vital] = 5 * torch.randn(table.shape[1], generator=torch.Generator().manual_seed(0))
        kept = best_positions(tower, own_length // 2, [""])
        assert vital in kept and kept[-1] == own_length - 1 and len(set(kept)) == own_length // 2


def test_another_tower_starts_near_the_teacher_and_can_be_tested_again(teachers, files, tmp_path):
    flags = ["--image_model", files / "vit", "--test_data", files / "pictures"]
    run = distil(tmp_path, teachers["clip"], files / "pictures", *flags)
    assert logged(run, "val/loss")[0] < 0.2  # a random projection would give about 1
    distil(tmp_path, teachers["clip"], files / "pictures", *flags, "--test_only")
    first, again = (json.loads((run / name).read_text()) for name in ("results.json", "test_only.json"))
    assert again["test/mean_recall"] == first["test/mean_recall"]
    assert samestep.load(run).encode_images(PICTURES).shape == (2, 512)


def test_the_projection_is_ridge_regression(monkeypatch):
    features, targets = torch.randn(40, 6).double() + 2, torch.randn(40, 3).double()
    monkeypatch.setattr(projection, "_PENALTIES", [0.1])
    projection.fit_projection(head := torch.nn.Linear(6, 3).double(), features, targets)
    expected = Ridge(0.1 * 39 * features.var(0).mean().item()).fit(features, targets).predict(features)
    np.testing.assert_allclose(head(features).detach(), expected, atol=1e-10)


def test_the_affinity_loss_is_the_cross_entropy_to_the_teachers_similarities():
    rows = {name: torch.randn(5, 4) for name in ("images", "texts", "teacher_images", "teacher_texts")}
    own, teachers = 3 * rows["images"] @ rows["texts"].T, 3 * rows["teacher_images"] @ rows["teacher_texts"].T
    expected = functional.cross_entropy(own, teachers.softmax(1)) + functional.cross_entropy(
        own.T, teachers.T.softmax(1)
    )
    assert affinity_loss(None, rows | {"scale": torch.tensor([3.0])}, None).item() == pytest.approx(expected.item() / 2)


def test_a_view_shows_the_same_part_of_a_picture_at_any_size():
    picture, views = Image.radial_gradient("L").crop((0, 30, 200, 256)), Views(4, 0.3, True)
    large, small = (
        [views.of(each, 7, view).resize((8, 8)) for view in range(4)] for each in (picture, picture.reduce(2))
    )
    assert np.abs(np.array(large, float) - np.array(small, float)).max() < 5
    assert len({each.tobytes() for each in large}) == 4


def test_a_model_that_gives_one_point_does_not_agree_with_any_teacher():
    vectors = functional.normalize(torch.randn(20, 8))
    assert (nearest_kept(vectors, vectors), nearest_kept(vectors, torch.eye(8)[:1].expand(20, -1))) == (1, 0)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--text_layers 1", "has no texts"),
        ("--affinity_weight 1", "need a text for every"),
        ("--image_size 20", "no multiple"),
        ("--image_layers 9", "more than the teacher's 3"),
    ],
)
def test_what_cannot_be_distilled_is_refused(flags, words, teachers, photos, tmp_path, capsys):
    command = (
        f"train contrastive --teacher {teachers['clip']} --train_data {photos} --checkpoint_dir {tmp_path} {flags}"
    )
    assert words in refusal(capsys, command)
