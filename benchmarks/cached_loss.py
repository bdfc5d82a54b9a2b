"""Fine-tuning CLIP in memory for half of the batch's activations, against sentence-transformers' cached loss."""

import math
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from benchmarks import trainers
from benchmarks.harness import Clock, compare
from benchmarks.pairs import PairOptions, read_pairs, shared_batch, train_ours
from samestep.utils.errors import require
from samestep.utils.script import run_script
from tests.cases.clip import write_clip

SCALE = 20.0  # sentence-transformers' own, which it does not learn
_QUARTER_WIDTHS: dict[str, Any] = {
    "vision": {"hidden_size": 192, "intermediate_size": 768, "num_attention_heads": 3},
    "text": {"hidden_size": 128, "intermediate_size": 512, "num_attention_heads": 2},
    "projection_dim": 128,
}


@dataclass
class Options(PairOptions):
    model: str = ""
    """A CLIP model. Default: a random ViT-B/32 at a quarter of its widths."""
    batch_size: int = 256
    micro_batch_size: int = 32
    steps: int = 1


def samestep(options: Options, clock: Clock) -> None:
    def keep_half(args: Any, model: Any, loader: Any) -> None:
        """The first micro-batch has the longest texts, and the engine takes all others to be as large."""
        from samestep.engine.data.transfer import to_device
        from samestep.engine.memory.activations import counting_saved

        longest = loader.dataset.lengths.argsort()[-options.micro_batch_size :]
        batch = loader.collate_fn([loader.dataset[index] for index in longest.tolist()])
        with counting_saved(model.to(options.device)) as saved:
            model.train()(to_device(batch, model.logit_scale.device), embed_only=True)
        args.graph_memory_gb = saved.size * (options.batch_size // options.micro_batch_size // 2) / 2**30

    sizes = {"batch_size": options.batch_size, "micro_batch_size": options.micro_batch_size}
    settings = {"model": options.model, "temperature": 1 / SCALE, "fixed_temperature": True}
    train_ours(options, clock, id, keep_half, **settings, **sizes)


def in_halves(options: Options, clock: Clock) -> None:
    in_micro_batches(replace(options, micro_batch_size=options.batch_size // 2), clock)


def in_micro_batches(options: Options, clock: Clock) -> None:
    import datasets

    library = require("sentence_transformers", "sentence-transformers", "This benchmark")
    model = library.SentenceTransformer(options.model, device=options.device)
    loss = library.sentence_transformer.losses.CachedMultipleNegativesRankingLoss(
        model,
        scale=SCALE,
        mini_batch_size=options.micro_batch_size,
        directions=("query_to_doc", "doc_to_query"),
        partition_mode="per_direction",
    )
    shared = [[model.encode(each, convert_to_tensor=True).clone()] for each in shared_batch(options)]
    clock.losses.append(loss.calculate_loss(shared).item())

    paths, texts = zip(*read_pairs(options.data), strict=True)
    data = datasets.Dataset.from_dict({"image": paths, "text": texts}).cast_column("image", datasets.Image())
    settings = library.SentenceTransformerTrainingArguments(**trainers.settings(clock, options.batch_size, 1e-5))
    callbacks = trainers.ticking(clock, options.batch_size)
    library.SentenceTransformerTrainer(model, settings, data, loss=loss, callbacks=callbacks).train()


def main(options: Options) -> None:
    with tempfile.TemporaryDirectory() as folder:
        if not options.model:
            texts = [text for _, text in read_pairs(options.data)]
            write_clip(Path(folder), texts, **_QUARTER_WIDTHS, logit_scale_init_value=math.log(SCALE))
        name = options.model or "CLIP B/32 at a quarter of its widths"
        title = f"{name}, batch {options.batch_size} in micro-batches of {options.micro_batch_size}"
        peers = {"sentence-transformers": in_micro_batches, "the same, in two halves": in_halves}
        options = replace(options, model=options.model or folder)
        compare(title, options, {"samestep": samestep, **peers}, dict.fromkeys(peers, "samestep"))


if __name__ == "__main__":
    run_script(main, Options)
