"""A peft adapter as the model to use or to train: its base model, and whether training can go on with it."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from samestep.tasks.common.adapters.quantization import round_adapted
from samestep.utils.adapter_libraries import import_peft
from samestep.utils.errors import UserError
from samestep.utils.files import read_json
from samestep.utils.memory import is_out_of_memory

ADAPTER = "adapter_config.json"
_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")  # the initialisations that change no base weight


def is_adapter(folder: Path) -> bool:
    return (folder / ADAPTER).exists() and not (folder / "config.json").exists()


def base_of(adapter: Path) -> str:
    config = read_json(adapter / ADAPTER)
    if config.get("megatron_config"):  # peft would import whichever module the file names
        raise UserError(f"{adapter} is an adapter for Megatron's layers. Name one for a transformers model.")
    base = config.get("base_model_name_or_path")
    if not isinstance(base, str) or (Path(base).is_absolute() and not Path(base).exists()):
        raise UserError(f"The base model of {adapter} ({base}) is not there. Set base_model_name_or_path in {ADAPTER}.")
    is_pinned = config.get("revision") and not Path(base).exists()
    return f"{base}@{config['revision']}" if is_pinned else base


def attach_adapter(network: Any, adapter: Path, trainable: bool = True) -> Any:
    """In place, with the rest of `network` frozen. Returns peft's wrapper."""
    peft = import_peft(f"The adapter in {adapter}")
    with _loading(adapter), warnings.catch_warnings(action="ignore"):
        adapted = peft.PeftModel.from_pretrained(network, str(adapter), is_trainable=trainable)
        # Only this call says which weights found no layer. peft would go on without them.
        report = adapted.load_adapter(str(adapter), "default", is_trainable=trainable, torch_device="cpu")
        if strays := [*report.missing_keys, *report.unexpected_keys]:
            raise ValueError(f"{len(strays)} weights are in only one of the two, such as {strays[0]}")
    return adapted


def merge_adapter(network: Any, adapter: Path, in_4bit: bool) -> Any:
    """The plain model that computes the same. `in_4bit` says that the adapter was trained on quantised weights."""
    adapted = attach_adapter(network, adapter, trainable=False)
    with _loading(adapter):
        if in_4bit:
            round_adapted(adapted)
        network = adapted.merge_and_unload().requires_grad_()
    vars(network).pop("peft_config", None)
    return network


def obstacle_to_training(adapter: Path, rank: int, alpha: float | None) -> str | None:
    """Why a run with these options cannot go on training this adapter, if it cannot."""
    base_of(adapter)
    peft = import_peft(f"The adapter in {adapter}")
    config = read_json(adapter / ADAPTER)
    with _loading(adapter):
        names = list(peft.load_peft_weights(str(adapter), device="cpu"))
    # The loss reads the output layer's weight directly, and an export adds nothing but the product of A and B.
    others = [name for name in names if "lm_head" in name or not name.endswith((".lora_A.weight", ".lora_B.weight"))]
    if others:
        return f"only plain LoRA below the output layer can be trained further, and it has {others[0]}"
    variants = [name for name, value in config.items() if value and name.startswith(("use_", "alora_", "layer_repl"))]
    variants += [] if config.get("init_lora_weights", True) in _KEEP_THE_BASE else ["init_lora_weights"]
    if variant := next((name for name in variants if name != "use_rslora"), None):
        return f"only plain LoRA can be trained further, and its {ADAPTER} sets {variant}"
    if rank != config.get("r"):
        return f"to go on training it, pass its own --lora_rank {config.get('r')}"
    if alpha and alpha != config.get("lora_alpha"):
        return f"to go on training it, pass its own --lora_alpha {config.get('lora_alpha')}"
    return None


@contextmanager
def _loading(adapter: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, RuntimeError, SafetensorError) as error:
        if is_out_of_memory(error):
            raise
        raise UserError(f"The adapter in {adapter} does not load onto {base_of(adapter)}: {str(error)[:300]}") from None
