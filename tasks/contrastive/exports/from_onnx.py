"""An ONNX export as a model again, so that every command takes it. ONNX Runtime runs its towers, on the CPU."""

from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from samestep.tasks.common.towers.image import ImageTower
from samestep.tasks.common.towers.pixels import Preprocessing
from samestep.tasks.common.towers.text import Tokenizing, load_tokenizer
from samestep.tasks.common.towers.whole import Embedded, TowerConfig, WholeTextTower
from samestep.tasks.contrastive.model import ContrastiveModel
from samestep.tasks.contrastive.open_clip.inputs import OpenClipPreprocessing, OpenClipTokenizing, open_tokenizer
from samestep.tasks.contrastive.open_clip.source import read_folder
from samestep.utils.errors import UserError, require
from samestep.utils.files import checksum
from samestep.utils.memory import is_out_of_memory
from samestep.utils.saved import write_model_config

_INPUTS_FOR_A_THREAD = 8  # in one run. The activations of more would leave the processor's cache


class _Graph(nn.Module):
    """A file is only opened when it is first run, since many commands need one tower."""

    def __init__(self, file: Path, width: int) -> None:
        super().__init__()
        self.file, self.width = file, width
        self.files = [file, *file.parent.glob(f"{file.name}.data")]  # weights of over 2 GB lie beside the graph
        self.size_bytes = sum(each.stat().st_size for each in self.files)

    @cached_property
    def config(self) -> TowerConfig:
        return TowerConfig("onnx", self.width, {"files": list(map(checksum, self.files))})

    @cached_property
    def session(self) -> Any:
        runtime = require("onnxruntime", "onnxruntime", "An ONNX export")
        options = runtime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        # Idle threads would spin, and take the cores from those that decode images.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        try:
            return runtime.InferenceSession(self.file, options, providers=["CPUExecutionProvider"])
        except Exception as error:  # its errors have no class in common
            if is_out_of_memory(error):
                raise
            cause = " ".join(str(error).split())[:300]
            raise UserError(f"ONNX Runtime cannot open {self.file} ({cause}). Copy or export it again.") from None

    def run(self, **inputs: Tensor) -> Embedded:
        first, size = next(iter(inputs.values())), _INPUTS_FOR_A_THREAD * torch.get_num_threads()
        arrays = {each.name: inputs[each.name].cpu().contiguous().numpy() for each in self.session.get_inputs()}
        parts = [
            self.session.run(None, {name: each[start : start + size] for name, each in arrays.items()})[0]
            for start in range(0, len(first), size)
        ]
        return Embedded(torch.from_numpy(np.concatenate(parts)).to(first.device))


class _ImageGraph(_Graph):
    def forward(self, pixel_values: Tensor) -> Embedded:
        return self.run(pixel_values=pixel_values)


class _TextGraph(_Graph):
    def forward(self, input_ids: Tensor, attention_mask: Tensor | None = None) -> Embedded:
        mask = torch.ones_like(input_ids) if attention_mask is None else attention_mask
        return self.run(input_ids=input_ids, attention_mask=mask)


class _ImageTower(ImageTower):
    def _measure(self) -> tuple[int, int, tuple[int, int]]:
        self.is_convolutional = False  # the graph takes its pixels in the plain order
        return self.model.width, self.model.width, (1, 1)


class OnnxModel(ContrastiveModel):
    @property
    def size_bytes(self) -> int:
        return int(self.image_tower.model.size_bytes + self.text_tower.model.size_bytes)


def write_card(model: ContrastiveModel, folder: Path, **more: Any) -> None:
    """What `read` needs beside the graphs and the tokenizer. The export is in the space of `model`."""
    tokenizing = model.text_tower.tokenizing
    settings = model.card_settings() | model.whole_settings() | {"space": model.space_id(), "width": model.width}
    settings |= {"logit_scale": model.scale().item(), "preprocessing": asdict(model.preprocessing)}
    settings |= {"fixed_length": tokenizing.fixed_length}
    settings |= {"unread_padding": tokenizing.unread} if isinstance(tokenizing, OpenClipTokenizing) else {}
    write_model_config(folder, "contrastive", layout="onnx", **settings, **more)


def read(folder: Path, card: dict[str, Any]) -> OnnxModel:
    width, length = card["width"], card["max_text_length"]
    kind = OpenClipPreprocessing if "resize_mode" in card["preprocessing"] else Preprocessing
    image = _ImageTower(_ImageGraph(folder / "image.onnx", width), kind.from_json(card["preprocessing"]))
    tokenizing: Tokenizing
    if "unread_padding" in card:
        tokenizing = OpenClipTokenizing.of(open_tokenizer(read_folder(folder), folder), card["unread_padding"], length)
    else:
        tokenizing = Tokenizing(load_tokenizer(folder), length, card["fixed_length"])
    text = WholeTextTower(_TextGraph(folder / "text.onnx", width), tokenizing)
    model = OnnxModel(image, text, nn.Identity(), nn.Identity(), card["loss"], card["logit_scale"], card["logit_bias"])
    model.max_logit_scale = card["max_logit_scale"]
    return model
