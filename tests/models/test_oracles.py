"""Linear-Gaussian problems, whose posteriors are known exactly."""

import pyro
import pytest
import torch
from pyro import poutine
from pyro.contrib import gp
from pyro.infer import MCMC, NUTS, SVI, Predictive, Trace_ELBO, TraceMeanField_ELBO
from pyro.infer.autoguide import AutoDelta, AutoMultivariateNormal
from torch import nn
from torch.distributions import Categorical, MultivariateNormal, Normal

from pyro_rfvi import BNN, contexts, guides, likelihoods, priors
from pyro_rfvi.contexts import Points
from tests.toys import blobs, phase_one, small_bnn

N, NOISE = 20, 0.5
close = torch.testing.assert_close


def padded(h):
    return torch.cat([h, torch.ones_like(h[:, :1])], 1)


def regression(*chosen, outputs=1, posterior=guides.MeanField):
    """Two correlated features, which are the inputs themselves."""
    generator = torch.Generator().manual_seed(0)
    x, y = (torch.randn(N, width, generator=generator).double() for width in (2, outputs))
    x = x @ torch.tensor([[1.0, 0.7], [0.0, 0.7]]).double() + 0.3
    bnn = BNN(nn.Identity(), 2, likelihoods.Gaussian(outputs, NOISE), N, posterior=posterior).double()
    bnn.set_priors(*chosen)
    return bnn, x, NOISE * y + x[:, :1] - 1


def exact(x, y, prior_precision):
    """The posterior's mean (Q, H + 1), and the precision that its rows share."""
    precision = padded(x).T @ padded(x) / NOISE**2 + prior_precision
    return torch.linalg.solve(precision, padded(x).T @ y / NOISE**2).T, precision


def optimise(model, guide, x, y, elbo=TraceMeanField_ELBO):
    """L-BFGS on fixed draws, which reaches the optimum in a few dozen passes."""
    objective = elbo(num_particles=1000, vectorize_particles=True, max_plate_nesting=1)
    guide(x, y)
    optimiser = torch.optim.LBFGS(
        guide.parameters(), max_iter=100, tolerance_change=1e-7, line_search_fn="strong_wolfe"
    )

    def closure():
        torch.manual_seed(0)
        optimiser.zero_grad()
        loss = objective.differentiable_loss(model, guide, x, y)
        loss.backward()
        return loss

    optimiser.step(closure)


def assert_posterior(draws, mean, precision, tolerance):
    """Whitened by the exact posterior, the draws must be standard normal."""
    white = (draws.reshape(-1, 3) - mean) @ torch.linalg.cholesky(precision)
    close(white.mean(0), torch.zeros(3).double(), rtol=0, atol=tolerance)
    close(white.T.cov(), torch.eye(3).double(), rtol=0, atol=tolerance)


class Fixed(contexts.Context):
    def __init__(self, z):
        super().__init__()
        self.z = z

    def points(self, batch, new):
        return Points(self.z, None, batch.num_outputs)


@pytest.mark.parametrize("weight", [0.05, 0.5])
def test_lambda_sets_the_guides_variance_and_tempers_its_mean(weight):
    z = 2 * torch.randn(7, 2).double()
    bnn, x, y = regression(priors.IsotropicPrior(Fixed(z), weight, std=0.5), outputs=2)
    bnn.posterior.raw_scale.data.fill_(-2)
    optimise(bnn.model, bnn.guide, x, y)
    mean, precision = exact(x, y, weight * N / 7 * padded(z).T @ padded(z) / 0.5**2)
    head = bnn.posterior()
    close(head.loc, mean, rtol=0, atol=0.01)
    close(head.scale**2 @ precision.diag(), torch.full((2,), weight * N).double(), rtol=0.03, atol=0)

    point = AutoDelta(bnn.weight_space_model)
    optimise(bnn.weight_space_model, point, x, y)
    close(point.median()["psi"], mean, rtol=0, atol=1e-3)


@pytest.mark.parametrize("posterior", [guides.Point, guides.MeanField, guides.Correlated])
def test_a_weight_prior_gives_the_best_of_each_family(posterior):
    bnn, x, y = regression(priors.WeightPrior(0.7), posterior=posterior)
    if posterior is not guides.Point:
        bnn.posterior.raw_scale.data.fill_(-2)
    optimise(bnn.model, bnn.guide, x, y)
    mean, precision = exact(x, y, torch.eye(3) / 0.7**2)
    close(bnn.posterior.loc, mean, rtol=0, atol=0.01)
    if posterior is guides.MeanField:
        close(bnn.posterior().scale[0] ** -2, precision.diag(), rtol=0.1, atol=0)
    if posterior is guides.Correlated:
        draws = Predictive(bnn.model, guide=bnn.guide, num_samples=10_000, parallel=True, return_sites=["psi"])(x)
        assert_posterior(draws["psi"], mean, precision, 0.06)


def test_an_autoguide_finds_the_exact_posterior():
    bnn, x, y = regression(priors.WeightPrior(0.7))
    guide = AutoMultivariateNormal(bnn.weight_space_model)
    optimise(bnn.weight_space_model, guide, x, y, Trace_ELBO)
    assert_posterior(guide.get_posterior().sample((10_000,)), *exact(x, y, torch.eye(3) / 0.7**2), 0.15)


