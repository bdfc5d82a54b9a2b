"""Data behind URLs, on a server on this machine and in fsspec's memory."""

import itertools
import os
import signal
import socket
import sys
import time

import fsspec
import pytest

from samestep.readers.io import stalls
from samestep.readers.series.options import RecordingOptions
from samestep.readers.series.reader import read_recordings
from samestep.utils import outages
from samestep.utils.errors import RunError, UserError
from tests.cases.contrastive import write_towers
from tests.readers import formats
from tests.readers.formats import contents, expected, load, pairs, write
from tests.readers.web_mock import PAGE, serving
from tests.support.processes import samestep
from tests.support.runs import assert_identical, logged

PAIRS = pairs(12)
FORMATS = [
    *(formats.shards, formats.compressed_shards, formats.parquet_of_bytes, formats.parquet_of_paths),
    *(formats.metadata_csv, formats.metadata_jsonl),
]


@pytest.fixture
def web(tmp_path, monkeypatch):
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.setenv(name, "127.0.0.1")
    monkeypatch.setenv("NETRC", str(tmp_path / "no-netrc"))
    monkeypatch.setenv("SAMESTEP_RETRY_SECONDS", "0.2")
    monkeypatch.setattr(outages, "_FIRST_PAUSE", 0.01)
    (tmp_path / "web").mkdir()
    with serving(tmp_path / "web") as server:
        server.url_of = lambda local: str(local).replace(str(server.root), server.url)
        yield server


def epoch(stream):
    return contents(stream[record] for _, record in stream.records(3, 1))


@pytest.mark.parametrize("has_ranges", [True, False])
@pytest.mark.parametrize("format", FORMATS)
def test_a_url_gives_the_examples_order_and_fingerprint_of_the_local_files(web, format, has_ranges):
    local, web.has_ranges = format(web.root / "my data", PAIRS), has_ranges
    assert contents(load(web.url_of(local)).train) == expected(PAIRS)
    here, there = (
        load(each, streaming=True, shuffle_buffer=5, val_fraction=0.2) for each in (local, web.url_of(local))
    )
    assert epoch(there.train) == epoch(here.train) and there.train.fingerprint == here.train.fingerprint
    web.fault = lambda *_: 500
    assert contents(there.val) == contents(here.val)  # validation needs no network


@pytest.mark.parametrize("pattern", ["", "/", "/*/*.tar", "/**/*.tar", "/{train,val}/part-0000.tar"])
def test_an_object_stores_folders_and_patterns_are_listed(tmp_path, pattern):
    formats.shards(tmp_path / "train", PAIRS[:3])
    formats.shards(tmp_path / "val", PAIRS[3:6])
    write(tmp_path / "train/part-0000_stats.json", "{}")
    fsspec.filesystem("memory").put(f"{tmp_path}/", f"/{tmp_path.name}", recursive=True)
    splits = load(f"memory://{tmp_path.name}{pattern}")
    is_folder = pattern in ("", "/")  # as with local files, only a folder's subfolders name splits
    assert contents(splits.train) == expected(PAIRS[: 3 if is_folder else 6])
    assert contents(splits.val or ()) == expected(PAIRS[3:6] if is_folder else ())


@pytest.mark.parametrize("fault", [503, pytest.param(429, marks=pytest.mark.slow), "cut"])
@pytest.mark.parametrize("format", FORMATS[:3])
def test_passing_errors_are_retried(web, monkeypatch, format, fault):
    monkeypatch.setenv("SAMESTEP_RETRY_SECONDS", "20")
    local, turns = format(web.root, PAIRS), itertools.cycle([fault, fault, None])
    web.fault = lambda *_: next(turns)
    assert epoch(load(web.url_of(local), streaming=True).train) == epoch(load(local, streaming=True).train)


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("format", [*FORMATS[:3], formats.metadata_csv])
def test_a_lasting_error_is_no_bad_example_and_is_not_remembered(web, format, streaming):
    url = web.url_of(format(web.root, PAIRS))
    web.fault = lambda method, path, span: 503 if path.endswith(".jpg") or span not in ("", "bytes=0-0") else None
    with pytest.raises(RunError, match=r"127.0.0.1.* could not be read in 0.2 seconds of retries \(HTTP 503\)"):
        epoch(load(url, streaming=streaming).train)
    web.fault = lambda *_: None
    assert len(epoch(load(url, streaming=True).train)) == len(load(url).train) == len(PAIRS)


