"""ONNX exports as models of every command, and in int8."""

import json
import shutil
from functools import partial

import numpy as np
import onnx
import pytest
import torch
from torch import nn
from torch.nn import functional

import samestep
from samestep.readers.image_text.options import GroupOptions
from samestep.tasks.contrastive.comparison.neighbours import nearest_kept
from samestep.tasks.contrastive.exports import to_onnx
from samestep.tasks.contrastive.exports.int8 import rounding
from samestep.tasks.contrastive.exports.int8.calibration import choose_layers, measure_layers
from samestep.tasks.contrastive.exports.int8.data import read_check_data
from samestep.tasks.contrastive.saving import open_model
from tests.tasks.contrastive.test_afterwards import refusal, run
from tests.tasks.contrastive.test_towers import PICTURES, TEXTS, save_image_tower, save_whole

INT8 = ("--format", "onnx", "--quantize", "int8", "--check_data")


@pytest.fixture(scope="module")
def exported(files, tmp_path_factory):
    """A SigLIP model, and its export in float32."""
    folder = tmp_path_factory.mktemp("onnx")
    torch.manual_seed(0)
    run("export", save_whole("siglip", files, folder / "base"), "--format", "onnx", "--out", folder / "float")
    return folder / "base", folder / "float"


@pytest.fixture
def base(exported, monkeypatch):
    """That model, whose tracing is not repeated."""
    monkeypatch.setattr(to_onnx, "write", lambda _, folder: shutil.copytree(exported[1], folder, dirs_exist_ok=True))
    return exported[0]


@pytest.fixture
def bare(files, tmp_path):
    return shutil.copytree(files / "pictures", tmp_path / "bare", ignore=shutil.ignore_patterns("*.csv"))


def errors(export, model):
    """Of the images' and of the texts' vectors: the greatest distance from the model's own."""
    pairs = (export.encode_images, model.encode_images, PICTURES), (export.encode_texts, model.encode_texts, TEXTS)
    return [float((found(inputs) - expected(inputs)).norm(dim=1).max()) for found, expected, inputs in pairs]


def tensors_of(file):
    graph = onnx.load(file).graph
    return graph.node, {each.name: onnx.numpy_helper.to_array(each) for each in graph.initializer}


def test_the_commands_take_an_export_and_it_searches_the_models_index(exported, files, tmp_path, capsys):
    base, export = exported
    assert max(errors(samestep.load(export), open_model(str(base)))) < 1e-4
    assert str(tmp_path.parent).encode() not in (graph := (export / "text.onnx").read_bytes())
    assert b"site-packages" not in graph
    for writer, reader in (exported, exported[::-1]):
        run("embed", writer, files / "pictures", "--out", index := tmp_path / f"{writer.name}.parquet")
        capsys.readouterr()
        run("search", reader, index, "--image", files / "pictures/007.png", "--top", 1)
        assert "1.0000\t007.png" in capsys.readouterr().out
    run("eval", base, export, "--data", files / "pictures", "--jsonl")
    own, theirs = map(json.loads, capsys.readouterr().out.splitlines())
    assert theirs["loss"] == pytest.approx(own["loss"], rel=1e-4)
    assert theirs["size_bytes"] == sum(each.stat().st_size for each in export.glob("*.onnx"))


def test_what_an_export_cannot_do_is_refused(exported, files, tmp_path, capsys):
    base, export, data, out = *exported, files / "pictures", ("--out", tmp_path / "out")
    training = "--model", export, "--train_data", data, "--checkpoint_dir", tmp_path / "run"
    assert "cannot be trained" in refusal(capsys, "train", "contrastive", *training)
    assert "an ONNX export already" in refusal(capsys, "export", export, *INT8, data, *out)
    assert "needs --check_data" in refusal(capsys, "export", base, *INT8[:-1], *out)
    assert "goes with --format onnx" in refusal(capsys, "export", base, *INT8[2:], data, *out)
    assert "too few" in refusal(capsys, "export", base, *INT8, data / "000.png", *out)
    damaged = shutil.copytree(export, tmp_path / "damaged")
    (damaged / "text.onnx").write_bytes(b"cut")
    assert "cannot open" in refusal(capsys, "search", damaged, data, "red")
    (damaged / "samestep.json").unlink()
    assert "Export the model again" in refusal(capsys, "search", damaged, data, "red")


