"""Any transformers text model as a function from texts to features, with little spent on padding."""

import inspect
import json
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors
from torch import Tensor, nn

from samestep.engine import is_sharded
from samestep.tasks.common.image_tower import TINY
from samestep.tasks.common.lora import merged_weights
from samestep.tasks.common.padding import APART, length_groups, pack
from samestep.tasks.common.pretrained import (
    blank_pooler,
    load_model,
    load_pretrained,
    model_digest,
    quiet_transformers,
    save_model,
)
from samestep.utils.errors import UserError

TextPooling = Literal["own", "mean", "cls"]
# These take a ready 4D mask, which lets texts share a row, and spares the wait while transformers looks at a 2D one.
_BERT_LIKE = ("bert", "distilbert", "roberta", "xlm-roberta")
# What one more forward pass costs, and one more attention call in each layer, counted in tokens. It is little on a CPU,
# and much where kernel launches dominate.
_COSTS = {"cpu": (48, 4), "other": (2048, 256)}


@dataclass
class Tokenizing:
    """Kept apart from the tower, so that loader workers hold no weights."""

    tokenizer: Any
    max_length: int
    fixed_length: bool = False  # SigLIP reads its last position, padding included
    packs: bool = False

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        padding = "max_length" if self.fixed_length else False
        rows = self.tokenizer(list(texts), truncation=True, max_length=self.max_length, padding=padding)["input_ids"]
        return [row or [self.tokenizer.unk_token_id or 0] for row in rows]

    def count_cut(self, texts: Sequence[str]) -> int:
        if not texts:
            return 0
        rows = self.tokenizer(list(texts), truncation=True, max_length=self.max_length + 1)["input_ids"]
        return sum(len(row) > self.max_length for row in rows)

    def __call__(self, texts: Sequence[str]) -> dict[str, Any]:
        """Token ids sorted by length, and where each text went."""
        rows = self.encode(texts)
        order = sorted(range(len(rows)), key=lambda index: -len(rows[index]))
        lengths = [len(rows[index]) for index in order]
        pad = self.tokenizer.pad_token_id or 0
        ids = torch.tensor([rows[index] + [pad] * (lengths[0] - len(rows[index])) for index in order])
        mask = torch.arange(lengths[0]) < torch.tensor(lengths)[:, None]
        tokens = {"ids": ids, "mask": mask, "lengths": lengths, "places": torch.tensor(order).argsort()}
        return tokens | {"packed": pack(ids, mask, lengths, pad)} if self.packs else tokens


class TextTower(nn.Module):
    def __init__(self, model: Any, tokenizer: Any, max_length: int | None = None, pooling: TextPooling = "own") -> None:
        super().__init__()
        self.model, self.pooling = model, pooling
        config = model.config
        self.width: int = getattr(config, "projection_size", None) or config.hidden_size
        self._kind: str = config.model_type
        self._pools_itself = pooling == "own" and self._kind.startswith(("clip", "siglip"))
        if isinstance(getattr(model, "pooler", None), nn.Module):
            model.pooler.requires_grad_(False)
        positions = getattr(config, "max_position_embeddings", 512) - (
            2 if "roberta" in self._kind or self._kind == "mpnet" else 0
        )
        limit = min(positions, tokenizer.model_max_length)
        fixed = self._kind.startswith("siglip")
        packs = self._kind in _BERT_LIKE and not getattr(config, "is_decoder", False)
        if packs:
            config._attn_implementation = APART
        self.tokenizing = Tokenizing(tokenizer, limit if fixed else min(limit, max_length or limit), fixed, packs)

    def forward(self, tokens: dict[str, Any]) -> Tensor:
        """From what `tokenizing` gives, to [texts, width] in the texts' order."""
        ids, mask, lengths = tokens["ids"], tokens["mask"], tokens["lengths"]
        pass_cost, text_cost = _COSTS.get(ids.device.type, _COSTS["other"])
        if "packed" not in tokens:
            groups = [(0, len(lengths))] if is_sharded(self) else length_groups(lengths, pass_cost)
            parts = [(np.s_[start:end, : lengths[start]], lengths[start] > lengths[end - 1]) for start, end in groups]
            return torch.cat([self._run(ids[part], mask[part], padded) for part, padded in parts])[tokens["places"]]
        compiled = self.model._compiled_call_impl is not None  # a loop over the texts would be compiled anew each time
        if compiled or tokens["packed"]["ids"].numel() <= sum(lengths) + text_cost * len(lengths):
            hidden = self._run_packed(**tokens["packed"])
        else:
            hidden = self._run_end_to_end(ids, lengths)
        return self._pool(hidden, mask)[tokens["places"]]

    def _run_packed(self, ids: Tensor, positions: Tensor, owners: Tensor, slots: Tensor) -> Tensor:
        """[texts, longest, width]. A token attends only to those of its own text."""
        mask = owners[:, None, :, None] == owners[:, None, None, :]
        return nn.functional.embedding(slots, self._hidden(ids, positions, attention_mask=mask).flatten(0, 1))

    def _run_end_to_end(self, ids: Tensor, lengths: list[int]) -> Tensor:
        """The same from one row with no padding at all, which suits long texts."""
        row = torch.cat([text[:length] for text, length in zip(ids, lengths, strict=True)])
        positions = torch.cat([torch.arange(length, device=ids.device) for length in lengths])
        hidden = self._hidden(row[None], positions[None], text_lengths=lengths)[0]
        return nn.utils.rnn.pad_sequence(list(hidden.split(lengths)), batch_first=True)

    def _hidden(self, ids: Tensor, positions: Tensor, **apart: Any) -> Tensor:
        first = self.model.config.pad_token_id + 1 if "roberta" in self._kind else 0
        hidden: Tensor = self.model(input_ids=ids, position_ids=positions + first, **apart).last_hidden_state
        return hidden

    def _run(self, ids: Tensor, mask: Tensor, padded: bool) -> Tensor:
        # CLIP's attention is causal, so padding on the right is never seen.
        masked = padded and not self._kind.startswith("clip")
        outputs = self.model(input_ids=ids, attention_mask=mask.long() if masked else None)
        pooled: Tensor = outputs.pooler_output if self._pools_itself else self._pool(outputs.last_hidden_state, mask)
        return pooled

    def _pool(self, hidden: Tensor, mask: Tensor) -> Tensor:
        return hidden[:, 0] if self.pooling == "cls" else (hidden * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)

    def train(self, mode: bool = True) -> "TextTower":
        """A frozen tower has no dropout."""
        return super().train(mode and any(each.requires_grad for each in self.parameters()))

    def cache_key(self) -> str:
        tokenizer = self.tokenizing.tokenizer
        vocabulary = sorted(tokenizer.get_vocab().items())
        behaviour = self.tokenizing.encode(["A probe: Café, 12 ÉTÉ 中文!"])
        return f"{model_digest(self.model)} {vocabulary} {behaviour} {self.tokenizing.max_length} {self.pooling}"

    def save(self, folder: Path) -> None:
        """A folder that AutoModel and AutoTokenizer read too."""
        save_model(self.model, folder, merged_weights(self.model))
        save_tokenizer(self.tokenizing.tokenizer, folder)
        settings = {"max_length": self.tokenizing.max_length, "pooling": self.pooling}
        (folder / "tower.json").write_text(json.dumps(settings, indent=1))

    @classmethod
    def load(cls, folder: Path) -> "TextTower":
        model = load_model(transformers.AutoModel, folder, strict=True)
        return cls(model, load_tokenizer(folder), **json.loads((folder / "tower.json").read_bytes()))


