"""SmolVLM with LoRA on chats about photos, from the second epoch on, against TRL's SFTTrainer."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks import RECIPES, trainers
from benchmarks.daquar import chats_of
from benchmarks.harness import BenchOptions, Clock, compare, train
from samestep.utils.options.parsing import parse_options
from samestep.utils.script import run_script

# SmolVLM's own layout, with the marks by which TRL finds the answers.
TEMPLATE = (
    "<|im_start|>{% for turn in messages %}{{ turn.role | capitalize }}:"
    "{% if turn.role == 'assistant' %}"
    "{% generation %} {{ turn.content[0].text }}<end_of_utterance>{% endgeneration %}"
    "{% else %}{% for part in turn.content %}"
    "{{ '<image>' if part.type == 'image' else ' ' * loop.first ~ part.text }}"
    "{% endfor %}<end_of_utterance>{% endif %}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)


@dataclass
class Options(BenchOptions):
    """recipes/vlm_smolvlm_lora.yaml on both sides. An epoch is one step, so that their first losses must be equal."""

    data: str = "data/daquar"
    """A folder whose train/metadata.csv has file_name, question and answer."""
    turns: int = 3
    image_size: int = 256
    batch_size: int = 8
    steps: int = 1


def _recipe(options: Options, clock: Clock) -> Any:
    from samestep.train.vlm import Options as VlmOptions

    table = clock.folder / "chats.jsonl"
    table.write_text(chats_of(Path(options.data), options.turns, options.batch_size))
    chosen = {"train_data": table, "val_fraction": 0, "batch_size": options.batch_size, **clock.run_options()}
    flags = [word for name, value in chosen.items() for word in (f"--{name}", str(value))]
    flags += ["--image_size", str(options.image_size), "--config", str(RECIPES / "vlm_smolvlm_lora.yaml")]
    return parse_options(VlmOptions, flags)


def ours(options: Options, clock: Clock) -> None:
    from samestep.engine import build_optimizer, start_run
    from samestep.readers.image_text.reader import load_splits
    from samestep.tasks.vlm.building import build_model
    from samestep.tasks.vlm.loaders import make_loaders

    args = _recipe(options, clock)
    accelerator, logger = start_run(args)
    splits = load_splits(args)
    model = build_model(args, None, splits.train)
    loader, _, _ = make_loaders(args, splits, model, accelerator, logger)
    train(clock, args, model, accelerator, build_optimizer(args, model), loader)


def sft_trainer(options: Options, clock: Clock) -> None:
    import datasets
    import peft
    import transformers

    from samestep.tasks.vlm.families.smolvlm import set_image_size

    args, trl = _recipe(options, clock), trainers.trl()
    model = transformers.AutoModelForImageTextToText.from_pretrained(args.model, dtype="float32")
    processor = transformers.AutoProcessor.from_pretrained(args.model, chat_template=TEMPLATE)
    set_image_size(model.config, processor, options.image_size)
    rows = list(map(json.loads, Path(args.train_data[0]).read_text().splitlines()))
    trl.SFTTrainer(
        model,
        trl.SFTConfig(**trainers.settings(clock, options.batch_size, args.base_lr), assistant_only_loss=True),
        train_dataset=datasets.Dataset.from_list(rows).cast_column("image", datasets.Image()),
        processing_class=processor,
        peft_config=peft.LoraConfig(
            r=args.lora_rank, lora_alpha=2 * args.lora_rank, target_modules=r".*text_model\.layers\..*_proj"
        ),
        callbacks=trainers.ticking(clock, options.batch_size),
    ).train()


def main(options: Options) -> None:
    title = f"SmolVLM-256M with LoRA, {options.turns} turns, {options.image_size} px, batch {options.batch_size}"
    compare(title, options, {"samestep": ours, "TRL's SFTTrainer": sft_trainer}, {"samestep": "TRL's SFTTrainer"})


if __name__ == "__main__":
    run_script(main, Options)
