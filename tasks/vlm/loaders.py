"""From the readers' splits to what the engine loads, with a frozen image tower's work done once."""

from dataclasses import replace
from importlib.util import find_spec
from typing import Any, cast

from accelerate import Accelerator, DistributedType
from PIL.Image import Image
from torch import Tensor

from samestep.engine import make_loader
from samestep.engine.toolkit import place
from samestep.readers.image_text.examples import Examples
from samestep.readers.image_text.reader import ImageTextReader
from samestep.readers.image_text.schema.rows import BOXES, PAIR
from samestep.readers.image_text.streaming.streams import Stream
from samestep.readers.splits.names import split_word
from samestep.readers.splits.policy import Splits, needed
from samestep.tasks.common.towers.embedding_cache import fill_cache
from samestep.tasks.common.white_level import choose_white
from samestep.tasks.vlm.data.datasets import AnswerDataset, AnswerStream, ChatEncoder, sample
from samestep.tasks.vlm.data.formats import NO_SYSTEM
from samestep.tasks.vlm.data.preferences import PreferenceDataset
from samestep.tasks.vlm.data.prompting import count_systems, quoted
from samestep.tasks.vlm.detection.boxes import resizing
from samestep.tasks.vlm.detection.examples import BoxWriter, true_boxes
from samestep.tasks.vlm.families.pointer import ONE_IMAGE, PointerVLM
from samestep.tasks.vlm.metrics.boxes import require_pycocotools
from samestep.tasks.vlm.model import VisionLanguageModel
from samestep.tasks.vlm.options import AugmentationOptions, PromptOptions, VlmOptions
from samestep.tasks.vlm.preferences.setup import add_reference, check_kinds
from samestep.tasks.vlm.saving import resumed_model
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
    wanted = {name: examples for name, examples in needed(splits, args.test_only).items() if examples is not None}
    if model.max_positions - model.format.image_tokens < 2:
        raise UserError(f"The image fills the model's {model.max_positions} positions. Lower --image_grid.")
    is_supervised = args.objective == "sft"
    if not is_supervised:
        check_kinds(args.objective, wanted)
    model.format.fix_date()
    is_new = "train" in wanted and resumed_model(args) is None
    if is_new:
        model.prompting.causal_turns = True
    peaks = cast(ImageTextReader, splits.reader).brightest(splits.train)
    model.prompting.white = choose_white(args, model.prompting.white, peaks, logger)
    systems = _choose_systems(args, wanted, model, logger, is_new)
    _check_boxes(model, args, wanted, logger)
    datasets: dict[str, AnswerDataset | AnswerStream] = {}
    for name, examples in wanted.items():
        encoder = ChatEncoder(
            model.format,
            replace(model.prompting, system=systems[name]),
            cast(int, args.max_length),
            model.max_positions,
            min_crop=args.min_crop_area if name == "train" else 1.0,
            shares_rows=args.speedups and model.shares_rows,
            boxes=_box_writer(model, args, training=name == "train"),
            shares_prompt=model.shares_rows,
        )
        if isinstance(examples, Stream):
            datasets[name] = AnswerStream(examples, encoder)
        else:
            datasets[name] = dataset = (AnswerDataset if is_supervised else PreferenceDataset)(examples, encoder)
            splits.leave_out(name, dataset.examples, dataset.bad)
            _report_lengths(dataset, name, args, logger)

    measured = {name: each for name, each in datasets.items() if isinstance(each, AnswerDataset)}
    if any(each.bad for each in measured.values()):
        splits.report_bad(logger, args)
    # The limit is saved as part of the model, so the test's answers play no part in it.
    known = measured.get("train") or measured.get("val")
    if args.max_new_tokens is None and known and not args.test_only:
        model.prompting.max_new_tokens = max(int(known.answer_lengths.max()), _FEWEST_NEW_TOKENS)
    if model.prompting.prompt_template != "{}":
        logger.log_messages(f"Prompts are put into '{model.prompting.prompt_template}' (--prompt_template).")
    is_frozen = not any(each.requires_grad for module in model.image_side() for each in module.parameters())
    if args.image_cache and is_frozen and (key := model.cache_key()):
        for name, dataset in measured.items():
            is_augmented = dataset.encoder.min_crop < 1 or dataset.encoder.boxes.flips != "none"
            if not is_augmented and dataset.examples.widths.any():
                what = f"{split_word(name)} images"
                _use_cache(
                    dataset,
                    f"{key} {args.speedups} {model.prompting.white}",
                    what,
                    model,
                    accelerator,
                    logger,
                    args.num_workers,
                )
    if not is_supervised:
        compared = {name: each for name, each in measured.items() if isinstance(each, PreferenceDataset) and len(each)}
        add_reference(compared, model, args, logger)
    if "train" in datasets and model.format.takes_images:
        _choose_dummy_image(datasets["train"], model, accelerator)
    return by_split({name: make_loader(dataset, dataset.collate) for name, dataset in datasets.items()})


