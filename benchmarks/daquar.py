"""Chats and preference pairs made of DAQUAR's questions."""

import csv
import json
import random
from collections import defaultdict
from pathlib import Path

TURNS = 5


def questions_by_image(folder: Path) -> dict[str, list[tuple[str, str]]]:
    found = defaultdict(list)
    with (folder / "metadata.csv").open(newline="") as file:
        for row in csv.DictReader(file):
            found[str((folder / row["file_name"]).absolute())].append((row["question"], row["answer"]))
    return found


def chats_of(data: Path, length: int, count: int) -> str:
    """JSON Lines: for each of the first photos with enough questions, one chat of `length` of them."""
    lines = []
    for image, pairs in questions_by_image(data / "train").items():
        if len(pairs) >= length:
            turns = [zip(("user", "assistant"), pair, strict=True) for pair in pairs[:length]]
            messages = [{"role": role, "content": text} for turn in turns for role, text in turn]
            lines.append(json.dumps({"image": image, "messages": messages}) + "\n")
    return "".join(lines[:count])


def pairs_of(folder: Path) -> list[dict[str, str]]:
    """Each question with its true answer, and with the answer to another that begins with the same two words."""
    rows = [(image, *pair) for image, pairs in questions_by_image(folder).items() for pair in pairs]
    alike = defaultdict(list)
    for _, question, answer in rows:
        alike[tuple(question.split()[:2])].append(answer)
    draw, pairs = random.Random(0), []
    for image, question, answer in rows:
        if others := [each for each in alike[tuple(question.split()[:2])] if each != answer]:
            pairs.append({"image": image, "prompt": question, "chosen": answer, "rejected": draw.choice(others)})
    return pairs
