"""A transformers causal language model over mesh tokens."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from samestep.engine import Evaluation
from samestep.engine.toolkit import to_device
from samestep.tasks.mesh.conditioning import TextConditioner
from samestep.tasks.mesh.data import Packer
from samestep.tasks.mesh.decoder import PackedDecoder
from samestep.tasks.mesh.generation.evaluation import score_samples
from samestep.tasks.mesh.options import Tokenization
from samestep.tasks.mesh.tokenization.context import ContextEmbedding
from samestep.tasks.mesh.tokenization.walks import BOS, EOS, PAD, WALKS
from samestep.utils.errors import UserError
from samestep.utils.uncertainty import POSITIVE

SPECIAL_TOKENS = {"bos_token_id": BOS, "eos_token_id": EOS, "pad_token_id": PAD}


class MeshModel(PackedDecoder):
    metric_directions: Mapping[str, Literal["min", "max"]] = {
        "cov": "max",
        **dict.fromkeys(("loss", "perplexity", "bits_per_face", "mmd", "1nna", "copy_share"), "min"),
    }
    metric_names = tuple(metric_directions)

    def __init__(self, config: Any, tokenization: Tokenization, max_faces: int) -> None:
        super().__init__(AutoModelForCausalLM, config, max_faces)
        self.tokenization = tokenization
        self.context = ContextEmbedding(self.width) if tokenization == "compact" else None
        self.prompter: TextConditioner | None = None

    @property
    def width(self) -> int:
        return int(self.decoder.get_input_embeddings().embedding_dim)

    @property
    def packer(self) -> Packer:
        return Packer(len(self.prompter.queries), self.prompter.tokenizing) if self.prompter else Packer()

    def add_conditioner(self, encoder: Any, tokenizer: Any, queries: int) -> None:
        heads = self.decoder.config.num_attention_heads
        self.prompter = TextConditioner(encoder, tokenizer, queries, self.width, heads)

    def check_room(self, faces: int) -> None:
        """Learned positions run out; rotary ones do not."""
        if self.decoder.config.model_type == "opt":
            positions = self.decoder.config.max_position_embeddings
            room = (positions - self.packer.prefix - 2) // WALKS[self.tokenization].most_tokens_per_face
            if faces > room:
                raise UserError(f"This model's {positions:,} positions hold {room} faces. Use --max_faces {room}.")

    def logits(self, batch: dict[str, Any]) -> Tensor:
        """[the packed row's tokens, vocabulary]"""
        inputs = self._embed(batch["tokens"], batch["context"])
        if self.prompter:
            prefix = self.prompter(batch["text"])
            inputs = inputs.index_copy(0, batch["prefix_places"], prefix.flatten(0, 1).to(inputs.dtype))
        logits: Tensor = self._decode_row(inputs, batch).logits.squeeze(0)
        return logits

    def advance(self, tokens: Tensor, context: Tensor, cache: Any, texts: Sequence[str]) -> tuple[Tensor, Any]:
        """Read [meshes, new tokens] after those in `cache`. Returns each mesh's next logits, and the longer cache."""
        device = self.decoder.device
        inputs = self._embed(tokens.flatten().to(device), context.flatten(0, 1).to(device)).unflatten(0, tokens.shape)
        if cache is None and self.prompter:
            prefix = self.prompter(to_device(self.prompter.tokenizing(texts), device))
            inputs = torch.cat([prefix.to(inputs.dtype), inputs], dim=1)
        output = self.decoder(inputs_embeds=inputs, cache=cache, use_cache=True, logits_to_keep=1)
        return output.logits[:, -1], output.cache

    def _embed(self, tokens: Tensor, context: Tensor) -> Tensor:
        inputs: Tensor = self.decoder.get_input_embeddings()(tokens)
        return inputs + self.context(context) if self.context else inputs

    def evaluate(self, evaluation: Evaluation) -> dict[str, float]:
        scores, bits, all_faces = self._likelihood(evaluation)
        scores["bits_per_face"] = float(bits.sum()) / max(all_faces, 1)
        if len(faces := evaluation.dataset.meshes.face_counts) == len(bits):
            evaluation.uncertainty.add_mean("bits_per_face", bits / faces, faces, limits=POSITIVE)
        if math.isfinite(scores["loss"]):
            scores |= score_samples(self, evaluation, self.prompter is not None, self.training_meshes)
        return scores

    def export(self, folder: Path) -> None:
        text = None
        if self.prompter:
            self.prompter.save_description(folder / "text")
            text = {"queries": len(self.prompter.queries), "frozen": self.prompter.frozen}
        self._save(folder, encoding=self.tokenization, text=text)
