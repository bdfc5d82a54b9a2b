"""Kernel launches and host synchronisations in one optimizer step, against a plain loop over the transformers model.

The training scripts run with their defaults on the tests' pretend device, with narrow models of the real depth. The
second step is counted. A launch is a call of an operator on the device that is neither a view nor an allocation. As
on CUDA, fused attention and an operator over a list of tensors count once. These are counts, and not times.
"""

import io
import json
import os
import tempfile
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
import transformers as hf
from torch.nn import functional

from benchmarks import RECIPES, exif
from samestep import cli
from samestep.engine import engine, internals
from samestep.engine.optim import optimizers as optimizer
from samestep.tasks.common.pretrained import save_model
from samestep.tasks.common.towers.text import save_tokenizer, word_tokenizer
from samestep.tasks.mesh.primitives import write_primitives
from samestep.utils.errors import UserError
from samestep.utils.script import run_script
from tests.cases import finetune, mesh_points, pretrain, vlm_families, vlm_models
from tests.support import pretend_device

_FREE = (
    "empty",
    "new_empty",
    "_unsafe_view",
    "detach",
    "set_",
    "resize_",
    "lift_fresh",
    "_local_scalar",
    "unsafe_split",
)
_WORDS = [f"w{number}" for number in range(50)]
_NARROW = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 32}


@dataclass
class Counts:
    operators: Counter[str]
    waits: Counter[str]  # by operator and caller
    attention: Counter[str]  # forward calls, by kernel. "math" and "unfused" hold the full matrix of scores

    @property
    def launches(self) -> int:
        return self.operators.total()


class _Counting(internals.DispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.operators, self.softmaxes = Counter[str](), 0

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **kwargs or {})
        name = operator.overloadpacket.__name__
        if not (operator.is_view or name.startswith(_FREE)) and pretend_device.is_on_device((args, result)):
            self.operators[name] += 1
            self.softmaxes += name == "_softmax" and result.ndim == 4
        return result


def _counted(step: Callable[[], object]) -> Counts:
    pretend_device.waits.clear()
    pretend_device.attention_kernels.clear()
    with _Counting() as counting:
        step()
    attention = pretend_device.attention_kernels + Counter(unfused=counting.softmaxes)
    return Counts(counting.operators, Counter(pretend_device.waits), attention)


class _Counted(BaseException):
    """Ends a run."""


def count_ours(folder: Path, words: Sequence[object]) -> tuple[Counts, Any]:
    """Also returns the step's first micro-batch."""
    take_step, found = engine.take_step, []

    def counting(run: Any, loaded: Any) -> Any:
        if run.state.step == 1:
            return take_step(run, loaded)
        found.append((_counted(partial(take_step, run, loaded)), loaded.batches[0]))
        raise _Counted

    flags = ["--max_steps", 3, "--num_workers", 0, "--val_fraction", 0, "--checkpoint_dir", folder / "run"]
    with (
        mock.patch.object(engine, "take_step", counting),
        mock.patch.object(optimizer, "_FUSING_DEVICES", [pretend_device.NAME]),
        internals.fresh_accelerate_state(),
        redirect_stdout(io.StringIO()),
        suppress(_Counted),
    ):
        cli.main([str(word) for word in ("train", *words, *flags)])
    return found[0]


def count_plain(model: Any, loss_of: Callable[[], torch.Tensor]) -> Counts:
    """Forward in bf16, backward, clipping, fused AdamW, and the loss on the host."""
    adam = torch.optim.AdamW(model.to(pretend_device.NAME).parameters(), fused=True)

    def step() -> None:
        with torch.autocast(pretend_device.NAME, torch.bfloat16):
            loss = loss_of()
        torch.autograd.backward(loss)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        adam.step()
        adam.zero_grad()
        loss.item()

    step()
    return _counted(step)


Result = tuple[Counts, Counts | None]  # ours, and the plain loop's


