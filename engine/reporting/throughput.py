"""How much a run gets through: examples, tokens and images a second, and model FLOPs utilisation (MFU)."""

import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.utils.flop_counter import flop_registry

from samestep.engine import internals
from samestep.engine.data.loading import StepBatch
from samestep.engine.data.order import Position
from samestep.engine.devices import device_name
from samestep.engine.distributed.backends import is_sharded
from samestep.engine.distributed.collectives import all_gather_objects
from samestep.engine.memory.dry_run import DryRun
from samestep.engine.protocols import CountsWork, implements
from samestep.utils.options import BatchOptions
from samestep.utils.outages import Outage

# Dense bf16 TFLOPs a second, as the makers state them. The first pattern that the device's name has counts.
_PEAKS = {
    "A100": 312,
    "H100 NVL": 835,
    "H100 PCIe": 756,
    "H100|H200": 989,
    "GB200|GB300": 2500,
    "B200|B300": 2250,
    "L40S": 362,
    "RTX A6000": 155,
    "MI300X|MI325X": 1300,
}
_SAMPLE = 8  # examples whose FLOPs are counted
_FUSED_ATTENTION = re.compile("::_scaled_dot_product_(flash|efficient|cudnn|fused)_|::_varlen_attn")


def peak_flops(name: str) -> float | None:
    return next((peak * 1e12 for pattern, peak in _PEAKS.items() if re.search(rf"\b({pattern})\b", name)), None)


@dataclass
class Throughput:
    module: nn.Module
    peak_flops: float | None = None  # of all devices together
    flops_per_unit: float = 0.0  # of the first thing that the model counts, or else of an example

    @classmethod
    def of(cls, args: BatchOptions, dry_run: DryRun, micro_batch_size: int) -> "Throughput":
        """Where the device's peak is known, this counts the FLOPs of a few examples. All processes call it."""
        accelerator, module = dry_run.backend.accelerator, dry_run.backend.module
        peak = peak_flops(device_name(accelerator.device))
        # Under FSDP a pass is a collective, so either all processes make it or none does.
        if not all(all_gather_objects(accelerator, peak is not None)) or peak is None or dry_run.may_use_up_data:
            return cls(module)
        try:
            step = next(dry_run.source.steps(args.seed, args.batch_size, Position(), training=True))
            count = 1 if dry_run.source.items_are_batches else min(_SAMPLE, micro_batch_size)
            stride = math.ceil(len(step.items) / count)
            items = step.items[stride // 2 :: stride]  # they may be sorted by length
            with dry_run.restoring():
                loaded = dry_run.load(items)
                with FlopCounter() as counter:  # type: ignore[no-untyped-call]
                    dry_run.run(loaded)
            units = next(iter(cls(module).work(loaded, loaded.examples).values()))
            return cls(module, peak * accelerator.num_processes, counter.flops / units)
        except Exception as error:  # A figure for the curious must not end a run, and the first step shows any fault.
            if isinstance(error, Outage) or is_sharded(module):
                raise
            return cls(module)

    def work(self, loaded: StepBatch, examples: int) -> dict[str, float]:
        """A step's counts. Each process has a like share of the lengths, so this one's are scaled up to all."""
        own: Counter[str] = Counter()
        for batch, numbers in zip(loaded.batches, loaded.numbers, strict=False):
            if numbers and implements(self.module, CountsWork):
                own.update(self.module.count_work(batch))
        work = {name: count * examples / loaded.examples for name, count in own.items()} | {"examples": examples}
        if self.peak_flops:
            work["flops"] = self.flops_per_unit * next(iter(work.values()))
        return work

    def rates(self, work: Mapping[str, float]) -> dict[str, float]:
        """From counts and the "seconds" that they took. "mfu" is a fraction of the peak."""
        rates = {name: count / work["seconds"] for name, count in work.items() if name != "seconds"}
        if self.peak_flops:
            rates["mfu"] = rates.pop("flops") / self.peak_flops
        return rates


class FlopCounter(internals.DispatchMode):
    """Mostly by torch's formulas. Unlike its FlopCounterMode, this leaves out what activation checkpointing repeats."""

    flops = 0

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **kwargs or {})
        if internals.is_in_backward() and torch.is_grad_enabled():  # it is recomputed
            return result
        if _FUSED_ATTENTION.search(operator.name()):
            self.flops += _attention_flops(operator.name(), args)
        elif operator.overloadpacket in flop_registry:
            operands = [each for each in args if not isinstance(each, torch.dtype)]  # no formula takes an `out_dtype`
            self.flops += flop_registry[operator.overloadpacket](*operands, **kwargs or {}, out_val=result)
        return result


def _attention_flops(name: str, args: Sequence[Any]) -> int:
    """Two products forward and four backward. torch's own formulas refuse grouped queries before 2.13."""
    is_backward = "backward" in name
    query, key, value, *others = args[1:] if is_backward else args
    if "varlen" in name:  # [tokens, heads, head width]
        bounds = next(each for each in others if each.dtype == torch.int32)
        pairs = query.shape[1] * sum(length**2 for length in bounds.diff().tolist())
    else:
        pairs = query.shape[:-1].numel() * key.shape[-2]
    return int(2 * pairs * (query.shape[-1] + value.shape[-1]) * (2 if is_backward else 1))
