"""Calibration on rows that are not independent: copies, groups, and neighbours in time."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.signal import lfilter
from torch import nn

import pyro_rfvi as rfvi
from pyro_rfvi import likelihoods, networks
from pyro_rfvi.calibration.conformal import quantile_table
from pyro_rfvi.novelty.density import FeatureDensity
from pyro_rfvi.predictions.base import conformal_quantile
from pyro_rfvi.training import prepare
from tests.toys import curve, small_bnn

from .test_calibration import linear

QUICK = {"epochs": 2, "lr": 0.01, "seed": 0, "progress": False}


def labelled(x):
    return x, torch.distributions.Categorical(logits=2 * x[:, :3]).sample()


def repeated(size, times, noise=0.0, width=8):
    """`size` rows, each `times` over with some noise, and their groups."""
    x, y = (part.repeat_interleave(times, 0) for part in labelled(torch.randn(size, width)))
    return (x + noise * torch.randn_like(x), y), torch.arange(size * times) // times


def flagged(model, width=8):
    return model.predict(torch.randn(2000, width)).is_novel(0.1).float().mean()


@given(st.integers(3, 30), st.integers(1, 20), st.integers(1, 5), st.integers(1, 12), st.integers(0, 99))
def test_distances_without_a_block_match_refitting(size, width, num_classes, num_blocks, seed):
    rng = np.random.default_rng(seed)
    classes, blocks = rng.integers(num_classes, size=size), rng.integers(num_blocks, size=size - 1)
    h = rng.normal(size=(size, width)) @ rng.normal(size=(width, width)) + classes[:, None]

    def residuals(kept):
        return np.stack([h[row] - h[kept & (classes == classes[row])].mean(0) for row in kept.nonzero()[0]])

    ridge = (width / 10 + 1) * ((residuals(classes >= 0) ** 2).mean() + 1e-3 * h.var(0).mean())
    _, found = FeatureDensity.fit(torch.tensor(h), torch.tensor(classes), size - 1, torch.tensor(blocks))
    for row in range(size - 1):
        kept = np.append(blocks != blocks[row], True)
        scatter = residuals(kept).T @ residuals(kept) + ridge * np.eye(width)
        for column, label in enumerate(np.unique(classes)):
            members = h[kept & (classes == label)]
            gap = h[row] - members.mean(0) if len(members) else None
            expected = np.inf if gap is None else (kept.sum() + 1) * gap @ np.linalg.solve(scatter, gap)
            assert found[row, column] == pytest.approx(expected, rel=1e-5, abs=1e-7)


@given(st.integers(19, 80), st.integers(1, 6), st.sampled_from([0.8, 0.9, 0.95]))
def test_copies_of_scores_set_no_lower_a_threshold(size, times, level):
    scores, blocks = torch.arange(float(size)), torch.arange(size * times) // times
    table = quantile_table(scores[blocks], torch.ones(size * times, dtype=torch.float64), blocks)
    assert 0 <= conformal_quantile(table, level) - conformal_quantile(scores, level) <= (times > 1)


def test_calibrate_finds_copies_and_takes_groups():
    bnn = linear(likelihoods.Categorical(3), 2 * torch.eye(3, 60))
    assert 0.02 < flagged(bnn.calibrate(repeated(100, 2, width=60)[0]), 60) < 0.2
    data, groups = repeated(100, 5, 0.05, 60)
    assert 0.02 < flagged(bnn.calibrate(data, groups=[f"patient {group}" for group in groups]), 60) < 0.2
    assert flagged(bnn.calibrate(data), 60) > 0.5


def test_categories_that_recur_are_no_copies():
    bnn, data = linear(likelihoods.Categorical(3), torch.eye(3, 4)), labelled(torch.randint(2, (400, 4)).float())
    found = bnn.calibrate(data).calibration.conformal.novelty
    assert torch.equal(found, bnn.calibrate(data, groups=range(400)).calibration.conformal.novelty)


ROUTES = {
    "fit": lambda *args, **options: rfvi.fit(*args, validation=0.5, **options),
    "frozen": lambda *args, **options: rfvi.fit(*args, validation=0.5, freeze_backbone=True, **options),
    "ensemble": lambda *args, **options: rfvi.fit_ensemble(*args, validation=0.5, members=2, **options),
    "folds": lambda *args, **options: rfvi.fit_ensemble(*args, members=3, folds=True, **options),
}


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("noise", [0, 0.05])
def test_rates_hold_for_new_groups(route, noise):
    data, groups = repeated(100, 6, noise)
    model = ROUTES[route](networks.mlp(8, 3, hidden=(64,)), data, groups=groups if noise else None, **QUICK)
    x, y = labelled(torch.randn(2000, 8))
    p = model.predict(x)
    assert flagged(model) < 0.25 and p.sets(0.9)[range(len(y)), y].float().mean() > 0.8
    assert -p.log_prob(y).mean() < np.log(3)


@pytest.mark.parametrize("frozen", [False, True])
def test_copies_within_the_users_validation_data(frozen):
    network, validation = networks.mlp(8, 3, hidden=(64,)), repeated(50, 6)[0]
    assert flagged(rfvi.fit(network, repeated(60, 1)[0], validation=validation, freeze_backbone=frozen, **QUICK)) < 0.25


def test_the_estimators_rate_holds_for_new_groups():
    (x, y), groups = repeated(60, 10, 0.05)
    model = rfvi.RFVIClassifier(epochs=2, random_state=0).fit(x.numpy(), y.numpy(), groups=groups)
    assert model.predict_distribution(torch.randn(2000, 8).numpy()).is_novel(0.1).float().mean() < 0.25


@pytest.mark.parametrize("route", ["fit", "folds"])
def test_the_rate_holds_for_the_rest_of_a_smooth_series(route):
    series = lfilter([(1 - 0.95**2) ** 0.5], [1, -0.95], torch.randn(1500, 8).numpy(), axis=0)
    data = labelled(torch.tensor(series, dtype=torch.float32))
    assert flagged(ROUTES[route](networks.mlp(8, 3, hidden=(64,)), data, ordered=True, **QUICK)) < 0.25


@pytest.mark.parametrize(("size", "held_out"), [(300, 30), (120, 19), (60, 12)])
def test_more_is_held_out_of_few_groups(size, held_out):
    data, groups = repeated(size, 4, 0.05)
    assert len(prepare(nn.Linear(8, 3), data, groups=groups).splits.validation) == 4 * held_out


def test_calm_groups_do_not_make_familiar_inputs_novel():
    bnn, (x, y) = small_bnn(likelihoods.Gaussian()), curve(1000)
    calm = 0.3 * x[:100] + 0.01, y[:100]
    bnn.calibrate(calm, familiar=(x[100:], y[100:]), groups=torch.arange(100) // 25)
    assert bnn.predict(x[100:]).is_novel(0.05).float().mean() == pytest.approx(0.05, abs=0.01)
