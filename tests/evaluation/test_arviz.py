"""These pass under ArviZ 0.23 and under ArviZ 1."""

import copy
import math
import re
import warnings
from pathlib import Path

import numpy as np
import pyro.distributions as dist
import pytest
import torch
from matplotlib import pyplot as plt
from pyro.contrib.gp.kernels import RBF
from pyro.infer import Predictive
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from pyro_rfvi import BNN, Ensemble, likelihoods, priors, to_arviz
from pyro_rfvi.evaluation import arviz as exporter
from pyro_rfvi.evaluation import draws
from pyro_rfvi.models.baselines.all_layers import AllLayersBNN
from tests.toys import blobs, curve, phase_one, small_bnn, train

with warnings.catch_warnings():
    warnings.filterwarnings("ignore", r"\s*ArviZ is undergoing", FutureWarning)  # once a day, on import
    import arviz as az

pytestmark = pytest.mark.filterwarnings(  # what ArviZ's own code draws from its dependencies
    "ignore:DataTree.ds is deprecated:FutureWarning",
    "ignore:Passing a dict or None as alias_mapping",
    "ignore:The inplace keyword in DataFrame",
)

IS_OLD = az.__version__.startswith("0.")
KINDS = ["classes", "label", "labels", "value", "column", "values", "input noise", "student", "counts"]


def problem(kind):
    x, value = curve(40)
    price = 1000 + 50 * value
    return x, *{
        "classes": (torch.bucketize(value, torch.tensor([-0.4, 0.4])), likelihoods.Categorical(3)),
        "label": ((value > 0).float(), likelihoods.Bernoulli()),
        "labels": ((x[:, :2] > 0).long(), likelihoods.Bernoulli(2)),
        "value": (price, likelihoods.Gaussian()),
        "column": (price[:, None], likelihoods.Gaussian()),
        "values": (torch.stack([price, x[:, 1]], 1), likelihoods.Gaussian(2)),
        "input noise": (price, likelihoods.Gaussian(noise="input")),
        "student": (price, likelihoods.StudentT(df=8)),
        "counts": ((value + 1).exp().round(), likelihoods.Poisson()),
    }[kind]


def fitted(kind, prior=None):
    """A briefly trained model whose calibration is far from neutral, so that ignoring it would show."""
    x, y, likelihood = problem(kind)
    if isinstance(likelihood, likelihoods.Gaussian):
        likelihood.standardize(y)
    bnn = small_bnn(likelihood, num_data=len(x))
    bnn.set_priors(prior or priors.WeightPrior())
    train(bnn, x, y, 20)
    nn.init.constant_(bnn.posterior.raw_scale, -3.5)
    bnn.calibrate((x, y))
    bnn.calibration.scaling.scale.fill_(1.6)
    bnn.calibration.scaling.spread.fill_(2.5)
    return bnn, x, y


def chain(variable):
    return torch.tensor(variable.values[0]).double()


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


@pytest.mark.parametrize("kind", KINDS)
def test_draws_agree_with_predict_and_predictive(kind):
    bnn, x, y = fitted(kind)
    number, p = 4000, bnn.predict(x)
    idata = to_arviz(bnn, x, y, draws=number)
    pyro_draws = Predictive(bnn.model, guide=bnn.guide, num_samples=number, parallel=True)(x)
    f, other_f = chain(idata.posterior["f"]), pyro_draws["f"].reshape(number, len(x), -1).double()
    assert ((f.mean(0) - other_f.mean(0)).abs() < 7 * f.std(0) / number**0.5).all()
    assert torch.allclose(f.std(0), other_f.std(0), rtol=0.08)

    simulated = chain(idata.posterior_predictive["y"])
    if kind == "classes":
        assert torch.allclose(nn.functional.one_hot(simulated.long()).float().mean(0), p.probs, atol=0.04)
    elif bnn.likelihood.is_discrete:
        assert torch.allclose(simulated.mean(0).float(), p.probs, atol=0.04)
    else:
        mean, std = p.mean.squeeze(-1), p.std.squeeze(-1)
        assert ((simulated.mean(0) - mean).abs() < 5 * std / number**0.5).all()
        assert torch.allclose(simulated.std(0).float(), std, rtol=0.08)

    log_likelihood = chain(idata.log_likelihood["y"]).reshape(number, len(x), -1).sum(-1)
    assert torch.allclose((log_likelihood.logsumexp(0) - math.log(number)).float(), p.log_prob(y), atol=0.05)
    assert np.array_equal(idata.observed_data["y"], y.squeeze(-1))


