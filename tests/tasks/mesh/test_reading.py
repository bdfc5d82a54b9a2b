import gzip
import json
import struct

import numpy as np
import pytest
import trimesh

from samestep import cli
from samestep.readers.mesh.files import read_mesh, read_shape, write_mesh
from samestep.readers.mesh.sources import list_meshes
from samestep.readers.mesh.triangulation import triangulate
from samestep.tasks.mesh import store
from samestep.tasks.mesh.options import MeshDataOptions, MeshOptions
from samestep.tasks.mesh.primitives import primitive
from samestep.tasks.mesh.reader import MeshReader
from samestep.utils.errors import BadExample, UserError
from tests.support.commands import refusal
from tests.support.meshes import read_meshes

# An L of area 3 whose fan from the first corner would cover more, and a triangle of area 1/2 beside it.
POINTS = [(2, 1, 0), (1, 1, 0), (1, 2, 0), (0, 2, 0), (0, 0, 0), (2, 0, 0), (3, 0, 0)]
POLYGONS = [(0, 1, 2, 3, 4, 5), (5, 6, 0)]
TRIANGLE = "v 0 0 0\nv 1 0 0\nv 0 1 0\nf 1 2 3\n"


def normals(triangles):
    return np.cross(triangles[:, 1] - triangles[:, 0], triangles[:, 2] - triangles[:, 0]) / 2


def lines(rows, before=""):
    return "".join(before + " ".join(map(str, row)) + "\n" for row in rows)


def ply(form):
    head = f"ply\nformat {form} 1.0\nelement vertex 7\nproperty float x\nproperty float y\nproperty float z\n"
    head += "element face 2\nproperty list uchar int vertex_indices\nproperty uchar red\nend_header\n"
    if form == "ascii":
        return (head + lines(POINTS) + lines((len(face), *face, 9) for face in POLYGONS)).encode()
    end = ">" if "big" in form else "<"
    body = [struct.pack(f"{end}3f", *point) for point in POINTS]
    return head.encode() + b"".join(body + [struct.pack(f"{end}B{len(f)}iB", len(f), *f, 9) for f in POLYGONS])


OBJ = lines(POINTS, "v ") + "f 1/1/1 2/1/1 3/1/1 \\\n 4/1/1 5/1/1 6/1/1 # an L\nf 6//1 7//1 1//1\n"
OFF = "7 2 0\n" + lines(POINTS) + lines((len(face), *face, 0.5, 0.5, 0.5) for face in POLYGONS)
FILES = {
    "plain.obj": OBJ.encode(),
    "windows.OBJ": OBJ.replace("\n", "\r\n").encode("utf-8-sig"),
    "relative.obj": (lines(POINTS[:6], "v ") + "f -6 -5 -4 -3 -2 -1\nv 3,0 0 0\nf -2 -1 -7\n").encode(),
    "plain.off": f"# a note\nOFF\n\n{OFF}".encode(),
    "old_mac.ply": ply("ascii").replace(b"\n", b"\r"),
    "modelnet.off": f"OFF{OFF}".encode(),
    **{f"{form}.ply": ply(form) for form in ("ascii", "binary_little_endian", "binary_big_endian")},
}


@pytest.mark.parametrize("name", FILES)
def test_concave_polygons_keep_their_area_and_winding_in_every_format(tmp_path, name):
    (tmp_path / name).write_bytes(FILES[name])
    facing = normals(read_mesh(tmp_path / name))[:, 2]
    assert len(facing) == 5 and facing.min() >= 0 and facing.sum() == pytest.approx(3.5)


def test_random_concave_polygons_are_covered_exactly_in_any_plane():
    for seed in range(150):
        random = np.random.default_rng(seed)
        count = random.integers(4, 20)
        ring = random.uniform(0.1, 1, count) * np.exp(2j * np.pi * (np.arange(count) + random.random(count)) / count)
        shoelace = (ring.conj() * np.roll(ring, -1)).imag.sum() / 2
        plane = np.linalg.qr(random.normal(size=(3, 2)))[0].T
        points = np.stack([ring.real, ring.imag], 1) @ plane + 5
        facing = normals(points[triangulate(points, [list(range(count))])]) @ np.cross(*plane)
        assert len(facing) == count - 2 and facing.min() > -1e-12 and facing.sum() == pytest.approx(shoelace), seed


def test_a_polygon_with_a_bridged_hole_leaves_the_hole_open():
    outline, hole = [(0, 0), (2, 0), (4, 0), (4, 4), (0, 4), (0, 0)], [(1, 1), (1, 3), (3, 3), (3, 1), (1, 1)]
    points = np.array([(x, y, 0.0) for x, y in outline + hole])
    for first in range(len(points)):
        polygon = np.roll(np.arange(len(points)), first).tolist()
        assert np.abs(normals(points[triangulate(points, [polygon])])).sum() == pytest.approx(16 - 4)


