import numpy as np
import pytest

from samestep.tasks.mesh.augment import TURNS, turn
from samestep.tasks.mesh.primitives import SHAPES, primitive
from samestep.tasks.mesh.tokenization.grid import coordinates, dequantise, order, quantise, to_grid
from samestep.tasks.mesh.tokenization.walks import BOS, EOS, WALKS, encode
from tests.support.commands import mostly_slow
from tests.support.meshes import decode

TOKENIZATIONS = ("compact", "meshxl")


def triangles_of(shape):
    vertices, faces = primitive(shape)
    return vertices[faces]


def face_set(faces):
    """Faces as plain tuples, each in its least rotation: equal only if corners and winding are."""
    rows = [[tuple(corner) for corner in face] for face in np.asarray(faces).tolist()]
    return {min(tuple(face[i:] + face[:i]) for i in range(3)) for face in rows if len(set(face)) == 3}


def awkward_mesh(seed):
    """Bins, [faces, 3, 3]: a soup on few vertices (non-manifold), or a solid with holes, flips and second sides."""
    random = np.random.default_rng(seed)
    if seed % 2:
        points = random.choice([0, 1, 63, 64, 126, 127] if seed % 4 == 1 else 128, (random.integers(4, 14), 3))
        return points[random.integers(len(points), size=(random.integers(8, 60), 3))]
    solid = coordinates(to_grid(triangles_of(random.choice(list(SHAPES))) @ random.normal(size=(3, 3))))
    kept = random.random((3, len(solid))) < [[0.9], [0.1], [0.1]]
    return np.concatenate([solid[:1], solid[kept[0]], solid[kept[1], ::-1], solid[kept[2]] // 2])


@pytest.mark.parametrize("tokenization", TOKENIZATIONS)
@pytest.mark.parametrize("count", mostly_slow([80, 400], 80))
def test_open_and_non_manifold_meshes_come_back_exactly_with_their_winding(tokenization, count):
    for seed in range(count):
        bins = awkward_mesh(seed)
        faces = order(quantise((bins + 0.5) / 64 - 1))
        tokens, context = encode(faces, tokenization)
        decoded = coordinates(decode(tokens, tokenization))
        assert face_set(decoded) == face_set(bins) and len(decoded) == len(face_set(bins)), seed
        assert (tokens[0], tokens[-1], len(context)) == (BOS, EOS, len(tokens) - 1)
        assert len(tokens) <= WALKS[tokenization].most_tokens_per_face * len(faces) + 2


@pytest.mark.parametrize("tokenization", TOKENIZATIONS)
def test_a_decoder_that_has_only_the_tokens_knows_the_same_context_and_allows_each_token(tokenization):
    for seed in range(40):
        tokens, context = encode(order(quantise((awkward_mesh(seed) + 0.5) / 64 - 1)), tokenization)
        walk = WALKS[tokenization]()
        for token, told in zip(tokens[1:].tolist(), context.tolist(), strict=True):
            assert list(walk.context()) == told and walk.allowed()[token]
            if token != EOS:
                walk.push(token)


def test_meshxl_tokens_follow_the_published_formula_and_order():
    high, low = [[2, 4, 0], [4, 4, 0], [0, 3, 1]], [[4, 1, 0], [0, 0, 1], [0, 1, 0]]
    repeated, degenerate = [low[1], low[2], low[0]], [[0, 0, 1], [0.001, 0, 1], [4, 4, 0]]
    tokens, _ = encode(to_grid(np.array([high, low, repeated, degenerate], float)), "meshxl")
    # By hand, with halves going to the even bin: x and y of 0, 1, 2, 3, 4 are 0, 32, 64, 96, 127; z of 0, 1 are 48, 80.
    assert tokens.tolist() == [128, 0, 0, 80, 0, 32, 48, 127, 32, 48, 0, 96, 80, 64, 127, 48, 127, 127, 48, 129]


def test_quantising_moves_a_point_by_half_a_bin_at_most():
    points = np.random.default_rng(0).uniform(-1, 1, (1000, 3))
    assert np.abs(dequantise(quantise(points)) - points).max() <= 1 / 128


@pytest.mark.parametrize("shape", SHAPES)
def test_the_compact_tokenization_of_a_solid_is_under_half_as_long(shape):
    faces = to_grid(triangles_of(shape))
    assert len(encode(faces, "compact")[0]) <= len(encode(faces, "meshxl")[0]) / 2


def test_every_turn_is_different_and_keeps_a_solid_facing_outwards():
    skewed = triangles_of("pyramid") @ np.array([[1, 0, 0], [0.3, 1, 0.1], [0, 0, 2]])
    turned = [turn(skewed, way) for way in range(TURNS)]
    assert len({each.tobytes() for each in turned}) == 8
    # A square of area 2, height 1, and a map of determinant 2.
    assert [np.linalg.det(each).sum() / 6 for each in turned] == pytest.approx([2 / 3 * 2] * 8, rel=1e-5)
