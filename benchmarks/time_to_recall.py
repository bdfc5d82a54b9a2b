"""The minutes from a folder of photos to a validation recall, with frozen DINOv2 and MiniLM, against open_clip."""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any, Literal

from benchmarks import RECIPES, open_clip_script
from benchmarks.harness import BenchOptions, describe_machine
from benchmarks.pairs import read_pairs
from samestep.utils.errors import RunError
from samestep.utils.script import run_script

RECALL, SIDE = "text_to_image_r1", 126


@dataclass
class Options(BenchOptions):
    """Our clock runs from the command's start with an empty cache. open_clip's leaves out its shard and all scoring."""

    data: str = "data/flickr8k"
    """Has train/ and validation/, each with JPEG photos and a metadata.csv."""
    recall: float = 0.2
    """From text to image, at 1."""
    sides: tuple[Literal["samestep", "open_clip"], ...] = ("samestep", "open_clip")
    batch_size: int = 256
    """open_clip's, like the options below. The defaults needed the fewest pairs in a search on Flickr8k."""
    learning_rate: float = 3e-3
    epochs: int = 1
    pooling: Literal["token", "avg"] = "token"
    head: Literal["linear", "mlp"] = "linear"
    score_every: int = 1024
    """Pairs between evaluations."""


class _Reached(Exception):
    """Ends open_clip's script."""


def samestep(options: Options, folder: Path) -> tuple[float, float]:
    """The seconds to the first evaluation that reaches the recall, and its score."""
    words = ["train", "contrastive", "--config", RECIPES / "contrastive_frozen.yaml"]
    words += ["--train_data", Path(options.data, "train"), "--val_data", Path(options.data, "validation")]
    words += ["--mixed_precision", options.precision, "--checkpoint_dir", folder / "run"]
    environment = os.environ | {"SAMESTEP_CACHE": str(folder / "cache"), "OMP_NUM_THREADS": str(options.threads)}
    environment |= {"CUDA_VISIBLE_DEVICES": ""} if options.device == "cpu" else {}
    command, began = [sys.executable, "-m", "samestep.cli", *map(str, words)], time.perf_counter()
    with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL) as process:
        while True:
            has_ended = process.poll() is not None
            if reached := [each for each in _logged_recalls(folder / "run") if each >= options.recall]:
                process.kill()
                return time.perf_counter() - began, reached[0]
            if has_ended:
                raise RunError(f"samestep ended below a recall of {options.recall}.")
            time.sleep(0.2)


def _logged_recalls(run: Path) -> list[float]:
    log = run / "metrics.jsonl"
    lines = log.read_text().split("\n")[:-1] if log.exists() else []
    return [line[f"val/{RECALL}"] for line in map(json.loads, lines) if f"val/{RECALL}" in line]


