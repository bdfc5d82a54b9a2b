"""Where a run is: all that it needs to go on, beside its tensors. Random generators are seeded afresh at each step."""

from dataclasses import dataclass, field
from typing import Any

from samestep.engine.data.order import Position


@dataclass
class State:
    identity: dict[str, Any]
    step: int = 0
    position: Position = field(default_factory=Position)
    processes: int = 1
    micro_batch_size: int = 1
    threads: int = 0
    trainable: list[str] | None = None  # the parameters that require a gradient now
    migrated_options: dict[str, Any] | None = None  # as stored, if the state was read from an earlier format
    traits: dict[str, Any] | None = None  # what the check of a user's model has found
    provisional: bool = False  # saved only because an evaluation follows, and pruned by the next checkpoint
    log_bytes: int = 0
    stable_until: int | None = None  # the last step before the decay of --schedule wsd, whose checkpoint is kept

    evaluated_at: int = 0  # -1 while step 0 awaits its evaluation
    start_metrics: dict[str, float] = field(default_factory=dict)  # of step 0
    last_metrics: dict[str, float] = field(default_factory=dict)
    best_step: int = 0  # of the model in best/
    best_metrics: dict[str, float] = field(default_factory=dict)
    # Intervals and chance levels, as results.json has them.
    last_intervals: dict[str, float] = field(default_factory=dict)
    best_intervals: dict[str, float] = field(default_factory=dict)
    overlaps: list[str] = field(default_factory=list)  # for the model card
    stale_evaluations: int = 0

    skipped_steps: int = 0
    skipped_in_a_row: int = 0
    sound_step: int = 0  # the last step whose weights went on to give an ordinary loss
    loss_ceiling: float = 0.0  # above which a loss is not ordinary

    examples_seen: int = 0
    examples_dropped: int = 0
    dropped: list[list[Any]] = field(default_factory=list)  # file, reason and row of each
