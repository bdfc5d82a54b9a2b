"""Any transformers text model as a function from texts to features, with little spent on padding."""

import inspect
import json
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from operator import itemgetter
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors
from torch import Tensor, nn

from samestep.engine import dropout_keys, is_sharded
from samestep.engine.toolkit import content_keys, internals
from samestep.tasks.common.adapters.lora import weights_to_export
from samestep.tasks.common.attention import PACKED_ENCODER, packs_in_one_call, sequence_bounds
from samestep.tasks.common.pretrained import (
    blank_pooler,
    load_model,
    load_pretrained,
    model_digest,
    quiet_transformers,
    save_model,
)
from samestep.tasks.common.remembering import Remembered
from samestep.tasks.common.speedups import speed_up_layers
from samestep.tasks.common.towers.frozen_blocks import frozen_output, skipping_frozen, stop_frozen_dropout
from samestep.tasks.common.towers.image import TINY
from samestep.tasks.common.towers.padding import length_groups, pack, row_width
from samestep.utils.errors import UserError

TextPooling = Literal["own", "mean", "cls"]
# These take a ready 4D mask, which lets texts share a row, and spares the host synchronisation that a 2D one costs.
_BERT_LIKE = ("bert", "distilbert", "roberta", "xlm-roberta")
# What one more forward pass costs, and one more attention call in each layer, counted in tokens. It is little on a CPU,
# and much where kernel launches dominate.
_COSTS = {"cpu": (48, 4), "other": (32768, 256)}
_REMEMBERED_BYTES = 32 << 20
_SPECIAL = {"pad_token": "[PAD]", "unk_token": "[UNK]", "cls_token": "[CLS]", "sep_token": "[SEP]"}


@dataclass
class Tokenizing:
    """Kept apart from the tower, so that loader workers hold no weights."""

    tokenizer: Any
    max_length: int
    fixed_length: bool = False  # SigLIP reads its last position, padding included
    packs: bool = False

    def __post_init__(self) -> None:
        self._rows = Remembered[list[int]](_REMEMBERED_BYTES, _bytes_of)

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        padding = "max_length" if self.fixed_length else False
        rows = self.tokenizer(list(texts), truncation=True, max_length=self.max_length, padding=padding)["input_ids"]
        return [row or [self.tokenizer.unk_token_id or 0] for row in rows]

    def count_cut(self, texts: Sequence[str]) -> int:
        if not texts:
            return 0
        rows = self.tokenizer(list(texts), truncation=True, max_length=self.max_length + 1)["input_ids"]
        return sum(len(row) > self.max_length for row in rows)

    def __call__(self, texts: Sequence[str], states: Sequence[np.ndarray] = (), depth: int = 0) -> dict[str, Any]:
        """Token ids sorted by length, and where each text went. `states` are what the first `depth` blocks gave."""
        rows = self._rows.get_all(texts, self.encode)
        order = sorted(range(len(rows)), key=lambda index: -len(rows[index]))
        lengths = [len(rows[index]) for index in order]
        pad = getattr(self.tokenizer, "pad_token_id", None) or 0
        ids = torch.tensor([rows[index] + [pad] * (lengths[0] - len(rows[index])) for index in order])
        mask = torch.arange(lengths[0]) < torch.tensor(lengths)[:, None]
        tokens = {"ids": ids, "mask": mask, "lengths": lengths, "places": torch.tensor(order).argsort()}
        tokens["keys"] = content_keys(np.array(rows[index]) for index in order)
        if depth:
            ordered = [torch.tensor(states[index]).float() for index in order]
            tokens |= {"states": nn.utils.rnn.pad_sequence(ordered, batch_first=True), "depth": depth}
        if self.packs:  # the device decides which of the two layouts is used
            tokens["rows"] = pack(ids, mask, lengths, pad, row_width(lengths))
            tokens["one_row"] = pack(ids, mask, lengths, pad, sum(lengths))
        return tokens


def _bytes_of(row: list[int]) -> int:
    """About, with its text."""
    return 200 + 48 * len(row)


def enable_packing(model: Any) -> bool:
    """Whether this model's texts can share a row. If so, it is given the attention that keeps them apart."""
    packs = model.config.model_type in _BERT_LIKE and not getattr(model.config, "is_decoder", False)
    if packs:
        internals.set_attention(model.config, PACKED_ENCODER)
    return packs


def encode_tokens(model: Any, tokens: dict[str, Any]) -> tuple[Tensor, Tensor]:
    """From what a `Tokenizing` gives, to hidden states [texts, longest, width] and their mask, in the texts' order."""
    hidden = _run_packed(model, tokens) if "rows" in tokens else _run_in_groups(model, tokens)
    return hidden.index_select(0, tokens["places"]), tokens["mask"].index_select(0, tokens["places"])


