"""Give each image the label that a contrastive model finds nearest: one of its own classes, or any, zero-shot."""

from dataclasses import dataclass
from pathlib import Path

from tyro.conf import Positional

from samestep.utils.errors import UserError
from samestep.utils.options import EmbeddingOptions
from samestep.utils.script import run_script
from samestep.utils.text.terminal import one_line, say


@dataclass
class Options(EmbeddingOptions):
    """Prints a path, a label and its probability among the labels on each line."""

    model: Positional[str]
    """A run folder, a saved model, or a CLIP or SigLIP model."""
    images: Positional[tuple[Path, ...]]
    """Image files or folders."""
    labels: tuple[str, ...] = ()
    """Two or more, as separate words or as one list with commas. Default: the classes that the model was trained on."""
    template: str | None = None
    """Makes a caption from a label, such as 'a photo of a {}'. Default: the label alone or, without --labels, the
    captions that the model was scored with."""
    top: int = 1
    """How many labels to give for each image."""


def main(args: Options) -> None:
    from samestep.readers.images.files import find_images

    given = args.labels[0].split(",") if len(args.labels) == 1 else args.labels
    labels = list(dict.fromkeys(label.strip() for label in given if label.strip()))
    if (args.labels and len(labels) < 2) or args.top < 1:
        raise UserError("Give at least two --labels to choose between, and a --top of at least 1.")
    if args.template is not None and "{}" not in args.template:
        raise UserError("--template needs {} where the label goes, as in 'a photo of a {}'.")
    paths = find_images(args.images)

    from samestep.tasks.common.towers.unknown_text import refuse_unreadable
    from samestep.tasks.contrastive.classes import Classes
    from samestep.tasks.contrastive.inference import embed_files
    from samestep.tasks.contrastive.saving import open_model

    model = open_model(args.model, args.device, args.mixed_precision, args.arch)
    is_remembered, labels = not labels, labels or list(model.classes.names)
    if len(labels) < 2:
        raise UserError(f"{args.model} remembers no classes. Give at least two --labels to choose between.")
    refuse_unreadable(model.text_tower.tokenizing.tokenizer, labels)  # a template would hide it
    paths, images = embed_files(model, paths, args.num_workers)
    if is_remembered:
        classes = model.classes if args.template is None else Classes(model.classes.names, args.template, ())
        texts = classes.vectors(model.encode_texts)
    else:
        texts = model.encode_texts([(args.template or "{}").replace("{}", label) for label in labels])
    best = model.logits(images, texts).softmax(1).topk(min(args.top, len(labels)))
    for path, chances, indices in zip(paths, best.values.tolist(), best.indices.tolist(), strict=True):
        cells = [f"{one_line(labels[i])}\t{chance:.4f}" for i, chance in zip(indices, chances, strict=True)]
        say(one_line(path), *cells, sep="\t")


if __name__ == "__main__":
    run_script(main, Options)
