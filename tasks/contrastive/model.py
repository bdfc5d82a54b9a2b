"""The dual encoder, scored by retrieval between images and their captions."""

from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any, Literal

import torch
import transformers
from torch import Tensor

from samestep.engine import Evaluation
from samestep.tasks.common.adapters.lora import weights_to_export
from samestep.tasks.common.dual_encoder.model import DualEncoder
from samestep.tasks.common.dual_encoder.saving import save_towers
from samestep.tasks.common.pretrained import save_model
from samestep.tasks.common.towers.text import save_tokenizer
from samestep.tasks.contrastive.classes import Classes
from samestep.tasks.contrastive.evaluation import evaluate_retrieval, score_names
from samestep.tasks.contrastive.open_clip import files as open_clip
from samestep.utils.saved import write_model_config


class ContrastiveModel(DualEncoder):
    # Set for a CLIP or SigLIP model, which is saved in transformers' own layout.
    clip_config: Any = None
    image_processor: Any = None
    classes = Classes()  # those of its training data, if that had any

    @property
    def metric_directions(self) -> Mapping[str, Literal["min", "max"]]:
        return {"loss": "min", **dict.fromkeys(score_names(self.matryoshka_dims), "max")}

    @property
    def metric_names(self) -> tuple[str, ...]:
        return tuple(self.metric_directions)

    def evaluate(self, evaluation: Evaluation) -> dict[str, float]:
        return evaluate_retrieval(self, evaluation)

    def card_settings(self) -> dict[str, Any]:
        """What its card says in every layout."""
        settings: dict[str, Any] = {"matryoshka_dims": self.matryoshka_dims} if self.matryoshka_dims else {}
        settings |= {"space": self.space} if self.space else {}
        settings |= {"classes": asdict(self.classes)} if self.classes.names else {}
        return settings

    def whole_settings(self) -> dict[str, Any]:
        """What its card adds where the weights are in another library's layout."""
        settings: dict[str, Any] = {"white": white} if any(white := self.image_tower.preprocessing.white) else {}
        settings |= {"loss": self.loss, "max_logit_scale": self.max_logit_scale}
        length = self.text_tower.tokenizing.max_length
        return settings | {"max_text_length": length, "logit_bias": self.logit_bias.item()}

    def export(self, folder: Path) -> None:
        settings = self.card_settings()
        if open_clip.is_whole(self):
            open_clip.write_model(self, folder)
            write_model_config(folder, "contrastive", layout="open_clip", **settings, **self.whole_settings())
            return
        if self.clip_config is None:
            save_towers(self, folder, "contrastive", **settings)
            return
        with torch.device("meta"):
            shell = transformers.AutoModel.from_config(self.clip_config)
        save_model(shell, folder, self._clip_weights(shell))
        self.image_processor.save_pretrained(folder)
        save_tokenizer(self.text_tower.tokenizing.tokenizer, folder)
        write_model_config(folder, "contrastive", layout="whole", **settings, **self.whole_settings())

    def _clip_weights(self, shell: Any) -> dict[str, Tensor]:
        """Under transformers' names, with LoRA adapters merged."""
        parts = {
            "vision_model": self.image_tower.model,
            "text_model": self.text_tower.model,
            "visual_projection": self.image_head,
            "text_projection": self.text_head,
        }
        weights = {
            f"{prefix}.{name}": each for prefix, part in parts.items() for name, each in weights_to_export(part).items()
        }
        weights["logit_scale"] = self.logit_scale.clamp(0, self.max_logit_scale).reshape(shell.logit_scale.shape)
        if hasattr(shell, "logit_bias"):
            weights["logit_bias"] = self.logit_bias
        return weights