def test_a_wrong_url_is_explained_without_its_secrets(web):
    with pytest.raises(UserError, match=r"/absent\.tar does not exist"):
        load(f"{web.url}/absent.tar")
    with pytest.raises(UserError, match="No data files were found"):
        load(f"{web.url}/*.tar")
    write(web.root / "notes.csv", "file_name,size,note\na.jpg,1,x\n")
    with pytest.raises(UserError, match=rf"^{web.url}/notes.csv has no caption column"):
        load(f"{web.url}/notes.csv")
    with pytest.raises(UserError, match="nosuch:// is no known kind of URL"):
        load("nosuch://bucket/a.tar")
    web.fault = lambda *_: 403
    with pytest.raises(UserError, match=rf"^{web.url}/a.tar may not be read \(HTTP 403\). Check the credentials"):
        load(f"{web.url.replace('//', '//me:secret@')}/a.tar?signature=secret")
    with socket.socket() as unused, pytest.raises(RunError, match="seconds of retries"):
        unused.bind(("127.0.0.1", 0))
        load(f"http://127.0.0.1:{unused.getsockname()[1]}/a.tar")


@pytest.mark.parametrize(("protocol", "package"), [("s3", "s3fs"), ("gs", "gcsfs")])
def test_a_missing_package_is_named(monkeypatch, protocol, package):
    monkeypatch.setitem(sys.modules, package, None)  # so that it cannot run even where it is installed
    with pytest.raises(UserError, match=f"Reading {protocol}:// URLs needs .* pip install {package}$"):
        load(f"{protocol}://bucket/a.tar")


def test_a_remote_table_names_only_images_under_its_own_folder(web, tmp_path):
    private, beside = write(tmp_path / "private.jpg", PAIRS[1].data), write(web.root / "beside.jpg", PAIRS[2].data)
    write(web.root / "set/é #1.jpg", PAIRS[0].data)
    names = ["é #1.jpg", private, "../beside.jpg", web.url_of(beside), f"file://{web.url_of(beside)}", "gone.jpg"]
    url = web.url_of(
        formats.write_csv(web.root / "set/list.csv", [("image", "text"), *((each, "a") for each in names)])
    )
    splits = load(url)
    assert contents(splits.train) == [("a", PAIRS[0].data)]
    assert [(each.file, each.row) for each in splits.bad["train"]] == [(url, row) for row in range(3, 8)]
    assert not [path for _, path, _ in web.requests if "beside" in path]
    write(tmp_path / "here/gone.jpg", PAIRS[3].data)
    assert ("a", PAIRS[3].data) in contents(load(url, image_root=str(tmp_path / "here")).train)


def test_a_remote_file_is_read_again_only_when_it_changes(web):
    shard = formats.write_tar(web.root / "a.tar", formats.members(PAIRS[:2]))
    load(web.url_of(shard))
    web.requests.clear()
    assert len(load(web.url_of(shard)).train) == 2
    assert {span for _, _, span in web.requests} == {"", "bytes=0-0"}
    os.utime(formats.write_tar(shard, formats.members(PAIRS[2:4])), (0, 10**9))
    assert contents(load(web.url_of(shard)).train) == expected(PAIRS[2:4])


def test_a_shard_that_vanishes_during_a_run_is_no_bad_example(web):
    stream = load(web.url_of(formats.shards(web.root, PAIRS)), streaming=True).train
    (_, record), *_ = stream.records(0, 0)
    web.fault = lambda *_: 404
    with pytest.raises(RunError, match="it has disappeared"):
        stream[record]


@pytest.mark.parametrize("format", [formats.shards, formats.metadata_csv])
def test_a_web_page_in_place_of_the_data_is_an_outage_and_is_not_remembered(web, format):
    url = web.url_of(format(web.root, PAIRS))
    for is_hit in (lambda path, span: True, lambda path, span: path.endswith(".jpg") or span not in ("", "bytes=0-0")):
        web.fault = lambda _, path, span, is_hit=is_hit: "page" if "." in path and is_hit(path, span) else None
        with pytest.raises(RunError, match="answers with a web page"):
            load(url)
    web.fault = lambda *_: None
    assert contents(load(url).train) == expected(PAIRS)


def test_an_error_page_that_was_saved_as_an_image_is_a_bad_example(web):
    url = web.url_of(formats.metadata_csv(web.root, PAIRS))
    write(web.root / PAIRS[3].name, PAGE)
    assert [each.reason for each in load(url).bad["train"]] == ["003.jpg is a web page, not an image"]


