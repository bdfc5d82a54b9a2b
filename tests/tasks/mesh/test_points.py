import json
import random

import numpy as np
import pytest
import torch
import trimesh
from accelerate.utils import send_to_device
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist
from scipy.spatial.transform import Rotation

from samestep.readers.mesh.files import read_mesh, write_mesh
from samestep.tasks.mesh.augment import TURNS, turn
from samestep.tasks.mesh.building import build_model
from samestep.tasks.mesh.data import IGNORED
from samestep.tasks.mesh.distances import cloud_distances, surface_points
from samestep.tasks.mesh.generation.sampling import Sampling
from samestep.tasks.mesh.points.data import PointsDataset, make_example, pack
from samestep.tasks.mesh.points.evaluation import nearest_meshes
from samestep.tasks.mesh.points.features import describe
from samestep.tasks.mesh.points.inputs import read_cloud
from samestep.tasks.mesh.points.remeshing import _facing_out, remesh
from samestep.tasks.mesh.points.targets import snap
from samestep.tasks.mesh.points.walk import PointWalk, Scene, dictate
from samestep.tasks.mesh.primitives import primitive, random_shape, write_primitives
from samestep.tasks.mesh.tokenization.grid import normalise
from samestep.train.mesh import Options
from samestep.utils.errors import BadExample
from tests.support.meshes import read_meshes
from tests.tasks.mesh.test_commands import refusal, run


def shape(name, height=1.0):
    vertices, faces = primitive(name, height)
    return normalise(vertices[faces])


def cloud(triangles, count=1024):
    return surface_points(triangles, count, np.random.default_rng(0))


def untrained():
    torch.manual_seed(0)
    model = build_model(Options(condition="points", width=16, layers=2, heads=2, max_faces=24)).eval()
    for parameter in model.decoder.parameters():  # large enough for attention to matter
        if parameter.ndim > 1:
            torch.nn.init.normal_(parameter, std=0.2)
    return model


@pytest.mark.parametrize(("noise", "error"), [(0, 0.002), (0.003, 0.03)])  # a grid cell is 0.016
def test_the_first_candidates_are_the_corners_though_no_point_lies_on_one(noise, error):
    house = normalise(shape("house", 1.5) @ Rotation.random(rng=1).as_matrix())
    points, corners = cloud(house, 4096), np.unique(house.reshape(-1, 3), axis=0)
    found = Scene(points + np.random.default_rng(0).normal(0, noise, points.shape), 24).corners.places
    ours, nearest_point = (KDTree(each).query(corners)[0].mean() for each in (found[: 2 * len(corners)], points))
    assert ours < min(error, nearest_point)


def test_the_corners_of_an_open_sheet_are_candidates():
    corners = np.array([[-1, 0, -1], [1, 0, -1], [1, 0, 1], [-1, 0, 1.0]])
    found = Scene(cloud(corners[[[0, 1, 2], [0, 2, 3]]], 4096), 24).corners.places
    assert KDTree(found[:4]).query(corners)[0].max() < 0.08


def test_the_target_is_the_mesh_itself_or_a_coarse_one_within_the_budget():
    for triangles, slack in ((shape("house"), 0.005), (np.array(trimesh.creation.icosphere(3).triangles), 0.2)):
        scene = Scene(cloud(triangles, 2048), 100)
        faces = dictate(scene, snap(triangles, scene.corners, 100))[2]
        target = trimesh.Trimesh(scene.corners.places, faces)
        assert target.is_watertight and len(faces) <= min(100, len(triangles))
        assert target.volume == pytest.approx(np.linalg.det(triangles).sum() / 6, rel=slack)


def test_sampling_step_by_step_sees_what_training_sees_in_a_packed_row():
    """So no feature and no attention reveals a later step, or another mesh."""
    model, parts, alone = untrained(), [], []
    with torch.no_grad():
        for triangles in (shape("box"), np.concatenate([shape("cone") / 3 - 0.6, shape("pyramid") / 2 + 0.5])):
            points = cloud(triangles, 512)
            parts.append(make_example(triangles, points, 24))
            centre = (points.min(0) + points.max(0)) / 2
            radius = np.abs(points - centre).max()
            scene = Scene((points - centre) / radius, 24)
            walk, cache = PointWalk(scene), None
            for choice in dictate(scene, snap((triangles - centre) / radius, scene.corners, 24))[1]:
                steps = describe(scene, [walk.state()])._asdict()
                logits, cache = model.advance({name: torch.from_numpy(each) for name, each in steps.items()}, cache)
                alone.append(logits[0])
                walk.push(choice)
        together = model.logits(pack(parts))
    torch.testing.assert_close(together[: len(alone)], torch.stack(alone), atol=1e-3, rtol=1e-3)
    assert model.count(pack(parts)) == (pack(parts)["targets"] != IGNORED).sum() > 0.9 * len(alone)


