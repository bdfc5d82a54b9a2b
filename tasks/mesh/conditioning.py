"""Text conditioning: learned queries draw a fixed number of vectors from a text encoder, to go before the mesh."""

import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModel, BertConfig, BertModel

from samestep.tasks.common.pretrained import load_model, load_pretrained
from samestep.tasks.common.towers.text import Tokenizing, enable_packing, encode_tokens, load_tokenizer, save_tokenizer

BYTES = "bytes"
_MAX_TOKENS = 128


class _Prompts(Tokenizing):
    """Without a tokenizer, a text is its UTF-8 bytes after a start token."""

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        texts = [unicodedata.normalize("NFC", text) for text in texts]  # macOS stores an accent as a letter of its own
        if self.tokenizer is None:
            return [[256, *text.lower().encode(errors="replace")][: self.max_length] for text in texts]
        rows = self.tokenizer(texts, truncation=True, max_length=self.max_length)["input_ids"]
        return [row or [0] for row in rows]  # the queries need something to attend to


class TextConditioner(nn.Module):
    def __init__(self, encoder: Any, tokenizer: Any, queries: int, width: int, heads: int) -> None:
        super().__init__()
        self.frozen = tokenizer is not None
        self.encoder = encoder.requires_grad_(not self.frozen)
        limit = min(_MAX_TOKENS, getattr(encoder.config, "max_position_embeddings", None) or _MAX_TOKENS)
        self.tokenizing = _Prompts(tokenizer, limit, packs=enable_packing(encoder))
        self.queries = nn.Parameter(0.02 * torch.randn(queries, width))
        self.project = nn.Sequential(nn.Linear(encoder.config.hidden_size, width), nn.LayerNorm(width))
        self.norm = nn.LayerNorm(width)
        self.attention = nn.MultiheadAttention(width, heads, batch_first=True)

    def train(self, mode: bool = True) -> "TextConditioner":
        super().train(mode)
        self.encoder.train(mode and not self.frozen)
        return self

    def forward(self, tokens: dict[str, Any]) -> Tensor:
        """[texts, queries, width]"""
        hidden, mask = encode_tokens(self.encoder, tokens)
        text = self.project(hidden)
        queries = self.queries.expand(len(text), -1, -1)
        drawn: Tensor = self.attention(self.norm(queries), text, text, key_padding_mask=~mask, need_weights=False)[0]
        return queries + drawn

    def save_description(self, folder: Path) -> None:
        """All that `described_encoder` needs. The weights are saved with the model's."""
        folder.mkdir()
        self.encoder.config.to_json_file(folder / "config.json")
        if self.frozen:
            save_tokenizer(self.tokenizing.tokenizer, folder)


def text_encoder(name: str) -> tuple[Any, Any]:
    """An encoder and its tokenizer."""
    if name == BYTES:
        sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2}
        dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
        config = BertConfig(vocab_size=257, max_position_embeddings=_MAX_TOKENS, use_cache=False, **sizes, **dropout)
        return BertModel(config, add_pooling_layer=False), None
    return _text_side(load_model(AutoModel, name, unused=("pooler.", "decoder."))), load_tokenizer(name)


def described_encoder(folder: Path, frozen: bool) -> tuple[Any, Any]:
    if not frozen:
        return text_encoder(BYTES)
    encoder = AutoModel.from_config(load_pretrained(AutoConfig, folder), trust_remote_code=False)
    return _text_side(encoder), load_tokenizer(folder)


def _text_side(model: Any) -> Any:
    """The text tower of a model like CLIP, or the encoder of one like T5."""
    return getattr(model, "text_model", None) or (model.get_encoder() if hasattr(model, "decoder") else model)
