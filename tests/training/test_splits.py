import itertools

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Subset
from torchvision import datasets, transforms

import pyro_rfvi as rfvi
from pyro_rfvi import likelihoods, networks
from pyro_rfvi.data import copies, reading
from pyro_rfvi.training import prepare
from pyro_rfvi.training.folds import fold, on_fold
from pyro_rfvi.training.splits import Splits, ordered_split, stratified_split
from tests.toys import blobs, curve

from .test_fit import QUIET, Listed, assert_same, fit


def blocks(data, groups=None):
    return copies.blocks(reading.annotate(reading.read(data), groups, None)).tolist()


def numbered(x, **options):
    """A run on data whose targets are their row numbers."""
    data = (x, torch.arange(len(x)).float())
    return prepare(nn.Linear(x.shape[1], 1), data, seed=0, device="cpu", **options)


def sides(run):
    return [part.targets.long() for part in (run.splits.train, run.splits.validation)]


def seeded():
    return torch.Generator().manual_seed(0)


def test_copies_are_found_in_every_form_of_data():
    x, y = torch.tensor([[0.0, 1], [2, 3], [-0.0, 1], [1, 0], [2, 3]]), torch.arange(5)
    rows = Listed(zip(x, y, strict=True))
    forms = [(x, y), (x.bfloat16(), y), (x.long(), y), ({"a": x[:, 0], "b": x[:, 1:]}, y), rows, DataLoader(rows, 2)]
    assert [blocks(form) for form in forms] == [[0, 1, 0, 2, 1]] * len(forms)


def test_copies_are_found_behind_padding_and_augmentation():
    texts = [(torch.tensor(tokens), 0) for tokens in ([5, 6], [7, 8, 9, 4], [5, 6], [3])]

    def pad(batch):
        return pad_sequence([x for x, _ in batch], batch_first=True, padding_value=1), torch.zeros(len(batch))

    class Jittered(Listed):
        def __getitem__(self, row):
            return self.examples[row] + torch.randn(3), 0

    assert blocks(DataLoader(Listed(texts), 2, collate_fn=pad)) == [0, 1, 0, 2]
    assert blocks(Jittered([1, 2, 1, 3])) == [0, 1, 0, 2]


@pytest.mark.parametrize("kind", [rfvi.ImageFolder, datasets.ImageFolder])
def test_copied_files_are_found(kind, tmp_path):
    for name, colour in {"a/0": "red", "a/1": "blue", "b/0": "lime", "b/1": "red"}.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        Image.new("RGB", (4, 4), colour).save(tmp_path / f"{name}.png")
    folder = kind(tmp_path, transforms.ToTensor())
    assert blocks(folder) == [0, 1, 2, 0]
    assert blocks(Subset(folder, [3, 0, 1])) == [0, 0, 1]


def test_groups_and_copies_join():
    x = torch.tensor([0.0, 1, 1, 2, 3, 4, 5, 6, 7]).unsqueeze(1)
    names = list("aabbcdcef")
    for groups in (names, np.array(names), pd.Series(names, dtype="category"), [(name, 1) for name in names]):
        assert blocks((x, x), groups) == [0, 0, 0, 0, 1, 2, 1, 3, 4]
    assert blocks((x, x), list("abcccccde")) == [0, 1, 1, 1, 1, 1, 1, 2, 3]
    chain = torch.tensor([0.0, 1, 1, 2, 2, 3]).unsqueeze(1)
    assert blocks((chain, chain), torch.arange(6) // 2) == [0, 0, 1, 1, 2, 2]


def test_inputs_that_new_data_will_repeat_are_no_copies():
    amounts, levels = torch.randn(1000, 3, generator=seeded()), torch.randint(50, (2000,), generator=seeded())
    grid = torch.tensor(list(itertools.product([0.0, 1.0], repeat=6))).repeat(10, 1)
    for x in (torch.zeros(30, 2), grid[:64, -2:], grid, torch.eye(50)[levels], levels.unsqueeze(1)):
        assert blocks((x, torch.zeros(len(x)))) == list(range(len(x)))
    assert len(set(blocks(Listed((row, 0) for row in grid)))) == len(grid)
    half = torch.cat([amounts, amounts[:10], torch.zeros(1000, 3)])
    oversampled = torch.cat([amounts, amounts[:20].repeat(50, 1)])
    fingerprints = torch.randint(2, (100, 30), generator=seeded()).float().repeat(8, 1)
    for x, count in [(half, 2000), (oversampled, 1000), (amounts[:30, :1].repeat(10, 1), 30), (fingerprints, 100)]:
        assert len(set(blocks((x, torch.zeros(len(x)))))) == count


def test_a_table_of_four_inputs_is_learned_whole():
    x = torch.tensor([[0.0, 0], [0, 1], [1, 0], [1, 1]]).repeat(50, 1)
    y = (x.sum(1) == 1).long()
    assert rfvi.evaluate(fit(networks.mlp(2, 2), (x, y), epochs=20, method="map"), (x, y))["accuracy"] == 1


@settings(max_examples=50, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 25), st.integers(0, 3)), min_size=1, max_size=80), st.integers(2, 20))
def test_no_block_straddles_a_split_or_a_fold(rows, size):
    ids, strata = torch.tensor(rows).T
    ids = ids.unique(return_inverse=True)[1]
    splits = [stratified_split(strata, size, seeded(), ids), ordered_split(size, ids)]
    assert set(strata[splits[0][0]].tolist()) == set(strata.tolist())
    assert all(sorted(torch.cat(split).tolist()) == list(range(len(ids))) for split in splits)
    if ids.any():
        assert len(ids) - 1 in splits[1][1]
        splits += [fold(strata, ids, number, 5, seeded()) for number in range(5)]
    for kept, held in splits:
        assert len(kept)
        assert not torch.isin(ids[held], ids[kept]).any()


