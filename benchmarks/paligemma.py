"""A small PaliGemma with the real vocabulary: samestep against transformers' Trainer and TRL's SFTTrainer."""

import json
import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks import trainers
from benchmarks.harness import BenchOptions, Clock, compare, train
from samestep.utils.script import run_script

VOCABULARY, IMAGE_TOKENS, ANSWER_TOKENS = 257_216, 256, 16
RATE = 1e-4


@dataclass
class Options(BenchOptions):
    """Full steps, from image files to the optimizer, with every parameter trained."""

    images: str | None = None
    """A folder of pictures. Default: made-up ones."""
    batch_size: int = 4
    """Examples in a step."""
    width: int = 512
    """The decoder's hidden size."""
    layers: int = 4
    """The decoder's depth."""
    steps: int = 1
    """Steps in a turn."""


def make_model(options: Options) -> tuple[Any, Any]:
    """The image tower is as deep as the decoder and, as in the real model, about half as wide."""

    def sizes(width: int) -> dict[str, int]:
        depth = {"num_hidden_layers": options.layers, "num_attention_heads": width // 64}
        return {"hidden_size": width, "intermediate_size": 4 * width, **depth}

    return random_paligemma(sizes(options.width // 2), sizes(options.width) | {"head_dim": 64})


def random_paligemma(vision: dict[str, int], text: dict[str, int]) -> tuple[Any, Any]:
    """The model of these sizes, and its processor, which knows the words w0 to w4999."""
    import torch
    import transformers as hf
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = ["<pad>", "<eos>", "<bos>", "<unk>", "\n", "caption", "en", *(f"w{number}" for number in range(5000))]
    core = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, "<unk>"))
    core.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Split(" ", "removed"), pre_tokenizers.Split("\n", "isolated")]
    )
    tokenizer = hf.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", eos_token="<eos>", bos_token="<bos>"
    )
    pictures = hf.SiglipImageProcessorPil(size={"height": 224, "width": 224}, image_seq_length=IMAGE_TOKENS)
    processor = hf.PaliGemmaProcessor(pictures, tokenizer)

    tower = {"model_type": "siglip_vision_model", "image_size": 224, "patch_size": 14, "vision_use_head": False}
    config = hf.PaliGemmaConfig(
        vision_config=tower | vision,
        text_config={"model_type": "gemma", "vocab_size": VOCABULARY, "num_key_value_heads": 1} | text,
        image_token_index=processor.image_token_id,
        projection_dim=text["hidden_size"],
        hidden_size=text["hidden_size"],
    )
    torch.manual_seed(0)
    return hf.PaliGemmaForConditionalGeneration(config), processor


def make_rows(options: Options, folder: Path) -> list[dict[str, str]]:
    """One batch, which every step reads from its files again. So both sides see the same steps in any order."""
    from samestep.readers.images.files import find_images
    from tests.cases.vlm_models import picture

    paths = find_images([options.images]) if options.images else []
    for number in range(len(paths), options.batch_size):
        paths.append(folder / f"{number}.jpg")
        picture(number, (320, 240)).save(paths[-1])
    draw = random.Random(0)
    return [
        {
            "image": str(path.absolute()),
            "prefix": "caption en",
            "suffix": " ".join(f"w{draw.randrange(5000)}" for _ in range(ANSWER_TOKENS - 1)),  # and EOS
        }
        for path in paths[: options.batch_size]
    ]


def ours(options: Options, clock: Clock) -> None:
    from samestep.engine import build_optimizer, start_run
    from samestep.readers.image_text.reader import load_splits
    from samestep.tasks.vlm.building import prepare_for_training
    from samestep.tasks.vlm.families.paligemma import PaliGemma
    from samestep.tasks.vlm.loaders import make_loaders
    from samestep.tasks.vlm.options import VlmOptions

    table = clock.folder / "examples.jsonl"
    table.write_text("".join(json.dumps(row) + "\n" for row in make_rows(options, clock.folder)))
    args = VlmOptions(
        train_data=(str(table),), val_fraction=0, batch_size=options.batch_size, base_lr=RATE, **clock.run_options()
    )
    accelerator, logger = start_run(args)
    model = prepare_for_training(PaliGemma(*make_model(options)), args)
    loader, _, _ = make_loaders(args, load_splits(args), model, accelerator, logger)
    train(clock, args, model, accelerator, build_optimizer(args, model), loader)


def collating(processor: Any) -> Any:
    """The processor makes the labels. TRL's own collator has no place for PaliGemma's prefix."""
    from samestep.readers.images.files import open_image

    return lambda rows: processor(
        images=[[open_image(Path(row["image"]), 224)] for row in rows],
        text=[f"<image>{row['prefix']}" for row in rows],
        suffix=[row["suffix"] for row in rows],
        padding="longest",
        return_tensors="pt",
    )


def trainer(options: Options, clock: Clock) -> None:
    import transformers as hf

    _run_peer(options, clock, hf.Trainer, hf.TrainingArguments)


def sft_trainer(options: Options, clock: Clock) -> None:
    _run_peer(options, clock, trainers.trl().SFTTrainer, trainers.trl().SFTConfig)


def _run_peer(options: Options, clock: Clock, kind: Any, arguments: Any) -> None:
    import datasets

    model, processor = make_model(options)
    kind(
        model,
        arguments(**trainers.settings(clock, options.batch_size, RATE), remove_unused_columns=False),
        data_collator=collating(processor),
        train_dataset=datasets.Dataset.from_list(make_rows(options, clock.folder)),
        processing_class=processor,
        callbacks=trainers.ticking(clock, options.batch_size),
    ).train()


def main(options: Options) -> None:
    title = (
        f"PaliGemma, width {options.width}, {options.layers} layers, {VOCABULARY:,} words, {IMAGE_TOKENS} image and "
        f"{ANSWER_TOKENS} answer tokens, batch {options.batch_size}"
    )
    sides = {"samestep": ours, "transformers' Trainer": trainer, "TRL's SFTTrainer": sft_trainer}
    compare(title, options, sides, dict.fromkeys(list(sides)[1:], "samestep"))


if __name__ == "__main__":
    run_script(main, Options)
