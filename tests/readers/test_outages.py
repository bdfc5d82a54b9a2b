"""Data that was there and is gone for a while, and sources that are cut short. Neither is a bad example."""

import errno
import gzip
import json
import tarfile
import threading
from pathlib import Path

import numpy as np
import pytest

from samestep.readers.image_text.formats import hub
from samestep.readers.images import checks
from samestep.readers.images.files import ImageRef
from samestep.readers.io import stalls
from samestep.readers.series.signal.recording import Signal
from samestep.utils import outages
from samestep.utils.errors import BadExample, Truncated, UserError
from samestep.utils.outages import Outage
from tests.readers import formats
from tests.readers.formats import contents, expected, load, members, pairs, write, write_tar

PAIRS = pairs(12)
STREAMED = [formats.metadata_csv, formats.shards, formats.compressed_shards, formats.parquet_of_bytes]


@pytest.fixture(autouse=True)
def brief_retries(monkeypatch):
    monkeypatch.setenv("SAMESTEP_RETRY_SECONDS", "0.02")


def returns_soon(monkeypatch, away, place):
    """The folder comes back during the first pause."""
    monkeypatch.setenv("SAMESTEP_RETRY_SECONDS", "30")
    monkeypatch.setattr(outages, "pause", lambda seconds: away.rename(place))


def epoch(stream):
    return contents(stream[record] for _, record in stream.records(3, 1))


@pytest.mark.parametrize("format", [formats.metadata_csv, formats.shards])
def test_an_image_that_passed_the_check_is_waited_for(tmp_path, monkeypatch, format):
    train = load(format(tmp_path / "data", PAIRS)).train
    away = (tmp_path / "data").rename(tmp_path / "away")
    with pytest.raises(Outage, match=r"could not be read in 0.02 seconds"):
        train[3].open()
    returns_soon(monkeypatch, away, tmp_path / "data")
    assert train[3].image.read_bytes() == PAIRS[3].data


def test_another_image_under_the_same_name_is_not_trained_on(tmp_path):
    train = load(formats.metadata_csv(tmp_path, PAIRS)).train
    write(tmp_path / PAIRS[3].name, PAIRS[4].data)
    with pytest.raises(Outage, match=r"003.jpg .* has changed since the opening check"):
        train[3].open()


@pytest.mark.parametrize("format", STREAMED)
def test_a_stream_waits_for_its_files_and_then_gives_the_same_examples(tmp_path, monkeypatch, format):
    stream = load(format(tmp_path / "data", PAIRS), streaming=True, shuffle_buffer=2).train
    calm = epoch(stream)
    away = (tmp_path / "data").rename(tmp_path / "away")
    with pytest.raises(Outage, match="it has disappeared"):
        epoch(stream)
    returns_soon(monkeypatch, away, tmp_path / "data")
    assert epoch(stream) == calm


@pytest.mark.parametrize("format", STREAMED)
def test_a_streams_file_that_is_overwritten_gives_no_bad_example(tmp_path, format):
    stream = load(format(tmp_path, PAIRS), streaming=True).train
    epoch(stream)
    path = min(each for each in tmp_path.rglob("*.*") if each.suffix != ".csv")
    write(path, b"x" * path.stat().st_size)
    with pytest.raises(Outage, match="has changed"):
        epoch(stream)


def test_an_image_that_was_never_there_is_a_streams_bad_example(tmp_path):
    (formats.metadata_csv(tmp_path, PAIRS) / PAIRS[3].name).unlink()
    with pytest.raises(BadExample, match=r"003.jpg is missing"):
        epoch(load(tmp_path, streaming=True).train)


def test_an_outage_during_the_opening_check_leaves_nothing_out(tmp_path, monkeypatch):
    data, check = formats.metadata_csv(tmp_path / "data", PAIRS), checks.check_image
    leaves = iter([True])

    def check_until_it_leaves(image):
        if image.path.endswith(PAIRS[5].name) and next(leaves, False):
            data.rename(tmp_path / "away")
        return check(image)

    monkeypatch.setattr(checks, "check_image", check_until_it_leaves)
    returns_soon(monkeypatch, tmp_path / "away", data)
    assert contents(load(data).train) == expected(PAIRS)


