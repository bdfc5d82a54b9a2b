"""Tiny models with each kind of open_clip's towers, made and saved by open_clip itself."""

import json
from pathlib import Path

from tests.cases import contrastive

TASK, DROPOUT = "contrastive", ["--dropout", "0.1"]
_OWN_TEXT = {"context_length": 12, "width": 8, "heads": 2, "layers": 2}
_VIT = {"image_size": 32, "patch_size": 8, "width": 16, "head_width": 8, "layers": 2, "patch_dropout": 0.5}
_TIMM = {"image_size": 32, "timm_pool": "", "timm_drop_path": 0.2}
_TIMM_VIT = {"img_size": 32, "patch_size": 8, "embed_dim": 16, "depth": 2, "num_heads": 2}
KINDS = ("vit", "resnet", "biomed", "siglip", "convnext")


def config_of(kind: str, bert: Path) -> dict:
    words = {"hf_tokenizer_name": str(bert), "context_length": 12}
    timm_vit = _TIMM | {"timm_model_name": "vit_tiny_patch16_224", "timm_model_kwargs": _TIMM_VIT}
    convnext = {"timm_model_name": "convnext_atto", "timm_model_kwargs": {"depths": [1] * 4, "dims": [8] * 4}}
    unmasked = {"no_causal_mask": True, "pool_type": "last", "proj_bias": True, "vocab_size": 200}
    unmasked |= {"tokenizer_kwargs": {"clean": "canonicalize"}}
    model, preprocessing = {
        "vit": ({"vision_cfg": _VIT, "text_cfg": _OWN_TEXT, "quick_gelu": True}, {}),
        "resnet": (
            {"vision_cfg": {"image_size": 32, "layers": [1] * 4, "width": 4}, "text_cfg": _OWN_TEXT},
            {"interpolation": "bilinear"},
        ),
        "biomed": (
            {"vision_cfg": timm_vit, "text_cfg": words | {"hf_model_name": str(bert), "hf_pooler_type": "cls_pooler"}},
            {},
        ),
        "siglip": (
            {"vision_cfg": timm_vit, "text_cfg": _OWN_TEXT | words | unmasked, "custom_text": True}
            | {"init_logit_bias": -5.0},
            {"resize_mode": "squash", "mean": [0.5] * 3, "std": [0.5] * 3},
        ),
        "convnext": (
            {"vision_cfg": _TIMM | convnext, "text_cfg": words | {"hf_model_name": str(bert)}},
            {"resize_mode": "longest", "fill_color": 30},
        ),
    }[kind]
    return {"model_cfg": {"embed_dim": 8, **model}, "preprocess_cfg": preprocessing}


def write_model(kind: str, folder: Path) -> Path:
    """In `folder` / `kind`, beside the pictures and the BERT of the contrastive case."""
    import open_clip
    import torch
    import transformers
    from safetensors.torch import save_file

    if not (target := folder / kind).exists():
        if not (bert := folder / "towers/bert").exists():
            contrastive.write_pictures(folder / "pictures")
            contrastive.write_towers(folder / "towers", layers=2)
        target.mkdir()
        (target / "open_clip_config.json").write_text(json.dumps(config := config_of(kind, bert)))
        if "hf_tokenizer_name" in config["model_cfg"]["text_cfg"]:
            transformers.AutoTokenizer.from_pretrained(bert).save_pretrained(target)
        torch.manual_seed(0)
        weights = open_clip.create_model(f"local-dir:{target}", pretrained_text=False).state_dict()
        # Some layers start at zero, and would hide what comes before them.
        noisy = {
            name: each + 0.05 * torch.rand(each.shape) for name, each in weights.items() if each.is_floating_point()
        }
        save_file(weights | noisy, target / "open_clip_model.safetensors")
    return target


def flags(folder: Path) -> list[str]:
    model = write_model("biomed", folder)
    return [
        "--train_data",
        str(folder / "pictures"),
        "--val_fraction",
        "0.2",
        "--augment",
        "crop",
        "--model",
        str(model),
    ]
