"""Loading and saving transformers models, with messages that say what to do."""

import copy
import difflib
import json
import re
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
import transformers
import xxhash
from safetensors import SafetensorError
from torch import Tensor, nn

from samestep.engine.toolkit import (
    Deferred,
    exported_state,
    float32_state,
    internals,
    loading,
    open_tensors,
    set_export_dtype,
    values_of,
    write_tensors,
)
from samestep.utils.errors import UserError
from samestep.utils.memory import is_out_of_memory
from samestep.utils.saved import WEIGHTS, no_model

_DROPOUT_ATTRIBUTES = ("dropout", "dropout_prob", "attention_dropout", "attention_probs_dropout_prob", "attn_pdrop")


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Its load report lists every unused head. What matters in it is checked by `load_model`."""
    logging = transformers.utils.logging
    level, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if bars:
            logging.enable_progress_bar()


def name_and_revision(name: str | Path) -> tuple[str, str | None]:
    """A model on the Hub may be named as OWNER/NAME@REVISION, with a branch, a tag or a commit."""
    pinned = re.fullmatch(r"(\w[\w.-]*(?:/[\w.-]+)?)@([\w./-]+)", str(name))
    return (pinned[1], pinned[2]) if pinned and not Path(name).exists() else (str(name), None)


def load_pretrained(kind: Any, name: str | Path, **settings: Any) -> Any:
    """`kind.from_pretrained(name)` for a config, tokenizer, processor or model. Runs no code from the files."""
    name, revision = name_and_revision(name)
    settings |= {"revision": revision} if revision else {}
    path = Path(name).expanduser()
    if not path.exists() and (str(name).startswith((".", "/", "~")) or len(path.parts) > 2):
        near = [each.name for each in path.parent.iterdir()] if path.parent.is_dir() else []
        close = difflib.get_close_matches(path.name, near, n=1)
        raise UserError(f"The model folder {name} does not exist.{f' Did you mean {close[0]}?' if close else ''}")
    try:
        with quiet_transformers():
            return kind.from_pretrained(str(path) if path.exists() else name, trust_remote_code=False, **settings)
    except Exception as error:
        if _is_from_reading_weights(error):
            raise UserError(
                f"The weights in {name} are cut off, or are not a state dict of tensors. Download or save them again."
            ) from None
        if not isinstance(error, OSError | ValueError | ImportError | SafetensorError):
            raise
        cause = " ".join(str(error).split())[:300]
        if path.exists() or isinstance(error, ImportError):
            raise UserError(f"{name} could not be loaded: {cause}") from None
        spelling = "the name, the revision" if revision else "the name"
        raise UserError(
            f"{name} is not a folder, and could not be loaded from the Hugging Face Hub. Check {spelling} and the "
            f"network. For a gated or private model, accept its licence and run `hf auth login`. ({cause})"
        ) from None


def _is_from_reading_weights(error: Exception) -> bool:
    """A pytorch_model.bin may unpickle to anything, or to nothing, so where it failed says more than the error does."""
    if isinstance(error, OSError | SafetensorError) or is_out_of_memory(error):
        return False
    functions = [frame.f_code.co_name for frame, _ in traceback.walk_tb(error.__traceback__)]
    is_misshapen = isinstance(error, TypeError | AttributeError | ValueError) and "_load_pretrained_model" in functions
    return is_misshapen or "load_state_dict" in functions


def load_config(name: str | Path) -> Any:
    """Of a model on the Hub or in a folder, where a samestep run folder would have been welcome too."""
    path = Path(name).expanduser()
    if path.exists() and not (path / "config.json").exists():
        raise no_model(name)
    return load_pretrained(transformers.AutoConfig, name)


def load_model(kind: Any, name: str | Path, strict: bool = False, unused: tuple[str, ...] = (), **settings: Any) -> Any:
    """In float32. Only weights under `unused` may stay random, and `strict` also refuses those that the model lacks."""
    settings = {"dtype": torch.float32, "output_loading_info": True, "ignore_mismatched_sizes": True} | settings
    # By default, each `.train()` and `.eval()` on a GPU would download kernels from the Hub and run them.
    with internals.reading_weights_with(_deferred_matrices) if loading.get().defers else nullcontext():
        model, report = load_pretrained(kind, name, use_kernels=False, **settings)
    for buffer in (each for each in model.buffers() if isinstance(each, Deferred)):
        torch.utils.swap_tensors(buffer, buffer.read())
    if loading.get().keeps_dtype:
        set_export_dtype(model, load_config(name).dtype or torch.float32)
    missing = [key for key in report["missing_keys"] if not key.startswith(unused)]
    faults = {
        # Classifiers are saved without the pooler that the bare model declares, and no tower uses it.
        "missing": [key for key in missing if not key.startswith("pooler.")],
        "of another shape": [each if isinstance(each, str) else each[0] for each in report["mismatched_keys"]],
        "unexpected": list(report["unexpected_keys"]) if strict else [],
    }
    found = [f"{len(keys)} {fault} ({', '.join(sorted(keys)[:3])})" for fault, keys in faults.items() if keys]
    if found:
        raise UserError(f"The weights in {name} do not fit its {type(model).__name__}: {'; '.join(found)}.")
    return blank_pooler(model) if missing else model


def _deferred_matrices(path: str) -> dict[str, Tensor]:
    """Biases and norms are small, and are read at once."""
    return {
        name: each.as_dtype(torch.float32) if each.ndim > 1 and each.is_floating_point() else each.read()
        for name, each in open_tensors(path).items()
    }


def blank_pooler(model: Any) -> Any:
    """Frozen weights identify a run, and random ones may not be bit-identical on another machine."""
    for parameter in model.pooler.parameters():
        nn.init.zeros_(parameter)
    return model


def save_model(model: Any, folder: Path, weights: Mapping[str, Tensor] | None = None) -> None:
    """What `from_pretrained` reads, written one tensor at a time. `weights` stand in for the model's own."""
    state = dict(weights or exported_state(model))
    for name, original in model.all_tied_weights_keys.items():
        if {name, original} <= state.keys() and model.get_parameter(name) is model.get_parameter(original):
            del state[name]
    own_dtype = model.config.dtype
    with quiet_transformers():
        model.save_pretrained(folder, state_dict={})  # the configuration files
        config = copy.deepcopy(model.config)
        model.config.dtype = own_dtype
        dtype = max(state.values(), key=lambda each: each.numel() * each.is_floating_point()).dtype
        for part in filter(None, (config, *(getattr(config, name) for name in config.sub_configs))):
            part.dtype = dtype
        config.save_pretrained(folder)
    write_tensors(internals.under_saved_names(model, state), Path(folder) / WEIGHTS)


