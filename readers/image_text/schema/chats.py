"""Conversations: transformers' and OpenAI's `messages`, TRL's prompt and completion, ShareGPT's, and the Cauldron's.

A message is a role and a list of parts, as transformers takes it. An answer with `"weight": 0` is not learned.
`tools.py` and `preferences.py` say what else a message may hold.
Each function raises ValueError with the reason for skipped.csv.
"""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from samestep.readers.image_text.schema.markers import MARKER, PLAIN_MARKER, split_at_images
from samestep.readers.image_text.schema.tools import (
    CALLERS,
    CALLS,
    TOOLS,
    Reading,
    openai_turns,
    read_tools,
    take_extras,
)
from samestep.readers.io.paths import printable

Message = dict[str, Any]
IMAGE = {"type": "image"}
REJECTED, LABEL = "rejected", "label"  # keys of the last answer in preference data
_OUTER_MARKER = re.compile(rf"\A\s*(?:{PLAIN_MARKER.pattern})|(?:{PLAIN_MARKER.pattern})\s*\Z")
_WRITTEN_TURNS = re.compile(r'\s*\[?\s*\{\s*"(role|content|from)"')
_ROLES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "bot"), "assistant"),
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("tool", "function", "observation", "tool_response", "function_response", "ipython"), "tool"),
}
_WEIGHT_KEYS = ("weight", "loss", "train", "training", "loss_weight", "loss_scale", "loss_mask")  # as trainers call it
_MESSAGE_KEYS = {"role", "from", "content", "value", "user", "assistant", *_WEIGHT_KEYS}
_IMAGE_KINDS, _IMAGE_KEYS = (
    ("image", "image_url", "input_image"),
    ("image", "path", "url", "image_url", "image_path", "value", "content"),
)
_TEXT_KINDS = ("text", "input_text", "output_text")
_TEXT_KEYS = ("text", "value", "content")
_OTHER_KINDS = ("tool_use", "tool_call", "tool_result", "thinking", "refusal", "video", "audio", "input_audio", "file")


@dataclass
class Chat:
    messages: list[Message] = field(default_factory=list)
    # For each image part: the cell that it names, its index among the row's images, or None for the row's next.
    images: list[Any] = field(default_factory=list)
    unread: set[str] = field(default_factory=set)  # what the row held besides
    marker: re.Pattern[str] = MARKER

    @property
    def opening(self) -> Message:
        return next(message for message in self.messages if message["role"] == "user")

    def place(self, cells: Sequence[Any]) -> list[Any]:
        """The cell of each image part, given the row's images. With no part for them, they open the user's turn."""
        if not self.images:
            self.opening["content"][:0] = [dict(IMAGE) for _ in cells]
            self.images = [None] * len(cells)
        if all(isinstance(each, int) for each in self.images):
            for first_index in (0, 1):
                if set(self.images) == set(range(first_index, first_index + len(cells))):
                    return [cells[index - first_index] for index in self.images]
        if len(cells) == len(self.images):
            return list(cells)
        is_open = [each is None or isinstance(each, int) for each in self.images]
        if sum(is_open) != len(cells):
            raise ValueError(f"its text has places for {sum(is_open)} images, and it names {len(cells)}")
        remaining = iter(cells)
        return [next(remaining) if unnamed else each for each, unnamed in zip(self.images, is_open, strict=True)]


def read_chat(
    turns: Any, system: str = "", marker: re.Pattern[str] = MARKER, tools: Any = None, reading: Reading | None = None
) -> Chat:
    """It has a user's turn, and need not have an answer."""
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        raise ValueError("its messages are not a list of objects with a role and content")
    chat, reading = Chat(marker=marker), reading or Reading()
    filled = [{key.strip().lower(): value for key, value in turn.items() if value not in (None, [])} for turn in turns]
    for turn in openai_turns(filled):
        for speaker, content in _spoken(turn):
            if (role := _ROLES.get(str(speaker).strip().lower())) is None:
                raise ValueError(f"a message has the role '{speaker}', which is not system, user, assistant or tool")
            extras = take_extras(turn, role, reading)
            message: Message = {"role": role, "content": _content(role, content, chat), **extras}
            if role == "assistant" and not (message["content"] or CALLS in message):
                raise ValueError("an answer is empty")
            if role == "assistant" and not _has_weight(turn):
                message["weight"] = 0
            if message["content"] or role != "system":
                chat.messages.append(message)
        chat.unread |= {f"the key '{key[:40]}'" for key in turn.keys() - _MESSAGE_KEYS}
    if not any(message["role"] == "user" for message in chat.messages):
        raise ValueError("its messages hold no user's turn")
    if offered := read_tools(tools, reading.drops_nulls):
        chat.opening[TOOLS] = offered
    if system and chat.messages[0]["role"] != "system":
        chat.messages.insert(0, text_message("system", system))
    elif system and system != system_of(chat.messages):
        chat.unread.add("the system column, where a chat has its own")
    return chat


