"""The layouts that test_every_task.py does not reach: image tiles, long and grouped texts, and OPT's blocks."""

import pytest
import transformers
from PIL import Image

from samestep.cli import main
from samestep.tasks.common.pretrained import save_model
from samestep.tasks.common.towers import text as text_tower
from tests.cases import contrastive, mesh, vlm, vlm_models
from tests.support.runs import assert_same_steps, logged


def tiles(folder, monkeypatch):
    data = vlm.write_examples(folder / "examples", 12)
    for index, size in enumerate([(64, 16), (16, 40), (8, 8)]):
        Image.effect_noise(size, 50).save(data.parent / f"{index:03d}.png")
    model = vlm_models.save_smolvlm(folder / "smolvlm")
    return ["vlm", "--train_data", data, "--model", model, "--freeze", "none", "--max_new_tokens", 2]


def texts_in_one_row(folder, monkeypatch):
    monkeypatch.setitem(text_tower._COSTS, "cpu", (48, 0))  # in the larger micro-batches, which leave padding
    return ["contrastive", *contrastive.flags(folder), "--head", "mlp", "--augment"]


def texts_in_groups(folder, monkeypatch):
    flags = contrastive.flags(folder)
    sizes = {"embedding_size": 16, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    save_model(transformers.ElectraModel(transformers.ElectraConfig(vocab_size=200, **sizes)), folder / "bert")
    monkeypatch.setitem(text_tower._COSTS, "cpu", (1, 4))
    return ["contrastive", *flags, "--lora_rank", 2]


def opt(folder, monkeypatch):
    return ["mesh", *mesh.flags(folder), "--architecture", "opt"]


@pytest.mark.parametrize("case", [tiles, texts_in_one_row, texts_in_groups, opt])
def test_dropout_does_not_depend_on_the_micro_batches(tmp_path, monkeypatch, capsys, case):
    flags = [*case(tmp_path, monkeypatch), "--batch_size", 7, "--max_steps", 2, "--log_every", 1, "--dropout", 0.2]
    for name, more in {"whole": [], "cut": ["--micro_batch_size", 2], "still": ["--dropout", 0]}.items():
        main(["train", *map(str, [*flags, *more, "--checkpoint_dir", tmp_path / name])])
    assert_same_steps(tmp_path / "cut", tmp_path / "whole", 1e-4)
    assert logged(tmp_path / "still", "train/grad_norm") != pytest.approx(logged(tmp_path / "whole", "train/grad_norm"))
    assert "not tied to an example" not in capsys.readouterr().out
