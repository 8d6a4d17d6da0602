import copy
import math
from concurrent.futures import ThreadPoolExecutor

import pyro
import pytest
import torch
from pyro.infer import SVI, Predictive, TraceMeanField_ELBO
from torch import nn
from torch.nn.functional import cross_entropy, softplus

from pyro_rfvi import baselines, evaluate, function_draws, guides, likelihoods, priors
from pyro_rfvi.models import SNGP, AllLayersBNN, SWAGNetwork
from pyro_rfvi.models.baselines.sngp import RandomFeatures
from pyro_rfvi.models.baselines.spectral import bound_spectral_norms
from pyro_rfvi.training import prepare

from .toys import blobs, curve, train

METHODS = ["swag", "sngp", "weight_space_vi"]
TASKS = {"classes": (blobs, 3), "values": (curve, 1)}


def network(num_outputs):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 16), nn.BatchNorm1d(16), nn.Tanh(), nn.Linear(16, num_outputs))


def backbone():
    return network(1)[:-1]


def fitted(method, net, data, epochs=12, calibrate=False, **options):
    options = {"epochs": epochs, "seed": 0, "device": "cpu", "batch_size": 32, **options}
    if method == "swag":
        run = prepare(net, data, method="map", **options).run(until=2 * epochs // 3)
        return baselines.swag(run, rank=4, calibrate=calibrate)
    return getattr(baselines, method)(net, data, calibrate=calibrate, progress=False, **options)


def snapshot(model):
    return copy.deepcopy(model.state_dict())


def same(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)


@pytest.fixture(scope="module", params=[(m, t) for m in METHODS for t in TASKS], ids="-".join)
def trained(request):
    method, task = request.param
    make, num_outputs = TASKS[task]
    return fitted(method, network(num_outputs), make(320), lr=0.03), make


@pytest.fixture
def case(trained):
    """A model of the test's own, and new data for it."""
    model, make = trained
    return copy.deepcopy(model), *make(200, seed=1)


def test_learns(case):
    model, x, y = case
    scores = evaluate(model, (x, y))
    if model.likelihood.is_discrete:
        assert scores["accuracy"] > 0.95 and scores["nll"] < 0.2
    else:
        assert scores["rmse"] < 0.5 * y.std() and scores["coverage"] > 0.85
    assert model.predict(x).epistemic.sum() > 0
    assert len(model.history) == 12


def test_calibrates(case):
    model, x, y = case
    before = model.predict(x).log_prob(y).mean()
    with pytest.raises(RuntimeError, match="needs a calibration"):
        model.predict(x).is_novel()
    model.calibrate((x, y))
    assert model.predict(x).log_prob(y).mean() >= before
    assert model.predict(x + 30).is_novel(0.1).float().mean() > 0.5


def test_predict_is_repeatable_from_threads_and_disturbs_nothing(case):
    model, x, y = case
    expected = model.predict(x).log_prob(y)
    model.train()
    state, random_state = snapshot(model), torch.get_rng_state()
    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(lambda _: model.predict(x).log_prob(y), range(4)))
    assert all(torch.equal(answer, expected) for answer in answers)
    torch.testing.assert_close(model.predict(x[:3], batch_size=2).log_prob(y[:3]), expected[:3], atol=1e-4, rtol=1e-4)
    assert all(layer.training for layer in {*model.modules()} - {*model.calibration.modules()})
    assert same(state, snapshot(model)) and torch.equal(random_state, torch.get_rng_state())


@pytest.mark.parametrize("parallel", [False, True])
def test_predictive_agrees_with_predict(case, parallel):
    model, x, y = case
    model.calibrate((x, y)).train()
    state, p, number = snapshot(model), model.predict(x[:20]), 200 if parallel else 40
    draws = Predictive(model.model, guide=model.guide, num_samples=number, parallel=parallel)(x[:20])
    f = draws["f"].reshape(number, 20, -1)
    assert draws["y"].shape == (number, 20)
    assert all(draws[name].std(0).sum() > 0 for name in (["psi"] if isinstance(model, SNGP) else ["psi", "theta"]))
    if model.likelihood.is_discrete:
        assert (f.softmax(-1).mean(0) - p.probs).abs().mean() < 0.02
    else:
        assert ((f.mean(0)[:, 0] - p.mean).abs() < p.epistemic.sqrt()).all()
        assert 0.5 < (f.var(0)[:, 0] / p.epistemic).mean() < 2
    assert same(state, snapshot(model))