def test_a_scene_is_read_with_its_nested_and_mirroring_transforms(tmp_path):
    scene = trimesh.Scene()
    scene.add_geometry(trimesh.creation.box(), node_name="a", geom_name="box", transform=np.diag([2.0, 2, 2, 1]))
    mirror = np.array([[-1.0, 0, 0, 5], [0, 1, 0, 0], [0, 0, 3, 0], [0, 0, 0, 1]])
    scene.graph.update("b", "a", matrix=mirror, geometry="box")
    scene.export(tmp_path / "scene.glb")
    triangles = read_mesh(tmp_path / "scene.glb")
    assert np.ptp(triangles, axis=(0, 1)).tolist() == [12, 2, 6]
    assert np.linalg.det(triangles).sum() / 6 == pytest.approx(8 + 24)


@pytest.mark.parametrize("kind", ["stl", "stl_ascii"])
def test_stl_is_read_whatever_its_first_word(tmp_path, kind):
    data = trimesh.creation.box().export(file_type=kind)
    data = data.encode().replace(b"\n", b"\r") if kind == "stl_ascii" else b"solid" + data[5:] + b"\0\0"
    (tmp_path / "box.STL").write_bytes(data)
    assert np.linalg.det(read_mesh(tmp_path / "box.STL")).sum() / 6 == pytest.approx(1)


@pytest.mark.parametrize("suffix", ["obj", "ply", "glb"])
def test_written_meshes_open_in_trimesh(tmp_path, suffix):
    write_mesh(tmp_path / f"box.{suffix}", *primitive("box"))
    mesh = trimesh.load_mesh(tmp_path / f"box.{suffix}", process=False)
    assert len(mesh.vertices) == 8 and mesh.volume == pytest.approx(2, rel=1e-5)


