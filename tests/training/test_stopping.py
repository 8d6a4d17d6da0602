""" "auto" trains until the held-out data say enough, and returns its best state."""

import copy
import math
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import minimize_scalar
from sklearn.datasets import load_diabetes
from sklearn.linear_model import LinearRegression, LogisticRegression, Ridge, RidgeCV
from torch import nn
from torch.nn.functional import cross_entropy, normalize

import pyro_rfvi as rfvi
from pyro_rfvi import likelihoods, networks
from pyro_rfvi.data import reading
from pyro_rfvi.training import linear_probe, prepare
from pyro_rfvi.training.held_out import HeldOutOutputs
from pyro_rfvi.training.stopping import EarlyStopping
from tests.toys import blobs, curve, small_bnn

QUIET = {"seed": 0, "progress": False, "device": "cpu"}


@pytest.fixture
def short_runs(monkeypatch):
    monkeypatch.setattr(sys.modules[prepare.__module__], "default_epochs", lambda *_, **__: 20)


def noisy(size, seed=0):
    """Three classes that overlap, among many columns that say nothing."""
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(size, 20, generator=generator)
    return x, (x[:, :3] + torch.randn(size, 3, generator=generator)).argmax(1)


@given(st.floats(0.1, 20), st.integers(5, 500), st.integers(0, 9))
def test_the_tempered_loss_is_the_minimum_over_temperatures(sharpness, size, seed):
    x, y = noisy(size, seed)
    f, weights, class_weight = sharpness * x[:, :3], 0.5 + x[:, 5].abs(), torch.tensor([1.0, 2.0, 5.0])
    w = weights * class_weight[y]

    def loss(log):
        return (w @ cross_entropy(f / math.exp(log), y, reduction="none") / w.sum()).item() + 2 * log**2 / size

    outputs = HeldOutOutputs(likelihoods.Categorical(3, class_weight), f, y, weights)
    assert outputs.nll() == pytest.approx(loss(0), rel=1e-5)
    assert outputs.tempered_nll(size) == pytest.approx(minimize_scalar(loss, bounds=(-5, 6)).fun, abs=2e-3)


def test_the_average_weighs_every_fourth_step_by_about_its_cube():
    bnn, stopping = small_bnn(), EarlyStopping(usual_epochs=1)
    stopping.watch(bnn)
    for step in range(1, 41):
        bnn.posterior.loc.data.fill_(step)
        stopping.follow(step)
    k = np.arange(1, 11)
    with stopping.averaged():
        assert bnn.posterior.loc[0, 0].item() == pytest.approx(np.average(4 * k, weights=k * (k + 1) * (k + 2)))
    assert (bnn.posterior.loc == 40).all()


@pytest.mark.parametrize("ensemble", [False, True])
def test_the_model_is_never_worse_than_its_best_epoch(ensemble):
    network, held_out = networks.mlp(20, 3, (64,)), noisy(300, seed=1)
    options = {"validation": held_out, "epochs": 30, "calibrate": False, **QUIET}
    if ensemble:
        models = rfvi.fit_ensemble(network, noisy(200), members=2, **options).members
    else:
        models = [rfvi.fit(network, noisy(200), **options)]
    history = [row["validation_nll"] for row in models[0].history]
    assert len(history) == 30 and history[-1] > 1.3 * min(history)
    nll = np.mean([rfvi.evaluate(model, held_out)["nll"] for model in models])
    assert nll <= min(history) + 1e-3
    assert nll == pytest.approx(models[0].history[models[0].recipe["best_epoch"] - 1]["stopping_nll"], abs=1e-3)


