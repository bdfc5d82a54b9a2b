"""What the promises cost: keyed dropout against torch's, and --bitwise against an ordinary run."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from benchmarks.harness import Clock, compare, spread
from benchmarks.pairs import PairOptions, train_ours
from samestep.utils.script import run_script


@dataclass
class Options(PairOptions):
    """ResNet-18 + MiniLM with its own dropout, in micro-batches of 16."""

    batch_size: int = 64
    image_model: str = "microsoft/resnet-18"
    text_model: str = "sentence-transformers/all-MiniLM-L6-v2"


def side(options: Options, clock: Clock, **settings: Any) -> None:
    towers = {"image_model": options.image_model, "text_model": options.text_model, "image_size": 96}
    train_ours(options, clock, lambda _: None, batch_size=options.batch_size, micro_batch_size=16, **towers, **settings)


def default(options: Options, clock: Clock) -> None:
    side(options, clock)


def native_dropout(options: Options, clock: Clock) -> None:
    side(options, clock, native_dropout=True)


def bitwise(options: Options, clock: Clock) -> None:
    side(options, clock, bitwise=True)


def one_layer(options: Options) -> None:
    """Forward and backward, six calls to a micro-batch, as the layers of a small model share their hashes."""
    import torch

    from samestep.engine.randomness import dropout, dropout_masks

    def seconds(layer: Callable[[torch.Tensor], torch.Tensor], values: torch.Tensor) -> float:
        began = time.process_time()
        for step in range(10):
            dropout_masks.begin_micro_batch(dropout_masks.Layout(torch.arange(len(values))), step)
            for _ in range(6):
                layer(values).backward(values)
        return time.process_time() - began

    torch.set_num_threads(1)
    functional = torch.nn.functional
    plain = (partial(dropout.dropout, p=0.1), partial(functional.dropout, p=0.1))
    attention = [
        partial(lambda f, x: f(x, x, x, dropout_p=0.1), f)
        for f in (dropout.attention, functional.scaled_dot_product_attention)
    ]
    cases = {
        (64, 16, 384): plain,
        (16, 64, 14, 14): plain,
        (64, 384): plain,
        (64, 128): plain,
        (16, 12, 64, 32): attention,
    }
    print("\nKeyed dropout against torch's on one CPU thread: speed-up by CPU time")
    for shape, (ours, theirs) in cases.items():
        values = torch.randn(shape, requires_grad=True)
        ratios = [seconds(theirs, values) / seconds(ours, values) for _ in range(options.pairs + 1)][1:]
        print(f"  {'attention' if ours is attention[0] else 'dropout':10}{list(shape)!s:20}{spread(ratios)}")


def main(options: Options) -> None:
    one_layer(options)
    sides = {"default": default, "--native_dropout": native_dropout, "--bitwise": bitwise}
    compare(f"ResNet-18 + MiniLM, 96 px, batch {options.batch_size} in micro-batches of 16", options, sides)


if __name__ == "__main__":
    run_script(main, Options)