def open_clip(options: Options, folder: Path) -> tuple[float, float]:
    pairs = read_pairs(Path(options.data, "train"))
    random.Random(0).shuffle(pairs)
    flags = open_clip_script.data_flags(folder, pairs, options.batch_size, bucketing=True)
    flags += ["--lr", options.learning_rate, "--epochs", options.epochs, "--warmup", 10]
    flags += ["--lock-image", "--lock-image-unlocked-groups", 1, "--lock-text", "--lock-text-unlocked-layers", 1]
    began, scores, steps = time.perf_counter(), [0.0], 0

    def prepare(state: Any) -> None:
        nonlocal began
        model = state.task.trainable_module
        towers = (*model.visual.trunk.parameters(), *model.text.transformer.parameters())
        if any(each.requires_grad for each in towers):
            raise RunError("open_clip has not frozen both towers.")
        load_dinov2(model.visual.trunk)
        paused = time.perf_counter()
        score = _scorer(model, read_pairs(Path(options.data, "validation")), options.device)
        began += time.perf_counter() - paused

        def after_step(*_: object) -> None:
            nonlocal began, steps
            steps += 1
            if steps % max(1, options.score_every // options.batch_size) == 0:
                paused = time.perf_counter()
                scores.append(score())
                print(f"  open_clip after {steps * options.batch_size:,} pairs: {scores[-1]:.3f}", flush=True)
                began += time.perf_counter() - paused
                if scores[-1] >= options.recall:
                    raise _Reached

        state.optimizer.register_step_post_hook(after_step)

    define_model(options, folder)
    with suppress(_Reached):
        open_clip_script.train(options, folder, flags, prepare)
        raise RunError(f"open_clip ended below a recall of {options.recall}, at {max(scores):.3f}.")
    return time.perf_counter() - began, scores[-1]


def define_model(options: Options, folder: Path) -> None:
    """Without dropout in the frozen text tower, as on our side."""
    vision = {"timm_model_name": "vit_small_patch14_dinov2", "timm_pool": options.pooling, "timm_proj": options.head}
    still = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    open_clip_script.define_model(
        folder,
        {**vision, "image_size": SIDE, "timm_model_kwargs": {"img_size": SIDE}},
        {"hf_proj_type": options.head, "variable_text": True, "hf_model_config": still},
    )


def load_dinov2(trunk: Any) -> None:
    """transformers' weights into timm's model, which must then give the same tokens."""
    import torch
    import transformers

    source = transformers.AutoModel.from_pretrained("facebook/dinov2-small").eval()
    start, places = source.embeddings, torch.zeros(1, trunk.pos_embed.shape[1], trunk.num_features)
    weights = {"cls_token": start.cls_token, "pos_embed": start.interpolate_pos_encoding(places, SIDE, SIDE)}
    layers = {"patch_embed.proj": [start.patch_embeddings.projection], "norm": [source.layernorm]}
    for number, block in enumerate(source.encoder.layer):
        attention, mlp = block.attention, block.mlp
        own = {"attn.qkv": [attention.q_proj, attention.k_proj, attention.v_proj], "attn.proj": [attention.o_proj]}
        own |= {"norm1": [block.norm1], "norm2": [block.norm2], "mlp.fc1": [mlp.fc1], "mlp.fc2": [mlp.fc2]}
        layers |= {f"blocks.{number}.{name}": parts for name, parts in own.items()}
        weights |= {f"blocks.{number}.ls{n}.gamma": getattr(block, f"layer_scale{n}").lambda1 for n in (1, 2)}
    for name, parts in layers.items():
        weights |= {f"{name}.{kind}": torch.cat([getattr(each, kind) for each in parts]) for kind in ("weight", "bias")}
    trunk.load_state_dict(weights)
    pixels = torch.randn(1, 3, SIDE, SIDE)
    found = trunk.forward_features(pixels.to(trunk.pos_embed.device)).cpu()
    if not torch.allclose(found, source(pixels).last_hidden_state, atol=0.05):
        raise RunError("timm's DINOv2 does not compute what transformers' does.")


def frozen_features(model: Any, pairs: list[tuple[str, str]], device: str) -> tuple[Any, Any, Any]:
    """What open_clip's heads are given for each distinct photo and for each caption, and each caption's photo."""
    import torch
    from PIL import Image

    from samestep.tasks.common.inference import batches

    library, photos = open_clip_script.library(), {path: None for path, _ in pairs}
    transform = library.image_transform(SIDE, False, open_clip_script.MEAN, open_clip_script.STD)
    tokenizer = import_module("transformers").AutoTokenizer.from_pretrained(open_clip_script.TEXT_MODEL)
    images, texts = [], []
    with torch.no_grad():
        for some in batches(photos, 32):
            images.append(model.visual.trunk(torch.stack([transform(Image.open(each)) for each in some]).to(device)))
        for some in batches((text for _, text in pairs), 16):
            tokens = tokenizer(some, padding=True, return_tensors="pt").to(device)
            texts.append(model.text.pooler(model.text.transformer(**tokens), tokens["attention_mask"]))
    numbers = {path: number for number, path in enumerate(photos)}
    return torch.cat(images), torch.cat(texts), torch.tensor([numbers[path] for path, _ in pairs], device=device)


def _scorer(model: Any, pairs: list[tuple[str, str]], device: str) -> Callable[[], float]:
    import torch

    images, texts, owners = frozen_features(model, pairs, device)

    @torch.no_grad()
    def score() -> float:
        scores = model.text.proj(texts) @ torch.nn.functional.normalize(model.visual.head(images)).T
        return float((scores.argmax(1) == owners).float().mean())

    return score


def main(options: Options) -> None:
    import torch

    torch.set_num_threads(options.threads)
    print(f"To a validation recall at 1 of {options.recall}\n{describe_machine(options).rpartition(',')[0]}")
    seconds = {}
    for name in options.sides:
        with tempfile.TemporaryDirectory() as folder:
            seconds[name], recall = (samestep if name == "samestep" else open_clip)(options, Path(folder))
        print(f"  {name}: {recall:.3f} after {seconds[name] / 60:.1f} minutes", flush=True)
    if len(seconds) == 2:
        print(f"  {seconds['open_clip'] / seconds['samestep']:.2f} times as fast")


if __name__ == "__main__":
    run_script(main, Options)
