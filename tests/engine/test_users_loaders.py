"""A loader's sampler, batches and collate function are honoured, or refused by name."""

import os
import random
from collections import Counter

import pytest
import torch
from torch.utils import data as td

from samestep.utils.errors import UserError
from tests.engine.habits import Regression, assert_same_weights, data, fit, plain_loop, sgd
from tests.support.processes import Job
from tests.support.runs import logged

BATCHES = [[3, 1, 4], [5, 9, 2, 6, 8], [7, 0], [10, 11, 12, 13], [14, 15, 16]]


class Watching(Regression):
    def __init__(self):
        super().__init__()
        self.seen = []

    def forward(self, batch):
        self.seen += [batch[2].tolist()] if self.training else []
        return super().forward(batch)


def plain_weights(batches):
    expected = Regression()
    plain_loop(expected, [sgd(expected)], [data()[indices] for indices in batches])
    return expected


def with_a_distributed_sampler(folder, prepare):
    model, sampler = Regression(), td.DistributedSampler(data(23), 2, int(os.environ["RANK"]), seed=5)
    val = td.DataLoader(data(7), 2, sampler=td.DistributedSampler(data(7), 2, int(os.environ["RANK"])))
    best = fit(folder, model, train=td.DataLoader(data(23), 3, sampler=sampler), val=val, prepare=prepare, max_epoch=1)
    order = torch.randperm(23, generator=torch.Generator().manual_seed(5)).tolist()
    expected = Regression()
    plain_loop(expected, [sgd(expected)], [data(23)[order[at : at + 6]] for at in range(0, 23, 6)])
    assert_same_weights(model, expected, 1e-12)
    assert best["loss"] == pytest.approx(expected(data(7)[:])["loss"].item())


@pytest.mark.parametrize("prepare", [False, True])
def test_a_distributed_sampler_gives_every_example_once(tmp_path, prepare):
    Job(with_a_distributed_sampler, tmp_path, prepare, processes=2).finish()


def test_a_batch_samplers_batches_stay_as_they_are_and_resume(tmp_path):
    for crash_after in (3, None):
        model = Watching()
        fit(tmp_path, model, train=td.DataLoader(data(), batch_sampler=BATCHES), crash_after=crash_after)
    assert model.seen == (2 * BATCHES)[3:]
    assert_same_weights(model, plain_weights(2 * BATCHES))


def with_a_batch_sampler(folder):
    model = Watching()
    fit(folder, model, train=td.DataLoader(data(), batch_sampler=BATCHES), max_epoch=1)
    assert model.seen[:2] == BATCHES[int(os.environ["RANK"]) :: 2][:2]
    assert_same_weights(model, plain_weights([BATCHES[0] + BATCHES[1], BATCHES[2] + BATCHES[3], BATCHES[4]]), 1e-12)


def test_each_process_takes_one_of_a_batch_samplers_batches(tmp_path):
    Job(with_a_batch_sampler, tmp_path, processes=2).finish()


class Stream(td.IterableDataset):
    def __iter__(self):
        return (data()[indices] for indices in BATCHES)


@pytest.mark.parametrize("accumulation", [1, 2])
@pytest.mark.parametrize("kind", ["list", "sampler", "stream"])
def test_items_that_are_batches_go_through_collate_fn(tmp_path, kind, accumulation):
    def doubled(batch):
        return [2 * batch[0], *batch[1:]]

    dataset = {"list": [data()[each] for each in BATCHES], "sampler": data(), "stream": Stream()}[kind]
    train = td.DataLoader(dataset, None, sampler=BATCHES if kind == "sampler" else None, collate_fn=doubled)
    steps = [sum(BATCHES[at : at + accumulation], []) for at in range(0, 5, accumulation)]  # noqa: RUF017
    model, expected = Regression(), Regression()
    best = fit(tmp_path, model, train=train, val=train, accumulation=accumulation, max_steps=len(steps))
    plain_loop(expected, [sgd(expected)], [doubled(data()[indices]) for indices in steps])
    assert_same_weights(model, expected, 1e-12)
    assert best["loss"] == pytest.approx(expected(doubled(data()[list(range(17))]))["loss"].item())


class Noisy(td.Dataset):
    def __init__(self):
        self.drawn = []

    def __len__(self):
        return 24

    def __getitem__(self, index):
        self.drawn.append((index, random.random()))
        return data()[index]


