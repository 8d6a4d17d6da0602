"""Answers cover every row of a DataLoader in order, in batches of a bounded size."""

from functools import partial

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils import data
from torch.utils.data import BatchSampler, DataLoader, RandomSampler, TensorDataset

import pyro_rfvi as rfvi
from pyro_rfvi.data import Batches, InputSpec
from pyro_rfvi.data.batches import chunk_size
from pyro_rfvi.models import SNGP
from tests.toys import blobs, small_bnn

X, Y = blobs(50)
DATASET, SOME = TensorDataset(X, Y), [41, 3, 17, 8, 30]


class Drawn(data.Sampler):
    """A user's own sampler, which yields what `draw` returns."""

    def __init__(self, draw):
        self.draw = draw

    def __iter__(self):
        return iter(self.draw())


class Stream(data.IterableDataset):
    def __iter__(self):
        worker = data.get_worker_info()
        return (DATASET[row] for row in (range(worker.id, 50, worker.num_workers) if worker else range(50)))


ALL = slice(None)
loader = partial(DataLoader, DATASET)
LOADERS = {
    "shuffled": (loader(8, shuffle=True, drop_last=True), ALL),
    "drop_last": (loader(64, drop_last=True), ALL),
    "replacement": (loader(8, sampler=RandomSampler(DATASET, True, 20)), ALL),
    "weighted": (loader(8, sampler=data.WeightedRandomSampler(1.0 + Y, 30)), ALL),
    "zero weights": (loader(8, sampler=data.WeightedRandomSampler(Y, 30)), Y > 0),
    "subset": (loader(2, sampler=data.SubsetRandomSampler(SOME), drop_last=True), SOME),
    "listed": (loader(2, sampler=SOME, drop_last=True), SOME),
    "listed batches": (loader(batch_sampler=[SOME[:2], SOME[2:]]), SOME),
    "batch sampler": (loader(batch_sampler=BatchSampler(RandomSampler(DATASET), 8, True)), ALL),
    "whole batches": (loader(None, sampler=BatchSampler(RandomSampler(DATASET), 8, True)), ALL),
    "own shuffle": (loader(8, sampler=Drawn(lambda: torch.randperm(50))), ALL),
    "own subset": (loader(2, sampler=Drawn(lambda: SOME)), SOME),
    "own batches": (loader(batch_sampler=Drawn(lambda: torch.randperm(50).split(8))), ALL),
    "own buckets": (loader(batch_sampler=Drawn(lambda: Y.argsort().split(8))), ALL),
    "distributed": (loader(8, sampler=data.DistributedSampler(DATASET, 3, 1, drop_last=True)), slice(1, None, 3)),
    "padded": (loader(batch_sampler=BatchSampler(data.DistributedSampler(DATASET, 3, 2), 5, True)), slice(2, None, 3)),
    "iterable": (DataLoader(Stream(), 8, drop_last=True), ALL),
}


@pytest.mark.parametrize("name", LOADERS)
def test_every_row_comes_once_and_in_order(name):
    bnn, (given, rows) = small_bnn(), LOADERS[name]
    weights = torch.rand(50)[rows]
    expected = bnn.calibrate((X[rows], Y[rows]), sample_weight=weights).predict(X[rows])
    p = bnn.calibrate(given, sample_weight=weights).predict(given)
    torch.testing.assert_close((p.probs, p.features), (expected.probs, bnn.features(given)))
    assert rfvi.evaluate(bnn, given) == pytest.approx(rfvi.evaluate(bnn, (X[rows], Y[rows])), abs=1e-5)


def from_a_worker(examples):
    x, y = data.default_collate(examples)
    return x + data.get_worker_info().num_workers, y


@pytest.mark.filterwarnings("ignore:This (DataLoader|process)")
def test_the_collate_function_and_the_workers_stay():
    bnn, options = small_bnn(), {"collate_fn": from_a_worker, "num_workers": 2, "drop_last": True}
    torch.testing.assert_close(bnn.features(loader(8, shuffle=True, **options)), bnn.features(X + 2))
    torch.testing.assert_close(bnn.features(DataLoader(Stream(), 8, **options)), bnn.features(X + 1))


