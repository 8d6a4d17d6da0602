"""Each prior's KL, and the FS-EB objective, against dense float64 linear algebra."""

import copy
import math

import pyro
import pytest
import torch
from pyro import poutine
from pyro.contrib import gp
from pyro.infer import TraceMeanField_ELBO
from torch import nn
from torch.nn.functional import cross_entropy, softplus

from pyro_rfvi import BNN, contexts, guides, likelihoods, priors
from pyro_rfvi.contexts import Points
from tests.toys import blobs, curve, phase_one, small_bnn, train

N, Q = 96, 3
close = torch.testing.assert_close


def padded(h):
    return torch.cat([h, torch.ones_like(h[:, :1])], 1)


def eye(size):
    return torch.eye(size, dtype=torch.float64)


def energy(f, covariance):
    return f @ covariance.inverse() @ f / 2


def dense_kl(mean_q, covariance_q, mean_p, covariance_p):
    """For a point mass, whose covariance is None, the ELBO has -log p in the KL's place."""
    shared = energy(mean_q - mean_p, covariance_p) + covariance_p.logdet() / 2
    if covariance_q is None:
        return shared + len(mean_q) * math.log(2 * math.pi) / 2
    return shared + ((covariance_p.inverse() @ covariance_q).trace() - len(mean_q) - covariance_q.logdet()) / 2


def shaken(module, amount=0.3):
    for name, weight in module.named_parameters():
        weight.data += amount * torch.randn_like(weight) + 4 * name.endswith("raw_scale")
    return module


def weight_covariances(posterior):
    """One dense matrix for each output."""
    if not hasattr(posterior, "raw_scale"):
        return [None] * Q
    mixing = posterior().mixing
    mixing = eye(posterior.loc.shape[1]) if mixing is None else mixing.double()
    return [mixing @ row.double().square().diag() @ mixing.T for row in softplus(posterior.raw_scale)]


def posterior_at(bnn, h, jitter=None):
    """Each output's mean and covariance across the points, which are independent if there is no jitter."""
    h = padded(h.double())
    for row, covariance in zip(bnn.posterior.loc.double(), weight_covariances(bnn.posterior), strict=True):
        if covariance is not None:
            covariance = h @ covariance @ h.T
            covariance = covariance * eye(len(h)) if jitter is None else covariance + jitter * eye(len(h))
        yield h @ row, covariance


def total_kl(qs, ps):
    return sum(dense_kl(*q, *p) for q, p in zip(qs, ps, strict=True))


def loss_and_draw(bnn, x, y):
    guide = poutine.trace(bnn.guide)
    return TraceMeanField_ELBO().differentiable_loss(bnn.model, guide, x, y), guide.trace.nodes["f"]["value"]


def library_kl(bnn, prior, x):
    """What the prior adds to the loss."""
    bnn.set_priors(prior)
    y = torch.arange(len(x)) % Q
    loss, f = loss_and_draw(bnn, x, y)
    return loss - N * cross_entropy(f, y)


def assert_same(actual, expected, module):
    close(actual, expected, rtol=1e-8, atol=1e-8)
    weights = list(module.parameters())
    gradients = (torch.autograd.grad(loss, weights, materialize_grads=True) for loss in (actual, expected))
    close(*gradients, rtol=1e-7, atol=1e-7)


@pytest.fixture(params=[guides.Point, guides.MeanField, guides.Correlated])
def bnn(request):
    return shaken(small_bnn(posterior=request.param).double())


@pytest.fixture(params=["one", "M = Q", "M < H", "M > H", "duplicates"])
def x(request):
    x = blobs()[0].double() / 3
    return {"one": x[:1], "M = Q": x[:Q], "M < H": x[:5], "M > H": x[:30], "duplicates": x[[0, 1, 0, 0]]}[request.param]


def test_isotropic(bnn, x):
    kl = library_kl(bnn, priors.IsotropicPrior(contexts.Batch(), "elbo", std=2.0), x)
    close(kl, total_kl(posterior_at(bnn, bnn.backbone(x)), [(0, 4 * eye(len(x)))] * Q))


@pytest.mark.parametrize("size", [Q, 30])
def test_trajectory(bnn, size):
    x, y = blobs()
    trajectory = phase_one(bnn, x, y, steps=1)
    h = bnn.backbone(x[:size].double())
    w = (-((h.detach()[:, None] - trajectory.means) ** 2 / trajectory.variance).sum(-1) / 16).softmax(1)
    smoothed, nearest = padded(w @ trajectory.means), padded(trajectory.means[w.argmax(1)])
    ps = [
        (smoothed @ mu, torch.maximum((2 * nearest**2 - smoothed**2) @ sigma2, nearest**2 @ sigma2).diag())
        for mu, sigma2 in zip(trajectory.weight_mean, 100 * trajectory.weight_variance, strict=True)
    ]
    kl = library_kl(bnn, priors.TrajectoryPrior(trajectory, contexts.Batch(), "elbo", mean="smoothed"), x[:size])
    assert_same(kl, total_kl(posterior_at(bnn, h.detach()), ps), bnn)