def test_an_oversampled_example_gets_another_augmentation_each_time(tmp_path):
    dataset = Noisy()
    sampler = td.WeightedRandomSampler([50.0] + [1.0] * 23, 24)
    fit(tmp_path, Regression(), train=td.DataLoader(dataset, 4, sampler=sampler), max_epoch=1)
    assert Counter(index for index, _ in dataset.drawn)[0] > 5
    assert len({noise for _, noise in dataset.drawn}) == 24


class OwnGenerator(td.Sampler):
    """It has no length either, and each epoch is shorter than the one before."""

    def __init__(self):
        self.random, self.epochs = random.Random(1), 0

    def __iter__(self):
        self.epochs += 1
        order = self.random.sample(range(24), 24 - 4 * self.epochs)
        return (order[at : at + 4] for at in range(0, len(order), 4))


def test_a_sampler_with_state_of_its_own_resumes_in_its_order(tmp_path):
    for crash_after in (7, None):
        model = Regression()
        train = td.DataLoader(data(), batch_sampler=OwnGenerator())
        fit(tmp_path, model, train=train, crash_after=crash_after, max_epoch=3)
    sampler = OwnGenerator()
    assert_same_weights(model, plain_weights([*sampler, *sampler, *sampler]))


def test_keys_need_not_be_numbers(tmp_path):
    examples = {f"id {index}": data()[index] for index in range(8)}
    model = Regression()
    fit(tmp_path, model, train=td.DataLoader(examples, 4, sampler=list(examples)), max_epoch=1)
    assert_same_weights(model, plain_weights([[0, 1, 2, 3], [4, 5, 6, 7]]))


class Listed(td.Dataset):
    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return data()[self.rows[index]]


def by_number(rows):
    return td.default_collate([data()[int(row)] for row in rows])


def from_the_hub(shift):
    import datasets

    rows = datasets.Dataset.from_dict({"row": list(range(shift, shift + 12))})
    return td.DataLoader(rows, 4, collate_fn=lambda examples: by_number(each["row"] for each in examples))


def seeded(seed):
    return torch.Generator().manual_seed(seed)


@pytest.mark.parametrize(
    "make",
    [
        lambda n: td.DataLoader(td.random_split(data(), [16, 8], seeded(n))[0], 4),
        lambda n: td.DataLoader(td.ConcatDataset([data(8), data(8, seed=n)]), 4),
        lambda n: td.DataLoader([str(row) for row in range(n, n + 12)], 4, collate_fn=by_number),
        lambda n: td.DataLoader(Listed(list(range(n, n + 12))), 4),
        lambda n: td.DataLoader(data(), 4, sampler=td.SubsetRandomSampler(range(n, n + 12))),
        from_the_hub,
    ],
    ids=["random_split", "ConcatDataset", "list", "list in a dataset", "sampler", "datasets"],
)
def test_other_examples_are_refused_and_the_same_ones_resume(tmp_path, make):
    fit(tmp_path, Regression(), train=make(1), crash_after=2)
    with pytest.raises(UserError, match="has other contents"):
        fit(tmp_path, Regression(), train=make(2))
    fit(tmp_path, Regression(), train=make(1))
    assert (tmp_path / "model").exists()


class SelfSharding(td.IterableDataset):
    def __iter__(self):
        return (data()[index] for index in range(int(os.environ["RANK"]), 24, 2))


def with_data_of_each_process(folder):
    rank = int(os.environ["RANK"])
    for name, dataset in {
        "dataset.indices": td.Subset(data(), range(rank, 24, 2)),
        "SelfSharding": SelfSharding(),
    }.items():
        with pytest.raises(UserError, match=f"{name} differs between the processes"):
            fit(folder / name, Regression(), train=td.DataLoader(dataset, 2), max_steps=2)


def test_data_that_a_script_has_sharded_itself_is_refused(tmp_path):
    Job(with_data_of_each_process, tmp_path, processes=2).finish()


class Endless(td.Sampler):
    def __iter__(self):
        while True:
            yield from range(24)


def test_an_endless_sampler_is_refused(tmp_path):
    with pytest.raises(UserError, match="Endless never ends"):
        fit(tmp_path, Regression(), train=td.DataLoader(data(), 4, sampler=Endless()))


def test_a_validation_loader_keeps_its_own_batch_size(tmp_path):
    """Its examples have sizes that cannot be stacked."""
    ragged = [[each[:count] for each in data()[:]] for count in (2, 3)]
    fit(tmp_path, Regression(), val=td.DataLoader(ragged, batch_size=1), max_epoch=1)
    assert list(logged(tmp_path, "val/loss")) == [6]