def _write_pairs(folder: Path, count: int, most_words: int) -> Path:
    draw, rows = np.random.default_rng(0), []
    (folder := folder / "pairs").mkdir()
    for number in range(count):
        vlm_models.picture(number, (32 + 16 * (number % 2), 32)).save(folder / f"{number}.png")
        text = " ".join(draw.choice(_WORDS, draw.integers(most_words // 4, most_words)))
        rows.append(json.dumps({"file_name": f"{number}.png", "text": text}))
    (folder / "metadata.jsonl").write_text("\n".join(rows))
    return folder


def _towers(folder: Path, image: Any, text: Any, words: Sequence[object], text_head: bool) -> Result:
    save_model(image, folder / "image")
    save_model(text, folder / "text")
    save_tokenizer(word_tokenizer(_WORDS), folder / "text")
    towers = ["--image_model", folder / "image", "--text_model", folder / "text", "--batch_size", 64]
    ours, batch = count_ours(folder, [*words, *towers])

    # CUDA's fused attention does its dropout with no further launch. The pretend device's has none.
    for name, layer in text.named_modules():
        if name.endswith(("attention.dropout", "attention.self.dropout")):
            layer.p = 0.0
    heads = torch.nn.Linear(16, 16), torch.nn.Linear(16, 16) if text_head else torch.nn.Identity()
    count = min(len(batch["pixels"]), len(batch["tokens"]["ids"]))
    inputs = batch["pixels"].float(), batch["tokens"]["ids"], batch["tokens"]["mask"].long()
    pixels, ids, mask = (each[:count].to(pretend_device.NAME) for each in inputs)

    def loss() -> torch.Tensor:
        images = functional.normalize(heads[0](image(pixels).pooler_output.flatten(1)))
        means = (text(ids, mask).last_hidden_state * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
        logits, labels = 14 * images @ functional.normalize(heads[1](means)).T, torch.arange(count, device=ids.device)
        return (functional.cross_entropy(logits, labels) + functional.cross_entropy(logits.T, labels)) / 2

    return ours, count_plain(torch.nn.ModuleList([image.eval(), text.train(), *heads]), loss)


def contrastive(folder: Path) -> Result:
    """The default towers: DINOv2-small and MiniLM."""
    image = hf.Dinov2Model(hf.Dinov2Config(hidden_size=16, num_attention_heads=2, image_size=56, patch_size=14))
    text = hf.BertModel(hf.BertConfig(vocab_size=256, num_hidden_layers=6, **_NARROW))
    words = ["contrastive", "--train_data", _write_pairs(folder, 128, 20), "--image_size", 28]
    return _towers(folder, image, text, words, text_head=True)


def exif_paper(folder: Path) -> Result:
    """The recipe's ResNet-50 and DistilBERT, at a batch of 64."""
    image = hf.ResNetModel(hf.ResNetConfig(embedding_size=8, hidden_sizes=[8, 8, 16, 16]))
    text = hf.DistilBertModel(hf.DistilBertConfig(vocab_size=256, dim=16, n_heads=2, hidden_dim=32))
    photos = exif.write_photos(folder / "photos", size=48)
    words = ["exif", "--config", RECIPES / "exif_paper.yaml", "--train_data", photos, "--patch_size", 32]
    return _towers(folder, image, text, [*words, "--max_text_length", 200], text_head=False)


def _meshes(folder: Path, make: Callable[..., Any], *words: object) -> Result:
    write_primitives(folder / "meshes", 128)
    sizes = ["--width", 16, "--heads", 2, "--layers", 12, "--batch_size", 64]
    ours, batch = count_ours(folder, ["mesh", *words, "--train_data", folder / "meshes", *sizes])
    rows = batch["tokens"].split(batch["lengths"])[-3:]  # the number of rows changes no count
    ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True).to(pretend_device.NAME)
    model = make(vocab_size=int(batch["tokens"].max()) + 2).train()
    return ours, count_plain(model, lambda: model(ids, labels=ids, use_cache=False).loss)


def mesh(folder: Path) -> Result:
    return _meshes(folder, lambda **size: hf.LlamaForCausalLM(hf.LlamaConfig(num_hidden_layers=12, **_NARROW, **size)))


def mesh_125m(folder: Path) -> Result:
    sizes = {"hidden_size": 16, "word_embed_proj_dim": 16, "ffn_dim": 32, "num_attention_heads": 2}
    recipe = "--config", RECIPES / "mesh_125m.yaml"
    return _meshes(folder, lambda **size: hf.OPTForCausalLM(hf.OPTConfig(**sizes, **size)), *recipe)


def _vlm(save: Callable[[Path], object], folder: Path) -> Result:
    """In two micro-batches, since nothing may wait once for each."""
    save(folder / "model")
    data = ["--train_data", _write_pairs(folder, 16, 24), "--model", folder / "model"]
    return count_ours(folder, ["vlm", *data, "--batch_size", 8, "--micro_batch_size", 4])[0], None


def _script(task: str, flags: Callable[[Path], list[str]], folder: Path) -> Result:
    return count_ours(folder, [task, *flags(folder), "--batch_size", 8, "--micro_batch_size", 4])[0], None


AGAINST_A_PLAIN_LOOP = {each.__name__: each for each in (contrastive, exif_paper, mesh, mesh_125m)}
_FAMILIES: dict[str, Callable[[Path], object]] = {
    "paligemma": partial(vlm_models.save_paligemma, version=1),
    "smolvlm": vlm_models.save_smolvlm,
    "qwen2_vl": vlm_families.save_qwen2_vl,
    **vlm_families.FAMILIES,
}
CASES: dict[str, Callable[[Path], Result]] = {
    **AGAINST_A_PLAIN_LOOP,
    **{name: partial(_vlm, save) for name, save in _FAMILIES.items()},
    "mesh_points": partial(_script, "mesh", mesh_points.flags),
    "finetune": partial(_script, "finetune", finetune.flags),
    "pretrain": partial(_script, "pretrain", pretrain.flags),
}


@dataclass
class Options:
    """Counts the kernel launches and host synchronisations of a step on the pretend device."""

    cases: tuple[str, ...] = tuple(CASES)
    """Those without a plain loop have tiny models, and count only synchronisations."""
    detail: bool = False
    """Also print the commonest operators, and where each synchronisation happens."""


def main(options: Options) -> None:
    if unknown := [name for name in options.cases if name not in CASES]:
        raise UserError(f"--cases takes {', '.join(CASES)}, and not {unknown[0]}.")
    pretend_device.install()
    pretend_device.rules.capacity = 2**36
    print(f"{'':14}{'launches':>9}{'plain':>7}{'ratio':>7}{'syncs':>7}  attention")
    for name in options.cases:
        with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, SAMESTEP_CACHE=f"{folder}/cache"):
            ours, plain = CASES[name](Path(folder))
        launches = f"{ours.launches:9}{plain.launches:7}{ours.launches / plain.launches:7.2f}" if plain else " " * 23
        print(f"{name:14}{launches}{ours.waits.total():7}  {dict(ours.attention)}", flush=True)
        for counts in filter(None, (ours, plain) if options.detail else ()):
            print(f"    {dict(counts.operators.most_common())}\n    {dict(counts.waits)}")


if __name__ == "__main__":
    run_script(main, Options)