def test_int8_gives_nearly_the_models_vectors_whatever_the_batch_and_cannot_saturate(base, files, tmp_path, capsys):
    run("export", base, *INT8, files / "pictures", "--max_loss", 100, "--out", out := tmp_path / "int8")
    assert "text_to_image_r1" in capsys.readouterr().out
    export, model = samestep.load(out), open_model(str(base))
    assert all(1e-4 < each < 0.05 for each in errors(export, model))
    assert export.space_id() == model.space_id()
    torch.testing.assert_close(export.encode_images(PICTURES, 1), export.encode_images(PICTURES), atol=1e-5, rtol=0)
    for tower in ("image", "text"):
        nodes, tensors = tensors_of(out / f"{tower}.onnx")
        weights = [tensors[node.input[1]].astype(int) for node in nodes if node.op_type == "MatMulIntegerToFloat"]
        assert weights
        assert max(255 * abs(each[1:] + each[:-1]).max() for each in weights) < 2**15  # as AVX2 adds them
        assert not any(
            each.dtype == np.float32 and min(each.shape[-2:]) > 1 for each in tensors.values() if each.ndim > 1
        )
    table = model.text_tower.model.embeddings.token_embedding.weight.shape
    assert [each.dtype for each in tensors.values() if each.shape == table] == [np.int8]


def test_without_captions_neighbours_judge_and_the_text_tower_is_only_smaller(base, bare, tmp_path, capsys):
    run("export", base, *INT8, bare, "--out", out := tmp_path / "int8")
    printed = capsys.readouterr().out
    assert "neighbour_agreement" in printed
    assert "text_to_image" not in printed
    nodes, tensors = tensors_of(out / "text.onnx")
    assert "MatMulIntegerToFloat" not in {node.op_type for node in nodes}
    assert sum(each.dtype == np.int8 for each in tensors.values()) > 2
    assert max(errors(samestep.load(out), open_model(str(base)))) < 0.05


def test_an_export_that_loses_over_a_point_is_refused(base, bare, tmp_path, monkeypatch, capsys):
    def careless(weight, peaks):
        return rounding.Rounded(torch.randint(-60, 60, weight.shape, dtype=torch.int8), peaks / 127)

    monkeypatch.setattr(rounding, "_rounded", careless)
    error = refusal(capsys, "export", base, *INT8, bare, "--out", tmp_path / "int8")
    assert "neighbour_agreement falls from 1.000" in error
    assert "--max_loss" in error
    assert [each.name for each in tmp_path.iterdir()] == ["bare"]


def test_no_scored_image_or_caption_was_calibrated_on(exported, files):
    data = read_check_data([str(files / "pictures")], GroupOptions(), 20, str(exported[0]), None)
    scored = list(data.pairs.examples)
    assert len(data.images) == len(data.texts) == 30 // 4
    assert 10 < len(data.scored) <= 20
    assert not {each.path for each in data.images} & {each.image.path for each in scored}
    assert not set(data.texts) & {each.text for each in scored}


def test_a_layers_measured_error_is_what_rounding_it_alone_does_and_the_worst_stays_in_float():
    torch.manual_seed(0)
    layers = [nn.Linear(32, 32) for _ in range(4)]
    layers[2].weight.data[:, 0] = 30  # of an input that is always zero, so that it only coarsens the others
    layers[1].weight.data[0], layers[1].bias.data[0] = 0, 0
    network, inputs = nn.Sequential(*layers).requires_grad_(False), list(torch.randn(400, 32))

    def embed(some, network=network):
        return functional.normalize(network(torch.stack(some)))

    measured, exact = measure_layers(embed, inputs, in_integers=False, most=400), embed(inputs)
    for name, found in enumerate(measured):
        changed = partial(torch.func.functional_call, network, {f"{name}.weight": found.rounded.weight()})
        expected = (embed(inputs, changed) - exact).square().sum(1).mean() / exact.var(0).sum()
        assert found.error == pytest.approx(float(expected), rel=0.25)
    assert {each.key for each in choose_layers(measured, 0.01)} == {measured[at].key for at in (0, 1, 3)}


def test_neighbours_agree_unless_the_nearest_has_fallen_behind():
    angles = torch.tensor([0.0, 0.1, 0.3, 0.6, 1.0, 1.5, 2.1, 2.8])
    moved = torch.cat([torch.tensor([3.2]), angles[1:]])  # the first two were each other's nearest
    vectors = [torch.stack([each.cos(), each.sin()], 1) for each in (angles, moved)]
    assert nearest_kept(vectors[0], vectors[0]) == 1
    assert nearest_kept(*vectors, among=3) == 6 / 8


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["clip", "vit", "resnet"])
def test_other_models_in_int8(kind, files, train, tmp_path):
    if kind == "clip":
        folder = save_whole(kind, files, tmp_path / "base")
    else:
        towers = "--image_model", save_image_tower(kind, tmp_path / "base"), "--text_model", files / "bert"
        folder = train(*towers, "--head", "mlp", "--max_steps", 1)
    run("export", folder, *INT8, files / "pictures", "--max_loss", 100, "--out", tmp_path / "int8")
    assert max(errors(samestep.load(tmp_path / "int8"), open_model(str(folder)))) < 0.1
