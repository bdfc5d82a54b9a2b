"""How far one batch's gradient moves when it is run in micro-batches, in samestep and in its peers."""

import csv
import multiprocessing
import os
import random
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks import open_clip_script
from samestep.utils.errors import require
from samestep.utils.script import run_script

BATCH, MICRO = 16, 4
WORDS = "a the red green small old dog cat runs sleeps near under tree house river".split()  # noqa: SIM905
Side = Callable[[Path, int, float], object]  # trains in a folder, at a micro-batch size and a dropout rate


@dataclass
class Options:
    """One batch of 16 examples at once, against four micro-batches. Run it in the peers' environment."""

    only: str = ""
    """A word that the rows to measure have in their names."""


def sentences(seed: int = 0) -> list[str]:
    chance = random.Random(seed)
    return [" ".join(chance.choices(WORDS, k=chance.randint(2, 30))) for _ in range(BATCH)]


def gpt2(kind: str, dropout: float) -> tuple[Any, Any]:
    import torch
    import transformers

    from samestep.tasks.common.towers.text import word_tokenizer

    tokenizer = word_tokenizer(sentences())
    tokenizer.eos_token = tokenizer.sep_token
    tokenizer.model_input_names = ["input_ids", "attention_mask"]
    rates = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), dropout)
    sizes = {"vocab_size": len(tokenizer), "n_embd": 64, "n_layer": 2, "n_head": 4, "num_labels": 3}
    config = transformers.GPT2Config(**sizes, **rates, pad_token_id=0, bos_token_id=2, eos_token_id=3)
    torch.manual_seed(0)
    return getattr(transformers, kind)(config), tokenizer


def language_model(dropout: float) -> tuple[Any, list[Any], Any]:
    import transformers

    model, tokenizer = gpt2("GPT2LMHeadModel", dropout)
    examples = [dict(tokenizer(text)) for text in sentences()]
    return model, examples, transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)


def weighted_classifier(dropout: float) -> tuple[Any, list[Any], Any]:
    """With class weights, added as people add them: in a subclass's forward."""
    import torch
    import transformers

    plain, tokenizer = gpt2("GPT2ForSequenceClassification", dropout)

    def forward(model: Any, input_ids: Any, attention_mask: Any, labels: Any) -> dict[str, Any]:
        logits = type(plain).forward(model, input_ids=input_ids, attention_mask=attention_mask).logits
        return {"loss": torch.nn.functional.cross_entropy(logits, labels, torch.tensor([1.0, 3.0, 9.0]))}

    torch.manual_seed(0)
    model = type("Weighted", (type(plain),), {"forward": forward})(plain.config)
    labels = random.Random(0).choices(range(3), [9, 3, 2], k=BATCH)
    examples = [dict(tokenizer(text), labels=label) for text, label in zip(sentences(), labels, strict=True)]
    return model, examples, transformers.DataCollatorWithPadding(tokenizer)


def in_samestep(build: Callable[[float], Any]) -> Side:
    def train(folder: Path, micro: int, dropout: float) -> None:
        from samestep.engine import build_optimizer, do_train, make_loader, start_run
        from samestep.utils.options import TrainOptions

        args = TrainOptions(checkpoint_dir=str(folder), batch_size=BATCH, micro_batch_size=micro, clip_gradient=0)
        accelerator, logger = start_run(args)
        model, examples, collate = build(dropout)
        loaders = {"train": make_loader(examples, collate)}
        do_train(args, model, accelerator, build_optimizer(args, model), loaders, {}, logger)

    return train