def test_a_micro_batch_never_waits_for_the_device():
    model = untrained().train().to("meta")
    model(send_to_device(pack([make_example(shape("box"), cloud(shape("box"), 256), 24)]), "meta"))["loss"].backward()
    assert all(parameter.grad is not None for parameter in model.parameters())


def test_clouds_and_procedural_shapes_follow_the_examples_seed_and_are_for_training_only(tmp_path):
    meshes, _ = read_meshes(write_primitives(tmp_path, 2), max_faces=32)
    args = Options(condition="points", points=256, procedural=0.5, max_faces=32)
    training, held_out = PointsDataset(meshes, args, training=True), PointsDataset(meshes, args)

    def drawn(dataset, index, seed):
        random.seed(seed)
        return dataset[index].steps.faces.tobytes()

    assert (len(training), len(held_out)) == (3, 2)
    for index in (0, 2):
        assert drawn(training, index, 1) == drawn(training, index, 1) != drawn(training, index, 2)
    assert drawn(held_out, 0, 1) == drawn(held_out, 0, 2)


def test_procedural_shapes_are_closed_and_face_outwards():
    for seed in range(20):
        triangles = random_shape(np.random.default_rng(seed), 100)
        assert trimesh.Trimesh(**trimesh.triangles.to_kwargs(triangles)).is_volume, seed


def test_chamfer_and_hausdorff_distances_match_all_pairs():
    first, second = np.random.default_rng(0).normal(size=(2, 40, 3))
    ways = cdist(first, second).min(0), cdist(first, second).min(1)
    assert cloud_distances(first, second) == pytest.approx((np.square(ways).mean(1).sum(), np.max(ways)))


