"""What each of the speedups gains by itself, with random weights."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any
from unittest import mock

from benchmarks import paligemma
from benchmarks.harness import BenchOptions, Clock, compare
from samestep.utils.errors import UserError
from samestep.utils.script import run_script


@dataclass
class Options(BenchOptions):
    """Each piece of work with and without one speedup, on a CPU in fp32."""

    work: tuple[str, ...] = ()
    """Any of clip, dinov2, onednn_vit, onednn_text, last_mlp, tied_gradient and huge_pages. Default: all."""
    threads: int = 1
    """CPU threads of each side."""
    pairs: int = 25
    """Timed turns of each side. Many short ones, since the gains are near a shared machine's noise."""
    steps: int = 1
    """Steps in a turn."""
    warm_up: int = 2
    """Steps before the first turn."""


def repeat(clock: Clock, model: Any, output: Callable[[], Any]) -> None:
    """Forward and backward, with the allocator setting of a run."""
    from samestep.engine.devices import keep_freed_memory

    keep_freed_memory()
    while True:
        loss = output().abs().mean()
        loss.backward()
        model.zero_grad()
        clock.tick(loss.item())


def class_token(clock: Clock, enabled: bool, kind: str, batch: int, **settings: int) -> None:
    import torch
    import transformers as hf

    from samestep.tasks.common.speedups.last_block import finish_only_class_token

    model = hf.AutoModel.from_config(hf.AutoConfig.for_model(kind, **settings))
    pixels = torch.randn(batch, 3, model.config.image_size, model.config.image_size)
    if enabled:
        finish_only_class_token(model)
    repeat(clock, model, lambda: model(pixel_values=pixels).pooler_output[:, 0])


def onednn(clock: Clock, enabled: bool, kind: str, shape: tuple[int, ...], **settings: int) -> None:
    import torch
    import transformers as hf

    from samestep.tasks.common.speedups import speed_up_layers

    model = hf.AutoModel.from_config(hf.AutoConfig.for_model(kind, **settings)).eval()
    inputs = {"inputs_embeds" if len(shape) == 3 else "pixel_values": torch.randn(shape)}
    speed_up_layers(model, enabled)
    repeat(clock, model, lambda: model(**inputs).pooler_output)


def paligemma_step(clock: Clock, enabled: bool, name: str, plain: Callable[..., Any]) -> None:
    """Without the speedup, `plain` stands in for the function of this name."""
    if not enabled:
        mock.patch(f"samestep.tasks.{name}", plain).start()
    shared = {key: value for key, value in asdict(clock.options).items() if key != "work"}
    paligemma.ours(paligemma.Options(**shared), clock)


_MINILM: dict[str, Any] = {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536}
WORK: dict[str, tuple[str, Callable[[Clock, bool], None]]] = {
    "clip": ("Only the class token: CLIP B/32, batch 4", partial(class_token, kind="clip_vision_model", batch=4)),
    "dinov2": (
        "Only the class token: DINOv2-S, 112 px, batch 8",
        partial(class_token, kind="dinov2", batch=8, hidden_size=384, num_attention_heads=6, image_size=112),
    ),
    "onednn_vit": (
        "oneDNN's linear layers, if this processor uses them: CLIP B/32, batch 8",
        partial(onednn, kind="clip_vision_model", shape=(8, 3, 224, 224)),
    ),
    "onednn_text": (
        "oneDNN's linear layers, if this processor uses them: MiniLM, 64 texts of 14 tokens",
        partial(onednn, kind="bert", shape=(64, 14, 384), **_MINILM),
    ),
    "last_mlp": (
        "The last MLP only at answer tokens: PaliGemma",
        partial(paligemma_step, name="vlm.model.last_mlp_only_at", plain=lambda *_: nullcontext()),
    ),
    "tied_gradient": (
        "One gradient for tied embeddings: PaliGemma",
        partial(paligemma_step, name="vlm.prefix.tied_lookup", plain=lambda table, ids, weight: (table(ids), weight)),
    ),
    "huge_pages": (
        "That gradient in huge pages, reused: PaliGemma",
        partial(paligemma_step, name="vlm.loss.huge_pages.empty_like", plain=lambda like: like.new_empty(like.shape)),
    ),
}


def side(options: Options, clock: Clock, enabled: bool) -> None:
    import torch

    torch.manual_seed(0)
    WORK[options.work[0]][1](clock, enabled)


def with_it(options: Options, clock: Clock) -> None:
    side(options, clock, enabled=True)


def without_it(options: Options, clock: Clock) -> None:
    side(options, clock, enabled=False)


def main(options: Options) -> None:
    if (options.device, options.precision) != ("cpu", "no"):
        raise UserError("This benchmark runs on a CPU in fp32. Leave out --device and --precision.")
    if unknown := [name for name in options.work if name not in WORK]:
        raise UserError(f"--work takes {', '.join(WORK)}, and not {unknown[0]}.")
    for name in options.work or WORK:
        sides = {"with": with_it, "without": without_it}
        compare(WORK[name][0], replace(options, work=(name,)), sides, same_loss={"with": "without"})


if __name__ == "__main__":
    run_script(main, Options)
