"""From options to a model that is ready to train."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast

from torch import nn

from samestep.engine.toolkit import deferring_weights
from samestep.readers.image_text.examples import Examples
from samestep.readers.image_text.schema.chats import text_of
from samestep.readers.image_text.schema.rows import BOXES, GROUNDED
from samestep.readers.image_text.streaming.streams import Stream
from samestep.tasks.common.adapters.lora import add_lora, has_lora
from samestep.tasks.common.adapters.options import LoraOptions
from samestep.tasks.common.adapters.quantization import quantize_adapted
from samestep.tasks.common.pretrained import set_dropout
from samestep.tasks.common.speedups import use_speedups
from samestep.tasks.common.towers.image import build_image_tower
from samestep.tasks.vlm.adapters import is_adapter, obstacle_to_training
from samestep.tasks.vlm.data.datasets import sample
from samestep.tasks.vlm.data.prompting import Prompting
from samestep.tasks.vlm.detection.boxes import has_location_tokens
from samestep.tasks.vlm.detection.examples import BoxWriter
from samestep.tasks.vlm.families.composite import CompositeVLM, read_language_model
from samestep.tasks.vlm.families.head_check import check_head
from samestep.tasks.vlm.families.pointer import PointerVLM
from samestep.tasks.vlm.families.prefix import PrefixFormat
from samestep.tasks.vlm.families.tiny_decoder import read_tokenizer, small_decoder, train_tokenizer
from samestep.tasks.vlm.model import VisionLanguageModel
from samestep.tasks.vlm.objectives.dpo import Dpo
from samestep.tasks.vlm.objectives.kto import Kto
from samestep.tasks.vlm.objectives.simpo import SimPo
from samestep.tasks.vlm.options import TINY, PromptOptions, VlmOptions
from samestep.tasks.vlm.saving import open_model, resumed_model
from samestep.utils.errors import UserError
from samestep.utils.logger import Logger
from samestep.utils.saved import read_model_config, saved_model

IMAGE_MODEL = "facebook/dinov2-small"


def build_model(
    args: VlmOptions, source: Path | None = None, data: Examples | Stream | None = None, logger: Logger | None = None
) -> VisionLanguageModel:
    """`source` is a saved model to start from. A tiny language model takes its vocabulary from `data`."""
    with deferring_weights(args):
        name = source or args.model
        if name:
            model = open_model(name, args.image_size, _continues_adapter(name, args, logger))
        else:
            model = _assemble(args, data)
            if logger and args.text_model not in (None, TINY) and not any(each.images for each in sample(data)):
                logger.warn(f"the data has no image. To tune {args.text_model} alone, name it with --model.")
        _check_shaping_options(model, args, name)
        check_head(model.network, str(name or args.text_model))
        warning = model.limit_pixels(args.max_pixels) if args.max_pixels else None
        if warning and logger is not None:
            logger.warn(warning)
        if resumed := resumed_model(args):
            model.prompting = Prompting(**read_model_config(resumed)["prompting"]).with_options(args)
        else:
            _choose_prompting(model, args, data, is_saved=bool(name and saved_model(name)))
        model.starts_trained = bool(name)  # two pretrained parts still need a new projection
        return prepare_for_training(model, args)


def prepare_for_training(model: VisionLanguageModel, args: VlmOptions) -> VisionLanguageModel:
    """Apply the options that say what learns, and how."""
    _choose_what_trains(model, args)
    _choose_objective(model, args)
    use_speedups(model, args.speedups)
    # A layer that is recomputed or compiled must be the same layer each time that it runs.
    model.skips_last_mlp = args.speedups and not (args.gradient_checkpointing or args.compile)
    if args.dropout is not None:
        model.set_dropout(args.dropout)
        if not any(each.requires_grad for each in model.image_tower.parameters()):
            set_dropout(model.image_tower, 0)  # as in the embedding cache, which must not change the step
    if isinstance(model, CompositeVLM):
        model.image_dropout.p = args.image_dropout
    return model


def lr_scales(args: VlmOptions, model: VisionLanguageModel) -> dict[str, float]:
    """Pretrained parts of a new model learn slowly, or its random projection would drag them from what they know.

    In the tiny language model, an update of the projection moves the image's tokens hundreds of times further than an
    update of a token's embedding moves that token. At one learning rate for both, the image drowns the prompt.
    """
    if not isinstance(model, CompositeVLM):
        return {}

    def scale(rate: float | None, default: float) -> float:
        return rate / args.base_lr if rate is not None and args.base_lr else default

    pretrained = scale(args.tower_lr, 1.0 if args.lora_rank else 0.1)
    scales = {} if args.image_model == TINY else {"tower.": pretrained}
    if args.text_model not in (None, TINY) or args.model or args.pretrained_weights:
        return scales | {"network.": pretrained, "projector.": scale(args.projector_lr, 1.0)}
    embedding = "network.model.embed_tokens."
    return scales | {embedding: scale(args.embedding_lr, 10.0), "projector.": scale(args.projector_lr, 0.2)}


def _check_shaping_options(model: VisionLanguageModel, args: VlmOptions, name: object) -> None:
    is_composite = isinstance(model, CompositeVLM)
    if not is_composite and not args.is_demo and (args.image_grid is not None or args.image_dropout):
        raise UserError(f"--image_grid and --image_dropout shape a new model, and {name} is not one. Leave them out.")
    if (args.box_pointer and not isinstance(model, PointerVLM)) or (args.image_layers and not is_composite):
        raise UserError(f"--box_pointer and --image_layers shape a new model, and {name} is not one. Leave them out.")


def _choose_prompting(
    model: VisionLanguageModel, args: VlmOptions, data: Examples | Stream | None, is_saved: bool
) -> None:
    """From a sample of the training data or, in a run that only tests, of the test data."""
    kinds, box_prompts, has_locations = set[str](), set[str](), False
    for example in sample(data):
        kinds.add(example.kind)
        if example.kind == BOXES:
            box_prompts.add(example.prompt)
        else:
            has_locations |= example.kind != GROUNDED and "<loc" in example.text + example.chat
    if not is_saved and "question" in kinds and "prefix" not in kinds:
        model.prompting.prompt_template = model.question_template
    if not is_saved and has_locations and not box_prompts:
        model.prompting.box_format = "loc"  # answers are learned as they are written
    prompting = model.prompting = model.prompting.with_options(args)
    if not box_prompts or (args.test_only and prompting.box_prompt and args.prompt is None):
        return
    # Data sets with different classes each keep their own prompt.
    prompting.box_prompt = box_prompts.pop() if len(box_prompts) == 1 else ""
    if kinds == {BOXES}:
        prompting.box_prompt = args.prompt or prompting.box_prompt
        prompting.prompt = prompting(prompting.box_prompt)


def _continues_adapter(name: str | Path, args: VlmOptions, logger: Logger | None) -> bool:
    """Otherwise an adapter is merged into the weights that the run starts from."""
    folder = saved_model(name) or Path(name).expanduser()
    if not is_adapter(folder) or (args.test_only and not args.lora_rank):
        return False
    obstacle = obstacle_to_training(folder, args.lora_rank, args.lora_alpha)
    if not args.continue_adapter:
        obstacle = obstacle or "--no_continue_adapter is set"
    if obstacle and not args.merge_lora and not args.test_only:
        raise UserError(f"--no_merge_lora cannot continue the adapter in {folder}: {obstacle}.")
    if logger is None or args.test_only:
        return not obstacle
    if obstacle:
        logger.warn(f"The adapter in {folder} is merged, and no adapter will be saved: {obstacle}.")
    else:
        logger.log_messages(f"Training goes on with the adapter in {folder}, in the layers that it adapts.")
    return not obstacle


def _assemble(args: VlmOptions, data: Examples | Stream | None) -> CompositeVLM:
    tower = build_image_tower(
        args.image_model or IMAGE_MODEL, args.image_size, whole_picture=True, layers=args.image_layers
    )
    if args.text_model not in (None, TINY):
        return CompositeVLM(tower, *read_language_model(args.text_model or ""), args.image_grid)
    resumed = resumed_model(args)
    tokenizer = read_tokenizer(resumed / "text_model") if resumed else None
    if tokenizer is None:
        tokenizer = train_tokenizer(_texts(args, data), args.vocab_size)
    images = max((len(example.images) for example in sample(data)), default=1)
    positions = max(images, 1) * (1 + tower.grid[0] * tower.grid[1]) + cast(int, args.max_length)
    network = small_decoder(tokenizer, args, positions)
    if args.box_pointer and not has_location_tokens(tokenizer):
        raise UserError("--box_pointer writes boxes, and the data has none. Leave it out, or name data with boxes.")
    return (PointerVLM if args.box_pointer else CompositeVLM)(tower, network, tokenizer, args.image_grid)


def _texts(args: PromptOptions, data: Examples | Stream | None) -> Iterator[str]:
    """For a new vocabulary: every turn of each example, as the model will read it."""
    prompting = Prompting(PrefixFormat.default_prompt).with_options(args)
    boxes = BoxWriter(args.box_format or "loc", prompt=args.prompt or "")
    for example in map(boxes.written, sample(data)):
        yield from (text_of(turn["content"]) for turn in example.messages[:-2])
        yield prompting(example.prompt)
        yield example.text
        yield from filter(None, [example.rejected_text])


def _choose_objective(model: VisionLanguageModel, args: VlmOptions) -> None:
    if args.objective == "dpo":
        model.objective = Dpo(args.beta)
    elif args.objective == "simpo":
        model.objective = SimPo(args.beta, args.simpo_gamma)
    elif args.objective == "kto":
        model.objective = Kto(args.beta, args.desirable_weight, args.undesirable_weight)


def _choose_what_trains(model: VisionLanguageModel, args: VlmOptions) -> None:
    if not model.format.takes_images and args.freeze in ("text", "both"):
        raise UserError(f"--freeze {args.freeze} leaves nothing of a language model to train. Leave it out.")
    if args.lora_rank and not has_lora(model):
        (_adapt_parts if isinstance(model, CompositeVLM) else _adapt_pretrained)(model, args)
    if args.load_in_4bit:
        quantize_adapted(model)
    if not args.merge_lora and model.base_model is None and not args.test_only:
        raise UserError("--no_merge_lora needs a pretrained --model for the adapter to go on. Leave it out.")
    model.merge_lora = args.merge_lora
    frozen: dict[str, list[nn.Module]] = {
        "none": [],
        "image": model.image_side(),
        "text": model.text_side(),
        "both": [*model.tower_without_projector(), *model.text_side()],
    }
    for module in frozen[args.freeze]:
        module.requires_grad_(False)


def _adapt_pretrained(model: VisionLanguageModel, args: LoraOptions) -> None:
    names = {module: name for name, module in model.network.named_modules()}
    within = {"none": model.network, "image": model.decoder, "text": model.image_tower}
    add_lora(model.network, args.lora_rank, args.lora_alpha, names[within[args.freeze]])


def _adapt_parts(model: Any, args: VlmOptions) -> None:
    """A tiny part has no weights worth keeping, so all of it trains."""
    loaded = bool(args.model or args.pretrained_weights)
    parts = [
        part
        for side, name, part in (
            ("image", args.image_model or IMAGE_MODEL, model.tower.model),
            ("text", args.text_model or TINY, model.network),
        )
        if side != args.freeze and (loaded or name != TINY)
    ]
    if not parts:
        raise UserError(
            "--lora_rank finds no pretrained part that is not frozen. Name a --text_model, or leave it out."
        )
    for part in parts:
        add_lora(part, args.lora_rank, args.lora_alpha)