@pytest.mark.parametrize(("kl_weight", "scale"), [("elbo", lambda size: 1), (0.5, lambda size: 0.5 * N / size)])
def test_linearized(bnn, x, kl_weight, scale):
    reference = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, Q)).double()
    h = padded(reference[:2](x))
    ps = [(mean, 0.1 * h @ h.T + 1e-3 * eye(len(x))) for mean in reference(x).T]
    prior = priors.LinearizedPrior(reference, contexts.Batch(), kl_weight, weight_variance=0.1, jitter=1e-3)
    expected = scale(len(x)) * total_kl(posterior_at(bnn, bnn.backbone(x), 1e-3), ps)
    assert_same(library_kl(bnn, prior, x), expected, bnn)


def test_gp(bnn, x):
    lengths = torch.tensor([0.5, 1.0, 2.0, 3.0]).double()
    kernel = 2 * (-((x[:, None] - x) / lengths).square().sum(-1) / 2).exp()
    prior = priors.GPPrior(gp.kernels.RBF(4, torch.tensor(2.0).double(), lengths), contexts.Batch(), jitter=1e-3)
    expected = total_kl(posterior_at(bnn, bnn.backbone(x), 1e-3), [(0, kernel + 1e-3 * eye(len(x)))] * Q)
    assert_same(library_kl(bnn, prior, x), expected, bnn)


@pytest.mark.parametrize(("kl_weight", "scale"), [("elbo", 1), (0.5, 0.5 * N)])
def test_weight(bnn, kl_weight, scale):
    qs = zip(bnn.posterior.loc, weight_covariances(bnn.posterior), strict=True)
    expected = scale * total_kl(qs, [(0, 4 * eye(9))] * Q)
    assert_same(library_kl(bnn, priors.WeightPrior(2.0, kl_weight), blobs()[0]), expected, bnn)


def test_a_float32_network_keeps_the_full_covariance_of_many_large_repeated_features():
    bnn = shaken(BNN(nn.Linear(4, 8), 8, likelihoods.Categorical(Q), N))
    x = 100 * blobs(40)[0].repeat(2, 1)
    h, prior = padded(bnn.backbone(x).double()), priors.LinearizedPrior(bnn, contexts.Batch())
    ps = [(h @ row, h @ h.T + 1e-2 * eye(80)) for row in bnn.posterior.loc.double()]
    expected = total_kl(posterior_at(bnn, bnn.backbone(x), 1e-2), ps)
    close(library_kl(bnn, prior, x), expected, rtol=1e-3, atol=0)


@pytest.mark.parametrize("precision", [0.0, 10.0])
@pytest.mark.parametrize("noise", [0.0, 0.05], ids=["EB-MAP", "EB-VI"])
def test_the_fseb_objective(noise, precision):
    bnn = small_bnn(posterior=guides.Point, weight_noise=noise).double()
    (x, y), initial, linear = blobs(20), copy.deepcopy(bnn.backbone), bnn.backbone[0]
    context = contexts.Corrupted(size=6, with_batch=True)
    bnn.set_priors(priors.EmpiricalBayesPrior(bnn, context, kernel_scale=0.3, diagonal=2.0, weight_precision=precision))
    shaken(bnn)
    calls = []
    linear.register_forward_hook(lambda layer, args, _: calls.append((args[0], layer.weight, layer.bias)))
    loss, f = loss_and_draw(bnn, x, y)

    [(points, weight, bias)] = calls  # training and context inputs share one pass
    theta = [linear.weight, linear.bias, bnn.posterior.loc]
    psi = torch.linalg.pinv(padded((points[:20] @ weight.T + bias).tanh())).matmul(f).T
    offsets = [(used - own).detach() for used, own in zip((weight, bias, psi), theta, strict=True)]
    assert [offset.square().mean().sqrt().item() for offset in offsets] == pytest.approx([noise] * 3, 0.75, 1e-9)

    weight, bias, psi = (own + offset for own, offset in zip(theta, offsets, strict=True))
    outputs, h = padded((points @ weight.T + bias).tanh()) @ psi.T, initial(points)
    covariance = 0.3 * (h @ h.T + 1) + 2 * eye(26)
    penalty = sum(energy(column, covariance) for column in outputs.T) + precision / 2 * sum(
        t.square().sum() for t in theta
    )
    constant = Q * (2 * math.pi * covariance).logdet() / 2
    assert_same((loss - constant) / N, cross_entropy(outputs[:20], y) + penalty / N, bnn)


