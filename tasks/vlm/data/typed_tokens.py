"""A special token that is typed in a text is text. Tokenizers would take it for the token itself.

It has to pass through the chat template, whose own special tokens are real. So it gets a mark inside, which keeps the
tokenizer from recognising it, and which a copy of the tokenizer drops as it normalises the text.
"""

import json
import re
from collections.abc import Collection, Sequence
from functools import cached_property
from typing import Any

from tokenizers import Tokenizer

_MARK = "\ufdd0"  # a noncharacter: Unicode sets it aside for a program's own use


class TypedTokens:
    def __init__(self, tokenizer: Any, names: Collection[str]) -> None:
        self.tokenizer, self.names = tokenizer, set(names)
        self._typed = re.compile("|".join(map(re.escape, sorted(names, key=len, reverse=True))))

    def marked(self, text: str) -> str:
        return self._typed.sub(lambda found: found[0][0] + _MARK + found[0][1:], text)

    def ids(self, texts: Sequence[str], add_special_tokens: bool = False) -> list[list[int]]:
        """Of texts in which the users' own words are `marked`."""
        found = list(self.tokenizer(list(texts), add_special_tokens=add_special_tokens, verbose=False)["input_ids"])
        for place, text in enumerate(texts):
            if _MARK in text:
                found[place] = self._unmarking.encode(text, add_special_tokens=add_special_tokens).ids
        return found

    @cached_property
    def _unmarking(self) -> Any:
        saved = json.loads(self.tokenizer.backend_tokenizer.to_str())
        unmark = {"type": "Replace", "pattern": {"String": _MARK}, "content": ""}
        saved["normalizer"] = {"type": "Sequence", "normalizers": [unmark, *filter(None, [saved["normalizer"]])]}
        saved["truncation"] = saved["padding"] = None
        for token in saved["added_tokens"]:
            token["normalized"] &= token["content"] not in self.names  # or it is looked for once the mark has gone
        if merges := saved["model"].get("merges"):
            saved["model"]["merges"] = [pair for pair in merges if "".join(pair) not in self.names]
        return Tokenizer.from_str(json.dumps(saved))
