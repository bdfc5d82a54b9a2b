"""From the options and the data to how a run asks for boxes, writes them and scores them."""

from collections.abc import Iterable
from importlib.util import find_spec

from samestep.readers.image_text.detection.records import BOXES
from samestep.readers.image_text.examples import Examples
from samestep.readers.image_text.schema.rows import Example
from samestep.readers.image_text.streaming.streams import Stream
from samestep.tasks.vlm.detection.boxes import resizing
from samestep.tasks.vlm.detection.examples import BoxWriter, true_boxes
from samestep.tasks.vlm.metrics.boxes import require_pycocotools
from samestep.tasks.vlm.model import VisionLanguageModel
from samestep.tasks.vlm.options import VlmOptions
from samestep.tasks.vlm.pointing import ONE_IMAGE, Pointing
from samestep.utils.errors import UserError
from samestep.utils.logger import Logger

_STREAM_SAMPLE = 2000


def set_box_prompting(
    model: VisionLanguageModel, args: VlmOptions, examples: Iterable[Example], is_saved: bool
) -> None:
    """From a sample of the training data or, in a run that only tests, of the test data."""
    prompting, prompts = model.prompting, set[str]()
    has_others = has_locations = False
    for example in examples:
        if example.kind == BOXES:
            prompts.add(example.prompt)
        else:
            has_others = True
            has_locations |= "<loc" in example.text + example.chat
    if has_locations and not prompts and args.box_format is None and not is_saved:
        prompting.box_format = "loc"  # answers are learned as they are written; a saved model keeps its format
    if not prompts or (args.test_only and prompting.box_prompt and args.prompt is None):
        return
    # Data sets with different classes each keep their own prompt.
    prompting.box_prompt = prompts.pop() if len(prompts) == 1 else ""
    if not has_others:
        prompting.box_prompt = args.prompt or prompting.box_prompt
        prompting.prompt = prompting(prompting.box_prompt)


def box_writer(model: VisionLanguageModel, args: VlmOptions, training: bool) -> BoxWriter:
    format = model.prompting.box_format
    writer = BoxWriter(format, resizing(format, model.processor), model.prompting.box_prompt)
    if training:
        # A pointer knows which boxes are written, so any order will do, and none can be learned by heart.
        writer.flips, writer.shuffles = args.box_flips, isinstance(model, Pointing)
    return writer


def check_boxes(
    model: VisionLanguageModel, args: VlmOptions, splits: dict[str, Examples | Stream], logger: Logger
) -> None:
    """Refuse before the first step what would fail later, and say how boxes are written."""
    kinds: dict[str, set[str]] = {}  # of each split's examples that have boxes
    for name, examples in splits.items():
        for example in examples.sample(_STREAM_SAMPLE) if isinstance(examples, Stream) else examples:
            if isinstance(model, Pointing) and (len(example.images) != 1 or len(example.messages) > 2):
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