@pytest.mark.parametrize("batch_statistics", [True, False])
def test_the_reference_normalises_as_asked_and_keeps_no_statistics(batch_statistics):
    bnn, x = small_bnn(batch_norm=True).double(), blobs(10)[0].double()
    h = padded(copy.deepcopy(bnn.backbone).train(batch_statistics)(x))
    prior = priors.EmpiricalBayesPrior(bnn, kernel_scale=1.0, batch_statistics=batch_statistics)
    before = copy.deepcopy(prior.state_dict())
    close(prior.distribution(Points(h, x, Q)).covariance_matrix[0], h @ h.T + eye(10))
    close(prior.state_dict(), before)


@pytest.mark.parametrize("kind", [priors.LinearizedPrior, priors.EmpiricalBayesPrior])
@pytest.mark.parametrize("plain", [False, True])
def test_references_are_copied_and_frozen(kind, plain):
    (x, y), backbone = blobs(), nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Tanh())
    bnn, points = BNN(backbone, 8, likelihoods.Categorical(Q), N), Points(torch.zeros(5, 8), x[:5], Q)
    prior = kind(nn.Sequential(backbone, nn.Linear(8, Q)) if plain else bnn)
    before = copy.deepcopy(prior).distribution(points)
    bnn.set_priors(prior.train())
    train(bnn, x, y, steps=2)
    after = prior.distribution(points)
    close((after.mean, after.scale_tril), (before.mean, before.scale_tril))
    assert not any(weight.requires_grad for weight in prior.parameters())
    assert all(weight.requires_grad for weight in backbone.parameters())
    assert all(layer.training for layer in backbone)


def test_a_reference_runs_in_float32_under_a_bfloat16_backbone():
    bnn = BNN(nn.Linear(4, 8).bfloat16(), 8, likelihoods.Categorical(Q), N)
    bnn.set_priors(priors.LinearizedPrior(bnn))
    assert math.isfinite(train(bnn, *blobs(), steps=1)[0])


def test_a_kernel_with_a_hyperprior_is_frozen_too():
    kernel, points = gp.kernels.RBF(4), Points(torch.zeros(5, 8), torch.randn(5, 4), Q)
    kernel.lengthscale = pyro.nn.PyroSample(pyro.distributions.LogNormal(0.0, 1.0))
    prior = priors.GPPrior(kernel)
    close(prior.distribution(points).scale_tril, prior.distribution(points).scale_tril)


def log_marginal_likelihood(kernel, x, y):
    """At the best of some noise levels."""
    covariance = copy.deepcopy(kernel).double().forward(x.double()).detach()
    return max(-dense_kl(y.double(), None, 0, covariance + s**2 * eye(len(x))) for s in (0.05, 0.1, 0.2, 0.5, 1))


def test_fitting_a_gp_raises_the_marginal_likelihood_and_disturbs_nothing():
    (x, y), kernel = curve(48), gp.kernels.RBF(4, lengthscale=torch.ones(4))
    mine = pyro.param("kernel.variance", torch.tensor(7.0)), pyro.param("variance", torch.tensor(8.0))
    fitted = priors.GPPrior.fit(x, y, kernel, steps=40, kl_weight=0.5)
    assert fitted.kl_weight == 0.5
    assert log_marginal_likelihood(fitted.kernel, x, y) > log_marginal_likelihood(kernel, x, y) + 20
    default = priors.GPPrior.fit(x.numpy(), torch.stack([y, -y], 1), steps=40, max_rows=40).kernel
    for lengths in (fitted.kernel.lengthscale, default.lengthscale):
        assert lengths[1:3].min() > 2 * lengths[0]  # the targets ignore the middle inputs

    bnn = small_bnn(likelihoods.Gaussian())
    bnn.set_priors(fitted, priors.GPPrior(kernel))
    before = copy.deepcopy(fitted.state_dict())
    train(bnn, x, y, steps=2)
    close(fitted.state_dict(), before, check_dtype=False)
    close(kernel.lengthscale, torch.ones(4))
    assert all(weight.requires_grad for weight in kernel.parameters())
    store = pyro.get_param_store()
    assert len(store.keys()) == 2 + len(list(bnn.parameters()))
    assert store["kernel.variance"] is mine[0]
    assert [value.item() for value in mine] == [7, 8]
