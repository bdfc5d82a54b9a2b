import pytest
import torch
from sklearn.metrics import top_k_accuracy_score
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

from samestep.tasks.common.dual_encoder import evaluation
from samestep.tasks.common.dual_encoder.loss import Tiles, info_nce, plain_info_nce, plain_sigmoid_loss, sigmoid_loss


def inputs(count, width=5):
    torch.manual_seed(count)
    images, texts = functional.normalize(torch.randn(2, count, width, dtype=torch.float64), dim=-1)
    scale, bias = torch.tensor([30.0, -4.0], dtype=torch.float64)
    return [each.clone().requires_grad_() for each in (images, texts, scale, bias)]


def whole_matrix(kind, images, texts, scale, bias, positive):
    logits = scale * images @ texts.T
    if kind == "sigmoid":
        return functional.binary_cross_entropy_with_logits(logits + bias, positive, reduction="sum") / len(images)
    targets = positive / positive.sum(1, keepdim=True)
    return (functional.cross_entropy(logits, targets) + functional.cross_entropy(logits.T, targets)) / 2


def tiled(kind, images, texts, scale, bias, tiles):
    return (
        sigmoid_loss(images, texts, scale, bias, tiles) if kind == "sigmoid" else info_nce(images, texts, scale, tiles)
    )


def plain(kind, images, texts, scale, bias, positive):
    logits = scale * images @ texts.T
    return plain_sigmoid_loss(logits + bias, positive) if kind == "sigmoid" else plain_info_nce(logits, positive)


@pytest.mark.parametrize("reference", [whole_matrix, plain])
@pytest.mark.parametrize("kind", ["infonce", "sigmoid"])
@pytest.mark.parametrize(("count", "tile", "distinct"), [(1, 4, 9), (13, 4, 10**9), (13, 4, 6), (13, 64, 6), (9, 2, 1)])
def test_the_tiled_loss_and_gradient_are_those_of_the_whole_matrix(kind, count, tile, distinct, reference):
    leaves = inputs(count, width=130)
    image_ids, text_ids = torch.randint(distinct, (2, count))
    positive = ((image_ids[:, None] == image_ids) | (text_ids[:, None] == text_ids)).double()
    losses = tiled(kind, *leaves, Tiles(image_ids, text_ids, size=tile)), reference(kind, *leaves, positive)
    ours, expected = ([loss, *torch.autograd.grad(3 * loss, leaves, materialize_grads=True)] for loss in losses)
    torch.testing.assert_close(ours, expected, rtol=1e-10, atol=1e-10)


@pytest.mark.parametrize("kind", ["infonce", "sigmoid"])
def test_no_tensor_of_the_loss_is_larger_than_a_tile_or_the_embeddings(kind):
    sizes = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            sizes.append(result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    leaves, ids = inputs(200), torch.arange(200)
    with Watch():
        tiled(kind, *leaves, Tiles(ids, ids, size=50)).backward()
    assert max(sizes) == 50 * 50


def test_recall_agrees_with_scikit_learn(monkeypatch):
    monkeypatch.setattr(evaluation, "_BLOCK", 100)
    images, noise, *_ = (each.detach() for each in inputs(40))
    texts, ids = images + noise, torch.arange(40)
    scores, found = images @ texts.T, evaluation.recalls(images, texts, ids, ids)
    for k in (1, 5, 10):
        assert found[f"image_to_text_r{k}"] == top_k_accuracy_score(ids, scores, k=k)
        assert found[f"text_to_image_r{k}"] == top_k_accuracy_score(ids, scores.T, k=k)


def test_an_image_is_one_candidate_and_any_of_its_captions_is_a_hit():
    images = torch.eye(2)[[0, 0, 1]]
    texts = torch.tensor([[1.0, 0.0], [0.0, 0.5], [0.0, 1.0]])  # the second is nearer to the wrong image
    found = evaluation.recalls(images, texts, torch.tensor([7, 7, 8]), torch.tensor([1, 2, 3]))
    assert (found["image_to_text_r1"], found["text_to_image_r1"]) == (1, pytest.approx(2 / 3))


@pytest.mark.parametrize("value", [1.0, torch.nan])
def test_a_collapsed_model_recalls_nothing(value):
    same, ids = torch.full((20, 3), value), torch.arange(20)
    assert evaluation.recalls(same, same, ids, ids)["mean_recall"] == 0
