"""Write the run folders of a new checkpoint format, once, for a release: python -m tests.support.record_release

Each is stopped after step 2 of 4, beside the scores of the same run left alone. The data is that of format 1.
"""

import contextlib
import json
import shutil
from pathlib import Path

from samestep.engine.checkpoints.format import FORMAT
from tests.support.paths import RELEASED
from tests.support.processes import Job
from tests.support.runs import logged

# What this format has and the first had not.
ADDED = {
    "contrastive": "--ema_decay 0.5 --dropout 0.1",
    "exif": "--dropout 0.1 --agreement 1",
    "vlm": "--dropout 0.1 --optimizer muon",
    "pretrain": "--dropout 0.1",
    "finetune": "--dropout 0.1 --landmarks 8 --features filters spectrum relative covariance evoked",
    "mesh": "--dropout 0.1",
}


def train(task, folder, stops):
    import samestep
    from samestep.cli import main
    from samestep.engine import engine

    take_step = engine.take_step

    def until_step_2(run, loaded):
        if run.state.step == 3:
            raise KeyboardInterrupt
        return take_step(run, loaded)

    engine.take_step = until_step_2 if stops else take_step
    with contextlib.chdir(folder):
        with contextlib.suppress(*[SystemExit] * stops):
            main(
                ["train", task, "--config", str(RELEASED / "format-1" / task / "run/config.yaml"), *ADDED[task].split()]
            )
        record = Path("recorded.json")
        if stops:
            weights = sum(each.double().abs().sum().item() for each in samestep.load("run/best").state_dict().values())
            values = json.loads(record.read_text()) | {"best_weights": weights}
        else:
            values = {
                name: list(logged(Path("run"), name).values()) for name in ("train/loss", "train/grad_norm", "val/loss")
            }
        record.write_text(json.dumps(values, indent=1) + "\n")


def record(task):
    folder = RELEASED / f"format-{FORMAT}" / task
    shutil.copytree(RELEASED / "format-1" / task / "data", folder / "data")  # which refuses to rewrite a release
    Job(train, task, folder, False).finish()
    shutil.rmtree(folder / "run")
    Job(train, task, folder, True).finish()
    for name in ("tensorboard", "pictures"):
        shutil.rmtree(folder / "run" / name, ignore_errors=True)
    (folder / "run/train.log").unlink()


if __name__ == "__main__":
    for each in ADDED:
        record(each)