def load_tokenizer(name: str | Path) -> Any:
    tokenizer = load_pretrained(transformers.AutoTokenizer, name)
    # Where the files are missing, transformers makes a tokenizer of special tokens alone.
    if len(tokenizer) <= len(tokenizer.all_special_tokens):
        raise UserError(f"{name} has no tokenizer files. Save the tokenizer beside the model.")
    return tokenizer


def save_tokenizer(tokenizer: Any, folder: Path) -> None:
    if backend := getattr(tokenizer, "backend_tokenizer", None):  # or the last call's settings would be saved
        backend.no_truncation()
        backend.no_padding()
    with quiet_transformers():
        tokenizer.save_pretrained(folder)


def build_text_tower(
    name: str, max_length: int | None = None, pooling: TextPooling = "own", texts: Iterable[str] = ()
) -> TextTower:
    """From a Hub name, a folder, or "tiny", which takes its vocabulary from `texts`."""
    if name == TINY:
        tokenizer = word_tokenizer(texts)
        config = transformers.BertConfig(
            vocab_size=len(tokenizer),
            hidden_size=96,
            num_hidden_layers=1,
            num_attention_heads=4,
            intermediate_size=192,
            hidden_dropout_prob=0.0,
            attention_probs_dropout_prob=0.0,
        )
        return TextTower(blank_pooler(transformers.BertModel(config)), tokenizer, max_length, pooling)
    model = load_model(transformers.AutoModel, name)
    if hasattr(model, "vision_model") and hasattr(model, "text_model"):
        model = model.text_model
    if "input_ids" not in inspect.signature(model.forward).parameters or model.config.is_encoder_decoder:
        raise UserError(f"--text_model {name} is a {type(model).__name__}. Name a text encoder, such as BERT.")
    return TextTower(model, load_tokenizer(name), max_length, pooling)


def word_tokenizer(texts: Iterable[str], max_words: int = 8000) -> Any:
    """The commonest words, and letters for the rest. The library's trainers break ties differently on each run."""
    normalizer, splitter = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
    counts = Counter(word for text in texts for word, _ in splitter.pre_tokenize_str(normalizer.normalize_str(text)))
    letters = sorted({letter for word in counts for letter in word} | set("abcdefghijklmnopqrstuvwxyz0123456789"))
    words = sorted(counts, key=lambda word: (-counts[word], word))[:max_words]
    special = {"pad_token": "[PAD]", "unk_token": "[UNK]", "cls_token": "[CLS]", "sep_token": "[SEP]"}
    entries = dict.fromkeys([*special.values(), *letters, *(f"##{letter}" for letter in letters), *words])
    backend = Tokenizer(models.WordPiece({entry: index for index, entry in enumerate(entries)}, unk_token="[UNK]"))
    backend.normalizer, backend.pre_tokenizer = normalizer, splitter
    backend.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, model_max_length=512, **special)
