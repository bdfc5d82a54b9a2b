"""Scanners' formats, and the files in a folder of shapes that are not read."""

import laspy
import numpy as np
import pypcd4
import pytest

from samestep.readers.mesh.files import read_shape
from samestep.readers.mesh.sources import list_meshes, list_shapes
from samestep.utils.errors import BadExample, UserError
from tests.readers.formats import write

POINTS = np.random.default_rng(0).integers(0, 4000, (100, 3)) / 4 + [1000, 2000, 0]


def write_scan(path):
    if path.suffix == ".pcd":
        pypcd4.PointCloud.from_xyz_points(POINTS.astype(np.float32)).save(path, pypcd4.Encoding(path.stem))
    else:
        scan = laspy.create()
        scan.x, scan.y, scan.z = POINTS.T
        scan.write(path)
    return path


@pytest.mark.parametrize("name", ["ascii.pcd", "binary.pcd", "binary_compressed.pcd", "a.las", "a.laz"])
def test_a_scan_gives_its_points_and_a_truncated_one_is_refused(tmp_path, name):
    path = write_scan(tmp_path / name)
    assert list_shapes([tmp_path], []) == [path]
    np.testing.assert_allclose(read_shape(path)[0], POINTS)
    write(path, path.read_bytes()[:-204])
    with pytest.raises(BadExample, match="cannot be read"):
        read_shape(path)


def test_every_file_that_is_not_read_is_named_but_materials_textures_and_licences(tmp_path):
    for name in ("hall.e57", "points.txt", "b.obj.gz", "a.mtl", "a.png", "LICENSE.txt"):
        write(tmp_path / name, "x")
    with pytest.raises(UserError, match=r"holds no .*hall\.e57"):
        list_shapes([tmp_path], [])
    write(tmp_path / "a.obj", "x")
    warnings = []
    list_shapes([tmp_path], warnings)
    for (warning,) in (warnings, list_meshes(tmp_path, "utf-8").warnings):
        assert "are not read: b.obj.gz; hall.e57; points.txt. " in warning