def test_bad_inputs_are_refused(case):
    model, x, _ = case
    with pytest.raises(ValueError, match="not finite"):
        model.predict(x * math.nan)
    with pytest.raises(ValueError, match="samples"):
        model.predict(x, samples=0)


@pytest.mark.parametrize("method", METHODS)
def test_convolutions_are_seeded_calibrated_and_leave_the_network_alone(method):
    x, y = blobs(64, width=16)
    x = x.reshape(-1, 1, 4, 4)
    net = nn.Sequential(nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(16, 3))
    state = snapshot(net)
    first, second = (fitted(method, net, (x, y), 4, True, optimizer="sgd").predict(x) for _ in range(2))
    assert torch.equal(first.probs, second.probs) and first.sets().shape == (64, 3)
    assert same(state, snapshot(net))


@pytest.mark.parametrize("method", METHODS)
def test_a_frozen_backbone_stays_as_it_is(method):
    net, (x, y) = network(3).double(), blobs()
    model = fitted(method, net, (x, y), 6, freeze_backbone=True, lr=0.05)
    kept, original = list(model.backbone.parameters()), list(net[:-1].parameters())
    assert len(kept) == len(original) and all(map(torch.equal, kept, original))
    assert not any(layer.running_mean.any() for layer in model.modules() if isinstance(layer, nn.BatchNorm1d))
    assert model.predict(x).probs.dtype == torch.float64 and evaluate(model, (x, y))["accuracy"] > 0.8


def recorded(iterates, rank):
    gaussian = guides.SWAG(iterates.shape[1], rank)
    for theta in iterates:
        gaussian.record(theta)
    return gaussian


def test_swag_moments_survive_a_large_mean():
    iterates = 10 + 1e-3 * torch.randn(30, 5)
    gaussian = recorded(iterates, rank=4)
    torch.testing.assert_close(gaussian.mean, iterates.mean(0))
    torch.testing.assert_close(gaussian.variance.double(), iterates.double().var(0, correction=0), rtol=0.01, atol=0)


def test_swag_draws_have_half_the_diagonal_plus_low_rank_covariance():
    iterates = 3 + torch.randn(11, 3) @ torch.randn(3, 3)
    deviations = torch.stack([iterates[i] - iterates[: i + 1].mean(0) for i in range(7, 11)])
    expected = (iterates.var(0, correction=0).diag() + deviations.T @ deviations / 3) / 2
    draws = recorded(iterates, rank=4).sample(200_000)
    torch.testing.assert_close(draws.mean(0), iterates.mean(0), rtol=0, atol=0.02)
    torch.testing.assert_close(draws.T.cov(), expected, rtol=0, atol=0.01 * expected.max().item())


def test_swag_refreshes_batch_norm_for_each_draw():
    x, _ = blobs()
    model = SWAGNetwork(backbone(), 16, likelihoods.Categorical(3), rank=2, draws=3)
    model.backbone(x + 5)  # statistics that the draws must not inherit
    for _ in range(3):
        nn.init.normal_(model.backbone[0].weight)
        model.record()
    state = snapshot(model.backbone)
    model.fix_draws(lambda: x.split(48))
    for theta, _ in model.draws():
        linear, norm, _ = model.backbone_at(theta)
        halves = linear(x).reshape(2, 48, -1)
        torch.testing.assert_close(norm.running_mean, halves.mean((0, 1)))
        torch.testing.assert_close(norm.running_var, halves.var(1).mean(0))
    assert not torch.equal(*model.thetas[:2]) and same(state, snapshot(model.backbone))


