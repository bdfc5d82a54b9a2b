import numpy as np
import pytest
import torch
from sklearn.decomposition import PCA
from torch.nn.functional import cross_entropy, pad
from torch.testing import assert_close

from samestep.tasks.series.closed_form.filter_bank import principal_components
from samestep.tasks.series.config import ModelConfig
from samestep.tasks.series.data import patch_masks, span_masks
from samestep.tasks.series.model import Classifier, MaskedAutoencoder
from samestep.tasks.series.signals import visible

SIZES = {"channels": ("x", "y"), "mean": (1.0, -2.0), "std": (2.0, 0.5), "patch": 4, "width": 16, "heads": 2}
LENGTHS = torch.tensor([24, 17, 5, 1])


@pytest.fixture
def data():
    torch.manual_seed(0)
    return torch.randn(4, 2, 24)


def make(kind, data, **options):
    """Every weight is random: one that starts at zero would hide a leak."""
    if kind == "rebuilder":
        model = MaskedAutoencoder(ModelConfig(**SIZES))
    else:
        model = Classifier(ModelConfig(**SIZES, classes=("a", "b", "c"), bank_length=24, landmarks=4), **options)
        window = model.see(data, lengths=LENGTHS)
        model.bank.landmarks.copy_(model.bank.adapt(window.values, window.inside, 0, data.device))
        model.bank.unmix.copy_(torch.eye(4))
        model.bank.sharpness.fill_(0.05)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    return model.eval()


@pytest.mark.parametrize("kind", ["rebuilder", "classifier"])
def test_changing_masked_or_padded_values_never_changes_a_prediction(kind, data):
    model, masks = make(kind, data), torch.rand(data.shape) < 0.3
    masks[1, 0] = True
    hidden = masks | (torch.arange(24) >= LENGTHS[:, None, None])
    expected = model(data, masks, LENGTHS)
    for junk in (1e6 * torch.randn(data.shape), torch.nan, torch.inf):
        assert torch.equal(model(torch.where(hidden, junk, data), masks, LENGTHS), expected)
    assert not torch.allclose(model(torch.where(hidden, data, -data), masks, LENGTHS), expected, atol=0.01)


@pytest.mark.parametrize("kind", ["rebuilder", "classifier"])
def test_a_prediction_depends_neither_on_the_rest_of_the_batch_nor_on_the_amount_of_padding(kind, data):
    model = make(kind, data)
    together = model(pad(data, (0, 13)), lengths=LENGTHS)
    for row, length in enumerate(LENGTHS.tolist()):
        alone = model(data[row : row + 1, :, :length])[0]
        assert_close(alone, together[row][..., : alone.shape[-1]], atol=1e-3, rtol=1e-3)


def test_gaps_are_bridged_from_what_is_visible(data):
    masks = torch.rand(data.shape) < 0.5
    filled = visible(data, torch.full((4,), 24), masks).values
    for got, values, hidden in zip(*(each.flatten(0, 1).numpy() for each in (filled, data, masks)), strict=True):
        np.testing.assert_allclose(got, np.interp(np.arange(24), np.flatnonzero(~hidden), values[~hidden]), atol=1e-6)


def test_the_loss_is_the_mean_over_masked_values_and_ignores_missing_ones(data):
    model, masks = make("rebuilder", data), torch.rand(data.shape) < 0.3
    data[0, 0, 3:9], masks[0, 0, 3:9] = torch.nan, False
    loss = model({"values": data, "masks": masks, "lengths": torch.full((4,), 24)})["loss"]
    errors = (model(data, masks) - data) / torch.tensor(SIZES["std"])[:, None]
    assert_close(loss, errors[masks].square().mean())
    loss.backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.encoder.parameters())


def test_features_are_predicted_only_of_the_windows_that_have_them(data):
    model, masks = make("rebuilder", data), torch.zeros(data.shape, dtype=torch.bool)
    model.objective.feature_weight, masks[:, :, 8:12] = 2.0, True
    predicted = model.reconstruct(model.see(data, masks))[1].detach()
    batch = {"values": data, "masks": masks, "lengths": torch.full((4,), 24)}
    losses = model(batch | {"features": predicted + 3, "described": torch.tensor([True, False, False, False])})
    assert_close(losses["loss"], model(batch)["loss"] + 2 * 3**2 / 4)


def test_feature_targets_are_the_principal_components(data):
    expected = PCA(3).fit_transform(data.flatten(1).numpy())
    got = principal_components(data.flatten(1), 3).numpy()
    np.testing.assert_allclose(np.abs(got), np.abs(expected) / expected.std(), atol=1e-4)


def test_class_weights_give_the_weighted_mean_of_cross_entropies(data):
    model, labels = make("classifier", data, class_weights=[1.0, 5.0, 2.0]), torch.tensor([0, 1, 1, 2])
    batch = {"values": data, "lengths": LENGTHS, "labels": labels}
    each = sum(
        cross_entropy(z, labels, reduction="none", label_smoothing=0.1) for z in model.batch_heads(batch).values()
    )
    assert_close(model(batch)["loss"], (each[0] + 5 * each[1] + 5 * each[2] + 2 * each[3]) / 13)


@pytest.mark.parametrize(("ratio", "span"), [(0.15, 3), (0.5, 20)])
def test_spans_hide_the_share_asked_for_in_runs_of_the_length_asked_for(ratio, span):
    np.random.seed(0)
    masks = span_masks(8, 20_000, ratio, span)
    assert masks.mean() == pytest.approx(ratio, rel=0.05)
    assert masks.sum() / (np.diff(masks.astype(int)) == 1).sum() == pytest.approx(span, rel=0.05)
    assert (masks[0] & masks[1]).mean() == pytest.approx(ratio**2, rel=0.2)


def test_patches_are_hidden_whole_and_in_every_channel():
    hidden = patch_masks(3, 120, 0.4, 12).reshape(3, 10, 12).sum((0, 2))
    assert sorted(hidden) == [0] * 6 + [36] * 4
