"""Runs that began in release 0.1, which chose and read some data in ways that have been corrected since."""

from pathlib import Path

from samestep.utils.files import read_json


def began_in_0_1(folder: Path) -> bool:
    manifests = folder.glob("checkpoints/step-*/manifest.json")
    return any(
        read_json(each).get("format") == 1 or read_json(each.with_name("state.json")).get("first_format") == 1
        for each in manifests
    )


def kept_from_0_1(fault: object) -> str:
    return f"This run began in samestep 0.1 and goes on as it began. Keep its options. For your next run: {fault}"