def test_swag_collects_at_a_constant_rate_and_leaves_the_run_alone():
    def paused():
        return prepare(network(3), blobs(), method="rfvi", epochs=15, batch_size=16, seed=0).run(until=8)

    run = paused()
    model = baselines.swag(run, lr=0.002)
    assert [row["lr"] for row in model.history[8:]] == pytest.approx([0.002] * 7)
    assert model.gaussian.count == 20 and len(model.predict(blobs()[0]).loc) == 30
    assert model.recipe["method"] == "swag"
    assert same(snapshot(run.run().bnn), snapshot(paused().run().bnn))


def test_swag_refuses_a_run_that_is_too_far_on():
    with pytest.raises(ValueError, match="pause it earlier"):
        baselines.swag(prepare(network(3), blobs(), method="map", epochs=2).run(until=1))
    with pytest.raises(ValueError, match="before its priors begin"):
        baselines.swag(prepare(network(3), blobs(), method="wvi-last-layer", epochs=20).run(until=1))
    with pytest.raises(ValueError, match="0 were recorded"):
        guides.SWAG(3).sample(1)


@pytest.mark.parametrize("make", [lambda: nn.Linear(12, 5), lambda: nn.Conv2d(2, 5, 3)])
def test_the_spectral_bound_shrinks_only_what_exceeds_it(make):
    layer = make()
    raw = layer.weight
    small = raw.detach().clone()
    bound_spectral_norms(layer, 6.0)
    assert torch.equal(layer.weight, small)

    nn.init.zeros_(raw)
    assert not layer.weight.any()
    nn.init.normal_(raw, std=10)
    for _ in range(200):
        weight = layer.weight  # each reading in training mode is a step of power iteration
    torch.testing.assert_close(weight, raw * 6 / torch.linalg.matrix_norm(raw.flatten(1), 2), rtol=1e-3, atol=0)


def test_random_features_approximate_the_rbf_kernel():
    h = torch.randn(12, 3)
    phi = RandomFeatures(nn.Identity(), 3, size=100_000, lengthscale=1.5, amplitude=2.0)(h)
    kernel = 4 * torch.exp(-torch.cdist(h, h).square() / (2 * 1.5**2))
    torch.testing.assert_close(phi @ phi.T, kernel, rtol=0, atol=0.05)


def small_sngp(likelihood, x, y):
    model = SNGP(backbone().double(), 16, likelihood, len(y), num_random_features=24, ridge=0.5)
    train(model, x, y)
    phi = torch.cat([model.fit_precision((x, y)).features(x), torch.ones(len(y), 1)], dim=1)
    return model, phi, phi @ model.posterior.loc.detach().T


def test_sngp_classifies_by_the_laplace_precision_and_the_mean_field_formula():
    x, y = blobs()
    model, phi, logits = small_sngp(likelihoods.Categorical(3), x, y)
    top = logits.softmax(-1).amax(-1)
    precision = 0.5 * torch.eye(25) + sum(p * (1 - p) * row.outer(row) for p, row in zip(top, phi, strict=True))
    variance = (phi @ precision.inverse() * phi).sum(-1, keepdim=True)

    def adjusted(factor):
        return logits / (1 + factor * variance).sqrt()

    noisy = torch.where(torch.arange(96) % 4 == 0, (y + 1) % 3, y)
    factor = model.tune_factor((x, noisy)).factor
    torch.testing.assert_close(model.predict(x).probs, adjusted(factor).softmax(-1))
    below, at, above = (cross_entropy(adjusted(factor * change), noisy) for change in (0.5, 1, 2))
    assert at < min(below, above)


def test_sngp_applies_the_mean_field_formula_to_each_label():
    x, y = blobs()
    model, phi, logits = small_sngp(likelihoods.Bernoulli(), x, (y == 0).double())
    p = logits.sigmoid()
    variance = (phi @ (0.5 * torch.eye(25) + phi.T @ (p * (1 - p) * phi)).inverse() * phi).sum(-1)
    torch.testing.assert_close(model.predict(x).probs, (logits[:, 0] / (1 + variance).sqrt()).sigmoid())


