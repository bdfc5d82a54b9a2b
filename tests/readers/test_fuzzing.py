"""A few seconds of the fuzzer on each parser, and that it would notice a fault."""

import pytest

from samestep.readers.mesh import files
from tests.support import fuzz
from tests.support.fuzz_samples import PARSERS, Sample

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


@pytest.mark.parametrize("parser", PARSERS)
def test_a_damaged_file_is_read_or_refused_with_a_message(parser, tmp_path):
    assert set(fuzz.fuzz(parser, fuzz.Options(minutes=0.01, out=tmp_path))) == {fuzz.READ, fuzz.REFUSED}


@pytest.mark.parametrize(
    ("fault", "found"), [(lambda: {}["x"], "KeyError"), (lambda: bytearray(2 << 30), "MemoryError")]
)
def test_the_fuzzer_keeps_a_file_that_breaks_a_parser(fault, found, tmp_path, monkeypatch):
    read_obj, intact = files.read_obj, [each.content for each in PARSERS["obj"]()]
    monkeypatch.setattr(files, "read_obj", lambda path: read_obj(path) if path.read_bytes() in intact else fault())
    assert any(found in kind for kind in fuzz.fuzz("obj", fuzz.Options(minutes=0.002, out=tmp_path)))
    assert next(tmp_path.glob("obj-*/a.obj")).read_bytes() not in intact


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.ts", "@classLabel true up\n@data\n-1e308,3,2:up\n"),
        ("a.csv", "time,C3\n0,1\n0.125,2\n0.25,1\n1e308,3\n0.5,2\n0.625,4\n"),
        ("a.csv", "seconds,C3\n0,1\n1e-320,2\n2e-320,1\n"),
        ("a.csv", "C3,C4\n" + "1,-1e308\n" + "2,1e308\n" * 30),
        *(("a.csv", f"{name},C4\n" + "1e308,1.5\n-1e308,2\n" * 9) for name in ("C3", "time", "index")),
    ],
)
def test_numbers_at_the_ends_of_floating_point_do_not_break_a_recording(name, content, tmp_path):
    assert fuzz.outcome(Sample(name, b"", f"pretrain {name}"), content.encode(), tmp_path) == fuzz.READ


def test_a_mesh_too_large_to_measure_is_read(tmp_path):
    content = b"OFF\n4 2 0\n0 0 0\n-1e308 2 0\n1 1e308 0\n1 0.5 -1e308\n3 0 1 2\n3 1 2 3\n"
    assert fuzz.outcome(Sample("a.off", b"", "mesh a.off"), content, tmp_path) == fuzz.READ