def test_the_best_state_has_its_own_statistics_and_the_weights_that_were_frozen_then():
    network = nn.Sequential(nn.Linear(20, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Linear(64, 3))
    network[0].requires_grad_(False)

    def thaw(bnn, row):
        bnn.requires_grad_(True) if row["epoch"] == 25 else None

    held_out = noisy(300, seed=1)
    bnn = rfvi.fit(
        network, noisy(200), validation=held_out, epochs=40, calibrate=False, callback=thaw, lr=0.05, **QUIET
    )
    assert bnn.recipe["best_epoch"] <= 25 and torch.equal(bnn.backbone.network[0].weight, network[0].weight)
    least = min(row["stopping_nll"] for row in bnn.history)
    assert rfvi.evaluate(bnn, held_out)["nll"] == pytest.approx(least, abs=1e-3)


def test_the_held_out_data_set_the_length_of_the_run(short_runs):
    overfits = rfvi.fit(networks.mlp(20, 3), noisy(200), **QUIET)
    assert len(overfits.history) < overfits.recipe["epochs"] and overfits.priors
    x = torch.randn(1000, 4)
    still_learns = rfvi.fit(networks.mlp(4, 3, (8,)), (x, x[:, :3].argmax(1)), lr=1e-3, **QUIET)
    assert still_learns.recipe["best_epoch"] > still_learns.recipe["epochs"]


@pytest.mark.parametrize("options", [{"method": "rfvi"}, {"method": "map"}, {"validation": 0}])
def test_named_methods_and_runs_with_nothing_held_out_keep_their_schedule(options):
    run = prepare(networks.mlp(20, 3), noisy(200), seed=0, **options)
    assert run.max_epochs == run.settings.epochs
    last = copy.deepcopy(list(run.run(until=10).bnn.parameters()))
    torch.testing.assert_close(list(run.finish(calibrate=False).parameters()), last, rtol=0, atol=0)


def test_diabetes_is_fitted_about_as_well_as_by_a_line():
    x, y = load_diabetes(return_X_y=True)
    line = LinearRegression().fit(x[:310], y[:310]).predict(x[310:])
    scores = rfvi.evaluate(rfvi.fit(networks.mlp(10, 1), (x[:310], y[:310]), **QUIET), (x[310:], y[310:]))
    assert scores["rmse"] < 1.08 * np.sqrt(np.mean((line - y[310:]) ** 2))


def test_intervals_cover_although_a_few_rows_both_choose_the_state_and_calibrate_it():
    def coverage(seed):
        x, y = curve(2000, seed=seed)
        y = y + 0.5 * torch.randn(2000)
        bnn = rfvi.fit(networks.mlp(4, 1), (x[:80], y[:80]), epochs=40, seed=seed, progress=False)
        return rfvi.evaluate(bnn, (x[80:], y[80:]))["coverage"]

    assert 0.92 < np.mean([coverage(seed) for seed in range(8)]) < 0.99


def test_training_that_only_harms_a_trained_network_is_undone():
    linear = nn.Linear(20, 3)
    linear.load_state_dict({"weight": 1.5 * torch.eye(3, 20), "bias": torch.zeros(3)})
    bnn = rfvi.fit(linear, noisy(40), validation=noisy(500, seed=1), lr=0.5, epochs=5, **QUIET)
    assert bnn.recipe["best_epoch"] == 0 and torch.equal(bnn.posterior.loc[:, :-1], linear.weight)


def test_the_probes_are_scikit_learns_logistic_regressions():
    x, y = noisy(300)
    x, weights = (3 * x + 1).double(), 0.5 + torch.rand(300)
    train = replace(reading.read((x, y)), weights=weights)
    path = linear_probe.logistic_path(likelihoods.Categorical(3), train, torch.zeros(3, 21).double())
    for c, layer in list(zip(linear_probe.INVERSE_PENALTIES, path, strict=True))[:4]:
        model = LogisticRegression(tol=1e-10).fit(x, y, (c * weights / x.var(0, correction=0).sum()).numpy())
        probs = (x @ layer[:, :-1].T + layer[:, -1]).softmax(1)
        np.testing.assert_allclose(probs, model.predict_proba(x), atol=2e-3)


@pytest.mark.parametrize("size", [12, 40])
def test_ridge_has_the_least_error_when_each_row_is_left_out(size):
    x, y = (part.double() for part in curve(size, width=20))
    weights = 0.5 + torch.rand(size).double()
    layer, noise = linear_probe.ridge(replace(reading.read((x, y)), weights=weights), y[:, None])
    x, y, weights, layer = (part.numpy() for part in (x, y, weights, layer[0]))
    gradient = x.T @ (weights * (y - x @ layer[:-1] - layer[-1]))
    penalty = gradient @ layer[:-1] / (layer[:-1] @ layer[:-1])

    def error(alpha):
        fits = (Ridge(alpha).fit(x[kept], y[kept], weights[kept]) for kept in ~np.eye(size, dtype=bool))
        left_out = np.array([fit.predict(x)[row] for row, fit in enumerate(fits)])
        return np.average((left_out - y) ** 2, weights=weights) ** 0.5

    np.testing.assert_allclose(layer[:-1], Ridge(penalty).fit(x, y, weights).coef_, atol=1e-8)
    assert noise.item() == pytest.approx(error(penalty))
    assert noise < 1.001 * min(error(penalty / 3), error(penalty * 3))


@pytest.mark.parametrize("noise", ["learned", "input"])
def test_wide_features_are_regressed_as_well_as_by_ridge(noise):
    x = (torch.randn(1300, 10) @ torch.randn(10, 300)).div(3).relu()
    y = x[:, :30].mean(1) + 0.1 * torch.randn(1300)
    ridge = RidgeCV(np.logspace(-2, 4)).fit(x[:300], y[:300])
    rival = np.sqrt(np.mean((ridge.predict(x[300:]) - y[300:].numpy()) ** 2))
    likelihood = likelihoods.Gaussian(noise=noise)
    bnn = rfvi.fit(nn.Linear(300, likelihood.num_outputs), (x[:300], y[:300]), likelihood=likelihood, epochs=5, **QUIET)
    scores = rfvi.evaluate(bnn, (x[300:], y[300:]))
    assert scores["rmse"] < 1.03 * rival and scores["coverage"] > 0.9


def test_one_epoch_on_embeddings_matches_logistic_regression_despite_dead_columns():
    y = torch.arange(2600) % 20
    x = normalize(0.3 * torch.randn(20, 128)[y] + torch.randn(2600, 128))
    x[:, :4] *= 1e-9
    rivals = [LogisticRegression().fit(x[:540], y[:540], np.full(540, c)) for c in (1, 10, 100)]
    rival = max(model.score(x[600:], y[600:]) for model in rivals)
    bnn = rfvi.fit(nn.Linear(128, 20), (x[:600], y[:600]), epochs=1, **QUIET)
    assert rfvi.evaluate(bnn, (x[600:], y[600:]))["accuracy"] > rival - 0.015


def test_an_open_ended_run_resumes_and_stops_where_an_unbroken_one_does(short_runs, tmp_path):
    def stop(_, row):
        if row["epoch"] == 8:
            raise KeyboardInterrupt

    network, options = networks.mlp(20, 3), QUIET
    with pytest.raises(KeyboardInterrupt):
        rfvi.fit(network, noisy(200), checkpoint=tmp_path, callback=stop, **options)
    unbroken = rfvi.fit(network, noisy(200), **options)
    for _ in range(2):  # the second finds the run finished
        resumed = rfvi.fit(network, noisy(200), checkpoint=tmp_path, **options)
        torch.testing.assert_close(resumed.state_dict(), unbroken.state_dict(), rtol=0, atol=0)
        assert resumed.history == unbroken.history


@given(st.integers(1, 7), st.integers(20, 96), st.sampled_from([blobs, curve]))
def test_a_short_run_trains_or_is_told_a_true_minimum(epochs, batch_size, data):
    try:
        run = prepare(networks.mlp(4, 3 if data is blobs else 1), data(), epochs=epochs, batch_size=batch_size)
    except ValueError as error:
        assert any(f"at least 3 steps, and this run has {steps}:" in str(error) for steps in (1, 2))
    else:
        assert len(run.snapshot_steps) >= 2 and run.switch_step < run.num_steps
