"""Conversations about an image: transformers' and OpenAI's `messages`, ShareGPT's, and the Cauldron's `texts`."""

import json
import re
from collections.abc import Iterator
from typing import Any

from samestep.readers.paths import printable

Message = dict[str, Any]
_ROLES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "bot"), "assistant"),
    **dict.fromkeys(("system", "developer"), "system"),
}
_MARKER = re.compile(r"<image>|<\|image\|>")


def read_chat(turns: Any, system: str = "") -> tuple[list[Message], Any]:
    """Messages with exactly one image part, and the image if they name it themselves. Raises ValueError."""
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        raise ValueError("its messages are not a list of objects with a role and content")
    messages: list[Message] = []
    images = []
    for speaker, content in (pair for turn in turns for pair in _spoken(turn)):
        if (role := _ROLES.get(str(speaker).strip().lower())) is None:
            raise ValueError(f"a message has the role '{speaker}', which is not system, user or assistant")
        parts: list[Message] = []
        for is_image, value in _parts(content, marked=role == "user"):
            parts.append({"type": "image"} if is_image else {"type": "text", "text": value})
            images += [(role, value)] if is_image else []
        if role == "assistant" and not text_of(parts):
            raise ValueError("an answer is empty")
        if parts or role == "user":
            messages.append({"role": role, "content": parts})
    if system and messages[:1] and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": [{"type": "text", "text": system}]})
    roles = [message["role"] for message in messages]
    if len(images) > 1:
        raise ValueError(f"it has {len(images)} images, and an example takes one")
    if "user" not in roles or "assistant" not in roles[roles.index("user") :]:
        raise ValueError("its messages hold no user's turn followed by an answer")
    if images and images[0][0] != "user":
        raise ValueError("its image is not in a user's turn")
    if not images:
        messages[roles.index("user")]["content"].insert(0, {"type": "image"})
    return messages, images[0][1] if images else None


def pairs_as_turns(pairs: Any) -> list[Message]:
    """Alpaca's history. Raises ValueError."""
    if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise ValueError("its history is not a list of [instruction, answer] pairs")
    return [{"user": asked, "assistant": answer} for asked, answer in pairs]


def answers(messages: list[Message]) -> Iterator[tuple[str, str, str]]:
    """For each answer after the image: its text, the prompt before it, and the chat up to it as JSON."""
    prompt, image_seen = "", False
    for end, message in enumerate(messages, 1):
        if message["role"] == "user":
            prompt = text_of(message["content"])
            image_seen = image_seen or {"type": "image"} in message["content"]
        elif message["role"] == "assistant" and image_seen:
            yield text_of(message["content"]), prompt, json.dumps(messages[:end], ensure_ascii=False)


def text_of(parts: list[Message]) -> str:
    return "\n".join(part["text"] for part in parts if part["type"] == "text")


def _spoken(turn: Message) -> list[tuple[Any, Any]]:
    turn = {key.strip().lower(): value for key, value in turn.items()}
    if "user" in turn and "assistant" in turn:
        return [("user", turn["user"]), ("assistant", turn["assistant"])]
    return [(turn.get("role") or turn.get("from"), turn.get("content", turn.get("value")))]


def _parts(content: Any, marked: bool) -> Iterator[tuple[bool, Any]]:
    """(True, the image's cell or None) and (False, text)."""
    pieces = content if isinstance(content, list) else [content]
    has_image = any(isinstance(piece, dict) and str(piece.get("type")).endswith(("image", "_url")) for piece in pieces)
    for piece in pieces:
        if isinstance(piece, dict):
            kind = str(piece.get("type") or ("image" if piece.get("image") else "text" if "text" in piece else "JSON"))
            if kind in ("image", "image_url", "input_image"):
                named = next(filter(None, map(piece.get, ("image", "path", "url", "image_url"))), None)
                yield True, named.get("url", named) if isinstance(named, dict) else named
                continue
            if not kind.endswith("text"):
                raise ValueError(f"a message holds {kind}, and only text and an image are read")
            piece = piece.get("text")
        if isinstance(piece, dict | list):
            raise ValueError("a message's content is neither text nor a list of parts")
        text = "" if piece is None else printable(piece) if isinstance(piece, str) else json.dumps(piece)
        for position, words in enumerate(_MARKER.split(text) if marked else [text]):
            if position and not has_image:
                yield True, None
            if words.strip():
                yield False, words.strip()