@pytest.mark.parametrize("kind", KINDS)
def test_arviz_diagnostics_run(kind):
    bnn, x, y = fitted(kind)
    idata = to_arviz(bnn, x, y, bnn.priors[0], draws=400)
    assert len(az.summary(idata, var_names=["psi"])) == bnn.likelihood.num_functions * 9
    loo = az.loo(idata)
    elpd, in_sample = loo.elpd_loo if IS_OLD else loo.elpd, bnn.predict(x).log_prob(y).sum()
    assert in_sample - 5 < elpd < in_sample
    pit = np.asarray(az.loo_pit(idata, y="y") if IS_OLD else az.loo_pit(idata)["y"])
    assert pit.size == y.numel() and (pit >= 0).all() and (pit <= 1 + 1e-6).all()


@pytest.mark.parametrize("kind", ["classes", "value"])
def test_arviz_plots_run(kind):
    bnn, x, y = fitted(kind)
    idata = to_arviz(bnn, x, y, draws=400)
    if IS_OLD:
        az.plot_ppc(idata, num_pp_samples=5)
        az.plot_loo_pit(idata, y="y", ecdf=True)
    else:
        az.plot_ppc_dist(idata, num_samples=5, kind="ecdf")
        az.plot_loo_pit(idata)
    assert len(plt.get_fignums()) == 2


@pytest.mark.parametrize("kind", ["classes", "labels"])
def test_loo_runs_on_answers_whose_probability_rounds_to_one(kind):
    bnn, x, _ = fitted(kind)
    with torch.no_grad():
        bnn.posterior.loc[:, -1] = 40 * (-1) ** torch.arange(len(bnn.posterior.loc)).clamp_max(1)
    idata = to_arviz(bnn, x, bnn.predict(x).label, draws=200)
    assert (idata.log_likelihood["y"].std("draw") > 0).all()
    loo = az.loo(idata)
    assert abs(loo.elpd_loo if IS_OLD else loo.elpd) < 1e-3


def test_compare_prefers_the_prior_that_lets_the_data_speak():
    models = {name: fitted("value", priors.WeightPrior(std)) for name, std in [("tight", 1e-3), ("broad", 1.0)]}
    table = az.compare({name: to_arviz(*model, draws=400) for name, model in models.items()})
    assert list(table.index) == ["broad", "tight"]


def test_dimensions_are_named_and_f_comes_from_psi():
    bnn, x, y = fitted("classes")
    bnn.class_names = ["low", "middle", "high"]
    idata = to_arviz(bnn, x, y, draws=5, outputs=["high", 0])
    psi, f = idata.posterior["psi"], idata.posterior["f"]
    assert psi.dims == ("chain", "draw", "output", "feature") and f.dims == ("chain", "draw", "obs", "output")
    assert list(f["output"].values) == ["high", "low"] and psi["feature"].values[-1] == "bias"
    weights = chain(psi).float()
    logits = bnn.features(x) @ weights[..., :-1].mT + weights[:, None, :, -1]
    assert torch.allclose(chain(f).float(), logits / 1.6, atol=1e-5)
    assert np.array_equal(idata.log_likelihood["y"], to_arviz(bnn, x, y, draws=5).log_likelihood["y"])
    assert not hasattr(idata, "prior")


def test_noise_weights_and_several_targets_get_their_own_dimensions():
    assert to_arviz(*fitted("input noise"), draws=2).posterior["psi_noise"].shape == (1, 2, 1, 9)
    assert to_arviz(*fitted("values"), draws=2).log_likelihood["y"].dims == ("chain", "draw", "obs", "target")


def test_it_is_seeded_and_disturbs_nothing():
    x, y = curve(20)
    bnn = small_bnn(likelihoods.Gaussian(), batch_norm=True)
    bnn.set_priors(priors.IsotropicPrior())
    state, stream = copy.deepcopy(bnn.state_dict()), torch.get_rng_state()
    first, again, other = (to_arviz(bnn, x, y[:, None], bnn.priors[0], draws=4, seed=seed) for seed in (0, 0, 1))
    for group in ("posterior_predictive", "prior_predictive"):
        assert first[group]["y"].equals(again[group]["y"]) and not first[group]["y"].equals(other[group]["y"])
    assert bnn.training and torch.equal(stream, torch.get_rng_state())
    torch.testing.assert_close(bnn.state_dict(), state)


def test_a_shuffled_loader_keeps_inputs_and_targets_together():
    bnn, x, y = fitted("value")
    loader = DataLoader(TensorDataset(x, y), batch_size=16, shuffle=True)
    shuffled, whole = to_arviz(bnn, loader, draws=3), to_arviz(bnn, x, y, draws=3)
    assert np.allclose(np.sort(shuffled.log_likelihood["y"]), np.sort(whole.log_likelihood["y"]), atol=1e-4)
    assert np.allclose(to_arviz(bnn, loader, y, draws=3).log_likelihood["y"], whole.log_likelihood["y"], atol=1e-4)


