"""The closed-form heads: their features against SciPy, and their fits against scikit-learn and plain refitting."""

import numpy as np
import pytest
import torch
from scipy import linalg, optimize, signal
from sklearn.linear_model import Ridge as ReferenceRidge
from torch.nn.functional import pad
from torch.testing import assert_close

from samestep.readers.series.signal.preprocessing import SignalProcessing
from samestep.tasks.series.closed_form import ridge, spatial
from samestep.tasks.series.closed_form.evoked import Epochs, Xdawn
from samestep.tasks.series.closed_form.fixed_heads import FixedHeads
from samestep.tasks.series.config import ModelConfig
from samestep.tasks.series.signals import visible

CPU = torch.device("cpu")
FEATURES = ("filters", "slopes", "spectrum", "relative", "covariance", "within", "evoked", "waveform")


def config_of(channels, length, **others):
    names = tuple(map(str, range(channels)))
    sizes = {"bank_length": length, "within_length": length, "classes": ("a", "b")}
    return ModelConfig(names, (0.0,) * channels, (1.0,) * channels, 4, **sizes | others)


def sample_of(targets, units=None, weights=None):
    targets = torch.as_tensor(targets)
    targets = targets[:, None] if targets.is_floating_point() else torch.eye(2)[targets]
    units = torch.arange(len(targets)) if units is None else torch.as_tensor(units)
    weights = torch.ones(len(targets)) if weights is None else torch.as_tensor(weights)
    return ridge.Sample(targets.double(), weights.double(), units, units % 5, units)


def window_of(values, lengths=None):
    values = torch.as_tensor(values, dtype=torch.float32)
    return visible(values, torch.full((len(values),), values.shape[2]) if lengths is None else lengths)


def fitted(names, values, sample, **others):
    heads = FixedHeads(config_of(*values.shape[1:], features=names, landmarks=len(values), **others))
    return heads, heads.fit(window_of(values), sample, 0, CPU)


@pytest.fixture
def random():
    return np.random.default_rng(0)


@pytest.mark.filterwarnings("ignore:logm result may be inaccurate")
def test_the_distance_of_tangent_vectors_from_zero_is_the_riemannian_one(random):
    signals = random.normal(size=(4, 4)) @ random.normal(size=(6, 4, 30))
    covariances = signals @ signals.transpose(0, 2, 1)
    mean = linalg.expm(np.mean([linalg.logm(each) for each in covariances], 0))
    vectors = spatial.tangent_vectors(torch.tensor(covariances), spatial.whitening(torch.tensor(covariances))).numpy()
    root = linalg.inv(linalg.sqrtm(mean))
    for vector, covariance in zip(vectors, covariances, strict=True):
        expected = linalg.logm(root @ covariance @ root) * (np.sqrt(2) - (np.sqrt(2) - 1) * np.eye(4))
        np.testing.assert_allclose(vector, expected[np.triu_indices(4)], atol=1e-7)
        assert np.linalg.norm(vector) == pytest.approx(np.linalg.norm(np.log(linalg.eigvalsh(covariance, mean))))


def test_a_bands_covariance_is_the_shrunk_sum_of_scipys_cross_spectra(random):
    values = random.normal(size=(3, 3)) @ random.normal(size=(3, 200)) + 5
    features, window = spatial.Covariances(config_of(3, 200), 200), window_of(values[None])
    taper = signal.windows.tukey(401, 2 * spatial.TAPER)[1::2]
    spectra = signal.csd(values[:, None], values, window=taper, nperseg=200, return_onesided=False)[1].real
    got = features.covariances(window.values, window.inside)[0]
    for low, high, covariance in zip(features.edges, features.edges[1:], got, strict=False):
        expected = spectra[..., low:high].sum(2) * np.mean(taper**2) / 100
        expected += spatial.SHRINKAGE * (np.trace(expected) / 3 * np.eye(3) - expected)
        np.testing.assert_allclose(covariance, expected, atol=1e-5)


def test_relative_power_ignores_each_electrodes_gain_and_sees_a_rhythm(random):
    values, gains = random.normal(size=(20, 2, 256)), np.array([[0.2], [7.0]])
    features, window = spatial.RelativeSpectra(config_of(2, 256), 256), window_of(values)
    plain = features.adapt(window.values, window.inside, 0, CPU)
    assert_close(features(window_of(values * gains).values, window.inside), plain, atol=1e-4, rtol=0)
    values[:, 1] += np.sin(2 * np.pi * 40 * np.arange(256) / 256)
    change = (features(window_of(values).values, window.inside) - plain).mean(0).view(-1, 2)
    assert divmod(int(change.argmax()), 2) == (np.searchsorted(features.edges, 40, "right") - 1, 1)


def test_the_bands_keep_to_the_band_that_was_filtered():
    config = config_of(2, 512, rate=256.0, preprocessing=SignalProcessing(band=(8.0, 32.0)))
    edges = np.array(spatial.Covariances(config, 512).edges) / 2
    np.testing.assert_allclose(edges, [8, 11.3, 16, 22.6, 32], atol=0.6)