def trainer_settings(folder: Path, micro: int) -> dict[str, Any]:
    sizes = {"per_device_train_batch_size": micro, "gradient_accumulation_steps": BATCH // micro}
    return {"output_dir": str(folder), "use_cpu": True, "bf16": False, "max_grad_norm": 0, "report_to": "none", **sizes}


def in_trainer(build: Callable[[float], Any]) -> Side:
    def train(folder: Path, micro: int, dropout: float) -> None:
        import transformers

        model, examples, collate = build(dropout)
        settings = transformers.TrainingArguments(**trainer_settings(folder, micro))
        transformers.Trainer(model, settings, collate, examples).train()

    return train


def in_trl(folder: Path, micro: int, dropout: float) -> None:
    import datasets

    trl = require("trl", "trl", "This benchmark")
    model, tokenizer = gpt2("GPT2LMHeadModel", dropout)
    settings = trl.SFTConfig(**trainer_settings(folder, micro), gradient_checkpointing=False)
    data = datasets.Dataset.from_dict({"text": sentences()})
    trl.SFTTrainer(model, settings, train_dataset=data, processing_class=tokenizer).train()


def write_pairs(folder: Path) -> Path:
    """Each image has one colour, so that no crop can change it."""
    from PIL import Image

    chance, rows = random.Random(0), [("filepath", "title")]
    for number, text in enumerate(sentences()):
        path = folder / f"{number}.png"
        Image.new("RGB", (32, 32), tuple(chance.choices(range(256), k=3))).save(path)
        rows.append((str(path), text))
    with (folder / "pairs.tsv").open("w", newline="") as file:
        csv.writer(file, delimiter="\t").writerows(rows)
    return folder / "pairs.tsv"


def pairs_in_samestep(folder: Path, micro: int, dropout: float) -> None:
    import samestep

    towers = {"image_model": "tiny", "image_size": 32, "text_model": open_clip_script.TEXT_MODEL, "dropout": dropout}
    sizes = {"batch_size": BATCH, "micro_batch_size": micro, "val_fraction": 0, "clip_gradient": 0}
    samestep.fit("contrastive", train_data=write_pairs(folder), checkpoint_dir=folder / "run", **towers, **sizes)


def in_open_clip(folder: Path, micro: int, dropout: float) -> None:
    from benchmarks.harness import BenchOptions
    from samestep.tasks.common.pretrained import set_dropout

    vision = {"image_size": 32, "patch_size": 8, "layers": 2, "width": 64, "head_width": 16}
    open_clip_script.define_model(folder, vision, {})
    flags = ["--train-data", write_pairs(folder), "--dataset-type", "csv", "--workers", 0, "--grad-clip-norm", 1e9]
    flags += ["--batch-size", micro, "--accum-freq", BATCH // micro]
    open_clip_script.train(BenchOptions(), folder, flags, lambda state: set_dropout(state.task, dropout))


def in_sentence_transformers(folder: Path, micro: int, dropout: float) -> None:
    """With its cached loss, which is its way to cut a contrastive batch."""
    import datasets

    from samestep.tasks.common.pretrained import set_dropout

    library = require("sentence_transformers", "sentence-transformers", "This benchmark")
    model = library.SentenceTransformer(open_clip_script.TEXT_MODEL, device="cpu")
    set_dropout(model, dropout)
    loss = library.sentence_transformer.losses.CachedMultipleNegativesRankingLoss(model, mini_batch_size=micro)
    data = datasets.Dataset.from_dict({"anchor": sentences(), "positive": sentences(seed=1)})
    settings = library.SentenceTransformerTrainingArguments(**trainer_settings(folder, BATCH))
    library.SentenceTransformerTrainer(model, settings, data, loss=loss).train()


SIDES: dict[str, Side] = {
    "GPT-2, samestep": in_samestep(language_model),
    "GPT-2, Trainer": in_trainer(language_model),
    "GPT-2, TRL": in_trl,
    "class weights, samestep": in_samestep(weighted_classifier),
    "class weights, Trainer": in_trainer(weighted_classifier),
    "contrastive, samestep": pairs_in_samestep,
    "contrastive, open_clip": in_open_clip,
    "contrastive, sentence-transformers": in_sentence_transformers,
}


class _FirstStep(BaseException):
    pass


def first_gradient(name: str, micro: int, dropout: float) -> Any:
    """What the optimizer is about to apply. For a process of its own."""
    import torch
    from torch.optim.optimizer import register_optimizer_step_pre_hook

    found = []

    def take(optimizer: Any, *_: Any) -> None:
        parameters = [each for group in optimizer.param_groups for each in group["params"] if each.grad is not None]
        found.append(torch.cat([each.grad.flatten() for each in parameters]).numpy())
        raise _FirstStep

    register_optimizer_step_pre_hook(take)
    for stream in (sys.stdout, sys.stderr):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    with tempfile.TemporaryDirectory() as folder, suppress(_FirstStep):
        SIDES[name](Path(folder), micro, dropout)
    return found[0]


def main(options: Options) -> None:
    import numpy as np
    import transformers

    transformers.logging.set_verbosity_error()
    _ = transformers.Trainer, transformers.GPT2LMHeadModel  # imported once, for all of the processes
    print(f"{'|g(4 x 4) - g(16)| / |g(16)|':38}{'dropout off':>14}{'dropout 0.1':>14}")
    for name in (each for each in SIDES if options.only in each):
        drifts = []
        for dropout in (0.0, 0.1):
            with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
                whole, cut = pool.starmap(first_gradient, [(name, BATCH, dropout), (name, MICRO, dropout)], chunksize=1)
            drifts.append(np.linalg.norm(cut - whole) / np.linalg.norm(whole))
        print(f"{name:38}{drifts[0]:14.2g}{drifts[1]:14.2g}", flush=True)


if __name__ == "__main__":
    run_script(main, Options)