def test_a_table_that_arrives_cut_short_is_never_taken_for_all_of_it(web):
    url = f"{web.url_of(formats.metadata_csv(web.root, PAIRS))}/metadata.csv"
    web.fault = lambda _, path, span: (lambda data: data[:-5]) if path.endswith(".csv") else None
    with pytest.raises(UserError, match=r"metadata\.csv seems cut short"):
        load(url)
    # At a line's end, only a second download can tell.
    lines = itertools.chain([3] * 3, itertools.repeat(None))
    first_lines = lambda data: b"".join(data.splitlines(keepends=True)[: next(lines)])  # noqa: E731
    web.fault = lambda _, path, span: first_lines if path.endswith(".csv") else None
    assert contents(load(url).train) == expected(PAIRS)


@pytest.mark.parametrize("stage", ["listing", "download", "stream"])
def test_a_stalled_server_does_not_outlast_the_retries(web, monkeypatch, stage):
    url = web.url_of((formats.shards if stage == "stream" else formats.metadata_csv)(web.root, PAIRS))
    stream = load(url, streaming=True).train if stage == "stream" else None
    monkeypatch.setattr(stalls, "_LEAST_SECONDS", 0.3)
    web.fault = lambda _, path, span: "stall" if stage != "download" or path.endswith(".jpg") else None
    start = time.monotonic()
    with pytest.raises(RunError, match="the server does not answer"):
        stream.fetch_ahead([record for _, record in stream.records(0, 0)]) if stream else load(url)
    assert time.monotonic() - start < 10


def test_ctrl_c_does_not_wait_for_a_stalled_server(web):
    url = web.url_of(formats.metadata_csv(web.root, PAIRS))
    web.fault = lambda _, path, span: "stall" if path.endswith(".jpg") else None
    job = samestep("inspect", "contrastive", url, env={"SAMESTEP_RETRY_SECONDS": "600"})
    while job.running and not any(path.endswith(".jpg") for _, path, _ in web.requests):
        time.sleep(0.01)
    job.send(signal.SIGINT)
    assert job.wait(20) == [130], job.output


def test_recordings_may_be_behind_a_url(web):
    for name, value in (("walk/a.csv", 1), ("run/b.csv", 2)):
        write(web.root / "set" / name, "x,y\n" + f"{value},0.5\n0.25,{value}\n" * 20)
    for name in ("set", "set/walk/a.csv"):
        here, there = (read_recordings([f"{root}/{name}"], RecordingOptions()) for root in (web.root, web.url))
        assert [each.digest for each in there.recordings] == [each.digest for each in here.recordings]


@pytest.mark.slow
def test_a_lost_network_saves_on_two_processes_and_the_run_goes_on_to_the_same_model(web, tmp_path):
    write_towers(tmp_path)
    local, val = formats.shards(web.root, pairs(24)), formats.metadata_csv(tmp_path / "val", pairs(4, 30))
    flags = ["--image_model", tmp_path / "vit", "--text_model", tmp_path / "bert", "--embed_dim", 8, "--val_data", val]
    flags += ["--streaming", "--batch_size", 4, "--max_steps", 6, "--log_every", 1, "--num_workers", 1]

    def start(data, name):
        words = ["train", "contrastive", *flags, "--train_data", data, "--checkpoint_dir", tmp_path / name]
        return samestep(*words, processes=2)

    start(web.url_of(local), "whole").finish()  # which caches the check for leaks, or that would meet the fault first
    # One image of the fourth step, which only one of the processes asks for.
    stream = load(web.url_of(local), streaming=True, val_data=[val]).train
    lost = list(stream.records(0, 0))[13][1].image
    web.fault = lambda _, path, span: 503 if lost.path.endswith(path) and f"={lost.offset}-" in span else None
    stopped = start(web.url_of(local), "run")
    assert stopped.wait(120) == [1, 1], stopped.output
    assert "Stopped at step 3 and saved" in stopped.output and "(HTTP 503)" in stopped.output
    assert list(logged(tmp_path / "run", "train/loss")) == [1, 2, 3]
    web.fault = lambda *_: None
    assert "Resuming from" in start(web.url_of(local), "run").finish()
    assert_identical(tmp_path / "run", tmp_path / "whole")
    assert (tmp_path / "run/skipped.csv").read_text().split() == ["file,row,reason"]
