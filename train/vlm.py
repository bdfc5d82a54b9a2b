"""Teach a vision-language model to caption, answer or detect, or tune it or a language model on preferences."""

from dataclasses import dataclass
from pathlib import Path

from samestep.tasks.vlm.options import VlmOptions
from samestep.utils.script import run_script


@dataclass
class Options(VlmOptions):
    """Tune PaliGemma, a chat model or a language model, or build a new one. With no data, it learns to name glyphs."""


def main(args: Options) -> None:
    from samestep.engine import start_run
    from samestep.tasks.common.glyphs import load_splits_or_demo

    accelerator, logger = start_run(args)
    splits = load_splits_or_demo(args, logger)

    from samestep.engine import build_optimizer, do_test, do_train, starting_model
    from samestep.tasks.vlm.building import build_model, lr_scales
    from samestep.tasks.vlm.data.datasets import sample
    from samestep.tasks.vlm.data.prompting import caption_command
    from samestep.tasks.vlm.evaluation import check_answer_files
    from samestep.tasks.vlm.loaders import make_loaders
    from samestep.tasks.vlm.model import VisionLanguageModel
    from samestep.tasks.vlm.saving import load

    check_answer_files(args, logger)
    data = splits.train or splits.test or splits.val or next(iter(splits.named.values()), None)
    model = build_model(args, starting_model(args), data, logger)
    train, val, test = make_loaders(args, splits, model, accelerator, logger)
    if not args.test_only:
        optimizer = build_optimizer(args, model, lr_scales(args, model))
        do_train(args, model, accelerator, optimizer, {"train": train, "test": [val]}, {}, logger)

    def load_for_test(folder: Path) -> VisionLanguageModel:
        best = load(folder)
        best.prompting, best.objective = best.prompting.with_options(args), model.objective
        return best

    do_test(args, model, accelerator, test, logger, load=load_for_test, val=val)
    if not args.test_only:
        command = caption_command(logger.folder, sample(splits.val or splits.train), model.prompting)
        logger.log_messages(f"Try next: {command}")


if __name__ == "__main__":
    run_script(main, Options)
