"""The `samestep` command. It imports only the module that it runs, so that `--help` is instant."""

import difflib
import sys
from collections.abc import Sequence
from importlib import import_module

from samestep import __version__
from samestep.utils.errors import UserError
from samestep.utils.script import run_script
from samestep.utils.text.terminal import say

# Each training script, and the folder under tasks/ that inspects its data.
TASKS = {
    "contrastive": "contrastive",
    "exif": "exif",
    "vlm": "vlm",
    "pretrain": "series",
    "finetune": "series",
    "mesh": "mesh",
}
COMMANDS = {
    "train": "TASK [options]           train, or continue a run",
    "inspect": "TASK PATH [--jsonl]      show what training would see, without loading a model",
    "eval": "MODEL... --data DATA     score image-text models side by side",
    "search": "MODEL FOLDER TEXT        find the images, or embedded rows, that match a text or an image",
    "serve": "MODEL DATA               serve a search page, and embeddings over HTTP",
    "classify": "MODEL IMAGES [--labels]  give each image the nearest class",
    "splice": "MODEL PHOTO... --out DIR find regions that came from another photo",
    "caption": "MODEL [IMAGES|TABLE]     caption, answer or detect",
    "predict": "MODEL FILES              classify recordings, or predict their targets",
    "embed": "MODEL DATA --out FILE    write a vector for each example",
    "clean": "MODEL DATA --out FILE    drop mismatched pairs, near copies and images in two classes",
    "mine": "MODEL DATA --out FILE    find hard negatives for contrastive training",
    "export": "MODEL --out DIR          write a contrastive model for ONNX or sentence-transformers",
    "sample": "MODEL --out DIR          generate meshes",
    "remesh": "MODEL FILE... --out DIR  make low-poly meshes of point clouds or dense meshes",
    "compare": "RUN...                   show how runs' options, scores and curves differ",
    "cache": "[--clear]                show the size of the cache, or clear it",
}


def usage() -> str:
    commands = "\n".join(f"  samestep {name:<9}{text}" for name, text in COMMANDS.items())
    return f"usage:\n{commands}\n\nTASK is one of: {', '.join(TASKS)}. Add --help to any command for its options."


def check_choice(kind: str, word: str, choices: Sequence[str]) -> None:
    if word not in choices:
        close = difflib.get_close_matches(word, choices, n=1)
        hint = f" Did you mean {close[0]}?" if close else ""
        raise UserError(f"There is no {kind} '{word}'.{hint} The {kind}s are: {', '.join(choices)}.")


def main(argv: Sequence[str] | None = None) -> None:
    command, *rest = list(sys.argv[1:] if argv is None else argv) or ["--help"]
    needs_task = command in ("train", "inspect")
    if command == "--version":
        say(f"samestep {__version__}")
        return
    if command in ("-h", "--help") or (needs_task and rest[:1] in (["-h"], ["--help"])):
        say(usage())
        return
    try:
        check_choice("command", command, list(COMMANDS))
        module, prog = f"samestep.infer.{command}", f"samestep {command}"
        if needs_task:
            if not rest:
                raise UserError(f"{prog} needs a task: {', '.join(TASKS)}.")
            task, *rest = rest
            check_choice("task", task, list(TASKS))
            module = f"samestep.train.{task}" if command == "train" else f"samestep.tasks.{TASKS[task]}.inspection"
            prog = f"{prog} {task}"
    except UserError as error:
        say(f"error: {error}", file=sys.stderr)
        raise SystemExit(2) from None
    script = import_module(module)
    # pretrain and finetune share a module, and differ in whether the recordings need classes.
    options = script.FinetuneOptions if prog == "samestep inspect finetune" else script.Options
    run_script(script.main, options, rest, prog)


if __name__ == "__main__":
    main()
