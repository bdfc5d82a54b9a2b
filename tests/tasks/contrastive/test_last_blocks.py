"""--train_last_blocks and its cache, --patch_dropout, and SigLIP 2."""

import pytest
import torch
import transformers
from safetensors.torch import load_file

from samestep.engine.modules import blocks
from samestep.engine.randomness import dropout_masks
from samestep.tasks.common.towers import embedding_cache
from samestep.tasks.common.towers.frozen_blocks import freeze_all_but_last_blocks
from samestep.tasks.common.towers.image import ImageTower, build_image_tower
from samestep.tasks.common.towers.patch_dropout import drop_patches
from samestep.tasks.common.towers.text import TextTower, load_tokenizer
from samestep.tasks.contrastive.saving import load_clip
from samestep.utils.errors import UserError
from tests.support.runs import assert_same_steps
from tests.tasks.contrastive.test_towers import SIZES, TEXTS, save_image_tower, save_whole


@pytest.mark.parametrize("kind", ["clip", "siglip"])
def test_only_the_last_blocks_change_and_the_frozen_ones_see_each_image_once(kind, train, files, tmp_path, monkeypatch):
    base, seen = save_whole(kind, files, tmp_path / "base", layers=3), []
    monkeypatch.setenv("SAMESTEP_CACHE", str(tmp_path / "cache"))
    features = ImageTower.features
    monkeypatch.setattr(
        ImageTower, "features", lambda self, x: seen.append(len(x) * bool(x.any())) or features(self, x)
    )
    flags = ["--model", base, "--train_last_blocks", 1, 2, "--base_lr", 0.01, "--dropout", 0.1, "--num_workers", 0]
    flags += ["--max_steps", 6, "--patch_dropout", 0.25]
    run = train(*flags)
    assert sum(seen) == 30 + 2  # and one of each split, to state the cache's size
    before, after = (load_file(folder / "model.safetensors") for folder in (base, run / "model"))
    changed = {".".join(name.split(".")[:4]) for name in before if not before[name].equal(after[name])}
    expected = {"vision_model.encoder.layers.2", "text_model.encoder.layers.1", "text_model.encoder.layers.2"}
    assert {name for name in changed if "layers" in name or "embedding" in name or "pre_" in name} == expected
    assert "vision_model.post_layernorm.weight" in changed
    assert_same_steps(run, train(*flags, "--no_speedups", name="without a cache"), 1e-4)


@pytest.mark.parametrize("kind", ["bert", "roberta"])
@pytest.mark.parametrize("texts", [TEXTS, ["very red " * 30, "a blue " * 150, "green " * 249]], ids=["short", "long"])
def test_packed_texts_go_on_from_their_frozen_states(kind, texts, files):
    tokenizer = load_tokenizer(files / "bert")
    sizes = SIZES | {"num_hidden_layers": 2, "vocab_size": len(tokenizer), "pad_token_id": 0}
    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **sizes)).eval()
    expected = torch.cat([model(torch.tensor([tokenizer.encode(text)]))[0].mean(1) for text in texts])
    tower = TextTower(model, tokenizer).eval()
    tower.frozen_blocks = freeze_all_but_last_blocks(model, 1)
    states = [each.numpy() for each in tower.frozen_states(tower.tokenizing(texts))]
    model.embeddings.word_embeddings.weight.fill_(torch.nan)  # so only the states can give the result
    torch.testing.assert_close(tower(tower.tokenizing(texts, states, 1)), expected, rtol=1e-4, atol=1e-5)


def test_a_cache_that_would_not_fit_is_left_out(train, files, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("SAMESTEP_CACHE", str(tmp_path / "cache"))
    flags = ["--image_model", save_image_tower("resnet", tmp_path / "resnet"), "--text_model", files / "bert"]
    flags += ["--train_last_blocks", 1, "--max_steps", 2]
    with monkeypatch.context() as patch:
        patch.setattr(embedding_cache, "free_bytes", lambda: 1000)
        without = train(*flags, name="without")
    assert "frozen blocks run on the training images at every step" in capsys.readouterr().out
    assert_same_steps(train(*flags), without, 1e-4)
    monkeypatch.setattr(embedding_cache, "free_bytes", lambda: 1000)
    capsys.readouterr()
    train(*flags, name="already there")
    assert "after 1 frozen blocks come from the cache" in capsys.readouterr().out


def test_patch_dropout_keeps_the_class_token_and_follows_the_image_not_its_row(tmp_path):
    tower, given = build_image_tower(str(save_image_tower("vit", tmp_path)), pooling="own_and_mean").train(), []
    tower.dropped_patches = drop_patches(tower.model, 16, 0.75)
    next(blocks(tower.model)).register_forward_hook(lambda _, inputs, output: given.append(inputs[0]))
    pixels = torch.randint(256, (3, 3, 32, 32), dtype=torch.uint8)
    for order, step in (([0, 1, 2], 0), ([2, 0], 0), ([0, 1, 2], 1)):
        dropout_masks.begin_micro_batch(dropout_masks.Layout(torch.tensor(order)), step, len(order))
        tokens, _ = tower.features(pixels[order])
        dropout_masks.end_step()
    assert tokens.shape[1] == 4
    tower.eval()(pixels)
    first, reordered, next_step, everything = given
    assert (first.shape[1], everything.shape[1]) == (5, 17)
    chosen = torch.cdist(first, everything).argmin(2)
    assert chosen[:, 0].tolist() == [0, 0, 0]
    assert [len(set(row)) for row in chosen.tolist()] == [5, 5, 5]
    assert chosen[0].tolist() != chosen[1].tolist()
    torch.testing.assert_close(reordered, first[[2, 0]])
    assert not torch.allclose(next_step, first)


def test_patch_dropout_is_refused_for_a_convolutional_tower(tmp_path):
    with pytest.raises(UserError, match="needs a ViT"):
        drop_patches(build_image_tower(str(save_image_tower("resnet", tmp_path))).model, 16, 0.5)


def test_siglip_2_is_given_lower_case_also_by_transformers_after_tuning(train, files, tmp_path):
    base = save_whole("siglip", files, tmp_path / "base")
    vocabulary = {name: number for number, name in enumerate(["<pad>", "<eos>", "<bos>", "<unk>", *"▁redRED"])}
    transformers.GemmaTokenizer(vocabulary, [], do_lower_case=True).save_pretrained(base)
    assert len({str(each) for each in transformers.AutoTokenizer.from_pretrained(base)(["red", "RED"]).input_ids}) == 2
    torch.testing.assert_close(*load_clip(base).eval().encode_texts(["red", "RED"]))
    tuned = transformers.AutoTokenizer.from_pretrained(train("--model", base, "--max_steps", 1) / "model")
    assert tuned("red").input_ids == tuned("RED").input_ids


def test_naflex_is_refused_by_name(tmp_path):
    config = transformers.Siglip2Config(text_config=SIZES | {"vocab_size": 9}, vision_config=SIZES)
    transformers.AutoModel.from_config(config).save_pretrained(tmp_path)
    for load in (load_clip, build_image_tower):
        with pytest.raises(UserError, match="NaFlex"):
            load(str(tmp_path))
