import numpy as np
import pytest
import trimesh

from samestep.tasks.mesh.generation.sampling import Sampling, sample_batch
from samestep.tasks.mesh.generation.watertight import cap, check_closable
from samestep.tasks.mesh.tokenization.grid import dequantise, indexed, order, quantise
from samestep.utils.errors import UserError
from tests.tasks.mesh.test_model import KINDS, mesh, tiny


def solid(faces):
    return trimesh.Trimesh(*indexed(faces))


def is_closed(faces):
    return solid(faces).is_watertight and solid(faces).is_winding_consistent


@pytest.mark.parametrize("kind", KINDS)
def test_even_an_untrained_model_closes_every_surface_within_the_limit(kind):
    model = tiny(**kind)
    free, closed = (sample_batch(model, range(12), Sampling(30, 0, 1.0, watertight=each)) for each in (False, True))
    assert not any(is_closed(sample.faces) for sample in free)
    assert all(is_closed(sample.faces) and len(sample.faces) <= 30 for sample in closed)
    assert np.mean([len(sample.faces) for sample in closed]) > 12


@pytest.mark.parametrize("kind", KINDS)
def test_a_closed_completion_holds_every_face_of_the_part(kind):
    part = mesh("house")[[0, 1, 2, 13]]
    for sample in sample_batch(tiny(**kind), range(6), Sampling(24, watertight=True), part=part):
        assert set(map(tuple, part)) < set(map(tuple, sample.faces))
        assert is_closed(sample.faces) and len(sample.faces) <= 24


def test_any_subset_of_a_surface_is_capped_whatever_holes_touch():
    ball = trimesh.creation.icosphere(1)
    faces = order(quantise(np.array(ball.triangles)))
    for seed in range(25):
        random = np.random.default_rng(seed)
        kept = faces[np.sort(random.choice(len(faces), random.integers(1, len(faces)), replace=False))]
        capped = cap(kept)
        assert is_closed(capped) and set(map(tuple, kept)) <= set(map(tuple, capped)), seed


def test_a_concave_hole_gets_a_flat_cap_that_stays_inside_it():
    outline = np.array([(2, 1), (1, 1), (1, 2), (0, 2), (0, 0), (2, 0)]) / 4  # an L of area 3/16
    low, high = (quantise(np.insert(outline, 2, z, axis=1) + 1 / 128) for z in (0, 0.5))
    walls = [face for i in range(6) for face in ([low[i - 1], low[i], high[i]], [low[i - 1], high[i], high[i - 1]])]
    capped = solid(cap(np.array(walls)))
    assert capped.volume == pytest.approx(3 / 16 * 0.5)
    assert capped.area == pytest.approx(2 * 3 / 16 + 2 * 0.5)
    assert len(capped.vertices) == len(dequantise(np.unique(walls)))


def test_what_cannot_be_closed_is_refused():
    box = mesh("box")
    with pytest.raises(UserError, match="back to back"):
        check_closable(np.concatenate([box[:1], box[:1, ::-1]]), 100)
    with pytest.raises(UserError, match="--max_faces 8"):  # the face, its three edges, and one more piece
        check_closable(box[:1], 7)