def _skipping(model: Any, tokens: dict[str, Any], arrange: Callable[[Tensor], Tensor]) -> AbstractContextManager[None]:
    """`arrange` lays the frozen blocks' states out as the token ids are."""
    return skipping_frozen(model, tokens["depth"], arrange(tokens["states"])) if "states" in tokens else nullcontext()


def _run_packed(model: Any, tokens: dict[str, Any]) -> Tensor:
    if _prefers_one_row(model, tokens):
        packed = tokens["one_row"]
        kept_apart = sequence_bounds(tokens["lengths"], tokens["ids"].device)
    else:
        packed = tokens["rows"]
        kept_apart = {"attention_mask": packed["owners"][:, None, :, None] == packed["owners"][:, None, None, :]}
    positions = packed["positions"]
    if "roberta" in model.config.model_type:
        positions = positions + model.config.pad_token_id + 1

    def arrange(states: Tensor) -> Tensor:
        shape: torch.Size = packed["ids"].shape
        slots = states.new_zeros(shape.numel(), states.shape[2])
        # Padding has states of zero, and so may be added to any slot.
        return slots.index_add_(0, packed["slots"].flatten(), states.flatten(0, 1)).view(*shape, -1)

    with dropout_keys("text", tokens["keys"], packed["positions"], packed["owners"]), _skipping(model, tokens, arrange):
        outputs = model(input_ids=packed["ids"], position_ids=positions, use_cache=False, **kept_apart)
    return nn.functional.embedding(packed["slots"], outputs.last_hidden_state.flatten(0, 1))


def _prefers_one_row(model: Any, tokens: dict[str, Any]) -> bool:
    """One row has no padding at all. Without FlashAttention it takes a call for each text, which suits long ones."""
    device, lengths = tokens["ids"].device, tokens["lengths"]
    if packs_in_one_call(device):
        return True
    _, text_cost = _COSTS.get(device.type, _COSTS["other"])
    padding: int = tokens["rows"]["ids"].numel() - sum(lengths)
    return padding > text_cost * len(lengths) and not internals.is_compiled(model)


def _run_in_groups(model: Any, tokens: dict[str, Any], pooled: bool = False) -> Tensor:
    ids, mask, lengths = tokens["ids"], tokens["mask"], tokens["lengths"]
    pass_cost, _ = _COSTS.get(ids.device.type, _COSTS["other"])
    uncached = {"use_cache": False} if getattr(model.config, "use_cache", False) else {}
    parts = []
    groups = length_groups(lengths, pass_cost)
    for start, end in [(0, len(lengths))] if len(groups) > 1 and is_sharded(model) else groups:
        group = np.s_[start:end, : lengths[start]]
        # CLIP's attention is causal, so padding on the right is never seen.
        masked = lengths[start] > lengths[end - 1] and not model.config.model_type.startswith("clip")
        with dropout_keys("text", tokens["keys"][start:end]), _skipping(model, tokens, itemgetter(group)):
            outputs = model(input_ids=ids[group], attention_mask=mask[group].long() if masked else None, **uncached)
        to_longest = (0, 0, 0, lengths[0] - lengths[start])
        parts.append(outputs.pooler_output if pooled else nn.functional.pad(outputs.last_hidden_state, to_longest))
    return torch.cat(parts)