@pytest.mark.parametrize("elbo", [Trace_ELBO, TraceMeanField_ELBO])
def test_a_tempered_weight_prior_has_one_mode_under_both_elbos(elbo):
    bnn, x, y = regression(priors.WeightPrior(0.7, kl_weight=2.0))
    guide = AutoDelta(bnn.weight_space_model)
    optimise(bnn.weight_space_model, guide, x, y, elbo)
    close(guide.median()["psi"], exact(x, y, 2 * N * torch.eye(3) / 0.7**2)[0], rtol=0, atol=1e-3)


def test_nuts_finds_the_exact_posterior_and_its_draws_predict():
    bnn, x, y = regression(priors.WeightPrior(0.7))
    mcmc = MCMC(NUTS(bnn.weight_space_model, step_size=0.1, adapt_step_size=False), 120, 5, disable_progbar=True)
    mcmc.run(x, y)
    samples = mcmc.get_samples()
    assert list(samples) == ["psi"]
    assert_posterior(samples["psi"], *exact(x, y, torch.eye(3) / 0.7**2), 0.45)

    psi = samples["psi"][:50]
    for parallel in (False, True):
        draws = Predictive(bnn.model, {"psi": psi}, parallel=parallel)(x)
        close(draws["f"].reshape(50, N, 1), padded(x) @ psi.mT)
        residuals = draws["y"].reshape(50, N, 1) - padded(x) @ psi.mT
        assert residuals.std().item() == pytest.approx(NOISE, rel=0.1)


def log_density(model, psi, x, y):
    trace = poutine.trace(poutine.condition(model, {"psi": psi})).get_trace(x, y)
    return trace.log_prob_sum()


def test_the_weight_space_density_under_function_space_priors():
    (x, y), bnn = blobs(10), small_bnn(batch_norm=True).double()
    trajectory = priors.TrajectoryPrior(phase_one(bnn, x, y, 1), contexts.Batch(), 0.3, top_k=2)
    bayes = priors.EmpiricalBayesPrior(bnn, contexts.Batch(), weight_precision=3.0, batch_statistics=False)
    psi, h = torch.randn(3, 9).double(), bnn.features(x)
    f, p = padded(h) @ psi.T, trajectory.distribution(Points(h, None, 3))
    covariance = 0.01 * padded(h) @ padded(h).T + torch.eye(10)
    expected = 9.6 * Categorical(logits=f).log_prob(y).sum()
    for chosen, log_prior in [
        ([], Normal(0, 1).log_prob(psi).sum()),
        ([trajectory], 0.3 * 9.6 * p.base_dist.log_prob(f).gather(1, p.mean.topk(2).indices).sum()),
        ([bayes], MultivariateNormal(0 * f.T, covariance).log_prob(f.T).sum() - 1.5 * psi.square().sum()),
        (
            [priors.IsotropicPrior(contexts.Batch(), 0.5), priors.WeightPrior(2.0)],
            0.5 * 9.6 * Normal(0, 10).log_prob(f).sum() + Normal(0, 2).log_prob(psi).sum(),
        ),
    ]:
        bnn.set_priors(*chosen)
        close(log_density(bnn.weight_space_model, psi, x, y), expected + log_prior)


@pytest.fixture
def random_contexts():
    (x, y), bnn = blobs(10), small_bnn(batch_norm=True).double()
    bnn.set_priors(
        priors.TrajectoryPrior(phase_one(bnn, x, y, 1), contexts.Adversarial((0.1, 0.3)), top_k=2, subsets=(8, 2)),
        priors.EmpiricalBayesPrior(bnn, weight_precision=3.0),
        priors.GPPrior(gp.kernels.RBF(4)),
    )
    return bnn, x, y


def test_the_density_is_the_same_at_every_call_and_takes_no_random_numbers(random_contexts):
    (bnn, x, y), psi = random_contexts, torch.randn(3, 9).double()
    first = log_density(bnn.weight_space_model, psi, x, y)
    state = torch.manual_seed(5).get_state()
    assert log_density(bnn.weight_space_model, psi, x, y) == first
    assert torch.equal(torch.get_rng_state(), state)


def test_each_particle_has_its_own_density(random_contexts):
    (bnn, x, y), psi = random_contexts, torch.randn(4, 1, 3, 9).double()
    together = log_density(pyro.plate("particles", 4, dim=-2)(bnn.weight_space_model), psi, x, y)
    close(together, sum(log_density(bnn.weight_space_model, one[0], x, y) for one in psi))
    draws = Predictive(bnn.weight_space_model, {"psi": psi[:, 0]}, parallel=True)(x)
    assert draws["y"].shape == (4, 10)


def test_only_psi_is_trained(random_contexts):
    bnn, x, y = random_contexts
    before, guide = [t.clone() for t in bnn.state_dict().values()], AutoDelta(bnn.weight_space_model)
    svi = SVI(bnn.weight_space_model, guide, pyro.optim.Adam({"lr": 0.01}), Trace_ELBO())
    assert svi.step(x, y) > svi.step(x, y)
    close(list(bnn.state_dict().values()), before)


def test_a_relative_weight_defines_no_density():
    bnn, x, y = regression()
    model = bnn.weight_space_model
    bnn.set_priors(priors.IsotropicPrior(relative=True))
    for use in (lambda: bnn.weight_space_model, lambda: model(x, y)):
        with pytest.raises(ValueError, match="relative"):
            use()
