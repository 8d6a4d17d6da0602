"""RecordedELBO against the stock ELBO that it records."""

import copy

import numpy as np
import pyro
import pytest
import torch
from pyro import poutine
from pyro.contrib import gp
from pyro.infer import SVI, TraceMeanField_ELBO
from torch import nn

import pyro_rfvi as rfvi
from pyro_rfvi import BNN, FusedOptim, RecordedELBO, Trajectory, contexts, guides, likelihoods, networks, priors
from pyro_rfvi.infer.recorded_elbo import is_safe_to_record
from pyro_rfvi.models import SNGP, AllLayersBNN
from pyro_rfvi.training import steps
from tests.toys import blobs, curve, phase_one, small_bnn


def eventful_run(bnn, elbo, x, y, fused):
    """Steps between which everything that a recording rests on changes in turn."""
    torch.manual_seed(0)
    optim = FusedOptim(torch.optim.Adam(bnn.parameters(), 0.02, fused=True)) if fused else pyro.optim.Adam({"lr": 0.02})
    svi, trajectory, losses = SVI(bnn.model, bnn.guide, optim, elbo), Trajectory(bnn), []

    def train(size=32):
        losses.extend(svi.step(x[start : start + size], y[start : start + size]) for start in (0, 20, 40))

    for size in (32, 7):
        train(size)
        trajectory.record((x, y))
    context = contexts.Adversarial((0.05, 0.2))
    bnn.set_priors(priors.TrajectoryPrior(trajectory, context, 0.1, relative=True, subsets=(2, 8), top_k=2))
    train()
    bnn.set_priors(priors.IsotropicPrior(contexts.Box()), priors.WeightPrior())
    train()
    bnn.priors[0].kl_weight = np.float64(0.2)
    train()
    bnn.priors[0].kl_weight = np.float64(0.5)
    train()
    bnn.calibrate((x, y))
    train()
    assert bnn.predict(x).held_out is None
    with poutine.scale(scale=0.1):
        train()
    bnn.eval()
    train()
    return losses


@pytest.mark.parametrize(
    ("data", "likelihood", "posterior", "fused"),
    [
        (blobs, likelihoods.Categorical(3), guides.MeanField, True),
        (curve, likelihoods.Gaussian(), guides.Correlated, False),
    ],
)
def test_it_takes_the_same_steps(data, likelihood, posterior, fused):
    stock = small_bnn(likelihood, batch_norm=True, posterior=posterior).double()
    stock.backbone.append(nn.Dropout(0.1))
    recorded = copy.deepcopy(stock)
    expected = eventful_run(stock, TraceMeanField_ELBO(), *data(), fused)
    assert eventful_run(recorded, RecordedELBO(recorded), *data(), fused) == pytest.approx(expected, rel=1e-6)
    torch.testing.assert_close(recorded.state_dict(), stock.state_dict(), rtol=1e-5, atol=1e-6)


def test_python_runs_only_while_recording():
    bnn, (x, y), calls = small_bnn(), blobs(), []
    bnn.backbone.register_forward_hook(lambda *_: calls.append(1))
    svi = SVI(bnn.model, bnn.guide, pyro.optim.Adam({"lr": 0.05}), RecordedELBO(bnn))
    losses = [svi.step(x, y) for _ in range(10)]
    assert len(calls) == 1
    assert losses[-1] < losses[0] / 2
    assert not is_safe_to_record(bnn)


class Branching(nn.Identity):
    def forward(self, x):
        return x if x.sum() > 0 else -x


def test_what_cannot_be_recorded_is_refused():
    branching, corrupted, plain = BNN(Branching(), 4, likelihoods.Categorical(3), 96), small_bnn(), small_bnn()
    corrupted.set_priors(priors.IsotropicPrior())
    assert [is_safe_to_record(bnn) for bnn in (branching, corrupted, plain)] == [False, False, True]

    def with_own_parameter(x, y):
        pyro.param("own", torch.ones(1))
        plain.model(x, y)

    cases = [(branching, None, "branches"), (corrupted, None, "Corrupted"), (plain, with_own_parameter, "own param")]
    for bnn, model, message in cases:
        with pytest.raises(ValueError, match=message):
            SVI(model or bnn.model, bnn.guide, pyro.optim.Adam({}), RecordedELBO(bnn)).step(*blobs())


