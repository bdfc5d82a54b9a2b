import hashlib
import json
import tarfile

import pytest

from samestep.readers.images.files import ImageRef
from samestep.utils.errors import BadExample
from tests.readers import formats
from tests.readers.formats import contents, expected, load, pairs

PAIRS = pairs(30)
# What release 0.1 gives for `described`: the records of an epoch, the held-out examples, and a digest of both.
RELEASED_ORDER = (42, 5, "3133c4cb666f4759")


def texts(records):
    return [record.text for _, record in records]


@pytest.mark.parametrize("format", formats.FORMATS)
def test_an_epoch_holds_each_example_once_and_goes_on_from_any_cursor(tmp_path, format):
    stream = load(format(tmp_path, PAIRS), streaming=True, shuffle_buffer=7).train
    epoch = list(stream.records(seed=1, epoch=2))
    assert sorted(contents(stream[record] for _, record in epoch)) == sorted(expected(PAIRS))
    for done in (1, 7, 8, 20, 29, 30):
        cursor = json.loads(json.dumps(epoch[done - 1][0]))
        assert texts(stream.records(1, 2, cursor)) == texts(epoch[done:])


def test_the_order_changes_with_the_seed_and_the_epoch_alone(tmp_path):
    streams = [load(formats.shards(tmp_path / name, PAIRS), streaming=True).train for name in "ab"]
    assert texts(streams[0].records(0, 0)) == texts(streams[1].records(0, 0))
    assert streams[0].fingerprint == streams[1].fingerprint
    assert len({tuple(texts(streams[0].records(*when))) for when in [(0, 0), (0, 1), (1, 0)]}) == 3


@pytest.mark.parametrize("format", [formats.metadata_csv, formats.compressed_shards])
def test_a_stream_never_yields_its_held_out_images(tmp_path, format):
    twice = [*PAIRS, *(each._replace(name=f"again{each.name}") for each in PAIRS)]
    splits = load(format(tmp_path, twice), streaming=True, val_fraction=0.2)
    train, val = contents(record for _, record in splits.train.records(5, 1)), contents(splits.val)
    assert (len(val), set(train) & set(val)) == (12, set())
    assert sorted(train + val) == sorted(expected(twice))


@pytest.mark.parametrize("format", [formats.compressed_shards, formats.parquet_of_bytes])
def test_a_stream_copies_nothing_to_the_disk(tmp_path, monkeypatch, format):
    monkeypatch.setenv("SAMESTEP_CACHE", str(tmp_path / "cache"))
    assert len(load(format(tmp_path / "data", PAIRS), streaming=True).train.sample(99)) == 30
    assert [path for path in tmp_path.glob("cache/**/*") if path.is_file()] == []


def awkward_shards(folder):
    """Of unequal lengths, more than the lanes, with copies, bad examples, several captions and rows of other splits."""
    some = [*PAIRS, *(each._replace(name=f"again{each.name}") for each in PAIRS[:9])]
    for number in range(11):
        members = [("lone.txt", b"no image"), ("cut.jpg", b"\xff\xd8"), ("cut.txt", b"cut")] * (number % 4 == 0)
        for at, each in enumerate(some[number :: 11 + number % 2]):
            record = {"captions": [each.text, "too"][: 1 + at % 2], "split": "test" if at == 2 else "train"}
            members += [(each.name, each.data), (f"{each.name[:-3]}json", json.dumps(record).encode())]
        formats.write_tar(folder / f"part-{number:02d}.tar", members)
    return folder


def test_indexed_shards_keep_the_order_cursors_and_hold_out_that_stored_runs_have(tmp_path):
    splits = load(awkward_shards(tmp_path), streaming=True, shuffle_buffer=9, val_fraction=0.2, test_data=[tmp_path])
    assert described(splits) == RELEASED_ORDER


def described(splits):
    def place(record):
        try:
            example = splits.train[record]
        except BadExample as bad:
            return bad.file[-6:], bad.row
        return example.file[-6:], example.row, example.text

    epochs = [[(cursor, place(record)) for cursor, record in splits.train.records(4, epoch)] for epoch in (0, 1)]
    text = json.dumps([epochs, [(each.image.name, each.text) for each in splits.val]])
    return len(epochs[0]), len(splits.val), hashlib.sha256(text.encode()).hexdigest()[:16]


def test_once_shards_are_indexed_the_order_is_made_without_reading_them(tmp_path, monkeypatch):
    source, options = formats.shards(tmp_path, PAIRS), {"streaming": True, "val_fraction": 0.2}
    first = list(load(source, **options).train.records(0, 0))
    read_bytes, read = ImageRef.read_bytes, []
    monkeypatch.setattr(ImageRef, "read_bytes", lambda image: read.append(image.name) or read_bytes(image))
    stream = load(source, **options).train
    monkeypatch.setattr(tarfile, "open", None)
    assert list(stream.records(0, 0)) == first and len(list(stream.records(5, 1))) == 24
    assert not read
    assert stream[first[0][1]].image.data in {each.data for each in PAIRS} and len(read) == 1


def test_a_shard_that_is_written_again_is_indexed_again(tmp_path):
    for some in (PAIRS[:5], PAIRS[4::-1]):
        stream = load(formats.write_tar(tmp_path / "a.tar", formats.members(some)), streaming=True).train
        assert sorted(contents(stream[record] for _, record in stream.records(0, 0))) == sorted(expected(some))
