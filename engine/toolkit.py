"""What the tasks use of the engine, beside the names of `samestep.engine`. They import no other module of it.

The manual does not show these, so they may change between releases.
"""

from samestep.engine import internals
from samestep.engine.checkpoints import run_folder
from samestep.engine.checkpoints.export import save_weights
from samestep.engine.checkpoints.format import MANIFEST, find_damage, stored_options
from samestep.engine.checkpoints.identity import began_with, different_run
from samestep.engine.checkpoints.kept_options import plain_options
from samestep.engine.checkpoints.run_folder import RESULTS
from samestep.engine.checkpoints.shards import read_shards
from samestep.engine.data.transfer import to_device
from samestep.engine.devices import (
    avoid_planned_attention,
    computing_dtype,
    full_float32,
    has_bf16,
    has_flash_attention,
    memory_meter,
)
from samestep.engine.digests import describe_values, tensors_digest
from samestep.engine.distributed.collectives import all_gather_objects, all_reduce, on_all_ranks, on_main, wide_float
from samestep.engine.distributed.fsdp import running_alone
from samestep.engine.distributed.launch import join_processes, precision_in_use, resolve_precision
from samestep.engine.internals import onednn_linear
from samestep.engine.modules import RunningStatistics, blocks, evaluation_mode
from samestep.engine.protocols import Closure, Direction, Logged
from samestep.engine.randomness.dropout import drop_values, is_keyed
from samestep.engine.randomness.dropout_masks import example_keys, random_order
from samestep.engine.randomness.seeding import borrowed_globals, content_keys, derive_seed
from samestep.engine.reporting.training_log import write_config
from samestep.engine.run.callbacks import Callback
from samestep.engine.weights.deferred import Deferred, computed, values_of
from samestep.engine.weights.files import open_tensors, write_tensors
from samestep.engine.weights.foreign import read_foreign_weights, reading_foreign_weights
from samestep.engine.weights.placement import deferring_weights, loading, place
from samestep.engine.weights.precision import (
    Compression,
    exported_state,
    float32_state,
    identifying_values,
    is_linear,
    reader_of,
    set_export_dtype,
)

__all__ = [
    "MANIFEST",
    "RESULTS",
    "Callback",
    "Closure",
    "Compression",
    "Deferred",
    "Direction",
    "Logged",
    "RunningStatistics",
    "all_gather_objects",
    "all_reduce",
    "avoid_planned_attention",
    "began_with",
    "blocks",
    "borrowed_globals",
    "computed",
    "computing_dtype",
    "content_keys",
    "deferring_weights",
    "derive_seed",
    "describe_values",
    "different_run",
    "drop_values",
    "evaluation_mode",
    "example_keys",
    "exported_state",
    "find_damage",
    "float32_state",
    "full_float32",
    "has_bf16",
    "has_flash_attention",
    "identifying_values",
    "internals",
    "is_keyed",
    "is_linear",
    "join_processes",
    "loading",
    "memory_meter",
    "on_all_ranks",
    "on_main",
    "onednn_linear",
    "open_tensors",
    "place",
    "plain_options",
    "precision_in_use",
    "random_order",
    "read_foreign_weights",
    "read_shards",
    "reader_of",
    "reading_foreign_weights",
    "resolve_precision",
    "run_folder",
    "running_alone",
    "save_weights",
    "set_export_dtype",
    "stored_options",
    "tensors_digest",
    "to_device",
    "values_of",
    "wide_float",
    "write_config",
    "write_tensors",
]
