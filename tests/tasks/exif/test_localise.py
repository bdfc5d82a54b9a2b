import numpy as np
import pytest
from scipy.spatial.distance import cdist
from sklearn.metrics import average_precision_score, f1_score, jaccard_score, matthews_corrcoef, roc_auc_score

from samestep.tasks.exif import metrics
from samestep.tasks.exif.localization.paper import Grid, localise
from samestep.tasks.exif.metrics import PhotoScores, score_photo, summarise


def mean_colour(patches):
    return patches.mean((1, 2), dtype=np.float32)


def two_regions(height, width, box):
    pixels = np.random.default_rng(0).integers(0, 20, (height, width, 3), dtype=np.uint8)
    truth = np.zeros((height, width), dtype=bool)
    truth[box] = True
    pixels[~truth, 0] += 200
    pixels[truth, 2] += 200
    return pixels, truth


def test_heat_map_and_score_equal_the_method_written_as_loops():
    pixels, _ = two_regions(40, 52, np.s_[5:20, 30:48])
    size, stride, span, rows, columns = 16, 6, 2, 5, 7
    corners = [(y, x) for y in range(rows) for x in range(columns)]
    patches = np.stack([pixels[y * stride :][:size, x * stride :][:, :size] for y, x in corners])
    d = cdist(mean_colour(patches), mean_colour(patches), "cosine")
    cells = [(y, x) for y in range(rows + span - 1) for x in range(columns + span - 1)]
    covering = [[n for n, (y, x) in enumerate(corners) if 0 <= i - y < span and 0 <= j - x < span] for i, j in cells]
    distance = np.array([[d[np.ix_(a, b)].mean() for b in covering] for a in covering])
    radius = np.percentile(cdist(distance, distance), 10) * (1 + 1e-6)
    modes = distance
    for _ in range(5):
        modes = np.array([distance[np.linalg.norm(distance - mode, axis=1) <= radius].mean(0) for mode in modes])
    density = (cdist(modes, distance) <= radius).sum(1)

    finding = localise(pixels, mean_colour, size, strides=6, batch_size=4)

    assert finding.score == pytest.approx(distance.mean())
    np.testing.assert_allclose(finding.dissimilarity, modes[density == density.max()].mean(0), atol=1e-6)


@pytest.mark.parametrize("size", [16, 40])
def test_the_pasted_region_is_hot_and_masked_where_it_lies(size):
    pixels, truth = two_regions(300, 700, np.s_[60:200, 420:620])
    finding = localise(pixels, mean_colour, size)
    heat_map, mask = finding.heat_map(), finding.mask()
    assert heat_map.shape == mask.shape == truth.shape and heat_map.dtype == np.float32
    assert heat_map[truth].mean() > 0.7 > 0.1 > heat_map[~truth].mean()
    assert (mask & truth).sum() / (mask | truth).sum() > 0.8
    np.testing.assert_allclose(np.argwhere(mask).mean(0), np.argwhere(truth).mean(0), atol=finding.grid.stride / 2)


@pytest.mark.parametrize("shape", [(16, 16), (16, 17), (17, 18), (16, 900), (30, 25)])
def test_photos_barely_larger_than_a_patch_give_a_finite_map(shape):
    finding = localise(np.random.default_rng(0).integers(0, 256, (*shape, 3), dtype=np.uint8), mean_colour, 16)
    assert finding.heat_map().shape == finding.mask().shape == shape
    assert np.isfinite(finding.heat_map()).all()


def test_a_blank_photo_has_no_heat_and_no_mask():
    finding = localise(np.full((100, 400, 3), 90, dtype=np.uint8), mean_colour, 32)
    assert finding.score < 1e-9 and finding.heat_map().max() < 1e-9 and not finding.mask().any()


def test_the_grid_is_the_papers_and_stays_small_at_any_photo_size():
    assert (Grid(4000, 6000, 124).stride, Grid(256, 384, 124).stride, Grid(256, 384, 124).span) == (195, 8, 15)
    assert max(np.prod(Grid(side, side, 124).cells) for side in range(124, 1200)) < 3000


@pytest.mark.parametrize("levels", [2, 7, 1000])
@pytest.mark.parametrize("signal", [-0.5, 0, 0.5])
def test_pixel_scores_agree_with_scikit_learn(levels, signal, monkeypatch):
    monkeypatch.setattr(metrics, "_CHUNK", 7)
    rng = np.random.default_rng(levels)
    truth = rng.random(40) < 0.3
    heat = (np.round((rng.random(40) + signal * truth) * levels) / levels).astype(np.float32)
    cuts = [(sign * heat >= cut) for sign in (1, -1) for cut in [*np.unique(sign * heat), np.inf]]

    scores = score_photo(0.0, heat.reshape(5, 8), truth.reshape(5, 8))

    assert scores.average_precision == pytest.approx(max(average_precision_score(truth, h) for h in (heat, -heat)))
    assert scores.ciou == pytest.approx(max(jaccard_score(truth, marked, average="macro") for marked in cuts))
    assert scores.pixel_auroc == pytest.approx(roc_auc_score(truth, heat))
    for marked in (cuts[0], heat > 0.5, heat < 0.5, cuts[-1]):
        scores = score_photo(0.0, heat, truth, marked)
        assert (scores.f1, scores.mcc) == pytest.approx((f1_score(truth, marked), matthews_corrcoef(truth, marked)))


def test_authentic_photos_count_for_detection_alone_and_unknown_ones_for_nothing():
    authentic = score_photo(0.5, np.ones((2, 2)), np.zeros((2, 2), dtype=bool))
    spliced = [PhotoScores(0.9, True, 0.8, 0.7), PhotoScores(0.5, True, 0.4, 0.5), PhotoScores(0.1, True)]
    detection = average_precision_score([1, 1, 1, 0, 0], [0.9, 0.5, 0.1, 0.5, 0.2])
    results = summarise([*spliced, authentic, PhotoScores(0.2, False), PhotoScores(0.7)])
    auroc = roc_auc_score([1, 1, 1, 0, 0], [0.9, 0.5, 0.1, 0.5, 0.2])
    assert results == pytest.approx({"p_map": 0.6, "ciou": 0.6, "detection_ap": detection, "detection_auroc": auroc})
    assert "detection_ap" not in summarise(spliced)
