"""The contrastive loss alone, forward and backward: in tiles, against the full logit matrix."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from benchmarks.harness import BenchOptions, Clock, compare, peak_bytes, take_turns
from samestep.utils.script import run_script


@dataclass
class Options(BenchOptions):
    batch_size: int = 16_384
    large_batch_size: int = 65_536
    """Only the tiled loss runs at this size, once. 0 leaves it out."""
    width: int = 512
    steps: int = 1


def _repeat(options: Options, clock: Clock, loss_of: Callable[[Any, Any, Any], Any]) -> None:
    import torch

    torch.manual_seed(0)
    images, texts = (torch.randn(options.batch_size, options.width, device=options.device) for _ in range(2))
    leaves = [each.div_(each.norm(dim=1, keepdim=True)).requires_grad_() for each in (images, texts)]
    leaves.append(torch.tensor(1 / 0.07, device=options.device, requires_grad=True))
    clock.baseline = peak_bytes(options.device)
    while True:
        loss = loss_of(*leaves)
        torch.autograd.grad(loss, leaves)
        clock.tick(loss.item(), options.batch_size)


def tiled(options: Options, clock: Clock) -> None:
    import torch

    from samestep.tasks.common.dual_encoder.loss import Tiles, info_nce

    ids = torch.arange(options.batch_size, device=options.device)
    _repeat(options, clock, lambda *leaves: info_nce(*leaves, Tiles(ids, ids)))  # type: ignore[call-arg]


def whole_matrix(options: Options, clock: Clock) -> None:
    import torch
    from torch.nn.functional import cross_entropy

    def loss_of(images: Any, texts: Any, scale: Any) -> Any:
        logits, labels = (scale * images) @ texts.T, torch.arange(len(images), device=options.device)
        return (cross_entropy(logits, labels) + cross_entropy(logits.T, labels)) / 2

    _repeat(options, clock, loss_of)


def main(options: Options) -> None:
    title = (
        f"InfoNCE at batch {options.batch_size:,}, width {options.width}; memory is what the loss adds to its inputs"
    )
    found = compare(title, options, {"tiled": tiled, "whole matrix": whole_matrix}, {"tiled": "whole matrix"})
    print(f"  The tiled loss needs 1/{found['whole matrix'].peak_bytes / found['tiled'].peak_bytes:.0f} of the memory.")
    if options.large_batch_size:
        large = replace(options, batch_size=options.large_batch_size, pairs=0, warm_up=1)
        peak = take_turns(large, {"tiled": tiled})["tiled"].peak_bytes
        print(f"  At batch {large.batch_size:,} it adds {peak / 2**20:.0f} MB.")


if __name__ == "__main__":
    run_script(main, Options)
