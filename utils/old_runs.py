"""Runs that began in release 0.1, which chose and read some data in ways that have been corrected since."""

from pathlib import Path

from samestep.utils.files import read_json
from samestep.utils.saved import saved_model


def began_in_0_1(folder: Path) -> bool:
    manifests = folder.glob("checkpoints/step-*/manifest.json")
    return any(
        read_json(each).get("format") == 1 or read_json(each.with_name("state.json")).get("first_format") == 1
        for each in manifests
    )


def kept_from_0_1(fault: object) -> str:
    return f"This run began in samestep 0.1 and goes on as it began. Keep its options. For your next run: {fault}"


def read_differently(folder: Path) -> str:
    """Advice for a run whose data is no longer accepted, or no longer has its fingerprint."""
    advice = "This run began in samestep 0.1. If its files are unchanged, they are now read differently. "
    advice += "Finish the run with samestep 0.1"
    if saved_model(folder):
        advice += f", or continue its model in another --checkpoint_dir with --pretrained_weights {folder}"
    return f"{advice}."