class TextTower(nn.Module):
    def __init__(self, model: Any, tokenizer: Any, max_length: int | None = None, pooling: TextPooling = "own") -> None:
        super().__init__()
        self.model, self.pooling = model, pooling
        self.frozen_blocks: int | None = None  # with --train_last_blocks
        speed_up_layers(model)
        config = model.config
        self.width: int = getattr(config, "projection_size", None) or config.hidden_size
        kind: str = config.model_type
        self.pools_itself = pooling == "own" and kind.startswith(("clip", "siglip"))
        if isinstance(getattr(model, "pooler", None), nn.Module):
            model.pooler.requires_grad_(False)
        positions = getattr(config, "max_position_embeddings", 512) - (2 if "roberta" in kind or kind == "mpnet" else 0)
        limit = min(positions, tokenizer.model_max_length)
        fixed = kind.startswith("siglip")
        limit = limit if fixed else min(limit, max_length or limit)
        self.tokenizing = Tokenizing(tokenizer, limit, fixed, enable_packing(model))

    def forward(self, tokens: dict[str, Any]) -> Tensor:
        """From what `tokenizing` gives, to [texts, width] in the texts' order."""
        if self.pools_itself:
            return _run_in_groups(self.model, tokens, pooled=True)[tokens["places"]]
        return self._pooled(*encode_tokens(self.model, tokens))

    def of_padded(self, ids: Tensor, mask: Tensor) -> Tensor:
        """The same from a tokenizer's own padded batch, in one pass that can be traced."""
        if self.tokenizing.fixed_length:
            length, pad = self.tokenizing.max_length, self.tokenizing.tokenizer.pad_token_id
            ids = nn.functional.pad(ids.where(mask > 0, pad), (0, length - ids.shape[1]), value=pad)
            outputs, mask = self.model(input_ids=ids), torch.ones_like(ids)
        else:
            outputs = self.model(input_ids=ids, attention_mask=mask)
        return outputs.pooler_output if self.pools_itself else self._pooled(outputs.last_hidden_state, mask)

    def _pooled(self, hidden: Tensor, mask: Tensor) -> Tensor:
        return hidden[:, 0] if self.pooling == "cls" else (hidden * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)

    def frozen_states(self, tokens: dict[str, Any]) -> Any:
        """What the frozen blocks give for each text, in the texts' order."""
        lengths = tokens["lengths"]
        mask = tokens["mask"].long() if lengths[0] > lengths[-1] else None
        run = partial(self.model, input_ids=tokens["ids"], attention_mask=mask)
        if not isinstance(states := frozen_output(self.model, self.frozen_blocks or 0, run), Tensor):
            return [None] * len(lengths)
        return [states[place, : lengths[place]] for place in tokens["places"].tolist()]

    def train(self, mode: bool = True) -> "TextTower":
        """A frozen tower has no dropout."""
        super().train(mode and any(each.requires_grad for each in self.parameters()))
        if self.frozen_blocks is not None:
            stop_frozen_dropout(self.model, self.frozen_blocks)
        return self

    def cache_key(self) -> str:
        tokenizer = self.tokenizing.tokenizer
        vocabulary = sorted(tokenizer.get_vocab().items())
        behaviour = self.tokenizing.encode(["A probe: Café, 12 ÉTÉ 中文!"])
        return f"{model_digest(self.model)} {vocabulary} {behaviour} {self.tokenizing.max_length} {self.pooling}"

    def save(self, folder: Path) -> None:
        """A folder that AutoModel and AutoTokenizer read too."""
        save_model(self.model, folder, weights_to_export(self.model))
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


def tokenizer_for(name: str | Path, config: Any) -> Any:
    """For a text model that samestep did not save. SigLIP 2 was trained on lower case, which its files only mention."""
    tokenizer = load_tokenizer(name)
    if config.model_type.startswith("siglip") and isinstance(tokenizer, transformers.GemmaTokenizer):
        return load_pretrained(transformers.Siglip2Tokenizer, name)
    return tokenizer


def save_tokenizer(tokenizer: Any, folder: Path) -> None:
    if backend := getattr(tokenizer, "backend_tokenizer", None):  # or the last call's settings would be saved
        backend.no_truncation()
        backend.no_padding()
    with quiet_transformers():
        tokenizer.save_pretrained(folder)


def build_text_tower(
    name: str,
    max_length: int | None = None,
    pooling: TextPooling = "own",
    texts: Iterable[str] = (),
    resumed: Path | None = None,
) -> TextTower:
    """From a Hub name, a folder, or "tiny", whose vocabulary is that of the `resumed` model or else from `texts`."""
    if name == TINY:
        tokenizer = _with_same_words(resumed / "text_tower") if resumed else word_tokenizer(texts)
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
    return TextTower(model, tokenizer_for(name, model.config), max_length, pooling)


def word_tokenizer(texts: Iterable[str], max_words: int = 8000) -> Any:
    """The commonest words, and letters for the rest. The library's trainers break ties differently on each run."""
    normalizer, splitter = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
    counts = Counter(word for text in texts for word, _ in splitter.pre_tokenize_str(normalizer.normalize_str(text)))
    letters = sorted({letter for word in counts for letter in word} | set("abcdefghijklmnopqrstuvwxyz0123456789"))
    words = sorted(counts, key=lambda word: (-counts[word], word))[:max_words]
    return _word_pieces([*_SPECIAL.values(), *letters, *(f"##{letter}" for letter in letters), *words])


def _with_same_words(folder: Path) -> Any:
    """Built anew, since a tokenizer that was loaded saves other bytes."""
    vocabulary = load_tokenizer(folder).get_vocab()
    return _word_pieces(sorted(vocabulary, key=vocabulary.get))


def _word_pieces(entries: Iterable[str]) -> Any:
    vocabulary = {entry: index for index, entry in enumerate(dict.fromkeys(entries))}
    backend = Tokenizer(models.WordPiece(vocabulary, unk_token="[UNK]"))
    backend.normalizer, backend.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
    backend.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, model_max_length=512, **_SPECIAL)