def turns_in(cell: Any) -> list[Message]:
    """The messages of a prompt or a completion that is one or a list of them. Of a text, none."""
    if isinstance(cell, str) and _WRITTEN_TURNS.match(cell) and re.search('"(role|from)"', cell):
        try:
            cell = json.loads(cell)
        except (ValueError, RecursionError):
            raise ValueError("its chat is not valid JSON") from None
    turns = cell if isinstance(cell, list) else [cell]
    return turns if all(map(_is_turn, turns)) else []


def _is_turn(turn: Any) -> bool:
    if not isinstance(turn, dict):
        return False
    if "role" in turn:
        return "content" in turn or CALLS in turn
    return "value" in turn and str(turn.get("from")).strip().lower() in (*_ROLES, *CALLERS)


def pairs_as_turns(pairs: Any) -> list[Message]:
    """Alpaca's history."""
    if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise ValueError("its history is not a list of [instruction, answer] pairs")
    return [{"user": asked, "assistant": answer} for asked, answer in pairs]


def with_last_answer(turns: Any, answer: str) -> Any:
    """Turns as a table has them, ending in this answer. It takes the place of one that they end in."""
    if not isinstance(turns, list) or not turns or not isinstance(turns[-1], dict):
        return turns
    last = _spoken({key.strip().lower(): value for key, value in turns[-1].items() if value is not None})
    if len(last) == 2:
        return [*turns[:-1], {"user": last[0][1], "assistant": answer}]
    speaker = str(last[0][0]).strip().lower()
    is_answer = _ROLES.get(speaker) == "assistant" or speaker in CALLERS
    return [*(turns[:-1] if is_answer else turns), {"role": "assistant", "content": answer}]


def as_context(messages: Sequence[Message]) -> list[Message]:
    """The same, with no answer to learn."""
    return [message | {"weight": 0} if message["role"] == "assistant" else message for message in messages]


def answer_places(messages: Sequence[Message]) -> list[int]:
    """Of the answers to learn. A greeting before the user has spoken is none."""
    first = next(place for place, message in enumerate(messages) if message["role"] == "user")
    later = enumerate(messages[first:], first)
    return [place for place, message in later if message["role"] == "assistant" and message.get("weight", 1)]


def last_exchange(messages: Sequence[Message]) -> tuple[str, str]:
    """The last message's text, and that of the user's turn before it."""
    asked = next(message for message in reversed(messages) if message["role"] == "user")
    return said_in(messages[-1]), text_of(asked["content"]).strip()


def said_in(answer: Message) -> str:
    """For people: its text, and then its tool calls."""
    calls = [json_text(call["function"]) for call in answer.get(CALLS, ())]
    return "\n".join(filter(None, [text_of(answer["content"]), *calls]))


def count_images(messages: Sequence[Message]) -> int:
    return sum(message["content"].count(IMAGE) for message in messages)


def system_of(messages: Sequence[Message]) -> str:
    return text_of(messages[0]["content"]) if messages[0]["role"] == "system" else ""


def text_message(role: str, text: str, images: int = 0) -> Message:
    words = [{"type": "text", "text": text}] if text else []
    return {"role": role, "content": [*(dict(IMAGE) for _ in range(images)), *words]}


def text_of(parts: list[Message]) -> str:
    return "\n".join(part["text"] for part in parts if part["type"] == "text")


def json_text(value: Any) -> str:
    """An answer that the data holds as an object."""
    return printable(json.dumps(value, ensure_ascii=False, default=str))