def test_a_disks_error_says_nothing_of_the_image(tmp_path, monkeypatch):
    def fail(*_):
        raise OSError(errno.ESTALE, "Stale file handle")

    image = ImageRef.of(write(tmp_path / "a.jpg", PAIRS[0].data))
    monkeypatch.setattr("samestep.readers.images.files.open", fail, raising=False)
    with pytest.raises(Outage, match="Stale file handle"):
        checks.check_image(image)


def test_a_mapped_array_is_not_read_once_it_has_changed(tmp_path):
    np.save(tmp_path / "a.npy", np.zeros((8, 2)))
    signal = Signal(Path(tmp_path / "a.npy")).part(0, 4)
    assert not signal.read().any()
    np.save(tmp_path / "a.npy", np.ones((9, 2)))
    with pytest.raises(Outage, match="has changed"):
        signal.read()


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("cut", ["a.tar", "a.tar.gz", "between two members"])
def test_a_shard_that_is_cut_short_stops_the_run_before_it_begins(tmp_path, cut, streaming):
    write_tar(tmp_path / "0.tar", members(PAIRS))
    shard = write_tar(tmp_path / (cut if "." in cut else "a.tar"), members(pairs(40, 12)))
    with tarfile.open(shard) as archive:
        size = shard.stat().st_size // 2 if "." in cut else archive.getmembers()[20].offset
    write(shard, shard.read_bytes()[:size])
    with pytest.raises(Truncated, match=f"{shard} is cut off"):
        load(tmp_path, streaming=streaming)


def test_a_shard_whose_second_half_is_zeros_stops_the_run(tmp_path):
    shard = write_tar(tmp_path / "a.tar", members(pairs(40)))
    whole = shard.read_bytes()
    write(shard, whole[: len(whole) // 2].ljust(len(whole), b"\0"))
    with pytest.raises(Truncated, match="its members end after"):
        load(shard)


def test_a_test_split_that_is_cut_short_is_not_passed_over(tmp_path):
    write_tar(tmp_path / "train.tar", members(PAIRS))
    shard = write_tar(tmp_path / "test.tar", members(pairs(12, 12)))
    write(shard, shard.read_bytes()[:5000])
    with pytest.raises(Truncated):
        load(tmp_path)


def test_a_parquet_file_that_is_cut_short_stops_the_run(tmp_path):
    formats.parquet_of_bytes(tmp_path, PAIRS)
    last = max(tmp_path.rglob("*.parquet"))
    write(last, last.read_bytes()[:-100])
    with pytest.raises(UserError, match="not an intact Parquet file"):
        load(tmp_path)


@pytest.mark.parametrize("name", ["metadata.csv", "metadata.jsonl", "captions.csv.gz"])
def test_a_table_that_is_cut_short_stops_the_run(tmp_path, name):
    formats.write_images(tmp_path, PAIRS)
    rows = [json.dumps({"file_name": each.name, "text": "a"}) if "json" in name else f"{each.name},a" for each in PAIRS]
    whole = "\n".join(rows if "json" in name else ["file_name,text", *rows]).encode()
    whole = gzip.compress(whole) if name.endswith(".gz") else whole
    write(tmp_path / name, whole)
    assert len(load(tmp_path).train) == len(PAIRS)  # though no line break ends it
    write(tmp_path / name, whole[:-14])
    with pytest.raises(Truncated, match=f"{name} is cut off"):
        load(tmp_path)


def test_a_hub_stream_that_stalls_is_given_up(monkeypatch):
    over = threading.Event()
    monkeypatch.setattr(stalls, "_LEAST_SECONDS", 0.05)
    monkeypatch.setattr(hub, "_ROW_GROUP", 0)
    monkeypatch.setattr(hub, "_SIGN_OF_LIFE", 1 << 60)
    with pytest.raises(Outage, match=r"me/photos .*the server does not answer"):
        list(outages.patient_items(lambda: hub._records(iter(over.wait, True), "me/photos")))
    over.set()
