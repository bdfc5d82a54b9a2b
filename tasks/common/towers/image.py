"""Any transformers vision model as a function from bytes to features."""

import inspect
import json
import math
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Literal

import torch
import transformers
from torch import Tensor, nn

from samestep.engine.toolkit import internals
from samestep.readers.images.depth import Levels
from samestep.tasks.common.adapters.lora import weights_to_export
from samestep.tasks.common.pretrained import load_config, load_model, load_pretrained, model_digest, save_model
from samestep.tasks.common.speedups import speed_up_layers
from samestep.tasks.common.towers.frozen_blocks import frozen_output, skipping_frozen, stop_frozen_dropout
from samestep.tasks.common.towers.pixels import IMAGENET, Preprocessing
from samestep.tasks.common.towers.planned_kernels import allow_planned_attention
from samestep.utils.errors import UserError

TINY = "tiny"
_STAGE_KEYS = ("stage_names", "out_features", "out_indices", "_out_features", "_out_indices")
ImagePooling = Literal["own", "mean", "own_and_mean"]


class ImageTower(nn.Module):
    """`model(pixel_values=...)` gives `last_hidden_state`, as tokens or as a feature map, and maybe `pooler_output`."""

    mean: Tensor
    std: Tensor

    def __init__(self, model: Any, preprocessing: Preprocessing, pooling: ImagePooling = "own") -> None:
        super().__init__()
        self.model, self.preprocessing, self.pooling = model, preprocessing, pooling
        self.batch_statistics = False
        self.frozen_blocks: int | None = None  # with --train_last_blocks
        self.dropped_patches = 0  # in training
        for name, values in (("mean", preprocessing.mean), ("std", preprocessing.std)):
            self.register_buffer(name, 255 * torch.tensor(values).view(3, 1, 1), persistent=False)
        config = model.config
        sides = (preprocessing.height, preprocessing.width)
        resized = getattr(config, "image_size", None) not in (
            sides,
            list(sides),
            *(sides if len(set(sides)) == 1 else ()),
        )
        can_interpolate = "interpolate_pos_encoding" in inspect.signature(model.forward).parameters
        self._settings = {"interpolate_pos_encoding": True} if resized and can_interpolate else {}
        # ViT's pooler is a layer that classifiers neither train nor save.
        self.uses_class_token = hasattr(getattr(model, "pooler", None), "dense")
        if self.uses_class_token:
            model.pooler.requires_grad_(False)
        self.is_convolutional = not hasattr(config, "num_attention_heads")
        if self.is_convolutional:
            model.to(memory_format=torch.channels_last)
        allow_planned_attention(model)
        speed_up_layers(model)
        self.width, self.token_width, self.grid = self._measure()

    def _measure(self) -> tuple[int, int, tuple[int, int]]:
        height, width = self.preprocessing.height, self.preprocessing.width
        self.eval()
        try:
            with torch.no_grad():
                tokens, pooled = self.features(torch.zeros(1, 3, height, width, dtype=torch.uint8))
        except (ValueError, RuntimeError) as error:
            name, cause = type(self.model).__name__, str(error).partition("\n")[0]
            raise UserError(f"{name} cannot take {width} x {height} pixels ({cause}). Change --image_size.") from None
        rows = round(math.sqrt(tokens.shape[1] * height / width))
        return pooled.shape[-1], tokens.shape[-1], (rows, tokens.shape[1] // rows)

    def features(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """From uint8 [batch, 3, height, width]: the grid's tokens [batch, rows * columns, width], and one vector."""
        return self.features_of_normalised(pixels.to(self.mean.dtype, copy=True).sub_(self.mean).div_(self.std))

    def outputs(self, values: Tensor) -> Any:
        """The model's own."""
        if self.is_convolutional:
            values = values.contiguous(memory_format=torch.channels_last)
        return self.model(pixel_values=values, **self._settings)

    def features_of_normalised(self, values: Tensor) -> tuple[Tensor, Tensor]:
        outputs = self.outputs(values)
        hidden, own = outputs.last_hidden_state, getattr(outputs, "pooler_output", None)
        tokens = hidden.flatten(2).transpose(1, 2) if hidden.ndim == 4 else hidden
        extra = self._leading_tokens(tokens.shape[1] + self.training * self.dropped_patches) if hidden.ndim == 3 else 0
        if own is None or self.uses_class_token:
            own = tokens[:, 0] if extra else tokens.mean(1)
        tokens = tokens[:, extra:]
        if self.pooling == "own":
            return tokens, own.flatten(1)
        return tokens, tokens.mean(1) if self.pooling == "mean" else torch.cat([own.flatten(1), tokens.mean(1)], 1)

    def _leading_tokens(self, count: int) -> int:
        """Class and register tokens."""
        patch = getattr(self.model.config, "patch_size", None)
        if not isinstance(patch, int):
            return 0
        return max(0, count - (self.preprocessing.height // patch) * (self.preprocessing.width // patch))

    def forward(self, pixels: Tensor) -> Tensor:
        return self.features(pixels)[1]

    def frozen_states(self, pixels: Tensor) -> Any:
        """What the frozen blocks give for each image; None where that is no single tensor."""
        states = frozen_output(self.model, self.frozen_blocks or 0, lambda: self(pixels))
        return states if isinstance(states, Tensor) else [None] * len(pixels)

    def finish(self, states: Tensor, depth: int) -> Tensor:
        """`forward`, from the output of the first `depth` blocks."""
        blank = self.mean.new_zeros(1, 3, self.preprocessing.height, self.preprocessing.width)
        with skipping_frozen(self.model, depth, states):
            features: Tensor = self(blank)
        return features

    def train(self, mode: bool = True) -> "ImageTower":
        """A frozen tower has no dropout, and BatchNorm keeps its statistics unless `batch_statistics` is set."""
        super().train(mode and any(each.requires_grad for each in self.parameters()))
        for layer in self.modules():
            if isinstance(layer, internals.BatchNorm) and not self.batch_statistics:
                layer.eval()
        if self.frozen_blocks is not None:
            stop_frozen_dropout(self.model, self.frozen_blocks)
        return self

    def set_white(self, white: Levels) -> None:
        self.preprocessing = replace(self.preprocessing, white=white)

    def cache_key(self) -> str:
        return f"{model_digest(self.model)} {self.preprocessing} {self.pooling}"

    def save(self, folder: Path) -> None:
        """A folder that AutoModel and AutoImageProcessor read too."""
        save_model(self.model, folder, weights_to_export(self.model))
        (folder / "preprocessor_config.json").write_text(json.dumps(self.preprocessing.processor_settings(), indent=1))
        settings = {"preprocessing": asdict(self.preprocessing), "pooling": self.pooling}
        (folder / "tower.json").write_text(json.dumps(settings, indent=1))

    @classmethod
    def load(cls, folder: Path) -> "ImageTower":
        model = load_model(transformers.AutoModel, folder, strict=True)
        settings = json.loads((folder / "tower.json").read_bytes())
        return cls(model, Preprocessing.from_json(settings["preprocessing"]), settings["pooling"])


def build_image_tower(
    name: str,
    size: int | None = None,
    pooling: ImagePooling = "own",
    whole_picture: bool = False,
    layers: int | None = None,
) -> ImageTower:
    """From a Hub name, a folder, or "tiny". `whole_picture` squashes to fit where the model would crop."""
    if name == TINY:
        model, preprocessing = _tiny_model(layers), Preprocessing(48, 48, None, 2, (1.0,) * 3, (1 / 3,) * 3)
    else:
        settings = {} if layers is None else {"config": first_layers_config(load_config(name), layers)}
        model = load_model(transformers.AutoModel, name, **settings)
        refuse_naflex(name, model.config)
        if hasattr(model, "vision_model") and hasattr(model, "text_model"):
            model = model.vision_model
        if "pixel_values" not in inspect.signature(model.forward).parameters:
            raise UserError(f"--image_model {name} is a {type(model).__name__}, which takes no images.")
        preprocessing = read_preprocessing(name, model.config)
    if whole_picture:
        preprocessing = replace(preprocessing, shorter_side=None)
    return ImageTower(model, preprocessing.resized(size), pooling)


def refuse_naflex(name: str | Path, config: Any) -> None:
    if config.model_type.startswith("siglip2"):
        raise UserError(
            f"{name} is a NaFlex model, which takes images of any shape, and samestep's towers take one size. "
            "Use SigLIP 2 at a fixed resolution, such as google/siglip2-base-patch16-224."
        )


def read_preprocessing(name: str | Path, config: Any) -> Preprocessing:
    """The model's own. A folder without a preprocessor_config.json gets ImageNet's mean and deviation."""
    if timm := getattr(config, "pretrained_cfg", None):
        side = timm["input_size"][-1]
        return Preprocessing(side, side, int(side / timm["crop_pct"]), 3, tuple(timm["mean"]), tuple(timm["std"]))
    folder = Path(name).expanduser()
    if folder.is_dir() and not any(folder.glob("*processor_config.json")):
        side = getattr(config, "image_size", 224)
        height, width = (side, side) if isinstance(side, int) else side
        return Preprocessing(height, width, None, 3, *IMAGENET)
    return Preprocessing.of(load_pretrained(transformers.AutoImageProcessor, name))


def first_layers_config(config: Any, layers: int) -> Any:
    """The configuration with which a model has only its first layers, or a ResNet its first stages."""
    is_resnet = config.model_type == "resnet"
    count = len(config.depths) if is_resnet else getattr(config, "num_hidden_layers", None)
    if count is None or (not is_resnet and hasattr(config, "depths")):
        raise UserError(f"--image_layers shortens a ResNet or a plain ViT, not a {config.model_type}. Leave it out.")
    if layers > count:
        raise UserError(f"--image_layers {layers} is more than the tower's {count}. Lower it, or leave it out.")
    shorter = (
        {"depths": config.depths[:layers], "hidden_sizes": config.hidden_sizes[:layers]}
        if is_resnet
        else {"num_hidden_layers": layers}
    )
    # A backbone's configuration also names the last stage.
    kept = {key: value for key, value in config.to_dict().items() if key not in _STAGE_KEYS}
    return type(config).from_dict(kept | shorter)


def _tiny_model(layers: int | None = None) -> Any:
    """A ResNet that trains with BatchNorm's statistics fixed at 0 and 1, which makes that a plain scale and shift."""
    config = transformers.ResNetConfig(
        embedding_size=32, hidden_sizes=[32, 64, 128], depths=[1, 1, 1], layer_type="basic"
    )
    model = transformers.ResNetModel(config if layers is None else first_layers_config(config, layers))
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight, nonlinearity="linear")
    return model