def _spoken(turn: Message) -> list[tuple[Any, Any]]:
    if turn.keys() & {"user", "assistant"} and not turn.keys() & {"role", "from"}:
        return [("user", turn.get("user")), ("assistant", turn.get("assistant"))]
    return [(turn.get("role") or turn.get("from"), turn.get("content", turn.get("value")))]


def _has_weight(turn: Message) -> bool:
    key = next((key for key in _WEIGHT_KEYS if key in turn), "weight")
    if (weight := turn.get(key, 1)) not in (0, 1):
        raise ValueError(f"a message has the {key} {str(weight)[:40]}, and only 0 and 1 are read")
    return bool(weight)


def _content(role: str, content: Any, chat: Chat) -> list[Message]:
    pieces = content if isinstance(content, list) else [content]
    objects = [piece for piece in pieces if isinstance(piece, dict)]
    has_parts = any(map(_kind, objects))
    is_result = role == "tool" and (isinstance(content, dict) or (isinstance(content, list) and not has_parts))
    if is_result or (role == "assistant" and objects and not has_parts):
        pieces = [json_text(content)]
    parts: list[Message] = []
    for is_image, value in _parts(pieces, chat.marker if role == "user" else None, chat.unread):
        if is_image and role != "user":
            raise ValueError("an image is not in a user's turn")
        if is_image:
            chat.images.append(value)
            parts.append(dict(IMAGE))
        else:
            parts.append({"type": "text", "text": value.replace("\0", "").replace("\r\n", "\n")})
    texts = [part for part in parts if part["type"] == "text"]
    # The spaces around an image stay, but for those after a marker that opens the text: LLaVA puts a newline there.
    if texts and (parts[0] is texts[0] or isinstance(content, str)):
        texts[0]["text"] = texts[0]["text"].lstrip()
    if texts and parts[-1] is texts[-1]:
        texts[-1]["text"] = texts[-1]["text"].rstrip()
    return parts


def _kind(piece: Message) -> str | None:
    """None for an object that is no part of a message."""
    if kind := piece.get("type"):
        return kind if kind in (*_TEXT_KINDS, *_IMAGE_KINDS, *_OTHER_KINDS) else None
    filled = {key for key, value in piece.items() if value is not None} - {"index"}
    return filled.pop() if filled in ({"image"}, {"text"}) else None


def _parts(pieces: list[Any], marker: re.Pattern[str] | None, unread: set[str]) -> Iterator[tuple[bool, Any]]:
    """(True, what `Chat.images` holds) and (False, text)."""
    image_parts = sum(isinstance(piece, dict) and _kind(piece) in _IMAGE_KINDS for piece in pieces)
    for piece in pieces:
        if isinstance(piece, dict):
            kind = _kind(piece)
            if kind not in (*_TEXT_KINDS, *_IMAGE_KINDS):
                raise ValueError(f"a message holds {piece.get('type') or 'JSON'}, and only text and images are read")
            read = ("type", "index", *(_IMAGE_KEYS if kind in _IMAGE_KINDS else _TEXT_KEYS))
            unread |= {f"the key '{key[:40]}'" for key, value in piece.items() if key not in read and value}
            if kind in _IMAGE_KINDS:
                named = next(filter(None, map(piece.get, _IMAGE_KEYS)), piece.get("index"))
                yield True, named.get("url", named) if isinstance(named, dict) else named
                continue
            piece = next((piece[key] for key in _TEXT_KEYS if piece.get(key) is not None), None)
        if isinstance(piece, dict | list):
            raise ValueError("a message's content is neither text nor a list of parts")
        text = "" if piece is None else printable(piece) if isinstance(piece, str) else json_text(piece)
        # Converted data often marks each image part in the text too. Any other marker within a sentence is a word.
        is_repeat = marker and image_parts > 1 and len(marker.findall(text)) == image_parts
        own_marker = _OUTER_MARKER if marker and image_parts and not is_repeat else marker
        for is_image, value in split_at_images(text, own_marker) if own_marker else [(False, text)]:
            is_kept = not image_parts if is_image else str(value).strip()
            if is_kept:
                yield is_image, value
