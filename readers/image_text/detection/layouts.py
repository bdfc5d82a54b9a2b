"""Which layout of boxes a file or a folder is in, if any."""

from pathlib import Path

from samestep.readers.image_text.detection.coco import coco_part, is_coco
from samestep.readers.image_text.detection.files import folder_split
from samestep.readers.image_text.detection.tools import tool_parts
from samestep.readers.image_text.detection.voc import voc_parts
from samestep.readers.image_text.detection.yolo import config_part, read_config, yolo_parts
from samestep.readers.image_text.options import PromptSourceOptions, SourceOptions
from samestep.readers.image_text.schema.rows import Part
from samestep.readers.io.paths import walk
from samestep.readers.splits.names import SPLITS, split_in
from samestep.utils.errors import UserError

_MAX_JSON_FILES = 100  # more are files beside each image


def reads_boxes(options: SourceOptions) -> bool:
    return isinstance(options, PromptSourceOptions) and not options.text_column


def box_file_parts(path: Path, options: SourceOptions) -> list[Part]:
    """A COCO file, a data.yaml, one list of ImageSets/Main, or a labelling tool's export."""
    if not reads_boxes(options):
        return []
    if is_coco(path):
        return [coco_part(path, split_in(path.name), options)]
    if config := read_config(path):
        return [config_part(path, config, options)]
    if path.resolve().match("ImageSets/Main/*.txt"):
        folder = path.resolve().parents[2]
        return voc_parts(folder, list(walk(folder)), options, path)
    return tool_parts(path.parent, [path.name], options)


def box_folder_parts(folder: Path, options: SourceOptions) -> list[Part]:
    if not reads_boxes(options):
        return []
    files = list(walk(folder))
    layouts = (_coco_parts, voc_parts, yolo_parts, tool_parts)
    return next(filter(None, (parts(folder, files, options) for parts in layouts)), [])


def _coco_parts(folder: Path, files: list[str], options: SourceOptions) -> list[Part]:
    names = [name for name in files if name.lower().endswith(".json")]
    names = [name for name in names if Path(name).name.startswith("instances")] or names
    found = [name for name in names if is_coco(folder / name)] if len(names) <= _MAX_JSON_FILES else []
    splits = {name: split_in(Path(name).name) or folder_split(name) for name in found}
    if len(found) > 1 and None in splits.values() and "train" in splits.values():
        # Such a file is usually all of the data, from which the others were made.
        unnamed = next(name for name in found if splits[name] is None)
        raise UserError(
            f"{folder / unnamed} is not named as a split, and other COCO files in {folder} are. "
            "Name the files to read with --train_data, --val_data and --test_data."
        )
    found.sort(key=lambda name: SPLITS.index(splits[name] or "train"))
    return [coco_part(folder / name, splits[name], options) for name in found]
