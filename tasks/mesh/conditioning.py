"""Text conditioning: learned queries draw a fixed number of vectors from a text encoder, to go before the mesh."""

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModel, AutoTokenizer, BertConfig, BertModel

from samestep.utils.errors import UserError

BYTES = "bytes"
_MAX_TOKENS = 128
# Given a 2D mask, transformers waits for the device to learn whether anything is padded. These accept a 4D one.
_BERT_LIKE = ("bert", "distilbert", "roberta", "xlm-roberta")


@dataclass(frozen=True)
class PromptTokenizer:
    pretrained: Any = None  # without one, a text is its UTF-8 bytes after a start mark
    limit: int = _MAX_TOKENS

    def __call__(self, texts: Sequence[str]) -> tuple[Tensor, Tensor]:
        """Ids and their mask, [texts, longest]."""
        texts = [unicodedata.normalize("NFC", text) for text in texts]  # macOS stores an accent as a letter of its own
        if self.pretrained is None:
            rows = [[256, *text.lower().encode(errors="replace")][: self.limit] for text in texts]
        else:
            rows = self.pretrained(texts, truncation=True, max_length=self.limit)["input_ids"]
            rows = [row or [0] for row in rows]  # the queries need something to attend to
        ids = nn.utils.rnn.pad_sequence([torch.tensor(row) for row in rows], batch_first=True, padding_value=-1)
        return ids.clamp(min=0), ids >= 0


class TextConditioner(nn.Module):
    def __init__(self, encoder: Any, tokenizer: Any, queries: int, width: int, heads: int) -> None:
        super().__init__()
        self.frozen = tokenizer is not None
        self.encoder = encoder.requires_grad_(not self.frozen)
        limit = min(_MAX_TOKENS, getattr(encoder.config, "max_position_embeddings", None) or _MAX_TOKENS)
        self.tokenizer = PromptTokenizer(tokenizer, limit)
        self.queries = nn.Parameter(0.02 * torch.randn(queries, width))
        self.project = nn.Sequential(nn.Linear(encoder.config.hidden_size, width), nn.LayerNorm(width))
        self.norm = nn.LayerNorm(width)
        self.attention = nn.MultiheadAttention(width, heads, batch_first=True)

    def train(self, mode: bool = True) -> "TextConditioner":
        super().train(mode)
        self.encoder.train(mode and not self.frozen)
        return self

    def forward(self, ids: Tensor, mask: Tensor) -> Tensor:
        """[texts, queries, width]"""
        config = self.encoder.config
        ready = config.model_type in _BERT_LIKE and config._attn_implementation == "sdpa"
        hidden = self.encoder(input_ids=ids, attention_mask=mask[:, None, None] if ready else mask).last_hidden_state
        text = self.project(hidden)
        queries = self.queries.expand(len(ids), -1, -1)
        drawn: Tensor = self.attention(self.norm(queries), text, text, key_padding_mask=~mask, need_weights=False)[0]
        return queries + drawn

    def save_description(self, folder: Path) -> None:
        """All that `described_encoder` needs. The weights are saved with the model's."""
        folder.mkdir()
        self.encoder.config.to_json_file(folder / "config.json")
        if self.frozen:
            self.tokenizer.pretrained.save_pretrained(folder)


def text_encoder(name: str) -> tuple[Any, Any]:
    """An encoder and its tokenizer."""
    if name == BYTES:
        sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2}
        dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
        config = BertConfig(vocab_size=257, max_position_embeddings=_MAX_TOKENS, use_cache=False, **sizes, **dropout)
        return BertModel(config, add_pooling_layer=False), None
    try:
        return _text_side(AutoModel.from_pretrained(name, dtype=torch.float32)), AutoTokenizer.from_pretrained(name)
    except (OSError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        raise UserError(f"--text_model {name} cannot be loaded: {cause} Name a Hub model, a folder or bytes.") from None


def described_encoder(folder: Path, frozen: bool) -> tuple[Any, Any]:
    if not frozen:
        return text_encoder(BYTES)
    return _text_side(AutoModel.from_config(AutoConfig.from_pretrained(folder))), AutoTokenizer.from_pretrained(folder)


def _text_side(model: Any) -> Any:
    """Of CLIP and its kin the text tower, and of T5 and its kin the encoder."""
    return getattr(model, "text_model", None) or (model.get_encoder() if hasattr(model, "decoder") else model)
