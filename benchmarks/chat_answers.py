"""Tune SmolVLM on chats with no, one and two images, and compare `samestep caption` with plain transformers."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from benchmarks import RECIPES
from benchmarks.daquar import questions_by_image
from samestep.utils.script import run_script

SYSTEM = "Reply with a JSON object that has the key answer."


@dataclass
class Options:
    """The test's chats have no system prompt, so both sides must take it from the saved model."""

    data: Path = Path("data/daquar")
    """A folder whose train/metadata.csv and test/metadata.csv have file_name, question and answer."""
    out: Path = Path("runs/chat_answers")
    chats: int = 24
    """To train on."""
    questions: int = 12


def make_chats(folder: Path) -> Iterator[dict[str, Any]]:
    """Two turns each. Without an image the answers are given in the question, and a second image comes in turn two."""
    photos = ((image, pairs) for image, pairs in questions_by_image(folder).items() if len(pairs) >= 2)
    for number, ((first, pairs), (second, others)) in enumerate(zip(photos, photos, strict=False)):
        images = [first, second][: number % 3]
        messages: list[dict[str, Any]] = []
        for turn, (question, answer) in enumerate([pairs[0], others[0] if len(images) == 2 else pairs[1]]):
            text = question if images else f"I can only see the {answer}. So {question}"
            parts = [{"type": "image"}] * (turn < len(images)) + [{"type": "text", "text": text}]
            reply = [{"type": "text", "text": json.dumps({"answer": answer})}]
            messages += [{"role": "user", "content": parts}, {"role": "assistant", "content": reply}]
        yield {"images": images, "messages": messages}


def write(path: Path, rows: list[dict[str, Any]]) -> str:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def in_transformers(folder: Path, rows: list[dict[str, Any]]) -> Iterator[str]:
    from PIL import Image
    from transformers import AutoModelForImageTextToText, AutoProcessor

    model, processor = AutoModelForImageTextToText.from_pretrained(folder), AutoProcessor.from_pretrained(folder)
    for row in rows:
        text = processor.apply_chat_template(row["messages"], add_generation_prompt=True)
        inputs = processor(text=text, images=[Image.open(each) for each in row["images"]] or None, return_tensors="pt")
        ids = model.generate(**inputs, max_new_tokens=16)[0, inputs["input_ids"].shape[1] :]
        yield processor.decode(ids, skip_special_tokens=True).strip()


def main(options: Options) -> None:
    from samestep.cli import main as samestep

    out = options.out
    out.mkdir(parents=True, exist_ok=True)
    chats = [chat | {"system": SYSTEM} for chat in islice(make_chats(options.data / "train"), options.chats)]
    recipe = ["--config", str(RECIPES / "vlm_smolvlm_lora.yaml"), "--max_epoch", "2", "--base_lr", "1e-3"]
    data = ["--train_data", write(out / "chats.jsonl", chats), "--val_fraction", "0"]
    samestep(["train", "vlm", *recipe, *data, "--checkpoint_dir", str(out / "run")])

    # A chat that shows one image is asked its first question, so that no earlier answer gives the format away.
    rows = list(islice(make_chats(options.data / "test"), options.questions))
    rows = [row | {"messages": row["messages"][: 3 if len(row["images"]) == 2 else 1]} for row in rows]
    table, answered = write(out / "questions.jsonl", rows), out / "answers.jsonl"
    samestep(["caption", str(out / "run"), table, "--out", str(answered), "--max_new_tokens", "16"])
    ours = [json.loads(line)["answer"] for line in answered.read_text().splitlines()]
    theirs = list(in_transformers(out / "run/model", rows))
    for row, own, other in zip(rows, ours, theirs, strict=True):
        print(f"{len(row['images'])} images: {own}" + ("" if own == other else f"    transformers: {other}"))
    print(f"{sum(map(str.__eq__, ours, theirs))} of {len(rows)} answers are equal.")


if __name__ == "__main__":
    run_script(main, Options)
