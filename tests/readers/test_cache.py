"""One policy for every cache: it saves time, and changes no result."""

import errno
import os
import threading
import time
from functools import partial
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from accelerate import Accelerator

from samestep.cli import main
from samestep.readers.io import cache
from samestep.readers.series.options import RecordingOptions
from samestep.readers.series.reader import read_recordings
from samestep.tasks.common.towers.embedding_cache import fill_cache
from samestep.tasks.mesh.primitives import demo_folder, write_primitives
from samestep.utils.errors import UserError
from tests.readers import formats
from tests.readers.formats import contents, load, pairs, write
from tests.support.meshes import read_meshes
from tests.support.processes import Job


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("SAMESTEP_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def embed(ids):
    """As in a real model, a row depends a little on the others of its batch."""
    ids = np.array(ids)
    rows = fill_cache("tower", ids, lambda at: torch.tensor(ids[at] + ids[at].std())[:, None], Accelerator(), Mock())
    return [rows[each].item() for each in ids]


def rows_and_images(folder):
    source = formats.parquet_of_bytes(folder, pairs())
    return lambda: (contents(train := load(source).train), train.fingerprint, train.widths.tolist())


def recordings(folder):
    table = write(folder / "a.csv", "x,y\n" + "1.5,0.123456789012\n" * 15_000)
    return lambda: [each.digest for each in read_recordings([str(table)], RecordingOptions()).recordings]


def meshes(folder):
    write_primitives(folder, 3)
    return lambda: [read_meshes(folder)[0].triangles(index).tolist() for index in range(3)]


def embeddings(folder):
    return lambda: embed(range(1, 50))


def demo(folder):
    return lambda: [path.read_bytes() for path in sorted(demo_folder().glob("[!.]*"))]


USERS = [rows_and_images, recordings, meshes, embeddings, pytest.param(demo, marks=pytest.mark.slow)]


def stored(root):
    return {path: path.stat().st_mtime_ns for path in sorted(root.rglob("*")) if path.is_file()}


@pytest.mark.parametrize("user", USERS)
def test_an_entry_is_reused_until_a_bit_flips_or_the_code_changes(user, tmp_path, root, monkeypatch):
    result = user(tmp_path / "data")
    first, files = result(), stored(root)
    assert files and result() == first and stored(root) == files
    for name in list(dict.fromkeys(path.name for path in files))[-5:]:
        before = stored(root)
        for path in (path for path in before if path.name == name):
            data = bytearray(path.read_bytes())
            data[len(data) * 3 // 4] ^= 64
            path.write_bytes(data)
        assert result() == first
        assert stored(root).keys() - before.keys()
    before = stored(root)
    monkeypatch.setattr(cache, "_version", lambda: "next")
    assert result() == first and stored(root).keys() - before.keys()


@pytest.mark.parametrize("user", USERS)
def test_a_cache_that_cannot_be_made_costs_one_warning(user, tmp_path, monkeypatch, capsys):
    result = user(tmp_path / "data")
    first = result()
    monkeypatch.setenv("SAMESTEP_CACHE", str(write(tmp_path / "file", "") / "cache"))
    assert result() == first
    assert capsys.readouterr().err.count("set SAMESTEP_CACHE") == 1


def test_the_version_of_the_entries_covers_the_code_that_makes_them(monkeypatch):
    covered = []
    monkeypatch.setattr(cache, "checksum", lambda path: covered.append(path.name))
    cache._version.__wrapped__()
    assert {"decoding.py", "columns.py", "embedding_cache.py"} <= set(covered)


def test_a_file_system_without_locks_still_keeps_entries(root, monkeypatch):
    monkeypatch.setattr("filelock.FileLock", Mock(side_effect=OSError(errno.ENOLCK, "No locks available")))
    assert cache.cached("rows", "key", lambda folder: None).is_relative_to(root)


def test_a_full_disk_gives_one_message_and_leaves_nothing(root):
    def make(folder):
        (folder / "half").write_text("x")
        raise OSError(28, os.strerror(28))

    with pytest.raises(UserError, match=r"No space left.*SAMESTEP_CACHE"):
        cache.cached("rows", "key", make)
    assert not stored(root)


def test_embeddings_do_not_depend_on_what_was_embedded_before(tmp_path, monkeypatch):
    fresh = embed(range(1, 50))
    monkeypatch.setenv("SAMESTEP_CACHE", str(tmp_path / "used"))
    embed(range(20, 30))
    assert embed(range(1, 50)) == fresh


def test_an_insertion_changes_few_chunks():
    ids = np.random.default_rng(0).integers(1 << 62, size=5000)
    before, after = ({tuple(each[at]) for at in cache.chunks(each, 50)} for each in (ids[1:], ids))
    assert max(map(len, after)) == 50 and sum(map(len, after)) == 5000
    assert len(after - before) < 5


def test_images_that_moved_are_found_as_with_an_empty_cache(tmp_path):
    data = formats.metadata_csv(tmp_path / "data", pairs())
    first = contents(load(data).train)
    (data / "images").mkdir()
    for path in data.glob("*.jpg"):
        path.rename(data / "images" / path.name)
    assert contents(load(data).train) == first


def test_the_command_measures_and_clears_only_what_samestep_wrote(root, capsys):
    cache.cached("rows", "key", lambda folder: (folder / "large").write_bytes(bytes(2_500_000)))
    foreign = [write(root / name, bytes(1_000_000)) for name in ("data/photo.jpg", "notes.txt", "rows/mine.csv")]
    main(["cache"])
    assert f"2.5 MB in {root}" in capsys.readouterr().out and len(stored(root)) == 5
    main(["cache", "--clear"])
    assert list(stored(root)) == foreign


def make_entries(log, keep):
    def make(number, folder):
        with log.open("a") as file:
            print(number, os.getpid(), file=file)
        # No entry is finished until both processes have begun one.
        while len({line.split()[1] for line in log.read_text().splitlines()}) < 2:
            time.sleep(0.01)
        (folder / "number").write_text(str(number))
        return keep

    folders = cache.cached_each("rows", [(number, partial(make, number)) for number in range(12)])
    assert [int((folder / "number").read_text()) for folder in folders] == list(range(12))


@pytest.mark.parametrize(("keep", "times"), [(True, 1), (False, 2)])
def test_processes_share_the_making_of_entries(tmp_path, keep, times):
    assert Job(make_entries, tmp_path / "log", keep, processes=2).wait(60) == [0, 0]
    made = [int(line.split()[0]) for line in (tmp_path / "log").read_text().splitlines()]
    assert sorted(made) == sorted([*range(12)] * times)


def die_while_making(started):
    cache.cached("rows", "key", lambda folder: started.touch() or time.sleep(0.5) or os._exit(1))


def test_an_entry_whose_maker_dies_is_made_by_a_process_that_waited(tmp_path):
    job = Job(die_while_making, tmp_path / "started")
    while job.running and not (tmp_path / "started").exists():
        time.sleep(0.01)
    folder = cache.cached("rows", "key", lambda folder: (folder / "done").touch())
    assert (folder / "done").exists() and job.wait() == [1]


def test_workers_read_side_by_side_for_the_embedding_cache_and_keep_the_order():
    ids, both = np.arange(1, 101), threading.Barrier(2, timeout=30)

    def read(place):
        both.wait()
        return float(ids[place])

    rows = fill_cache("t", ids, lambda some: torch.tensor(some)[:, None], Accelerator(), Mock(), read=read, workers=2)
    assert [rows[each].item() for each in ids] == ids.tolist()