def set_dropout(model: nn.Module, rate: float) -> None:
    """Attention layers keep their rate as a plain number. Stochastic depth is only ever switched off."""
    for layer in model.modules():
        if isinstance(layer, nn.Dropout):
            layer.p = rate
        for name in (*_DROPOUT_ATTRIBUTES, *(("drop_prob", "layerdrop") if rate == 0 else ())):
            if type(vars(layer).get(name)) in (float, int):
                setattr(layer, name, rate)


def model_digest(model: nn.Module) -> str:
    """Names a model by its weights and architecture, wherever it was loaded from."""
    digest = xxhash.xxh3_128()
    config = getattr(model, "config", None)
    settings = config.to_dict() if hasattr(config, "to_dict") else {}  # type: ignore[union-attr]
    incidental = ("_name_or_path", "transformers_version", "architectures", "dtype")
    digest.update(
        json.dumps({k: v for k, v in settings.items() if k not in incidental}, sort_keys=True, default=str).encode()
    )
    _add_weights(digest, model)
    return digest.hexdigest()


def weights_digest(model: nn.Module) -> str:
    """Unlike `model_digest`, it stays the same when a new transformers adds settings to the configuration."""
    digest = xxhash.xxh3_128()
    _add_weights(digest, model)
    return digest.hexdigest()


def _add_weights(digest: xxhash.xxh3_128, model: nn.Module) -> None:
    for name, tensor in float32_state(model).items():
        if not name.startswith("pooler."):
            digest.update(values_of(tensor).cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
