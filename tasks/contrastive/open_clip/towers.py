"""open_clip's image and text modules as towers. Each includes its projection, so their heads are the identity."""

import json
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from samestep.engine.toolkit import write_tensors
from samestep.tasks.common.adapters.lora import weights_to_export
from samestep.tasks.common.towers.image import ImageTower
from samestep.tasks.common.towers.whole import Embedded, TowerConfig, WholeTextTower
from samestep.tasks.contrastive.open_clip.inputs import OpenClipPreprocessing, OpenClipTokenizing, Unread, write_config
from samestep.tasks.contrastive.open_clip.source import WEIGHTS, Config, library

TEXT_CONFIG = "text_model"  # the folder with the configuration of a text tower from transformers


class _Module(nn.Module):
    """`net` is open_clip's module, and `prefix` what comes before its parameters' names in the whole model."""

    def __init__(self, net: Any, prefix: str, config: Config, kind: str, settings: dict[str, Any]) -> None:
        super().__init__()
        net.output_tokens = False
        self.net, self.prefix, self.whole_config = net, prefix, config
        model = config["model_cfg"]
        self.config = TowerConfig(kind, model["embed_dim"], settings | {"quick_gelu": model.get("quick_gelu", False)})

    def last_parameters(self) -> list[nn.Parameter]:
        """The projection follows the blocks, though the module lists it before them."""
        return [each for name, each in self.net.named_parameters(recurse=False) if name in ("proj", "text_projection")]

    def weights(self) -> dict[str, Tensor]:
        """Under the whole model's names, with LoRA adapters merged."""
        return {self.prefix + name: each for name, each in weights_to_export(self.net).items()}


class OpenClipImageModel(_Module):
    def __init__(self, net: Any, config: Config) -> None:
        self.is_own_vit = isinstance(net, library().transformer.VisionTransformer)
        kind = "open_clip_vit" if self.is_own_vit else "open_clip_image"
        super().__init__(net, "visual.", config, kind, config["model_cfg"]["vision_cfg"])
        # timm keeps its blocks in no ModuleList, where the engine would find them.
        self.supports_gradient_checkpointing = hasattr(net, "trunk")
        if sum(isinstance(layer, nn.Conv2d) for layer in net.modules()) == 1:  # or it is taken for convolutional
            vars(self.config)["num_attention_heads"] = None

    @property
    def timm_model(self) -> Any:
        """Where --train_last_blocks looks for blocks or stages. open_clip's ResNet names its own as timm's does."""
        return getattr(self.net, "trunk", self.net)

    def activation_checkpointing_enable(self, settings: dict[str, Any]) -> None:
        self.net.set_grad_checkpointing()

    def forward(self, pixel_values: Tensor) -> Embedded:
        return Embedded(self.net(pixel_values))


class OpenClipTextModel(_Module):
    def __init__(self, net: Any, prefix: str, config: Config) -> None:
        settings = config["model_cfg"]["text_cfg"]
        if hasattr(net, "config"):
            settings = settings | {"transformer": net.config.to_diff_dict() | {"transformers_version": None}}
        super().__init__(net, prefix, config, "open_clip_text", settings)

    def forward(self, input_ids: Tensor, attention_mask: Tensor | None = None) -> Embedded:
        """open_clip knows the padding by its id."""
        return Embedded(self.net(input_ids))


class OpenClipImageTower(ImageTower):
    def __init__(self, net: Any, config: Config) -> None:
        super().__init__(OpenClipImageModel(net, config), OpenClipPreprocessing.from_settings(net.preprocess_cfg))
        if self.model.is_own_vit:
            self.grid = net.grid_size

    def save(self, folder: Path) -> None:
        """As one tower of a model that is not all open_clip's."""
        folder.mkdir()
        write_tensors(self.model.weights(), folder / WEIGHTS)
        write_config(self.model.whole_config, folder)
        (folder / "tower.json").write_text(json.dumps({"white": self.preprocessing.white}, indent=1))


class OpenClipTextTower(WholeTextTower):
    tokenizing: OpenClipTokenizing

    def __init__(self, net: Any, prefix: str, config: Config, tokenizer: Any, max_length: int | None) -> None:
        tokenizing = OpenClipTokenizing.of(tokenizer, _unread_padding(net, tokenizer), max_length)
        super().__init__(OpenClipTextModel(net, prefix, config), tokenizing)
        self.adds_tokens = not (hasattr(net, "config") or _is_plain_transformer(net))

    def of_padded(self, ids: Tensor, mask: Tensor) -> Tensor:
        pad = self.tokenizing.own.pad_token_id or 0
        ids = ids.where(mask > 0, pad)
        if self.tokenizing.fixed_length:
            ids = nn.functional.pad(ids, (0, self.tokenizing.max_length - ids.shape[1]), value=pad)
        embeddings: Tensor = self.model(ids).pooler_output
        return embeddings

    def frozen_states(self, tokens: dict[str, Any]) -> Any:
        return [None] * len(tokens["lengths"]) if self.adds_tokens else super().frozen_states(tokens)

    def save(self, folder: Path) -> None:
        """As one tower of a model that is not all open_clip's."""
        folder.mkdir()
        write_tensors(self.model.weights(), folder / WEIGHTS)
        self.save_settings(folder)
        (folder / "tower.json").write_text(json.dumps({"max_length": self.tokenizing.max_length}, indent=1))

    def save_settings(self, folder: Path) -> None:
        """All but the weights. With it, samestep opens the model offline, where open_clip asks the Hub."""
        write_config(self.model.whole_config, folder, self.tokenizing.own)
        if config := getattr(self.model.net, "config", None):
            config.save_pretrained(folder / TEXT_CONFIG)


def _is_plain_transformer(net: Any) -> bool:
    return isinstance(net, library().transformer.TextTransformer) and net.cls_emb is None


def _unread_padding(net: Any, tokenizer: Any) -> Unread:
    """open_clip pads every text to the full length. What cannot change the embedding need not be computed."""
    if hasattr(net, "config"):
        is_masked = net.config.pad_token_id is not None and net.config.pad_token_id == (tokenizer.pad_token_id or 0)
        return "all" if is_masked else "none"
    if not _is_plain_transformer(net) or net.attn_mask is None:
        return "none"
    by_pooling: dict[str, Unread] = {"argmax": "after_greatest", "eos": "after_eos"}
    return by_pooling.get(net.pool_type, "none")