def test_xdawn_filters_are_scipys_generalised_eigenvectors(random):
    labels = np.arange(40) % 2
    values = random.normal(size=(4, 4)) @ random.normal(size=(40, 4, 30)) + random.normal(size=(2, 4, 30))[labels]
    values /= np.linalg.norm(values, axis=(1, 2), keepdims=True)  # so that all windows count alike
    xdawn = Xdawn(Epochs(config_of(4, 30), 30), 2)
    xdawn.learn(torch.tensor(values).float(), sample_of(labels))
    total = spatial.shrunk(torch.tensor(np.mean(values @ values.transpose(0, 2, 1), 0))).numpy()
    for label, filters in enumerate(xdawn.filters.view(2, 2, 4).numpy()):
        response = values[labels == label].mean(0)
        expected = linalg.eigh(response @ response.T, total)[1][:, -2:]
        np.testing.assert_allclose(np.abs(np.diag(filters @ expected)), np.linalg.norm(expected, axis=0), rtol=1e-4)


@pytest.mark.parametrize("size", [1, 6])
def test_held_out_predictions_are_those_of_scikit_learn_without_the_unit(size, random):
    features, targets, weights = random.normal(size=(24, 40)) + 1, random.normal(size=(24, 2)), random.random(24) + 0.5
    units = random.permutation(24) // size
    fit = ridge.Ridge(torch.tensor(features @ features.T), torch.tensor(targets), torch.tensor(weights))
    held_out, (coefficients, intercepts) = fit.held_out(torch.tensor(units)), fit.solutions()
    for index in (0, 7):
        reference = ReferenceRidge(float(fit.penalties[index]))
        for unit in range(3):
            rest = units != unit
            expected = reference.fit(features[rest], targets[rest], weights[rest]).predict(features[~rest])
            np.testing.assert_allclose(held_out[index, ~rest], expected, atol=1e-6)
        reference.fit(features, targets, weights)
        np.testing.assert_allclose(coefficients[index].numpy().T @ features, reference.coef_, atol=1e-6)
        np.testing.assert_allclose(intercepts[index, 0], reference.intercept_, atol=1e-6)


def test_with_many_examples_the_mix_is_the_best_convex_one(random):
    targets, noise = random.normal(size=4000), random.normal(size=(3, 4000))
    # Three heads share their errors, so counting heads would drown the best one.
    predictions = targets + 0.7 * noise[[0, 1, 1, 1, 2]] * np.array([[0.9], [1], [1], [1], [3]])
    weights = ridge.mixing_weights(list(torch.tensor(predictions)[..., None]), sample_of(targets)).numpy()

    def error(weights):
        return np.mean((weights @ predictions - targets) ** 2)

    one = {"type": "eq", "fun": lambda weights: weights.sum() - 1}
    best = optimize.minimize(error, np.full(5, 0.2), bounds=[(0, 1)] * 5, constraints=one)
    assert weights.min() >= 0 and weights.sum() == pytest.approx(1)
    assert error(weights) == pytest.approx(best.fun, rel=1e-3)


def test_no_head_finds_anything_in_noise_when_its_unit_is_held_out(random):
    """The projections see labels or groups, and each person is recognisable and has one class."""
    people = np.arange(160) // 8
    values = random.normal(size=(20, 4, 4))[people] @ random.normal(size=(160, 4, 32))
    heads, _ = fitted(("covariance", "within"), values, sample_of(people % 2, people))
    assert heads.scores.max() < 0.7
    heads, _ = fitted(("evoked",), random.normal(size=(100, 4, 64)), sample_of(np.arange(100) % 2))
    assert heads.scores.max() < 0.65


@pytest.mark.parametrize("regress", [False, True])
@pytest.mark.parametrize("name", FEATURES)
def test_each_head_learns_and_ignores_padding_and_the_rest_of_the_batch(name, regress, random):
    amounts = random.uniform(-1, 1, 90) if regress else np.arange(90) % 2 * 2.0 - 1
    wave = np.array([[1], [-1], [0.5]]) * np.sin(np.arange(32) / 2)
    values = 0.3 * random.normal(size=(90, 3, 32)) + (0.7 + 0.5 * amounts[:, None, None]) * wave
    kind = {"classes": (), "target": (0.0, 1.0)} if regress else {}
    sample = sample_of(amounts[:60] if regress else (amounts[:60] > 0).astype(int), np.arange(60) // 6)
    heads, _ = fitted((name,), values[:60], sample, hop=2, **kind)
    outputs = heads(window_of(values[60:]))
    if regress:
        most = 0.7 if name == "waveform" else 0.4  # that one divides most of the amplitude out
        assert np.mean((outputs[:, 0].numpy() - amounts[60:]) ** 2) < most * amounts.var()
    else:
        assert np.mean(outputs.argmax(1).numpy() == (amounts[60:] > 0)) > 0.9

    lengths = torch.tensor([50, 32, 9, 1])
    longer = torch.tensor(random.normal(size=(4, 3, 50)))
    together = heads(window_of(pad(longer, (0, 21), value=9.0), lengths))
    for row, length in enumerate(lengths):
        assert_close(heads(window_of(longer[row : row + 1, :, :length]))[0], together[row], atol=2e-3, rtol=1e-3)


@pytest.mark.parametrize(("channels", "length"), [(1, 1), (2, 3), (40, 12)])
def test_flat_tiny_and_wide_windows_give_finite_outputs(channels, length, random):
    values = random.normal(size=(6, channels, length)) * (np.arange(6) > 3)[:, None, None]
    heads, held_out = fitted(FEATURES[2:], values, sample_of(np.arange(6) % 2, np.arange(6) // 2))
    assert held_out.isfinite().all()
    assert heads(window_of(50 * random.normal(size=(2, channels, length)))).isfinite().all()