def test_which_of_our_parts_are_recorded():
    bnn, (x, y) = small_bnn(), blobs()
    trajectory = phase_one(bnn, x, y, steps=1)

    def is_recorded(prior):
        bnn.set_priors(prior)
        return is_safe_to_record(bnn)

    for context in (contexts.Adversarial(0.1, trajectory), contexts.Noise(), contexts.Batch(), contexts.Redrawn()):
        assert is_recorded(priors.IsotropicPrior(context)) and is_recorded(priors.TrajectoryPrior(trajectory, context))
    assert is_recorded(priors.WeightPrior())
    for kind in (priors.LinearizedPrior, priors.EmpiricalBayesPrior):
        assert is_recorded(kind(bnn, contexts.Box()))
        assert not is_recorded(kind(networks.mlp(4, 3), contexts.Box()))
        assert not is_recorded(kind(bnn, contexts.External(x)))
    assert not is_recorded(priors.GPPrior(gp.kernels.RBF(4)))
    for posterior in (guides.Point, guides.MeanField, guides.Correlated, guides.Laplace):
        assert is_safe_to_record(small_bnn(posterior=posterior))
    for kind in (AllLayersBNN, SNGP):
        assert is_safe_to_record(kind(nn.Linear(4, 8).requires_grad_(False), 8, likelihoods.Categorical(3), 96))


@pytest.mark.parametrize("declared", [False, True])
@pytest.mark.parametrize("base", [priors.WeightPrior, contexts.Noise, guides.MeanField])
def test_fit_records_a_subclass_only_if_it_says_so(base, declared, monkeypatch):
    own, recordings, record = type("Own", (base,), {"recordable": True} if declared else {}), [], RecordedELBO._record
    recipe = {
        priors.WeightPrior: rfvi.Recipe("own", lambda run: [own()]),
        contexts.Noise: rfvi.Recipe("own", lambda run: [priors.IsotropicPrior(own())]),
        guides.MeanField: rfvi.Recipe("own", posterior=own),
    }[base]
    monkeypatch.setattr(steps, "MIN_RECORDED_STEPS", 0)
    monkeypatch.setattr(RecordedELBO, "_record", lambda *args: recordings.append(1) or record(*args))
    rfvi.fit(networks.mlp(4, 3, hidden=(4,)), blobs(), method=recipe, epochs=1, seed=0, progress=False, device="cpu")
    assert bool(recordings) == declared


def test_calibrating_needs_no_new_recording_and_later_steps_make_it_stale():
    bnn, (x, y), calls = small_bnn(), blobs(), []
    bnn.backbone.register_forward_hook(lambda layer, *_: calls.append(layer.training))
    svi = SVI(bnn.model, bnn.guide, pyro.optim.Adam({}), RecordedELBO(bnn))
    svi.step(x, y)
    bnn.calibrate((x, y))
    svi.step(x, y)
    assert sum(calls) == 1
    assert not bnn.calibration.fresh
    ensemble = rfvi.Ensemble([bnn]).calibrate((x, y))
    svi.step(x, y)
    assert not ensemble.calibration.fresh


@pytest.mark.parametrize("is_cnn", [False, True])
def test_fit_gives_the_same_model_with_it(is_cnn, monkeypatch):
    network, data, options = networks.mlp(4, 3), blobs(), {"epochs": 10, "seed": 0, "progress": False, "device": "cpu"}
    if is_cnn:
        network, options["precision"] = networks.small_cnn(3, image_size=8), "bfloat16"
        options["method"] = "rfvi"  # corrupted images cannot be recorded
        data = blobs(width=64)[0].view(-1, 1, 8, 8), data[1]
    expected, recordings, record = rfvi.fit(network, data, **options), [], RecordedELBO._record
    monkeypatch.setattr(steps, "MIN_RECORDED_STEPS", 0)
    monkeypatch.setattr(RecordedELBO, "_record", lambda *args: recordings.append(1) or record(*args))
    torch.testing.assert_close(rfvi.fit(network, data, **options).state_dict(), expected.state_dict())
    assert len(recordings) == 2


def test_a_hook_that_a_callback_adds_runs_at_every_step(monkeypatch):
    monkeypatch.setattr(steps, "MIN_RECORDED_STEPS", 0)
    modes = []

    def watch(bnn, row):
        if row["epoch"] == 1:
            bnn.backbone.register_forward_hook(lambda module, args, output: modes.append(module.training))

    rfvi.fit(networks.mlp(4, 3), blobs(), method="map", epochs=3, seed=0, progress=False, device="cpu", callback=watch)
    assert sum(modes) == 2 * 3