def test_the_nearest_training_mesh_is_found_however_it_is_turned(tmp_path):
    lopsided = normalise(np.concatenate([shape("box") * [1, 0.2, 0.3], shape("cone") / 3 + [0.6, 0.4, 0.6]]))
    write_mesh(tmp_path / "lopsided.obj", lopsided.reshape(-1, 3), np.arange(lopsided.size // 3).reshape(-1, 3))
    meshes, _ = read_meshes(write_primitives(tmp_path, 6), max_faces=32)
    queries = [turn(lopsided, way) for way in range(TURNS)]
    for query, nearest in zip(queries, nearest_meshes(queries, meshes), strict=True):
        assert nearest == pytest.approx(query, abs=1e-6)


AWKWARD = {
    "a flat lattice": np.stack(np.meshgrid(np.arange(16.0), np.arange(16.0), 0), -1).reshape(-1, 3),
    "a line": np.linspace(0, 1, 200)[:, None] * [1, 2, 3],
    "a solid": np.random.default_rng(0).random((300, 3)),
    "two specks": np.random.default_rng(0).random((200, 3)) * 1e-6 + np.arange(200)[:, None] % 2,
}


@pytest.mark.parametrize("name", AWKWARD)
def test_any_points_give_a_closed_mesh_or_a_reason(name, tmp_path):
    np.save(tmp_path / "a.npy", AWKWARD[name])
    if name in ("a line", "two specks"):
        with pytest.raises(BadExample, match="no surface"):
            read_cloud(tmp_path / "a.npy", 256, 0)
        return
    result = remesh(untrained(), read_cloud(tmp_path / "a.npy", 256, 0)[0], Sampling(16, watertight=True), tries=2)
    assert trimesh.Trimesh(result.vertices, result.faces).is_watertight and len(result.faces) <= 16


def test_a_scan_is_evened_out_and_loses_its_stray_and_missing_points(tmp_path):
    random = np.random.default_rng(0)
    sparse, dense = random.random((1000, 3)) * [1, 1, 0], random.random((3000, 3)) * [1, 1, 0] + [1, 0, 0]
    np.save(tmp_path / "a.npy", np.concatenate([sparse, dense, dense, [[50, 0, 0], [np.nan, 0, 0]]]))
    points, notes = read_cloud(tmp_path / "a.npy", 512, 0)
    assert len(np.unique(points, axis=0)) == 512 and points.max() < 2
    assert (points[:, 0] < 1).mean() == pytest.approx(0.5, abs=0.1)
    assert "1 points that are NaN" in notes[0] and "far from all others" in notes[1]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    root = tmp_path_factory.mktemp("points")
    run(
        f"train mesh --condition points --train_data {write_primitives(root / 'data', 24)} --checkpoint_dir {root}/run",
        "--width 32 --layers 1 --heads 2 --max_faces 32 --points 768 --point_noise 0 --batch_size 1 --max_steps 120",
        "--lr 6e-3 --val_fraction 0.13 --sheet_samples 1 --tries 2 --eval_every_iteration 999 --save_every_epochs 0",
    )
    return root


def test_a_run_reconstructs_held_out_meshes_better_than_the_nearest_training_mesh(trained):
    results = json.loads((trained / "run/results.json").read_text())
    assert results["val/chamfer"] < results["val/nearest_chamfer"] / 2
    assert (trained / "run/pictures/val_samples.png").exists()


def test_remesh_writes_each_input_in_its_own_units_and_goes_on_after_a_bad_one(trained, tmp_path, capsys):
    box = trimesh.creation.box([30, 20, 10]).apply_translation([5e5, -40, 7])
    points = cloud(np.array(box.triangles), 3000)
    np.save(tmp_path / "scan.npy", points)
    np.savetxt(tmp_path / "scan.xyz", np.hstack([points, points]))
    box.subdivide().subdivide().export(tmp_path / "dense.ply")
    (tmp_path / "bad.ply").write_text("ply")
    run("remesh", trained / "run", tmp_path, f"--out {tmp_path}/out --tries 4 --watertight")
    for stem in ("scan", "scan-2", "dense"):
        made = trimesh.load_mesh(tmp_path / f"out/{stem}.obj")
        assert made.is_watertight and len(made.faces) <= 16 and (tmp_path / f"out/{stem}.png").exists()
        assert made.bounds == pytest.approx(box.bounds, abs=0.1, rel=0)
        assert made.apply_translation(-box.centroid).volume == pytest.approx(6000, rel=0.01)
    messages = capsys.readouterr().err
    assert "bad.ply: cannot be read" in messages and "columns 4 to 6" in messages and "scan-2.obj" in messages


def test_faces_is_a_limit_and_more_tries_are_never_worse(trained, tmp_path, capsys):
    trimesh.creation.icosphere(2).export(tmp_path / "ball.stl")
    distances = []
    for tries in (1, 6):
        run("remesh", trained / "run", tmp_path / "ball.stl", f"--out {tmp_path}/out --faces 20 --tries {tries}")
        assert len(read_mesh(tmp_path / "out/ball.obj")) <= 20
        distances.append(float(capsys.readouterr().out.split("Chamfer distance ")[1].split()[0]))
    assert distances[1] < distances[0]


def test_remesh_replaces_neither_an_input_nor_a_file_of_the_users(trained, tmp_path, capsys):
    write_mesh(tmp_path / "box.obj", *primitive("box"))
    before = (tmp_path / "box.obj").read_bytes()
    np.save(tmp_path / "box.npy", cloud(shape("box")))
    assert "is an input" in refusal(capsys, "remesh", trained / "run", tmp_path / "box.obj", "--out", tmp_path)
    assert "did not write" in refusal(capsys, "remesh", trained / "run", tmp_path / "box.npy", "--out", tmp_path)
    assert (tmp_path / "box.obj").read_bytes() == before


def test_models_and_options_of_the_other_kind_are_refused_by_name(trained, tmp_path, capsys):
    train = f"train mesh --train_data {trained}/data --checkpoint_dir {tmp_path}/run"
    assert "samestep remesh" in refusal(capsys, "sample", trained / "run", "--out", tmp_path / "out")
    assert "only with --condition points" in refusal(capsys, train, "--procedural 1")
    assert "--tokenization meshxl does not go" in refusal(capsys, train, "--condition points --encoding meshxl")
    run(train, "--width 8 --layers 1 --heads 1 --max_steps 1 --sheet_samples 0")
    assert "--condition points" in refusal(
        capsys, "remesh", tmp_path / "run", trained / "data", "--out", tmp_path / "o"
    )


def test_pieces_that_touch_at_a_vertex_each_face_outwards_and_a_sheet_faces_up():
    box = trimesh.creation.box()
    pair = trimesh.util.concatenate([box, trimesh.Trimesh(box.vertices + 1, box.faces[:, ::-1])])
    pair.merge_vertices()
    assert np.linalg.det(pair.vertices[_facing_out(pair.vertices, pair.faces)]).sum() / 6 == pytest.approx(2)
    downwards = np.array([[0, 0, 0], [1, 0, 0], [0, 0, 1.0]])
    assert _facing_out(downwards, np.array([[0, 1, 2]])).tolist() == [[2, 1, 0]]
