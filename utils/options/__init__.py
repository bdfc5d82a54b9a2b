"""Options: frozen groups of fields, behind flat flags and YAML keys."""

from samestep.utils.options.fields import OptionGroup, option, rules_of
from samestep.utils.options.inference import ArchOptions, DeviceOptions, EmbeddingOptions
from samestep.utils.options.training import (
    BatchOptions,
    CheckpointOptions,
    DataOptions,
    EvaluationOptions,
    LoggingOptions,
    ModelOptions,
    OptimizationOptions,
    SpeedOptions,
    TextOptions,
    TrainOptions,
)

__all__ = [
    "ArchOptions",
    "BatchOptions",
    "CheckpointOptions",
    "DataOptions",
    "DeviceOptions",
    "EmbeddingOptions",
    "EvaluationOptions",
    "LoggingOptions",
    "ModelOptions",
    "OptimizationOptions",
    "OptionGroup",
    "SpeedOptions",
    "TextOptions",
    "TrainOptions",
    "option",
    "rules_of",
]
