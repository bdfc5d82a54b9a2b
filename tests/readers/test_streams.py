import json

import pytest

from tests.readers import formats
from tests.readers.formats import contents, expected, load, pairs

PAIRS = pairs(30)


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
