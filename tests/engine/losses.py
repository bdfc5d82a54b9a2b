"""Losses as people write them, most of which a plain mean over micro-batches gets wrong."""

import random

import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset

X, Y, NUMBER, CLASS, TOKENS, MASK = range(6)


def data(count=24, seed=0):
    chance = torch.Generator().manual_seed(seed)
    x = torch.randn(count, 3, generator=chance, dtype=torch.float64)
    mask = torch.arange(4) < torch.randint(1, 5, (count, 1), generator=chance)
    tokens = torch.randint(4, (count, 4), generator=chance).masked_fill(~mask, -100)
    return TensorDataset(x, x.sum(1, keepdim=True).sin(), torch.arange(count), x.argmax(1), tokens, mask)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.head = nn.Linear(3, 6).double(), nn.Linear(6, 16).double()

    def outputs(self, x):
        """[examples, 4 tokens, 4 classes]"""
        return self.head(self.body(x).tanh()).view(-1, 4, 4)

    def forward(self, batch):
        return {"loss": self.loss(self.outputs(batch[X]), batch)}


def error(outputs, batch):
    """[examples, tokens]"""
    return (outputs[..., 0] - batch[Y]).square()


class ClassWeights(Net):
    def __init__(self):
        super().__init__()
        self.criterion = nn.CrossEntropyLoss(torch.tensor([0.1, 1, 5, 1]).double(), label_smoothing=0.1)

    def loss(self, outputs, batch):
        return self.criterion(outputs[:, 0], batch[CLASS])


class IgnoredTokens(Net):
    def loss(self, outputs, batch):
        return functional.nll_loss(outputs.log_softmax(-1).flatten(0, 1), batch[TOKENS].view(-1))


class ComputedLabels(Net):
    def loss(self, outputs, batch):
        return functional.cross_entropy(outputs.mT, batch[TOKENS].clamp(min=0).where(batch[MASK], 9), ignore_index=9)


class ThreeTerms(ClassWeights):
    def loss(self, outputs, batch):
        tokens = functional.cross_entropy(outputs.mT, batch[TOKENS])
        return 0.3 * tokens + super().loss(outputs, batch) + 0.5 * error(outputs, batch).mean()


class Sum(Net):
    def loss(self, outputs, batch):
        return error(outputs, batch).sum() / 20


class SumOverTheBatchSize(Net):
    def loss(self, outputs, batch):
        return functional.mse_loss(outputs[:, 0, :1], batch[Y], reduction="sum") / len(outputs)


class SumAndMean(IgnoredTokens):
    def loss(self, outputs, batch):
        return super().loss(outputs, batch) + 0.1 * functional.l1_loss(outputs[:, 0, :1], batch[Y], reduction="sum")


class MeanOfEachSequence(Net):
    def loss(self, outputs, batch):
        return torch.stack(list(map(functional.cross_entropy, outputs, batch[TOKENS]))).mean()


class WithPenalty(Net):
    def loss(self, outputs, batch):
        return error(outputs, batch).mean() + 0.01 * self.head.weight.square().sum()


class MaskedByHand(Net):
    def loss(self, outputs, batch):
        return error(outputs, batch)[batch[MASK]].mean()


class TwoMeansByHand(MaskedByHand):
    def loss(self, outputs, batch):
        return 0.5 * (super().loss(outputs, batch) + outputs[..., 1].abs().mean())


class Mixup(Net):
    def forward(self, batch):
        x, y = (0.7 * batch[at] + 0.3 * batch[at].flip(0) for at in (X, Y))
        return {"loss": (self.outputs(x)[..., 0] - y).square().mean()}


class InBatchNegatives(Net):
    def loss(self, outputs, batch):
        return functional.cross_entropy(outputs[:, 0] @ outputs[:, 1].T, torch.arange(len(outputs)))


class RootOfTheMean(Net):
    """Its gradient is the mean's, scaled. But the weights depend on the errors, so no count gives them."""

    def loss(self, outputs, batch):
        return error(outputs, batch).mean().sqrt()


class RootAndMean(RootOfTheMean):
    def loss(self, outputs, batch):
        return super().loss(outputs, batch) + outputs[..., 1].abs().mean()


class MixupNowAndThen(Mixup):
    def forward(self, batch):
        return (
            super().forward(batch) if random.random() < 0.3 else {"loss": error(self.outputs(batch[X]), batch).mean()}
        )


EXACT = [
    *(ClassWeights, IgnoredTokens, ComputedLabels, ThreeTerms, Sum, SumOverTheBatchSize, SumAndMean),
    *(MeanOfEachSequence, WithPenalty),
]
STOPPED = [MaskedByHand, TwoMeansByHand]
MIXING = [Mixup, InBatchNegatives, RootOfTheMean, RootAndMean]
