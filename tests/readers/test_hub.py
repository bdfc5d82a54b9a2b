"""Hub data sets through the real `datasets`, against a Hub on this machine."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

from samestep.utils.errors import UserError
from tests.readers import formats
from tests.readers.formats import contents, expected, load, pairs
from tests.readers.hub_mock import serving
from tests.support.paths import ROOT

TRAIN, VAL = pairs(9), pairs(2, 9)
NAMES = ["me/parquet", "me/loose", "me/shards", "me/configs:second", "me/old@v1", "hf://datasets/me/old@v1:default"]
NAMES += ["hf://datasets/me/shards/*.tar", "hf://datasets/me/old@v1/data"]


def read_all(target):
    """Run in a process of its own, because the libraries read the Hub's address when they are imported."""
    import datasets

    datasets.config.USE_PARQUET_EXPORT = False  # It would ask another host.
    found = {}
    for name in NAMES:
        whole, streamed = load(name), load(name, streaming=True, shuffle_buffer=4)
        epoch = list(streamed.train.records(0, 0))
        found[name] = {
            "whole": (contents(whole.train), contents(whole.val)),
            "streamed": (contents(streamed.train[each] for _, each in epoch), contents(streamed.val)),
            "resumed": contents(streamed.train[each] for _, each in streamed.train.records(0, 0, epoch[4][0])),
        }
    for name in ("me/absent", "me/configs", "me/old@v2"):
        with pytest.raises(UserError) as refused:
            load(name)
        found[name] = str(refused.value)
    Path(target).write_bytes(pickle.dumps(found))


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hub")
    for number, (split, some) in enumerate([("train", TRAIN[:5]), ("train", TRAIN[5:]), ("validation", VAL)]):
        for place in ("me/parquet/data", "me/configs/second", "me/old@v1/data"):
            formats.parquet_of_bytes(folder / place, some, f"{split}-{number}.parquet")
        formats.write_tar(folder / f"me/shards/{split}-{number}.tar", formats.members(some))
    for split, some in (("train", TRAIN), ("validation", VAL)):
        formats.metadata_jsonl(folder / "me/loose" / split, some)
    for place in ("me/configs/first", "me/old/data"):
        formats.parquet_of_bytes(folder / place, VAL)
    configs = "".join(f"- config_name: {name}\n  data_dir: {name}\n" for name in ("first", "second"))
    formats.write(folder / "me/configs/README.md", f"---\nconfigs:\n{configs}---\n")

    with serving(folder) as address:
        environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        environment |= {"HF_ENDPOINT": address, "HF_HOME": str(folder / "home"), "NO_PROXY": "127.0.0.1"}
        environment |= {"HF_UPDATE_DOWNLOAD_COUNTS": "0", "HF_HUB_DISABLE_TELEMETRY": "1", "USE_TORCH": "0"}
        script = "import sys, tests.readers.test_hub as this; this.read_all(sys.argv[1])"
        command = [sys.executable, "-c", script, folder / "found"]
        subprocess.run(command, env=environment, cwd=ROOT, check=True, timeout=300)
    return pickle.loads((folder / "found").read_bytes())


@pytest.mark.parametrize("name", NAMES)
def test_a_hub_data_set_gives_the_same_examples_and_splits(found, name):
    assert found[name]["whole"] == (expected(TRAIN), expected(VAL))


@pytest.mark.parametrize("name", NAMES)
def test_a_streamed_one_does_too_and_resumes(found, name):
    train, val = found[name]["streamed"]
    assert (sorted(train), val) == (sorted(expected(TRAIN)), expected(VAL))
    assert found[name]["resumed"] == train[5:]


def test_an_unknown_name_or_a_missing_config_is_explained(found):
    assert "me/absent is not a file or folder here" in found["me/absent"]
    assert "['first', 'second']" in found["me/configs"]
    assert "Check the path and the revision" in found["me/old@v2"]
