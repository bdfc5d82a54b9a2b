import os
import socket
import tarfile

import pytest

from tests.readers import formats
from tests.readers.formats import contents, expected, load, members, pairs, write, write_tar

PAIRS = pairs()


@pytest.mark.parametrize("format", formats.FORMATS)
def test_every_format_leaves_out_and_names_a_cut_off_image_and_an_empty_caption(tmp_path, format):
    some = [PAIRS[0], PAIRS[1]._replace(data=PAIRS[1].data[:-100]), PAIRS[2]._replace(text=" "), *PAIRS[3:]]
    splits = load(format(tmp_path, some))
    assert contents(splits.train) == expected([PAIRS[0], *PAIRS[3:]])
    cut, empty = map(str, splits.bad["train"])
    assert "001.jpg" in cut and "cut off" in cut
    assert "002.jpg" in empty and "empty caption" in empty


def test_each_bad_row_has_its_line_and_reason(tmp_path):
    formats.write_images(tmp_path, PAIRS[:1])
    os.mkfifo(tmp_path / "pipe.jpg")
    lines = {
        '{"image": "gone.jpg", "text": "a"}': "gone.jpg is missing",
        '{"image": "pipe.jpg", "text": "a"}': "is not a regular file",
        '{"image": "a\\u0000.jpg", "text": "a"}': "is missing",
        '{"image": "000.jpg", "text": null}': "empty caption",
        '{"image": "000.jpg", "text": NaN}': "empty caption",
        '{"image": "000.jpg", "text": []}': "empty caption",
        '{"image": "000.jpg", "text": {"en": "a"}}': "is an object",
        f'{{"image": "000.jpg", "text": "{"a" * 100_001}"}}': "over the limit of 100,000 characters",
        '{"image": "000.jpg", "text": "a", "split": "extra"}': "its split 'extra'",
        '{"text": "a"}': "names no image",
        "[1]": "not a JSON object",
        '{"image": "000.jpg", "te': "not valid JSON",
    }
    splits = load(write(tmp_path / "t.jsonl", "\n".join(['{"image": "000.jpg", "text": "fine"}', *lines, ""])))
    assert list(splits.train.texts()) == ["fine"]
    assert [each.row for each in splits.bad["train"]] == list(range(2, 14))
    for each, reason in zip(splits.bad["train"], lines.values(), strict=True):
        assert reason in each.reason


@pytest.mark.parametrize("name", ["a.tar", "a.tar.gz"])
def test_allow_truncated_keeps_a_cut_off_shards_whole_samples_and_says_so(tmp_path, name):
    some = pairs(40)
    whole = write_tar(tmp_path / name, members(some)).read_bytes()
    splits = load(write(tmp_path / name, whole[: len(whole) * 2 // 3]), allow_truncated=True)
    assert len(splits.train) > 10
    assert contents(splits.train) == expected(some[: len(splits.train)])
    assert "the shard is cut off" in splits.bad["train"][-1].reason


def test_a_url_in_a_table_is_not_fetched(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}/a.jpg"
        (bad,) = load(formats.write_csv(tmp_path / "t.csv", [("image", "text"), (url, "a")])).bad["train"]
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
    assert "is a URL, and none is fetched" in bad.reason


def test_a_shard_writes_no_file_follows_no_link_and_runs_no_pickle(tmp_path, monkeypatch):
    private = write(tmp_path / "private.jpg", PAIRS[2].data)
    some = [PAIRS[0]._replace(name="../up.jpg"), PAIRS[1]._replace(name=f"{tmp_path}/absolute.jpg")]
    code = f"cos\nmkdir\n(V{tmp_path}/ran\ntR.".encode()
    shard = write_tar(tmp_path / "in" / "a.tar", [*members(some), ("../up.pkl", code), ("link.txt", b"a link")])
    with tarfile.open(shard, "a") as archive:
        link = tarfile.TarInfo("link.jpg")
        link.type, link.linkname = tarfile.SYMTYPE, str(private)
        archive.addfile(link)
    monkeypatch.chdir(shard.parent)
    splits = load(shard)
    assert contents(splits.train) == expected(some)
    assert [each.reason for each in splits.bad["train"]] == ["link has no image"]
    assert sorted(tmp_path.rglob("*")) == [shard.parent, shard, private]
