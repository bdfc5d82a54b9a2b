"""The report's models, of real size and with random weights, and its generated data."""

import io
import json
import random
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.chats_peer import TEMPLATE
from benchmarks.mesh import write_cylinders
from benchmarks.paligemma import random_paligemma
from samestep.utils.text.csv_output import csv_text
from tests.cases.clip import write_clip

PHOTOS, CHATS, QUESTIONS, MESHES = "photos/metadata.csv", "chats.jsonl", "questions.jsonl", "meshes"
PAIRS = "pairs.jsonl"
MODEL, IMAGE_MODEL, TEXT_MODEL = "model", "image_model", "text_model"
# Each of these is one token for open_clip's tokenizer too.
_WORDS = "a small brown dog runs on the beach near child with red ball in front of white house two people sit".split()  # noqa: SIM905
_NARROW = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 1, "num_hidden_layers": 1}


def sentence(draw: random.Random, mean_words: int) -> str:
    return " ".join(draw.choices(_WORDS, k=max(2, round(mean_words * draw.lognormvariate(-0.05, 0.3)))))


def _write_photos(folder: Path, count: int, size: tuple[int, int]) -> list[Path]:
    """A few JPEGs take turns. Bytes after each one's end, which decoders ignore, make every file distinct."""
    import numpy as np
    from PIL import Image

    noise, jpegs = np.random.default_rng(0), []
    for _ in range(32):
        coarse = noise.integers(256, size=(size[1] // 8, size[0] // 8, 3), dtype=np.uint8)
        Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC).save(file := io.BytesIO(), "JPEG")
        jpegs.append(file.getvalue())
    folder.mkdir(parents=True)
    paths = [folder / f"{number}.jpg" for number in range(count)]
    for number, path in enumerate(paths):
        path.write_bytes(jpegs[number % len(jpegs)] + str(number).encode())
    return paths


def _write_pairs(folder: Path, shrunken: bool) -> None:
    draw, photos = random.Random(0), _write_photos(folder / "photos", 64 if shrunken else 8192, (344, 256))
    (folder / PHOTOS).write_text(csv_text(["file_name", "text"], [(each.name, sentence(draw, 14)) for each in photos]))


def _write_lines(path: Path, rows: list[dict[str, Any]]) -> None:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def clip(folder: Path, shrunken: bool) -> None:
    sizes = {"hidden_act": "gelu"} | (_NARROW if shrunken else {})  # as in open_clip's ViT-B-16
    write_clip(folder / MODEL, _WORDS, {"patch_size": 16, **sizes}, sizes)
    _write_pairs(folder, shrunken)


def resnet(folder: Path, shrunken: bool) -> None:
    import transformers as hf

    from samestep.tasks.common.pretrained import save_model
    from samestep.tasks.common.towers.text import save_tokenizer, word_tokenizer

    image = {"depths": [1] * 4, "hidden_sizes": [64, 128, 256, 512], "layer_type": "basic"} if shrunken else {}
    text = {"dim": 64, "hidden_dim": 128, "n_heads": 1, "n_layers": 1} if shrunken else {}
    save_model(hf.ResNetModel(hf.ResNetConfig(**image)), folder / IMAGE_MODEL)
    save_model(hf.DistilBertModel(hf.DistilBertConfig(**text)), folder / TEXT_MODEL)
    save_tokenizer(word_tokenizer(_WORDS), folder / TEXT_MODEL)
    _write_pairs(folder, shrunken)


def smolvlm(folder: Path, shrunken: bool) -> None:
    """SmolVLM-256M's sizes, at which a photo is 13 tiles. The tokenizer has one token a byte."""
    import transformers as hf

    from tests.cases.vlm_models import save_random, tokenizer

    tile, words = 128 if shrunken else 512, tokenizer()
    marks = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    words.add_tokens(["<|im_start|>", "<global-img>", *marks], special_tokens=True)
    sizes = {"size": {"longest_edge": (2 if shrunken else 4) * tile}, "max_image_size": {"longest_edge": tile}}
    pictures = hf.Idefics3ImageProcessorPil(**sizes)
    processor = hf.Idefics3Processor(pictures, words, image_seq_len=(tile // 64) ** 2, chat_template=TEMPLATE)
    vision = {"hidden_size": 768, "intermediate_size": 3072, "num_attention_heads": 12, "num_hidden_layers": 12}
    text = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_hidden_layers": 30}
    decoder = {"model_type": "llama", "vocab_size": 49280, "pad_token_id": 0, "max_position_embeddings": 8192}
    config = hf.Idefics3Config(
        vision_config={"image_size": tile, "patch_size": 16} | (_NARROW if shrunken else vision),
        text_config=decoder | (_NARROW if shrunken else text | {"num_key_value_heads": 3}),
        image_token_id=words.convert_tokens_to_ids("<image>"),
        scale_factor=4,
        pad_token_id=0,
    )
    save_random(folder / MODEL, hf.Idefics3ForConditionalGeneration, config, processor)

    draw, rows = random.Random(0), []
    for photo in _write_photos(folder / "photos", 16 if shrunken else 1024, (640, 480)):
        turns = [{"role": "user", "content": sentence(draw, 4)}, {"role": "assistant", "content": sentence(draw, 12)}]
        rows.append({"image": str(photo), "messages": turns})
    _write_lines(folder / CHATS, rows)
    pairs = []
    for row in rows[: None if shrunken else 256]:
        asked, answer = row["messages"]
        answers = {"chosen": [answer], "rejected": [{"role": "assistant", "content": sentence(draw, 12)}]}
        pairs.append({"image": row["image"], "prompt": [asked], **answers})
    _write_lines(folder / PAIRS, pairs)


def paligemma(folder: Path, shrunken: bool) -> None:
    """PaliGemma 3B's sizes, in bf16. A GPU draws that many weights much sooner than a CPU."""
    import torch

    from samestep.tasks.common.pretrained import save_model

    vision = {"hidden_size": 1152, "intermediate_size": 4304, "num_attention_heads": 16, "num_hidden_layers": 27}
    text = {"hidden_size": 2048, "intermediate_size": 16384, "num_attention_heads": 8, "num_hidden_layers": 18}
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model, processor = random_paligemma(*((_NARROW, _NARROW) if shrunken else (vision, text)))
    save_model(model.bfloat16().cpu(), folder / MODEL)
    processor.save_pretrained(folder / MODEL)

    draw, rows = random.Random(0), []
    for photo in _write_photos(folder / "photos", 16 if shrunken else 2048, (344, 256)):
        answer = " ".join(f"w{draw.randrange(5000)}" for _ in sentence(draw, 14).split())
        rows.append({"image": str(photo), "prefix": "caption en", "suffix": answer})
    _write_lines(folder / QUESTIONS, rows)


def mesh(folder: Path, shrunken: bool) -> None:
    folder.mkdir(parents=True)
    write_cylinders(folder / MESHES, *((16, 32) if shrunken else (1024, 800)))


WRITERS: dict[str, Callable[[Path, bool], None]] = {
    each.__name__: each for each in (clip, resnet, smolvlm, paligemma, mesh)
}

if __name__ == "__main__":  # in a process of its own, which can fail or be ended, and frees the GPU
    WRITERS[sys.argv[1]](Path(sys.argv[2]), sys.argv[3] == "shrunken")