@pytest.mark.parametrize(
    ("name", "content", "reason"),
    [
        ("cloud.obj", b"v 0 0 0\nv 1 0 0\n", "point cloud"),
        ("cloud.ply", ply("ascii").replace(b"face 2", b"face 0"), "point cloud"),
        ("empty.stl", b"", "empty"),
        ("beyond.obj", TRIANGLE.replace("f 1", "f 9").encode(), "not among its 3"),
        ("before.obj", TRIANGLE.replace("f 1", "f -4").encode(), "not among its 3"),
        ("nan.obj", TRIANGLE.replace("v 1", "v nan").encode(), "NaN"),
        ("short.obj", TRIANGLE[:-3].encode(), "line 4"),
        ("short.off", f"OFF\n{OFF}".encode()[:30], "line|ends before"),
        ("short.ply", ply("binary_little_endian")[:-6], "ends before"),
        ("short.stl", trimesh.creation.box().export(file_type="stl")[:-60], "cut short"),
        ("short.glb", trimesh.creation.box().export(file_type="glb")[:-60], "cut short"),
        ("fans.glb", trimesh.creation.box().export(file_type="glb").replace(b'"mode":4', b'"mode":6'), "fans"),
        ("old.glb", b"glTF\1\0\0\0", "glTF 1"),
        ("strips.ply", ply("ascii").replace(b"face 2", b"tristrips 2"), "strips"),
        ("count.ply", ply("ascii").replace(b"face 2", b"face two"), "'element face two', but .* a count"),
        ("type.ply", ply("ascii").replace(b"list uchar", b"list byte"), "'property list byte .* a known type"),
        ("axis.ply", ply("binary_little_endian").replace(b" z\n", b" w\n"), "lack one of the properties x, y and z"),
        ("list.ply", ply("ascii").replace(b" vertex_ind", b" corner_ind"), "lack the property vertex_indices"),
        ("word.ply", ply("ascii").replace(b"end_header\n", b"end_header\nx"), "where its header declares a number"),
        ("length.ply", ply("ascii").replace(b"\n3 ", b"\n1e999 "), "inf as a vertex's index or a list's length"),
        ("packed.obj", gzip.compress(TRIANGLE.encode()), "unpack it"),
        ("lfs.glb", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unusable_file_gets_its_reason(tmp_path, name, content, reason):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(BadExample, match=reason):
        read_mesh(tmp_path / name)


def test_pickled_archives_load_only_when_allowed(tmp_path):
    vertices, faces = primitive("box")
    np.savez(tmp_path / "chairs_val.npz", [{"vertices": vertices, "faces": faces}, {"vertices": vertices}])
    np.savez(tmp_path / "plain.npz", vertices=vertices, faces=faces)
    pickled, plain = list_meshes(tmp_path, "utf-8").files
    meshes, bad = store.prepare([pickled], MeshDataOptions(allow_pickle=True))
    assert (meshes.column("split").tolist(), [each.file for each in bad]) == (["val"], ["chairs_val.npz[1]"])
    with pytest.raises(UserError, match="--allow_pickle"):
        store.prepare([pickled], MeshDataOptions(allow_pickle=False))
    assert store.prepare([plain], MeshDataOptions(allow_pickle=False))[0].face_counts.tolist() == [12]


def test_a_mesh_is_read_once_and_again_when_it_changes(tmp_path, monkeypatch):
    write_mesh(tmp_path / "a.obj", *primitive("box"))
    read_meshes(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(store, "to_grid", None)
        assert read_meshes(tmp_path)[0].face_counts.tolist() == [12]
    write_mesh(tmp_path / "a.obj", *primitive("pyramid"))
    assert read_meshes(tmp_path)[0].face_counts.tolist() == [6]


def test_inspect_prints_what_training_would_see_and_why_the_rest_is_left_out(tmp_path, capsys):
    (tmp_path / "test").mkdir()
    (tmp_path / "test" / "twice.obj").write_text(TRIANGLE + "f 2 3 1\n")
    (tmp_path / "cloud.obj").write_text("v 0 0 0\n")
    write_mesh(tmp_path / "box.obj", *primitive("box"))
    write_mesh(tmp_path / "large.obj", *primitive("cylinder"))
    (tmp_path / "metadata.csv").write_text("File Name;Text;Split\nbox.obj;a box;Validation\ngone.obj;;train\n")
    cli.main(["inspect", "mesh", str(tmp_path), "--jsonl", "--encoding", "meshxl", "--max_faces", "12"])
    out, err = capsys.readouterr()
    keys = ("mesh", "faces", "tokens", "text", "split")
    assert [tuple(json.loads(line)[key] for key in keys) for line in out.splitlines()] == [
        ("box.obj", 12, 9 * 12 + 2, "a box", "val"),
        ("test/twice.obj", 2, 9 + 2, "", "test"),
    ]
    assert all(part in err for part in ("gone.obj does not exist", "point cloud", "28 faces, over --max_faces 12"))


def test_values_beyond_the_header_do_not_become_faces(tmp_path):
    (tmp_path / "meshlab.ply").write_bytes(ply("ascii").replace(b" 9\n", b" 9 1 1 1 1\n"))
    assert normals(read_mesh(tmp_path / "meshlab.ply"))[:, 2].sum() == pytest.approx(3.5)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.ply", ply("ascii").replace(b"face 2", b"face 1")),
        ("a.ply", ply("binary_big_endian").replace(b"face 2", b"face 1")),
        ("a.off", f"OFF\n{OFF}".replace("7 2 0", "7 1 0").encode()),
    ],
    ids=["text", "binary", "off"],
)
def test_more_faces_than_the_header_declares_are_refused(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(BadExample, match="more data than its header declares"):
        read_mesh(tmp_path / name)


def test_unused_columns_are_named_and_a_text_column_needs_a_table(tmp_path):
    (tmp_path / "a.obj").write_text(TRIANGLE)
    (tmp_path / "metadata.csv").write_text("file_name,title\na.obj,a roof\n")
    assert list_meshes(tmp_path, "utf-8").notes[0].endswith("columns ignored: title.")
    with pytest.raises(UserError, match="--text_column applies only to tables"):
        MeshReader(MeshOptions(text_column="title")).list_source(str(tmp_path / "a.obj"), ["train"])


def gltf_scene(folder, embedded):
    """A box of volume 1 under a node that doubles it, and another under one that also moves it by 5."""
    scene = trimesh.Scene()
    scene.add_geometry(trimesh.creation.box(), node_name="a", geom_name="box", transform=np.diag([2.0, 2, 2, 1]))
    scene.graph.update("b", "a", matrix=trimesh.transformations.translation_matrix([5, 0, 0]), geometry="box")
    files = trimesh.exchange.gltf.export_gltf(scene, merge_buffers=True, embed_buffers=embedded)
    header = files.pop("model.gltf")
    for name, data in files.items():
        (folder / "my buffer.bin").write_bytes(data)
        header = header.replace(name.encode(), b"my%20buffer.bin")
    (folder / "scene.gltf").write_bytes(header)
    return folder / "scene.gltf"


@pytest.mark.parametrize("embedded", [False, True])
def test_gltf_is_read_with_its_buffers_and_transforms(tmp_path, embedded):
    triangles = read_mesh(gltf_scene(tmp_path, embedded))
    assert (tmp_path / "my buffer.bin").exists() != embedded
    assert np.ptp(triangles, axis=(0, 1)).tolist() == [12, 2, 2]
    assert np.linalg.det(triangles).sum() / 6 == pytest.approx(16)


def test_a_gltf_buffer_that_changes_is_read_again_and_one_that_is_gone_is_named(tmp_path):
    path = gltf_scene(tmp_path, embedded=False)
    assert len(read_meshes(tmp_path)[0]) == 1
    (tmp_path / "my buffer.bin").unlink()
    assert "my buffer.bin is missing" in read_meshes(tmp_path)[1][0].reason
    path.write_text(path.read_text().replace('"count"', '"sparse": {}, "count"'))
    with pytest.raises(BadExample, match="sparse"):
        read_mesh(path)


def test_simplify_decimates_what_would_be_left_out_and_colours_are_named(tmp_path, capsys):
    ball = trimesh.creation.icosphere(3, radius=1000)
    ball.export(tmp_path / "ball.stl")  # which welds nothing
    (tmp_path / "red.ply").write_bytes(ply("binary_little_endian"))
    cli.main(["inspect", "mesh", str(tmp_path), "--jsonl", "--max_faces", "200", "--simplify"])
    out, err = capsys.readouterr()
    fewer, small = map(json.loads, out.splitlines())
    assert 180 < fewer["faces"] <= 200 and fewer["area"] == pytest.approx(ball.area, rel=0.03) and small["faces"] == 5
    assert "ball.stl, are simplified" in err and "properties that are ignored: red." in err


CLOUD = np.array([[1.5, -2, 30], [4, 5.25, 6], [0.5, 8, -9], [1, 1, 1]])
CLOUDS = {
    "plain.xyz": lines(CLOUD),
    "counted.pts": "4\n" + lines(np.hstack([CLOUD, CLOUD])),
    "commas.txt": "//X,Y,Z\n" + lines(CLOUD).replace(" ", ", "),
    "german.csv": "Scan 1\nnr;Z;Y;X\n" + lines(CLOUD[:, ::-1], "7 ").replace(" ", ";").replace(".", ","),
    "decimal_commas.xyz": lines(CLOUD).replace(".", ",").replace("\n", "\r\n"),
    "vertices.obj": lines(CLOUD, "v "),
}


@pytest.mark.parametrize("name", CLOUDS)
def test_a_cloud_is_read_from_text_however_it_is_written(tmp_path, name):
    (tmp_path / name).write_text(CLOUDS[name])
    assert read_shape(tmp_path / name)[0].tolist() == CLOUD.tolist()


def test_a_cloud_is_read_from_arrays_and_ply_and_what_else_they_hold_is_named(tmp_path):
    for array in (CLOUD, CLOUD.T, CLOUD[None].astype(">f4"), np.rec.fromarrays(CLOUD.T, names="x,y,z")):
        np.save(tmp_path / "a.npy", array)
        assert read_shape(tmp_path / "a.npy")[0].tolist() == CLOUD.tolist()
    for encoding in ("ascii", "binary"):
        trimesh.PointCloud(CLOUD, colors=[[255, 0, 0, 255]] * 4).export(tmp_path / "a.ply", encoding=encoding)
        points, unread = read_shape(tmp_path / "a.ply")
        assert points.tolist() == CLOUD.tolist() and unread == ["red", "green", "blue", "alpha"]


def test_a_damaged_cloud_is_refused_with_its_place(tmp_path):
    (tmp_path / "a.xyz").write_text(lines(CLOUD) + "1 2\n")
    np.save(tmp_path / "b.npy", np.array([{}]))
    np.save(tmp_path / "c.npy", np.zeros((5, 100, 3)))
    (tmp_path / "d.xyz").write_text("n/a 1 2\n" + lines(CLOUD))
    reasons = {"a.xyz": "line 5", "b.npy": "pickled", "c.npy": r"\(5, 100, 3\)", "d.xyz": "line 1"}
    for name, reason in reasons.items():
        with pytest.raises(BadExample, match=reason):
            read_shape(tmp_path / name)


def test_encoding_is_the_metadata_tables_and_mesh_files_need_none(tmp_path, capsys):
    (tmp_path / "a.obj").write_bytes(f"# krzesło\n{TRIANGLE}".encode("cp1250"))
    (tmp_path / "b.obj").write_text(OBJ, encoding="utf-16")
    (tmp_path / "metadata.csv").write_text("file_name,text\na.obj,krzesło\nb.obj,stół\n", encoding="cp1250")
    assert "--encoding" in refusal(capsys, f"inspect mesh {tmp_path}")
    cli.main(["inspect", "mesh", str(tmp_path), "--jsonl", "--encoding", "cp1250"])
    assert [json.loads(line)["text"] for line in capsys.readouterr().out.splitlines()] == ["krzesło", "stół"]