def _choose_systems(
    args: PromptOptions, splits: dict[str, Examples | Stream], model: VisionLanguageModel, logger: Logger, is_new: bool
) -> dict[str, str]:
    """Set a new run's system prompt, and return that of each split's examples that have none."""
    prompting = model.prompting
    if prompting.system and not model.format.has_system:
        raise UserError(f"--system cannot be used: {NO_SYSTEM}.")
    chosen = {}
    for name, examples in splits.items():
        own = count_systems(sample(examples, most=None))
        ((commonest, count),) = own.most_common(1) or [("", 0)]
        if name == "train" and is_new and args.system is None and any(own):
            prompting.system = commonest
            if len(own) > 1:
                saved = f"the commonest, {quoted(commonest)}" if commonest else "none, which is the commonest"
                logger.warn(
                    f"The training examples have different system prompts, and each is learned with its own. The model "
                    f"is saved with {saved} ({count:,} of {own.total():,}). To ask it with another, pass --system."
                )
            else:
                logger.log_messages(f"The system prompt {quoted(commonest)} is saved with the model.")
        chosen[name] = prompting.system if args.system is not None or not any(own) else ""
        if chosen[name] and own[""]:
            logger.log_messages(f"The {split_word(name)} examples without a system prompt get {quoted(chosen[name])}.")
    return chosen


def _box_writer(model: VisionLanguageModel, args: AugmentationOptions, training: bool) -> BoxWriter:
    format = model.prompting.box_format
    writer = BoxWriter(format, resizing(format, model.processor), model.prompting.box_prompt)
    if training:
        # A pointer knows which boxes are written, so any order will do, and none can be learned by heart.
        writer.flips, writer.shuffles = args.box_flips, isinstance(model, PointerVLM)
    return writer


def _check_boxes(
    model: VisionLanguageModel, args: VlmOptions, splits: dict[str, Examples | Stream], logger: Logger
) -> None:
    """Refuse before the first step what would fail later, and say how boxes are written."""
    kinds: dict[str, set[str]] = {}  # of each split's examples that have boxes
    for name, examples in splits.items():
        for example in sample(examples, most=None):
            if isinstance(model, PointerVLM) and (len(example.images) != 1 or len(example.messages) > 2):
                raise UserError(f"{ONE_IMAGE}, which {example.file} (row {example.row}) is not. Leave that row out.")
            if example.kind == BOXES or ("<loc" in example.text and true_boxes(example)):
                kinds.setdefault(name, set()).add(example.kind)
    scored = set[str]().union(*(own for name, own in kinds.items() if name != "train"))
    if args.box_flips != "none" and "train" in splits and "train" not in kinds:
        raise UserError("--box_flips flips images with boxes, and the training data has none. Leave it out.")
    if BOXES in scored or (scored and "map" in args.criterion):
        require_pycocotools()
    elif scored and find_spec("pycocotools") is None:
        logger.warn("Boxes are scored by iou alone. For map50 and map, run: pip install pycocotools")
    if kinds:
        logger.log_messages(f"Boxes are written as {model.prompting.box_format} (--box_format).")


def _choose_dummy_image(
    dataset: AnswerDataset | AnswerStream, model: VisionLanguageModel, accelerator: Accelerator
) -> None:
    """Shards are all-gathered, and gradients reduced, only if every rank runs the image side in every micro-batch.

    One process does the same, since an optimizer tells a gradient of zero from none.
    """
    first = None
    if isinstance(dataset, AnswerDataset):
        has_image = dataset.examples.widths > 0
        if not has_image.any():
            return
        first = dataset.images(int(has_image.argmax()))[0] if dataset.cache is not None else None
    of_text = {parameter for module in model.text_side() for parameter in module.parameters()}
    learns = any(parameter.requires_grad and parameter not in of_text for parameter in model.parameters())
    is_sharded = accelerator.distributed_type in (DistributedType.FSDP, DistributedType.DEEPSPEED)
    if learns or (is_sharded and first is None):
        dataset.encoder.dummy_image = model.format.blank() if first is None else model.format.preprocess(first)


def _report_lengths(dataset: AnswerDataset, name: str, args: PromptOptions, logger: Logger) -> None:
    if dataset.cut:
        first = dataset.examples[min(dataset.cut)]
        limit = dataset.encoder.limit(first)
        fix = "Raise --max_length" if limit == args.max_length else "The model has no more positions"
        lost = sum(kept.count(0) for kept in dataset.cut.values())
        what = "chats" if any(len(kept) > 1 for kept in dataset.cut.values()) else "answers"
        what = "pairs" if first.kind == PAIR else what
        logger.warn(
            f"{len(dataset.cut):,} of {len(dataset):,} {split_word(name)} {what} lose their end to the limit of "
            f"{limit} tokens{f', with {lost:,} whole answers' if lost else ''}. "
            f"The first is in {first.file}{f' (row {first.row})' if first.row else ''}. {fix}."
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
    positions, ids = dataset.examples.all_images()

    def read(index: int) -> Image:
        number = index - int(positions.searchsorted(positions[index]))
        return dataset.examples[positions[index]].open(model.format.image_size, number, model.prompting.white)

    def embed(images: list[Image]) -> Tensor | list[Tensor]:
        return model.embed(images, accelerator.device)

    # Only the image side goes to the device: under FSDP the unsharded model may not fit there.
    for module in model.image_side():
        place(module, accelerator).eval()
    rows = min(max(_TOKENS_IN_A_CHUNK // model.cached_tokens, 32), 1024)
    dataset.cache = fill_cache(key, ids, embed, accelerator, logger, what, rows, read, workers)
