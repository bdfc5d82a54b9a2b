"""image.onnx and text.onnx, with the files of transformers' image processor and tokenizer."""

import json
import logging
import warnings
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional

from samestep.engine.toolkit import internals
from samestep.tasks.common.pretrained import load_pretrained
from samestep.tasks.common.speedups import use_speedups
from samestep.tasks.common.towers.text import enable_packing, load_tokenizer, save_tokenizer
from samestep.tasks.contrastive.exports.check import Encode
from samestep.tasks.contrastive.exports.from_onnx import write_card
from samestep.tasks.contrastive.model import ContrastiveModel
from samestep.tasks.contrastive.open_clip.towers import OpenClipImageTower, OpenClipTextTower
from samestep.utils.errors import UserError, require


class _Images(nn.Module):
    def __init__(self, model: ContrastiveModel) -> None:
        super().__init__()
        self.tower, self.head = model.image_tower, model.image_head

    def forward(self, pixel_values: Tensor) -> Tensor:
        return functional.normalize(self.head(self.tower.features_of_normalised(pixel_values)[1]))


class _Texts(nn.Module):
    def __init__(self, model: ContrastiveModel) -> None:
        super().__init__()
        self.tower, self.head = model.text_tower, model.text_head

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        return functional.normalize(self.head(self.tower.of_padded(input_ids, attention_mask)))


def write(model: ContrastiveModel, folder: Path) -> None:
    for package in ("onnxruntime", "onnxscript"):
        require(package, package, "--format onnx")
    preprocessing, text = model.preprocessing, model.text_tower
    use_speedups(model, False)
    if text.tokenizing.packs:
        internals.set_attention(text.model.config, "sdpa")
    batch, length = torch.export.Dim.DYNAMIC, torch.export.Dim.DYNAMIC
    pixels, ids = torch.zeros(2, 3, preprocessing.height, preprocessing.width), torch.ones(2, 3, dtype=torch.int64)
    _export(_Images(model), {"pixel_values": pixels}, {0: batch}, folder / "image.onnx")
    _export(
        _Texts(model), {"input_ids": ids, "attention_mask": ids.clone()}, {0: batch, 1: length}, folder / "text.onnx"
    )
    if text.tokenizing.packs:
        enable_packing(text.model)
    use_speedups(model, True)
    if not isinstance(model.image_tower, OpenClipImageTower):  # transformers would crop another pixel
        (folder / "preprocessor_config.json").write_text(json.dumps(preprocessing.processor_settings(), indent=1))
    if isinstance(text, OpenClipTextTower):
        text.save_settings(folder)
    else:
        text.tokenizing.tokenizer.model_max_length = text.tokenizing.max_length
        save_tokenizer(text.tokenizing.tokenizer, folder)
    write_card(model, folder)


def has_plain_inputs(model: ContrastiveModel) -> bool:
    """Whether transformers can prepare both of its inputs."""
    return not (isinstance(model.image_tower, OpenClipImageTower) or isinstance(model.text_tower, OpenClipTextTower))


def plain_encoder(folder: Path) -> Encode:
    """The export as it runs without samestep."""
    runtime = require("onnxruntime", "onnxruntime", "--format onnx")
    processor, tokenizer = load_pretrained(transformers.AutoImageProcessor, folder), load_tokenizer(folder)

    @cache
    def session(name: str) -> Any:
        return runtime.InferenceSession(folder / f"{name}.onnx", providers=["CPUExecutionProvider"])

    def encode(inputs: list[Any]) -> np.ndarray:
        if isinstance(inputs[0], str):
            name, given = "text", tokenizer(inputs, padding=True, truncation=True, return_attention_mask=True)
        else:
            name, given = "image", processor(inputs)
        arrays = {each.name: np.array(given[each.name]) for each in session(name).get_inputs()}
        return np.asarray(session(name).run(None, arrays)[0])

    return encode


def _export(module: nn.Module, inputs: dict[str, Tensor], axes: dict[int, Any], path: Path) -> None:
    for name in ("torch.onnx", "onnxscript"):  # they list torchvision's missing operators, and each skipped rewrite
        logging.getLogger(name).setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            shapes = dict.fromkeys(inputs, axes)
            program = torch.onnx.export(
                module.eval(), (), kwargs=inputs, dynamic_shapes=shapes, output_names=["embeds"], verbose=False
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).partition("\n")[0][:300]
        raise UserError(f"torch cannot export this model's {path.stem} tower to ONNX ({cause}).") from None
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # a stack trace, with this machine's paths
    program.save(path)