@pytest.mark.parametrize("collate", [None, partial(pad_sequence, batch_first=True)])
def test_rows_of_unequal_lengths_are_still_collated(collate):
    rows = [torch.full((1 + row % 2,), float(row)) for row in range(12)]
    given = DataLoader(
        rows, batch_sampler=Drawn(lambda: [[1, 3, 5, 7, 9, 11], [0, 2, 4, 6, 8, 10]]), collate_fn=collate
    )
    batches = list(small_bnn().batches(given).unlabelled())
    assert torch.cat([x[:, 0] for x in batches]).tolist() == list(range(12))
    assert len(batches) == (2 if collate else 12)


def test_rows_that_differ_in_each_pass_are_only_a_sample():
    bnn, given = small_bnn(), loader(8, sampler=Drawn(lambda: torch.randint(50, (30,))))
    for read in (bnn.predict, bnn.features, bnn.calibrate, partial(rfvi.evaluate, bnn)):
        with pytest.raises(ValueError, match=r"Drawn drops rows, or draws others.*loader\.dataset"):
            read(given)
    assert len(bnn.read(given)[1]) == 30


def test_sngp_takes_its_precision_from_such_a_sample():
    model, draws = SNGP(torch.nn.Linear(4, 8), 8, rfvi.likelihoods.Categorical(3), 50, num_random_features=4), []
    given = loader(8, sampler=Drawn(lambda: draws.append(torch.randint(50, (30,))) or draws[-1]))
    found = model.fit_precision(given).predict(X).variance
    torch.testing.assert_close(found, model.fit_precision(X[draws[-1]]).predict(X).variance)


@pytest.mark.parametrize("name", [*LOADERS, "plain"])
def test_predicting_draws_none_of_the_callers_random_numbers(name):
    bnn, given = small_bnn(), loader(8) if name == "plain" else LOADERS[name][0]
    state = torch.get_rng_state()
    bnn.predict(given)
    assert torch.equal(torch.get_rng_state(), state)


def test_a_sampler_of_ones_own_that_drops_rows_is_refused():
    sampler = Drawn(lambda: torch.arange(48).split(8))
    sampler.drop_last = True
    with pytest.raises(ValueError, match="drops rows"):
        small_bnn().predict(loader(batch_sampler=sampler))


def test_training_and_the_user_keep_the_loaders_own_order():
    bnn, given = small_bnn(), loader(8, shuffle=True, drop_last=True)
    bnn.predict(given)
    own = Batches(given)
    own.keeps_order = True
    for batches in (given, Batches(given), bnn.batches(own)):
        torch.manual_seed(0)
        x = torch.cat([x for x, _ in batches])
        assert len(x) == 48 and not torch.equal(x, X[:48])


@pytest.mark.parametrize("members", [1, 2])
@pytest.mark.parametrize("given", [(X, Y), data.Subset(DATASET, range(50)), loader(32), [(X, Y)], Stream()])
def test_no_pass_exceeds_the_chunk_size_unless_asked_to(given, members):
    models, sizes = [small_bnn() for _ in range(members)], []
    models[-1].input_spec = InputSpec(chunk_size=7)
    models[0].backbone.register_forward_pre_hook(lambda _, args: sizes.append(len(args[0])))
    model = rfvi.Ensemble(models) if members > 1 else models[0]
    for read in (model.predict, partial(model.calibrate, familiar=given), partial(rfvi.evaluate, model)):
        for batch_size in (None, 3, 20):
            sizes.clear()
            read(given, batch_size=batch_size)
            assert max(sizes) == (batch_size or 7) and sum(sizes) % 50 == 0


def test_a_gpu_gets_fewer_rows_the_larger_they_are():
    shapes = [(20,), (3, 32, 32), (3, 224, 224), (3, 512, 512), (3, 4096, 4096)]
    assert [chunk_size(torch.empty(1, *shape, device="meta"), False) for shape in shapes] == [32768, 336, 55, 10, 1]


def test_a_dataset_is_read_whatever_the_default_device():
    state = torch.get_rng_state()
    with torch.device("meta"):
        assert torch.equal(Batches(data.Subset(DATASET, range(50))).targets(), Y)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("given", [(X, Y), data.Subset(DATASET, range(50)), loader(8)])
def test_a_negative_batch_size_is_named(given):
    for read in (small_bnn().predict, partial(rfvi.fit, rfvi.networks.mlp(4, 3))):
        with pytest.raises(ValueError, match="batch_size must be at least 1"):
            read(given, batch_size=-1)
