"""Each kind of tower against transformers alone."""

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

import samestep
from samestep.tasks.common.speedups.last_block import finish_only_class_token
from samestep.tasks.common.towers import text as text_tower
from samestep.tasks.common.towers.image import build_image_tower
from samestep.tasks.common.towers.padding import length_groups
from samestep.tasks.common.towers.text import build_text_tower
from samestep.tasks.contrastive.saving import load_clip
from samestep.utils.errors import UserError
from tests.support.runs import tensors

SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
TEXTS = ["a red ellipse", "a " + "very " * 20 + "blue rectangle", "green", "a red ellipse shows something"] * 4
PICTURES = [
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (*size, 3), np.uint8)) for size in [(50, 70), (45, 33)]
]
CROP = {"size": {"shortest_edge": 36}, "crop_size": {"height": 32, "width": 32}}
SQUARE = {"size": {"height": 32, "width": 32}}
IMAGE_TOWERS = {
    "resnet": (
        {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]},
        ("ConvNext", {"size": {"shortest_edge": 32}, "crop_pct": 0.875}),
        lambda outputs: outputs.pooler_output.flatten(1),
    ),
    "vit": ({"image_size": 32, "patch_size": 8, **SIZES}, ("ViT", SQUARE), lambda out: out.last_hidden_state[:, 0]),
    "dinov2": ({"image_size": 64, "patch_size": 8, **SIZES}, ("Bit", CROP), lambda outputs: outputs.pooler_output),
}


def processor(kind, settings):
    return getattr(transformers, f"{kind}ImageProcessorPil")(**settings)


def save_image_tower(kind, folder):
    config, preprocessing, _ = IMAGE_TOWERS[kind]
    transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **config)).save_pretrained(folder)
    processor(*preprocessing).save_pretrained(folder)
    return folder