def test_splits_and_folds_of_copies_are_stratified_and_even():
    ids = torch.cat([torch.arange(403), torch.arange(403), torch.arange(100)])
    strata = (ids % 10 == 0).long()
    held = stratified_split(strata, 180, seeded(), ids)[1]
    folds = [fold(strata, ids, number, 5, seeded()) for number in range(5)]
    assert len({(len(kept), len(held)) for kept, held in folds}) == 1
    assert len(torch.cat([held for _, held in folds]).unique()) > 890
    for rows in [held, *(held for _, held in folds)]:
        assert len(rows) == pytest.approx(180, abs=3)
        assert strata[rows].sum() == pytest.approx(18, abs=3)


def test_distinct_rows_are_dealt_in_turn():
    strata, order = torch.arange(53) % 3, torch.randperm(53, generator=seeded())
    dealt = sorted(order.tolist(), key=lambda row: strata[row])
    for number in range(5):
        kept, held = fold(strata, torch.arange(53), number, 5, seeded())
        assert (len(kept), held.tolist()) == (43, sorted(dealt[number::5][:10]))


def test_ordered_data_hold_out_their_last_rows():
    x = torch.randn(100, 2)
    assert sides(numbered(x, ordered=True))[1].tolist() == list(range(90, 100))
    assert sides(numbered(x, ordered=True, groups=np.arange(100) // 8))[1].tolist() == list(range(80, 100))
    for member in range(2):
        run = on_fold(numbered(x, ordered=True, validation=0), member, 2, 0)
        assert sides(run)[1].tolist() == list(range(80, 100))
    x[3] = x[99]
    assert sides(numbered(x, ordered=True))[1].tolist() == [3, *range(91, 100)]
    with pytest.warns(UserWarning, match=r"Classes \[2\]"):
        prepare(networks.mlp(2, 3), (x, torch.arange(100) // 48), ordered=True)


def test_a_few_groups_with_targets_of_their_own_can_be_split():
    kept, held = sides(numbered(torch.randn(90, 2), groups=np.arange(90) // 30))
    assert (len(kept), len((held // 30).unique())) == (60, 1)


@pytest.mark.parametrize("options", [{"groups": [0] * 60 + [1] * 24 + [2] * 12}, {"ordered": True}])
def test_an_ensemble_takes_uneven_and_ordered_folds(options):
    ensemble = rfvi.fit_ensemble(
        networks.mlp(4, 3), blobs(), members=4, folds=True, method="map", epochs=15, **QUIET, **options
    )
    assert ensemble.recipe["held_out_nll"] < 0.5
    assert rfvi.evaluate(ensemble, blobs(seed=1))["accuracy"] > 0.9


def test_intervals_cover_when_each_row_comes_twice():
    x = torch.randn(1200, 8, generator=seeded())
    y = x[:, 0] + torch.randn(1200, generator=torch.Generator().manual_seed(1))
    data = (x[:200].repeat(2, 1), y[:200].repeat(2))
    ensemble = rfvi.fit_ensemble(networks.mlp(8, 1), data, members=2, folds=True, method="map", epochs=50, **QUIET)
    low, high = ensemble.predict(x[200:]).interval(0.9)
    assert 0.83 < ((low <= y[200:]) & (y[200:] <= high)).float().mean() < 0.98


def test_validation_rows_that_repeat_training_rows_are_left_out():
    (x, y), (other, _) = blobs(), blobs(seed=1)
    run = prepare(networks.mlp(4, 3), (x, y), validation=(torch.cat([x[:30], other[30:]]), y), device="cpu")
    assert len(run.splits.train) == 96
    assert torch.equal(torch.cat([x for x, _ in run.splits.validation.data]), other[30:])


@settings(max_examples=30, deadline=None)
@given(st.lists(st.floats(0.01, 100), min_size=1, max_size=50))
def test_an_epoch_draws_rows_in_proportion_to_their_weights(weights):
    rows = torch.arange(len(weights))
    data = reading.annotate(reading.read((rows[:, None], rows)), None, weights)
    expected = len(weights) * np.array(weights) / sum(weights)
    for drawn in (data.epoch_order(), data.weighted_targets):
        assert np.abs(np.bincount(drawn, minlength=len(weights)) - expected).max() < 1.001


@pytest.mark.parametrize("uniform", [True, False])
def test_rows_of_weight_zero_have_no_effect(uniform):
    network, (x, y) = networks.mlp(4, 1), curve()
    weights = None if uniform else 1 + torch.rand(96)
    padded = torch.cat([torch.zeros(40), torch.full((96,), 3) if uniform else weights])
    junk = (torch.cat([1e4 * x[:20], x[:20], x]), torch.cat([1e6 + y[:40], y]))
    assert_same(fit(network, junk, sample_weight=padded), fit(network, (x, y), sample_weight=weights))


def test_weights_set_the_units_and_the_balance():
    (x, y), weights = blobs(600, classes=2), torch.tensor([1.0, 3.0]).repeat(300)
    options = {"sample_weight": weights, "validation": 0, "device": "cpu"}
    likelihood = prepare(networks.mlp(4, 1), (x, 10.0 * y + 5), **options).bnn.likelihood
    assert (likelihood.shift.item(), likelihood.unit.item()) == pytest.approx((12.5, 18.75**0.5), abs=0.05)
    likelihood = prepare(networks.mlp(4, 2), (x, y), class_weight="balanced", **options).bnn.likelihood
    assert likelihood.class_weight.tolist() == pytest.approx([2, 2 / 3])


@pytest.mark.parametrize("folds", [False, True])
def test_training_and_calibration_follow_the_weights(folds):
    x, is_exact = torch.randn(800, 1, generator=seeded()), torch.arange(800) % 2 == 0
    y = torch.where(is_exact, 2.0, -2.0) * x[:, 0] + 0.3 * torch.randn(800, generator=torch.Generator().manual_seed(1))
    options = {"members": 1, "folds": folds, "method": "map", "epochs": 15, "lr": 0.05, **QUIET}
    model = rfvi.fit_ensemble(networks.mlp(1, 1, (4,), nn.Identity), (x, y), sample_weight=is_exact + 1e-5, **options)
    p = model.predict(torch.ones(1, 1))
    assert (p.mean.item(), p.std.item()) == pytest.approx((2, 0.3), abs=0.1)


def test_finding_copies_leaves_the_callers_random_numbers_alone():
    data, state = reading.read(Listed(zip(*blobs(), strict=True))), torch.get_rng_state()
    copies.blocks(data)
    assert torch.equal(torch.get_rng_state(), state)


def test_weights_follow_their_rows_into_the_splits():
    data = reading.annotate(reading.read((torch.randn(50, 2), torch.arange(1.0, 51))), None, range(1, 51))
    splits = Splits.of(data, 0.3, likelihoods.Gaussian(), 0)
    for part in (splits.train, splits.validation, splits.sample):
        torch.testing.assert_close(part.weights, part.targets / 25.5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"groups": [0] * 95}, "each of the 96 rows, got 95"),
        ({"groups": "patient"}, "a value for each row"),
        ({"groups": np.zeros((96, 2))}, "one id a row"),
        ({"groups": [*range(95), None]}, "no id in row 95"),
        ({"groups": [0] * 96}, "groups and copies"),
        ({"groups": range(96), "validation": blobs(seed=1)}, "drop them"),
        ({"ordered": "date"}, "True or False"),
        ({"ordered": np.arange(96)}, "True or False"),
        ({"sample_weight": [1] * 95 + [-1]}, "-1 in row 95"),
        ({"sample_weight": np.full(96, np.nan)}, "nan in row 0"),
        ({"sample_weight": np.ones((96, 2))}, "finite numbers"),
        ({"sample_weight": np.zeros(96)}, "Every sample_weight is zero"),
        ({"sample_weight": np.ones(96), "train": [blobs()]}, "fixed order"),
        ({"validation": blobs()}, "96 of the 96 validation rows repeat"),
    ],
)
def test_mistakes_in_splitting_are_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fit(networks.mlp(4, 3), **{"train": blobs(), **options})