def test_a_pointwise_prior_is_in_the_targets_units_with_the_fitted_noise():
    bnn, x, y = fitted("input noise")
    idata = to_arviz(bnn, x, y, priors.IsotropicPrior(std=2.0), draws=2000)
    f = chain(idata.prior["f"])[..., 0]
    assert abs(f.mean() - y.mean()) < 2 and abs(f.std() / y.std(correction=0) - 2) < 0.04
    assert abs(f.T.corrcoef()[0, 1]) < 0.1
    noise = (chain(idata.prior_predictive["y"]) - f).std(0).float()
    assert torch.allclose(noise, bnn.predict(x).aleatoric.sqrt() / bnn.calibration.scaling.scale, rtol=0.1)


@pytest.mark.parametrize("size", [3, 5])  # with 3 points and 3 outputs, shapes cannot tell joint from pointwise
def test_a_joint_prior_has_its_kernels_covariance(size):
    x, y = blobs(size)
    kernel = RBF(4, lengthscale=torch.tensor(6.0))
    f = chain(to_arviz(small_bnn(), x, y, priors.GPPrior(kernel), draws=5000).prior["f"])
    assert torch.allclose(f[..., 1].T.cov().float(), kernel(x), atol=0.08)
    assert abs(f[:, 0].T.corrcoef()[0, 1]) < 0.1


def test_every_prior_can_be_drawn():
    class Heavy(priors.Prior):
        def distribution(self, points):
            return dist.StudentT(3.0, points.features.new_zeros(len(points), points.num_outputs)).to_event(1)

    bnn, (x, y) = small_bnn(), blobs(12)
    trajectory_prior = priors.TrajectoryPrior(phase_one(bnn, x, y), top_k=2)
    for prior in (trajectory_prior, priors.LinearizedPrior(bnn), priors.EmpiricalBayesPrior(bnn), Heavy()):
        f = chain(to_arviz(bnn, x, y, prior, draws=6).prior["f"])
        assert f.shape == (6, 12, 3) and (f.std(0) > 0).all()
    with pytest.warns(UserWarning, match="do not join up"):
        to_arviz(bnn, x, y, priors.WeightPrior(), draws=2, batch_size=5)


def test_a_broad_prior_on_counts_does_not_overflow():
    counts = to_arviz(*fitted("counts"), priors.IsotropicPrior(std=30.0), draws=50).prior_predictive["y"]
    assert counts.dtype == np.int64 and counts.min() == 0 and counts.max() > 1e15


def test_small_blocks_fill_every_draw(monkeypatch):
    bnn, x, y = fitted("value")
    monkeypatch.setattr(draws, "BLOCK", 50)
    idata = to_arviz(bnn, x, y, draws=7, batch_size=16)
    noise = bnn.predict(x).aleatoric.sqrt()
    expected = dist.Normal(chain(idata.posterior["f"])[..., 0], noise).log_prob(y)
    assert torch.allclose(chain(idata.log_likelihood["y"]), expected, atol=1e-4)


def test_a_large_head_is_cut_down_with_a_warning(monkeypatch):
    monkeypatch.setattr(exporter, "MAX_PRODUCTS", 10**9)  # only to keep the test short
    bnn = BNN(nn.Identity(), 768, likelihoods.Categorical(1000), 10)
    bnn.set_priors(priors.WeightPrior())
    x, y = torch.randn(10, 768), torch.arange(990, 1000)
    with pytest.warns(UserWarning, match=r"100 draws rather than 1000.*first \d+ of 1000 outputs"):
        idata = to_arviz(bnn, x, y)
    assert idata.posterior["psi"].nbytes + idata.posterior["f"].nbytes <= 2**28
    assert idata.posterior_predictive["y"].max() >= idata.posterior.sizes["output"]
    assert torch.allclose(chain(idata.log_likelihood["y"]).mean(0).float(), bnn.predict(x).log_prob(y), atol=0.1)


def test_mistakes_are_named():
    bnn, (x, y) = small_bnn(), blobs(6)
    all_layers = AllLayersBNN(nn.Linear(4, 8), 8, likelihoods.Categorical(3), 6)
    for arguments, options, error, message in [
        ((Ensemble([bnn]), x, y), {}, TypeError, "one of its members"),
        ((all_layers, x, y), {}, TypeError, "AllLayersBNN.* predict"),
        ((bnn, x), {}, TypeError, "no targets"),
        ((bnn, x, y[:-1]), {}, ValueError, "shape"),
        ((bnn, x, y + 1), {}, ValueError, "from 0 to 2"),
        ((bnn, x, y, ()), {}, TypeError, "one prior"),
        ((bnn, x, y), {"draws": 0}, ValueError, "positive number"),
        ((bnn, x, y), {"outputs": ["cat"]}, ValueError, "class names or numbers"),
    ]:
        with pytest.raises(error, match=message):
            to_arviz(*arguments, **options)


def test_the_manual_page_runs(tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs" / "arviz.md").read_text(encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    namespace = {}
    for block in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(block, namespace)
    assert namespace["nuts"].posterior["psi"].sizes["chain"] == 1