def save_text_tower(kind, files, folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(files / "bert")
    sizes = {"dim": 16, "n_layers": 1, "n_heads": 2, "hidden_dim": 32} if kind == "distilbert" else SIZES
    config = transformers.AutoConfig.for_model(kind, vocab_size=len(tokenizer), pad_token_id=0, **sizes)
    transformers.AutoModel.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def image_vectors(kind, folder):
    pixels = transformers.AutoImageProcessor.from_pretrained(folder)(PICTURES, return_tensors="pt")
    return IMAGE_TOWERS[kind][2](transformers.AutoModel.from_pretrained(folder)(**pixels))


def text_vectors(folder, texts=TEXTS):
    """One at a time, so with no padding at all."""
    model, tokenizer = (
        transformers.AutoModel.from_pretrained(folder),
        transformers.AutoTokenizer.from_pretrained(folder),
    )
    return torch.cat([model(torch.tensor([tokenizer.encode(text)])).last_hidden_state.mean(1) for text in texts])


@pytest.mark.parametrize("kind", IMAGE_TOWERS)
def test_an_image_tower_uses_its_own_preprocessing_and_pooling(kind, tmp_path):
    tower = build_image_tower(str(save_image_tower(kind, tmp_path)))
    ours = tower(torch.from_numpy(np.stack([tower.preprocessing(each) for each in PICTURES])))
    torch.testing.assert_close(ours, image_vectors(kind, tmp_path), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("kind", ["vit", "dinov2"])
def test_skipping_the_last_blocks_patches_changes_no_vector_or_gradient(kind, tmp_path):
    whole, lean = (build_image_tower(str(save_image_tower(kind, tmp_path))) for _ in range(2))
    lean.load_state_dict(whole.state_dict())
    finish_only_class_token(lean.model)
    pixels, results, work = torch.randint(256, (2, 3, 32, 32), dtype=torch.uint8), [], []
    for tower in (whole, lean):
        with FlopCounterMode(display=False) as counter:
            vectors = tower(pixels)
        vectors[:, 0].sum().backward()
        results.append([vectors, *(each.grad for each in tower.parameters() if each.grad is not None)])
        work.append(counter.get_total_flops())
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
    assert work[1] < 0.9 * work[0]


@pytest.mark.parametrize("kind", ["bert", "distilbert", "roberta", "mpnet"])
@pytest.mark.parametrize("long", [False, True], ids=["short", "long"])
def test_a_text_tower_spends_little_on_padding_and_gives_the_unpadded_vectors(kind, long, files, tmp_path):
    texts = ["very red " * 30, "a blue " * 150, "green " * 249] if long else TEXTS
    tower, shapes = build_text_tower(str(save_text_tower(kind, files, tmp_path))).eval(), []
    tower.model.register_forward_hook(lambda module, inputs, outputs: shapes.append(outputs[0].shape[:2]))
    torch.testing.assert_close(tower(tower.tokenizing(texts)), text_vectors(tmp_path, texts), rtol=1e-4, atol=1e-5)
    in_groups, in_rows = ([(1, 302), (1, 251), (1, 62)], [(1, 615)]) if long else ([(4, 25), (12, 7)], [(4, 48)])
    assert shapes == (in_groups if kind == "mpnet" else in_rows)


def test_groups_are_cut_where_that_saves_more_tokens_than_a_pass_costs():
    assert length_groups([30, 10, 10, 9, 9], group_cost=5) == [(0, 1), (1, 5)]
    assert length_groups([30, 10, 10, 9, 9], group_cost=100) == [(0, 5)]


@pytest.mark.parametrize(
    ("image", "text", "flags"),
    [("resnet", "distilbert", []), ("dinov2", "roberta", ["--lora_rank", 2]), ("resnet", "bert", ["--lora_rank", 2])],
)
def test_a_composed_model_loads_whole_and_a_tower_at_a_time(image, text, flags, files, train, tmp_path):
    towers = save_image_tower(image, tmp_path / "image"), save_text_tower(text, files, tmp_path / "text")
    run = train("--image_model", towers[0], "--text_model", towers[1], "--base_lr", 0.05, *flags)
    model = samestep.load(run / "model")
    images, texts = image_vectors(image, run / "model/image_tower"), text_vectors(run / "model/text_tower")
    torch.testing.assert_close(model.encode_images(PICTURES), functional.normalize(model.image_head(images)))
    torch.testing.assert_close(model.encode_texts(TEXTS), functional.normalize(model.text_head(texts)))
    assert not torch.allclose(images, image_vectors(image, towers[0]), atol=1e-3)
    assert not torch.allclose(texts, text_vectors(towers[1]), atol=1e-3)


def save_whole(kind, files, folder, layers=1):
    tokenizer = transformers.AutoTokenizer.from_pretrained(files / "bert")
    ids = {"vocab_size": len(tokenizer), "pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3}
    text, vision = SIZES | ids | {"max_position_embeddings": 32}, SIZES | {"image_size": 32, "patch_size": 8}
    text, vision = (each | {"num_hidden_layers": layers} for each in (text, vision))
    config = transformers.AutoConfig.for_model(kind, text_config=text, vision_config=vision)
    model = transformers.AutoModel.from_config(config)
    model.logit_scale.data.fill_(2.0)
    model.save_pretrained(folder)
    (processor("CLIP", CROP) if kind == "clip" else processor("Siglip", SQUARE)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def transformers_outputs(kind, folder, texts=TEXTS):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    ids = tokenizer(texts, padding="max_length", max_length=32, return_tensors="pt")
    pixels = transformers.AutoImageProcessor.from_pretrained(folder)(PICTURES, return_tensors="pt")
    mask = ids["attention_mask"] if kind == "clip" else None  # SigLIP is trained without one
    model = transformers.AutoModel.from_pretrained(folder)
    return model(input_ids=ids["input_ids"], attention_mask=mask, **pixels, return_loss=len(texts) == len(PICTURES))


@pytest.mark.parametrize("kind", ["clip", "siglip"])
def test_a_whole_model_has_the_loss_that_transformers_gives(kind, files, tmp_path):
    model, ids = load_clip(save_whole(kind, files, tmp_path)).eval(), torch.arange(2)
    rows = {"images": model.encode_images(PICTURES), "texts": model.encode_texts(TEXTS[:2])}
    loss = model.losses(rows | {"image_ids": ids, "text_ids": ids, "scale": model.scale(), "bias": model.logit_bias})[
        "loss"
    ]
    torch.testing.assert_close(loss, transformers_outputs(kind, tmp_path, TEXTS[:2]).loss)


@pytest.mark.parametrize("flags", [[], ["--lora_rank", 2]], ids=["full", "lora"])
@pytest.mark.parametrize("kind", ["clip", "siglip"])
def test_a_tuned_whole_model_loads_in_transformers_with_the_trained_models_outputs(kind, flags, files, train, tmp_path):
    from samestep.tasks.contrastive.building import build_model
    from samestep.train.contrastive import Options

    base = save_whole(kind, files, tmp_path / "base")
    run = train("--model", base, "--base_lr", 0.01, *flags)
    trained = build_model(Options(model=str(base), lora_rank=2 if flags else 0), None).eval()
    last = {name.split()[1]: each for name, each in tensors(run / "checkpoints/step-00000004").items()}
    assert not trained.load_state_dict(last, strict=False).unexpected_keys
    exported = transformers_outputs(kind, run / "model").logits_per_image
    for model in (trained, samestep.load(run / "model")):
        ours = model.logits(model.encode_images(PICTURES), model.encode_texts(TEXTS))
        torch.testing.assert_close(ours, exported, rtol=1e-4, atol=1e-4)
    assert not torch.allclose(exported, transformers_outputs(kind, base).logits_per_image, atol=1e-2)


@pytest.mark.parametrize(("room", "tokenized"), [(10**6, 3), (400, 4), (0, 5)])
def test_a_text_is_tokenized_once_while_there_is_room(monkeypatch, room, tokenized):
    monkeypatch.setattr(text_tower, "_REMEMBERED_BYTES", room)
    tokenizer, seen = text_tower.word_tokenizer(["a red shoe", "hat"]), []
    tokenizing = text_tower.Tokenizing(tokenizer, 16)
    encode = tokenizing.encode
    tokenizing.encode = lambda texts: seen.extend(texts) or encode(texts)
    for texts in (["hat", "a red shoe"], ["a shoe", "hat", "a red shoe"]):
        tokens = tokenizing(texts)
        assert tokens["ids"][tokens["places"]].tolist() == tokenizer(texts, padding=True)["input_ids"]
    assert len(seen) == tokenized


def test_a_hub_model_whose_library_is_missing_does_not_blame_the_network(monkeypatch):
    def needs_timm(*_, **__):
        raise ImportError("TimmWrapperConfig requires the timm library.")

    monkeypatch.setattr(transformers.AutoConfig, "from_pretrained", needs_timm)
    with pytest.raises(UserError, match=r"^timm/resnet18 could not be loaded: TimmWrapperConfig requires the timm"):
        build_image_tower("timm/resnet18")
