"""Tune a causal language model of transformers as it comes, on the lines of a text file.

python examples/causal_lm.py --model distilbert/distilgpt2 --train_data lines.txt

Without options, a tiny GPT-2 learns to add. The loss is the mean over all tokens of the global batch.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import transformers

from samestep.engine import build_optimizer, do_train, make_loader, start_run
from samestep.utils.options import TrainOptions
from samestep.utils.script import run_script


@dataclass
class Options(TrainOptions):
    task: ClassVar[str] = "causal_lm"
    demo: ClassVar[dict[str, Any]] = {"base_lr": 3e-3}

    base_lr: float = 5e-5
    batch_size: int = 32
    model: str | None = None
    """A causal language model, by Hub name or folder. Default: a tiny new one that reads bytes."""
    max_length: int = 256
    """Lines are truncated to this many tokens."""


def build(name: str | None) -> tuple[Any, Any]:
    if name:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        return transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32"), tokenizer
    tokenizer = transformers.ByT5Tokenizer(extra_ids=0)
    ends = dict.fromkeys(("bos_token_id", "eos_token_id"), tokenizer.eos_token_id)
    config = transformers.GPT2Config(vocab_size=len(tokenizer), n_embd=64, n_layer=2, n_head=4, **ends)
    return transformers.GPT2LMHeadModel(config), tokenizer


def main(args: Options) -> None:
    accelerator, logger = start_run(args)
    model, tokenizer = build(args.model)
    lines = [line for name in args.train_data for line in Path(name).read_text(args.encoding).splitlines() if line]
    lines = lines or [f"{a}+{b}={a + b}" for a in range(30) for b in range(30)]
    examples = [dict(tokenizer(line, truncation=True, max_length=args.max_length)) for line in lines]

    collate = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
    train = make_loader([each for number, each in enumerate(examples) if number % 11], collate)
    val = make_loader(examples[::11], collate)
    do_train(args, model, accelerator, build_optimizer(args, model), {"train": train, "test": [val]}, {}, logger)


if __name__ == "__main__":
    run_script(main, Options)
