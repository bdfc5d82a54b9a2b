"""From the readers' splits to what the engine loads, with a frozen image tower's work done once."""

from typing import Any

from accelerate import Accelerator
from PIL.Image import Image
from torch import Tensor

from samestep.engine import make_loader
from samestep.engine.weights.placement import place
from samestep.readers.image_text.streams import Stream
from samestep.readers.split_names import split_word
from samestep.readers.splits import Splits, needed
from samestep.tasks.common.embedding_cache import fill_cache
from samestep.tasks.vlm.answers import AnswerDataset, AnswerStream
from samestep.tasks.vlm.model import VisionLanguageModel
from samestep.tasks.vlm.options import VlmOptions
from samestep.utils.errors import UserError
from samestep.utils.logger import Logger
from samestep.utils.named_sets import by_split

_FEWEST_NEW_TOKENS = 32
_TOKENS_IN_A_CHUNK = 1 << 15  # of the cache, which is built in memory: 150 MB for PaliGemma


def make_loaders(
    args: VlmOptions, splits: Splits[Any], model: VisionLanguageModel, accelerator: Accelerator, logger: Logger
) -> list[Any]:
    """For training, validation and test. Each is None where there is no such data, or no use for it.

    Named sets give a dict of loaders.
    """
    wanted = needed(splits, args.test_only)
    limit = min(args.max_length, model.text_positions)
    if limit < 2:
        raise UserError(f"The image fills the model's {model.max_positions} positions. Lower --image_grid.")
    datasets: dict[str, AnswerDataset | AnswerStream] = {}
    for name, examples in wanted.items():
        crop = args.min_crop_area if name == "train" else 1.0
        if isinstance(examples, Stream):
            datasets[name] = AnswerStream(examples, model.format, model.prompting, limit, crop)
        elif examples is not None:
            datasets[name] = dataset = AnswerDataset(examples, model.format, model.prompting, limit, crop)
            splits.leave_out(name, dataset.examples, dataset.bad)
            _report_lengths(dataset, name, args, logger)

    measured = {name: each for name, each in datasets.items() if isinstance(each, AnswerDataset)}
    if any(each.bad for each in measured.values()):
        splits.report_bad(logger, args)
    # The limit is saved as part of the model, so the test's answers play no part in it.
    if args.max_new_tokens is None and (known := measured.get("train") or measured.get("val")) and not args.test_only:
        model.prompting.max_new_tokens = max(int(known.answer_lengths.max()), _FEWEST_NEW_TOKENS)
    if model.prompting.prompt_template != "{}":
        logger.log_messages(f"Prompts are put into '{model.prompting.prompt_template}' (--prompt_template).")
    is_frozen = not any(each.requires_grad for module in model.image_side() for each in module.parameters())
    if args.image_cache and is_frozen and (key := model.cache_key()):
        for name, dataset in measured.items():
            if dataset.min_crop == 1:
                what = f"{split_word(name)} images"
                _use_cache(dataset, f"{key} {args.speedups}", what, model, accelerator, logger, args.num_workers)
    return by_split({name: make_loader(dataset, dataset.collate) for name, dataset in datasets.items()})


def _report_lengths(dataset: AnswerDataset, name: str, args: VlmOptions, logger: Logger) -> None:
    if dataset.cut:
        first = dataset.examples[dataset.cut[0]]
        fix = "Raise --max_length" if dataset.max_length == args.max_length else "The model has no more positions"
        logger.warn(
            f"{len(dataset.cut):,} of {len(dataset):,} {split_word(name)} answers lose their end to the limit of "
            f"{dataset.max_length} tokens. The first is in {first.file}{f' (row {first.row})' if first.row else ''}. "
            f"{fix}."
        )


def _use_cache(
    dataset: AnswerDataset,
    key: str,
    what: str,
    model: VisionLanguageModel,
    accelerator: Accelerator,
    logger: Logger,
    workers: int | None,
) -> None:
    def read(index: int) -> Image:
        return dataset.examples[index].open(model.format.image_size)

    def embed(pictures: list[Image]) -> Tensor:
        return model.embed(pictures, accelerator.device)

    # Only the image side goes to the device: under FSDP the unsharded model may not fit there.
    for module in model.image_side():
        place(module, accelerator).eval()
    rows = min(max(_TOKENS_IN_A_CHUNK // model.cached_tokens, 32), 1024)
    dataset.cache = fill_cache(key, dataset.examples.image_ids, embed, accelerator, logger, what, rows, read, workers)