def test_sngp_regresses_as_a_gaussian_process_does():
    x, y = curve()
    likelihood = likelihoods.Gaussian(noise=3.0)
    likelihood.standardize(10 * y)
    model, phi, _ = small_sngp(likelihood, x, 10 * y)
    kernel = likelihood.unit.square() * phi @ phi.T / 0.5
    posterior = kernel - kernel @ torch.linalg.solve(kernel + 9 * torch.eye(96), kernel)
    torch.testing.assert_close(model.predict(x).epistemic, posterior.diagonal())

    train(model, x, 10 * y, steps=1)
    assert not model.predict(x).epistemic.any()
    with pytest.raises(RuntimeError, match="fit_precision"):
        model.tune_factor((x, y))


def test_sngp_needs_validation_data():
    with pytest.raises(ValueError, match="held-out"):
        baselines.sngp(network(3), blobs(), validation=0, calibrate=False)


def test_the_all_layers_loss_is_the_scaled_nll_plus_the_analytic_kl():
    x, y = blobs()
    model = AllLayersBNN(backbone().double(), 16, likelihoods.Categorical(3), num_data=500, prior_std=0.7)
    linear, norm, _ = model.backbone
    nn.init.normal_(model.all_layers.raw_scale, mean=-2)
    guide_trace = pyro.poutine.trace(model.guide).get_trace(x, y)
    loss = TraceMeanField_ELBO().differentiable_loss(model.model, pyro.poutine.replay(model.guide, guide_trace), x, y)

    theta, psi = (guide_trace.nodes[name]["value"] for name in ("theta", "psi"))
    assert theta.shape == (4 * 16 + 16,)  # BatchNorm's weights are not random
    h = norm(x.double() @ theta[:64].view(16, 4).T + theta[64:]).tanh()
    mean = torch.cat([linear.weight.flatten(), linear.bias, model.posterior.loc.flatten()])
    std = softplus(torch.cat([model.all_layers.raw_scale, model.posterior.raw_scale.flatten()]))
    kl = ((0.7 / std).log() + (std**2 + mean**2) / (2 * 0.7**2) - 0.5).sum()
    torch.testing.assert_close(loss, 500 * cross_entropy(h @ psi[:, :-1].T + psi[:, -1], y) + kl)


def test_stock_svi_trains_all_layers_and_makes_the_calibration_stale():
    x, y = blobs()
    model = AllLayersBNN(backbone(), 16, likelihoods.Categorical(3), 96, draws=2).calibrate((x, y))
    assert softplus(model.all_layers.raw_scale).max() < 0.01
    before = snapshot(model)
    SVI(model.model, model.guide, pyro.optim.Adam({}), TraceMeanField_ELBO()).evaluate_loss(x, y)
    assert same(before, snapshot(model))

    train(model, x, y, steps=3)
    assert not any(torch.equal(before[name], parameter) for name, parameter in model.named_parameters())
    assert not model.calibration.fresh
    with pytest.raises(AttributeError, match="'AllLayersBNN' object has no attribute 'set_priors'"):
        model.set_priors(priors.IsotropicPrior())
    with pytest.raises(TypeError, match="need a BNN"):
        function_draws(model, x)


@pytest.mark.parametrize("baseline", [baselines.sngp, baselines.weight_space_vi])
def test_a_baseline_takes_no_method(baseline):
    with pytest.raises(TypeError, match="drop method="):
        baseline(network(3), blobs(), method="map")


def test_weight_space_vi_moves_its_scales_no_faster_than_its_weights():
    # Each of the 3 steps of Adam moves a parameter by about the rate at most, and they start below -5.
    model = fitted("weight_space_vi", network(3), blobs(), epochs=1, lr=0.1, weight_decay=1.0)
    assert -5 < model.all_layers.raw_scale.max() < -5 + 3 * 0.1
