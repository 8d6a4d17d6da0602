"""Half-precision networks: fitting one, and predicting with a model that was cast."""

import copy

import pytest
import torch
from torch import nn

import pyro_rfvi as rfvi
from pyro_rfvi import likelihoods, networks
from pyro_rfvi.networks.ramps import Ramps
from tests.toys import blobs, curve

HALVES = pytest.mark.parametrize("half", [torch.float16, torch.bfloat16], ids=str)


def fit(network, data, **options):
    return rfvi.fit(network, data, **{"epochs": 5, "seed": 0, "progress": False, "device": "cpu"} | options)


def assert_predicts_alike(cast, model, x):
    """Rounding the backbone moves each answer by a small part of the predictive standard deviation."""
    got, expected = cast.predict(x), model.predict(x)
    for a, b in zip(*((p.mean, p.std, *p.interval(0.9)) for p in (got, expected)), strict=True):
        assert a.dtype == b.dtype and ((a - b).abs() < 0.2 * expected.std).all()
    assert got.log_prob(expected.mean.round()).isfinite().all() and got.novelty.isfinite().all()


@HALVES
@pytest.mark.parametrize("freeze_backbone", [False, True])
def test_a_half_precision_checkpoint_trains_as_its_float32_copy_does(half, freeze_backbone):
    x, y = blobs()
    checkpoint = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), *networks.mlp(4, 3)).to(half)
    options = {"lr": 2e-5, "freeze_backbone": freeze_backbone, "method": "rfvi"}
    got, expected = (fit(network, (x, y), **options) for network in (checkpoint, copy.deepcopy(checkpoint).float()))
    torch.testing.assert_close(got.state_dict(), expected.state_dict(), rtol=0, atol=0)
    assert checkpoint[0].weight.dtype == half


@HALVES
@pytest.mark.parametrize(
    ("likelihood", "shift", "unit"),
    [
        (likelihoods.Gaussian(), 5000, 300),
        (likelihoods.Gaussian(), 1e9, 100),
        (likelihoods.Gaussian(noise=1e-5), 0, 1e-5),
        (likelihoods.StudentT(noise="input", max_noise=1e6), 1e6, 1e5),
        (likelihoods.Poisson(), 1e5, 1e4),
    ],
)
def test_a_regressor_keeps_its_answers_in_half_precision(half, likelihood, shift, unit):
    x, y = curve()
    y = shift + unit * y.double()
    y = y.round() if isinstance(likelihood, likelihoods.Poisson) else y
    bnn = fit(networks.mlp(4, likelihood.num_outputs), (x, y), likelihood=likelihood)
    assert_predicts_alike(copy.deepcopy(bnn).to(half), bnn, x[:8])


@HALVES
def test_large_inputs_are_standardised_before_they_are_rounded(half, tmp_path):
    x, y = curve()
    x = x * torch.tensor([1.0, 1e6, 1e-6, 1.0]) + torch.tensor([2000.0, 0, 0, 0])
    bnn = fit(networks.mlp(4, 1), (x, y))
    cast = copy.deepcopy(bnn).to(half)
    rfvi.save(cast, tmp_path / "model")
    for model in (cast, cast.predictor().model, rfvi.load(tmp_path / "model"), copy.deepcopy(cast).float()):
        assert_predicts_alike(model, bnn, x[:8])


def test_an_ensemble_keeps_its_answers_in_half_precision():
    x, y = curve()
    ensemble = rfvi.fit_ensemble(networks.mlp(4, 1), (x, 300 * y), members=2, epochs=5, progress=False, device="cpu")
    assert_predicts_alike(copy.deepcopy(ensemble).half(), ensemble, x[:8])


def test_float16_is_refused_if_batch_norms_variance_would_overflow():
    x, y = blobs()
    bnn = fit(nn.Sequential(nn.BatchNorm1d(4), *networks.mlp(4, 3)), (1000 * x, y))
    expected = bnn.predict(1000 * x).probs
    with pytest.raises(ValueError, match=r"running_var is .* use bfloat16"):
        bnn.half()
    torch.testing.assert_close(bnn.bfloat16().predict(1000 * x).probs, expected, rtol=0, atol=0.05)


def test_steep_ramps_survive_float16():
    x = (1e-5 * torch.randn(50, 2)).half()
    ramps = Ramps.fit(x.float()).eval()
    expected = ramps(x.float()).half()
    torch.testing.assert_close(ramps.half()(x), expected)


def test_float_leaves_targets_the_float64_that_they_need():
    x, y = curve()
    bnn = fit(networks.mlp(4, 1), (x, 1e9 + y.double()))
    expected = bnn.predict(x).mean
    torch.testing.assert_close(bnn.float().predict(x).mean, expected, rtol=0, atol=1e-4)
