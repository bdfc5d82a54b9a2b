"""A transformers causal language model over mesh tokens."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.functional import cross_entropy
from transformers import AutoModelForCausalLM

from samestep.engine import dropout_keys
from samestep.engine.toolkit import to_device
from samestep.tasks.common.attention import PACKED, sequence_bounds
from samestep.tasks.common.saving import save_weights
from samestep.tasks.mesh.conditioning import TextConditioner
from samestep.tasks.mesh.data import IGNORED, Packer
from samestep.tasks.mesh.generation.evaluation import score_samples
from samestep.tasks.mesh.store import Meshes
from samestep.tasks.mesh.tokenization.context import ContextEmbedding
from samestep.tasks.mesh.tokenization.walks import BOS, EOS, PAD, WALKS, Encoding
from samestep.utils.errors import UserError
from samestep.utils.saved import write_model_config

SPECIAL_TOKENS = {"bos_token_id": BOS, "eos_token_id": EOS, "pad_token_id": PAD}


class MeshModel(nn.Module):
    starts_trained: bool
    metric_directions: Mapping[str, Literal["min", "max"]] = {
        "cov": "max",
        **dict.fromkeys(("loss", "perplexity", "bits_per_face", "mmd", "1nna", "copy_share"), "min"),
    }
    metric_names = tuple(metric_directions)
    stays_sharded = True

    def __init__(self, config: Any, encoding: Encoding, max_faces: int) -> None:
        super().__init__()
        self.encoding, self.max_faces = encoding, max_faces
        self.decoder = AutoModelForCausalLM.from_config(
            config, attn_implementation=PACKED, dtype=torch.float32, trust_remote_code=False
        )
        self.context = ContextEmbedding(self.width) if encoding == "compact" else None
        self.prompter: TextConditioner | None = None
        self.training_meshes: Meshes | None = None  # for telling which samples are copies

    @property
    def width(self) -> int:
        return int(self.decoder.get_input_embeddings().embedding_dim)

    @property
    def blocks(self) -> list[Any]:
        return list(self.decoder.get_decoder().layers)

    @property
    def packer(self) -> Packer:
        return Packer(len(self.prompter.queries), self.prompter.tokenizing) if self.prompter else Packer()

    def add_conditioner(self, encoder: Any, tokenizer: Any, queries: int) -> None:
        self.prompter = TextConditioner(
            encoder, tokenizer, queries, self.width, self.decoder.config.num_attention_heads
        )

    def add_dropout(self, share: float) -> None:
        add_dropout(self.blocks, share)

    def check_room(self, faces: int) -> None:
        """Learned positions run out; rotary ones do not."""
        if self.decoder.config.model_type == "opt":
            positions = self.decoder.config.max_position_embeddings
            room = (positions - self.packer.prefix - 2) // WALKS[self.encoding].most_tokens_per_face
            if faces > room:
                raise UserError(f"This model's {positions:,} positions hold {room} faces. Use --max_faces {room}.")

    def forward(self, batch: dict[str, Any]) -> dict[str, Tensor]:
        logits = self.logits(batch)
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        return {"loss": cross_entropy(logits, batch["targets"], ignore_index=IGNORED)}

    def count(self, batch: dict[str, Any]) -> int:
        return int(batch["token_count"])

    def count_work(self, batch: dict[str, Any]) -> dict[str, int]:
        return {"tokens": batch["token_count"], "faces": batch["face_count"]}

    def logits(self, batch: dict[str, Any]) -> Tensor:
        """[the packed row's tokens, vocabulary]"""
        inputs = self._embed(batch["tokens"], batch["context"])
        if self.prompter:
            prefix = self.prompter(batch["text"])
            inputs = inputs.index_copy(0, batch["prefix_places"], prefix.flatten(0, 1).to(inputs.dtype))
        bounds = sequence_bounds(batch["lengths"], inputs.device)
        positions = batch["positions"][None]
        with dropout_keys("mesh", positions=positions):
            output = self.decoder(inputs_embeds=inputs[None], position_ids=positions, use_cache=False, **bounds)
        logits: Tensor = output.logits.squeeze(0)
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

    def evaluate(self, evaluation: Any) -> dict[str, float]:
        nats, tokens, faces = torch.zeros((), device=self.decoder.device), 0, 0
        for batch in evaluation:
            nats = nats + self(batch)["loss"] * batch["token_count"]
            tokens, faces = tokens + batch["token_count"], faces + batch["face_count"]
        total, tokens, faces = evaluation.sum([nats, tokens, faces])
        loss = total / tokens
        scores = {"loss": loss, "perplexity": math.exp(min(loss, 700)), "bits_per_face": total / math.log(2) / faces}
        if math.isfinite(loss):
            scores |= score_samples(self, evaluation, self.prompter is not None, self.training_meshes)
        return scores

    def compile_targets(self) -> list[nn.Module]:
        return self.blocks

    def export(self, folder: Path) -> None:
        save_weights(self, folder)
        self.decoder.config.to_json_file(folder / "config.json")
        text = None
        if self.prompter:
            self.prompter.save_description(folder / "text")
            text = {"queries": len(self.prompter.queries), "frozen": self.prompter.frozen}
        write_model_config(folder, "mesh", encoding=self.encoding, max_faces=self.max_faces, text=text)


def add_dropout(blocks: Sequence[Any], share: float) -> None:
    """OPT's kind of dropout, for Llama too."""
    for block in blocks:
        if hasattr(block, "dropout"):
            block.dropout = share
        elif share:
            block.self_attn.o_proj.register_forward_hook(partial(_drop, share))
            block.mlp.down_proj.register_forward_hook(partial(_drop, share))


def _drop(share: float, module: nn.Module, inputs: Any, output: Tensor) -> Tensor:
    # Looked up at each call: the engine replaces an imported name only in the module of the model's own class.
    return functional.dropout(output, share, module.training)
