"""The loss and its gradients, against the R-FVI paper's equations written out in plain float64 PyTorch."""

from dataclasses import dataclass

import pytest
import torch
from pyro import poutine
from pyro.contrib import gp
from pyro.infer import Trace_ELBO, TraceMeanField_ELBO
from torch.distributions import Normal
from torch.nn.functional import cross_entropy, softplus

from pyro_rfvi import Trajectory, contexts, guides, likelihoods, priors
from pyro_rfvi.contexts import Points
from pyro_rfvi.trajectory import TrajectoryNormal
from tests.toys import blobs, curve, small_bnn

N, B, H = 96, 12, 8
close = torch.testing.assert_close


def padded(h):
    return torch.cat([h, torch.ones_like(h[..., :1])], -1)


def normal_kl(mean_q, variance_q, mean_p, variance_p):
    return ((variance_p / variance_q).log() + (variance_q + (mean_q - mean_p) ** 2) / variance_p - 1) / 2


@dataclass
class Paper:
    """Eq. 6-10 and 13, from the features (T, N, H) and last layers (T, Q, H + 1) of raw snapshots."""

    features: torch.Tensor
    weights: torch.Tensor
    groups: torch.Tensor

    def __post_init__(self):
        groups = self.groups.unique(return_inverse=True)[1]
        means = torch.stack([self.features[:, groups == k].mean(1) for k in groups.unique()], 1)
        self.m, self.s = means.mean(0), (self.features - means[:, groups]).square().mean((0, 1))
        self.mu = self.weights.mean(0)
        self.sigma2 = self.weights.square().mean(0) - self.mu**2

    def w(self, h, temperature=1 / (2 * H)):
        return (-temperature * ((h[:, None] - self.m) ** 2 / self.s).sum(-1)).softmax(-1)

    def prior(self, z, std_scale, mean="smoothed", temperature=1 / (2 * H)):
        w, sigma2 = self.w(z, temperature), self.sigma2 * std_scale**2
        smoothed, nearest = padded(w @ self.m), padded(self.m[w.argmax(1)])
        near, far = ((v[:, None] ** 2 * sigma2).sum(-1) for v in (nearest, smoothed))
        return (smoothed if mean == "smoothed" else padded(z)) @ self.mu.T, torch.maximum(2 * near - far, near)

    def attack(self, h, radius, classes=True, temperature=1 / (2 * H)):
        h = h.detach().requires_grad_()
        w_q, q = self.w(h, temperature).max(1)
        direction = -torch.autograd.grad(w_q.log().sum(), h)[0] if classes else h - self.m[q]
        return (h + radius * direction.sign()).clamp(h.amin(0), h.amax(0)).detach()


class Problem:
    """A float64 BNN after three snapshots of a random walk, and a batch for it."""

    def __init__(self, task="classes", class_weight=None, **options):
        self.task, self.class_weight = task, class_weight
        if task == "classes":
            (x, y), likelihood = blobs(classes=5), likelihoods.Categorical(5, class_weight)
        else:
            (x, y), likelihood = curve(), likelihoods.Gaussian(1 if task == "value" else 2)
            y = y.double() if task == "value" else torch.stack([y, 10 * x[:, 1]], 1).double()
        self.bnn = bnn = small_bnn(likelihood, **options).double()
        self.trajectory, features, weights = Trajectory(bnn, bins=4), [], []
        for _ in range(3):
            self.trajectory.record((x, y))
            features.append(bnn.backbone(x.double()).detach())
            weights.append(bnn.posterior.loc.detach().clone())
            for weight in bnn.parameters():
                weight.data += 0.05 * torch.randn_like(weight)
        if task == "value":
            groups = (4 * (y - y.min()) / (y.max() - y.min())).long().clamp(max=3)
        else:
            groups = y if task == "classes" else self.trajectory.grouping(y)  # k-means has a test of its own
        self.paper = Paper(torch.stack(features), torch.stack(weights), groups)
        self.x, self.y = x[:B].double(), y[:B]

    def h(self, x=None):
        return self.bnn.backbone(self.x if x is None else x)

    def q(self, h):
        """Eq. 12."""
        posterior = self.bnn.posterior
        return padded(h) @ posterior.loc.T, padded(h) ** 2 @ softplus(posterior.raw_scale).T ** 2

    def nll(self, f):
        """The mean over the batch, and over particles."""
        if self.task != "classes":
            return -Normal(f, self.bnn.likelihood.log_noise.exp()).log_prob(self.y.view(B, -1)).sum(-1).mean()
        weight = None if self.class_weight is None else torch.tensor(self.class_weight).double()
        f = f.reshape(-1, 5)
        return cross_entropy(f, self.y.repeat(len(f) // B), weight, reduction="none").mean()

    def run(self, *chosen, elbo=TraceMeanField_ELBO, particles=1):
        """Take the library's loss, and keep the guide's sites, which hold its random draws."""
        self.bnn.set_priors(*chosen)
        self.elbo, guide = elbo, poutine.trace(self.bnn.guide)
        objective = elbo(num_particles=particles, vectorize_particles=True, max_plate_nesting=1)
        self.loss = objective.differentiable_loss(self.bnn.model, guide, self.x, self.y)
        self.sites = guide.trace.nodes
        return self

    def redraw(self, name, mean, variance):
        """The guide's draw, as a function of our own mean and variance. Its noise must be standard normal."""
        noise = ((self.sites[name]["value"] - mean) / variance.sqrt()).detach()
        assert noise.abs().max() < 5
        assert 0.5 < noise.std() < 1.5
        return mean + variance.sqrt() * noise

    def expected_nll(self):
        return self.nll(self.redraw("f", *self.q(self.h())))

    def kl(self, name, q, p):
        """For each point and output: analytic, or from the guide's draws, as the ELBO has it."""
        if self.elbo is TraceMeanField_ELBO:
            return normal_kl(*q, *p)
        f = self.redraw(name, *q)
        ratio = Normal(q[0], q[1].sqrt()).log_prob(f) - Normal(p[0], p[1].sqrt()).log_prob(f)
        return ratio.reshape(-1, *q[0].shape).mean(0)

    def gradients(self, loss):
        names, weights = zip(*self.bnn.named_parameters(), strict=True)
        return dict(zip(names, torch.autograd.grad(loss, weights, allow_unused=True, retain_graph=True), strict=True))

    def assert_loss(self, expected):
        close(self.loss, expected, rtol=1e-9, atol=1e-9)
        close(self.gradients(self.loss), self.gradients(expected), rtol=1e-8, atol=1e-8)


def spy_on_points(prior):
    """A list that gets the context's points at each step."""
    seen, points = [], prior.context.points
    prior.context.points = lambda *args: seen.append(points(*args)) or seen[-1]
    return seen


tasks = pytest.mark.parametrize("task", ["classes", "value", "vector"])
estimators = pytest.mark.parametrize(
    "how", [{"elbo": elbo, "particles": n} for elbo in (TraceMeanField_ELBO, Trace_ELBO) for n in (1, 3)]
)


@tasks
@estimators
def test_phase_one_is_the_plain_loss(task, how):
    problem = Problem(task).run(**how)
    problem.assert_loss(N * problem.nll(problem.q(problem.h())[0]))
    assert problem.gradients(problem.loss)["posterior.raw_scale"] is None


@tasks
@estimators
def test_rfvi_with_its_defaults(task, how):
    problem = Problem(task)
    problem.run(priors.TrajectoryPrior(problem.trajectory), **how)
    radius, weight, *form = (0.1, 1e-3, 10, "smoothed") if task == "classes" else (0.5, 0.1, 100, "features")
    z = problem.paper.attack(problem.h(), radius, task == "classes")
    kl = problem.kl("f_context_0", problem.q(z), problem.paper.prior(z, *form))
    problem.assert_loss(N * (problem.expected_nll() + weight * kl.sum(1).mean()))


@pytest.mark.parametrize(("task", "mean"), [("classes", "features"), ("value", "smoothed")])
def test_scale_mean_and_temperature(task, mean):
    problem, form = Problem(task), {"std_scale": 3.0, "mean": mean, "temperature": 0.2}
    problem.run(priors.TrajectoryPrior(problem.trajectory, contexts.Adversarial(0.3), 0.7, **form))
    z = problem.paper.attack(problem.h(), 0.3, task == "classes", temperature=0.2)
    kl = normal_kl(*problem.q(z), *problem.paper.prior(z, **form))
    problem.assert_loss(N * (problem.expected_nll() + 0.7 * kl.sum(1).mean()))


@pytest.mark.parametrize("particles", [1, 3])
@pytest.mark.parametrize("subsets", [None, (4, 5), (4, 32)])
@pytest.mark.parametrize("top_k", [None, 2, 9])
@pytest.mark.parametrize("weighing", ["absolute", "elbo", "relative"])
def test_the_ways_to_weigh_the_kl(weighing, top_k, subsets, particles):
    problem, weight = Problem(), "elbo" if weighing == "elbo" else 0.1
    options = {"top_k": top_k, "subsets": subsets, "relative": weighing == "relative"}
    problem.run(priors.TrajectoryPrior(problem.trajectory, kl_weight=weight, **options), particles=particles)
    z = problem.paper.attack(problem.h(), 0.1)
    mean, variance = problem.paper.prior(z, 10)
    rank = (mean[:, None] > mean[..., None]).sum(-1)
    kl = (normal_kl(*problem.q(z), mean, variance) * (rank < (top_k or 5))).sum(1)
    if subsets == (4, 5):
        kl = kl[problem.sites["f_context_0"]["mask"]]
        assert len(kl) == 5
    likelihood_term = N * problem.nll(problem.q(problem.h())[0])
    scale = {"absolute": 0.1 * N / len(kl), "elbo": 1, "relative": (0.1 * likelihood_term / kl.sum()).item()}
    problem.assert_loss(N * problem.expected_nll() + scale[weighing] * kl.sum())


@estimators
def test_of_many_subsets_the_one_with_the_largest_kl_counts(how):
    problem = Problem()
    problem.run(priors.TrajectoryPrior(problem.trajectory, kl_weight=0.1, subsets=(2000, 2)), **how)
    z = problem.paper.attack(problem.h(), 0.1)
    q, p = problem.q(z), problem.paper.prior(z, 10)
    worst = normal_kl(*q, *p).sum(1).topk(2).indices
    problem.assert_loss(N * (problem.expected_nll() + 0.1 * problem.kl("f_context_0", q, p).sum(1)[worst].mean()))


@pytest.mark.parametrize("context", [contexts.Adversarial((0.05, 0.15)), contexts.Noise(0.3)], ids=["radius", "noise"])
def test_random_feature_contexts(context):
    problem = Problem()
    prior = priors.TrajectoryPrior(problem.trajectory, context, 0.1)
    seen = spy_on_points(prior)
    problem.run(prior)
    z, h = seen[0].features.detach(), problem.h().detach()
    if isinstance(context, contexts.Noise):
        assert (z - h).std().item() == pytest.approx(0.3, rel=0.2)
    else:
        radius = (z - h).abs().amax(1, keepdim=True)
        assert 0.05 <= radius.min() < radius.max() - 0.05 <= 0.1
        close(z, problem.paper.attack(h, radius))
    kl = normal_kl(*problem.q(z), *problem.paper.prior(z, 10))
    problem.assert_loss(N * (problem.expected_nll() + 0.1 * kl.sum(1).mean()))


@estimators
def test_several_priors_and_class_weights(how):
    problem = Problem(class_weight=[1.0, 2.0, 0.5, 4.0, 1.0])
    isotropic = priors.IsotropicPrior(contexts.Box(size=7, with_batch=True), 0.3, std=2.0)
    seen, switched_off = spy_on_points(isotropic), priors.IsotropicPrior(kl_weight=0)
    problem.run(priors.TrajectoryPrior(problem.trajectory), switched_off, isotropic, priors.WeightPrior(0.5), **how)
    z, h, one = problem.paper.attack(problem.h(), 0.1), problem.h(seen[0].inputs), torch.tensor(1.0).double()
    posterior = problem.bnn.posterior
    kls = (
        problem.kl("f_context_0", problem.q(z), problem.paper.prior(z, 10)).sum(1).mean(),
        problem.kl("f_context_2", (problem.q(h)[0], problem.q(h.detach())[1]), (0, 4 * one)).sum(1).mean(),
        problem.kl("psi", (posterior.loc, softplus(posterior.raw_scale) ** 2), (0, one / 4)).sum(),
    )
    assert len(h) == B + 7
    problem.assert_loss(N * (problem.expected_nll() + 1e-3 * kls[0] + 0.3 * kls[1]) + kls[2])


def test_a_point_posterior_gives_the_map_objective():
    problem = Problem(posterior=guides.Point)
    problem.run(priors.TrajectoryPrior(problem.trajectory, kl_weight=0.1))
    z, loc = problem.paper.attack(problem.h(), 0.1), problem.bnn.posterior.loc
    mean, variance = problem.paper.prior(z, 10)
    log_prior = Normal(mean, variance.sqrt()).log_prob(padded(z) @ loc.T).sum(1).mean()
    problem.assert_loss(N * (problem.nll(padded(problem.h()) @ loc.T) - 0.1 * log_prior))


BUILT_IN = {
    "trajectory": lambda p: priors.TrajectoryPrior(p.trajectory, contexts.Batch(), top_k=2),
    "isotropic": lambda p: priors.IsotropicPrior(contexts.Batch()),
    "linearized": lambda p: priors.LinearizedPrior(p.bnn, contexts.Batch()),
    "empirical Bayes": lambda p: priors.EmpiricalBayesPrior(p.bnn, contexts.Batch()),
    "GP": lambda p: priors.GPPrior(gp.kernels.RBF(4), contexts.Batch()),
    "weight": lambda p: priors.WeightPrior(),
}


@pytest.mark.parametrize("posterior", [guides.MeanField, guides.Correlated])
@pytest.mark.parametrize("name", BUILT_IN)
def test_the_analytic_kl_is_the_one_used(name, posterior):
    """The loss without its likelihood term is then the same for every draw, and for any number of particles."""
    problem = Problem(posterior=posterior)
    prior = BUILT_IN[name](problem)

    def kl(**how):
        problem.run(prior, **how)
        return (problem.loss - N * problem.nll(problem.sites["f"]["value"])).item()

    assert [kl(), kl(particles=3)] == pytest.approx([kl()] * 2, rel=1e-10)
    assert kl(elbo=Trace_ELBO) != pytest.approx(kl(), rel=1e-5)
    assert kl(elbo=Trace_ELBO, particles=400) == pytest.approx(kl(), rel=0.05)


@pytest.mark.parametrize(
    ("make", "reaches_backbone"),
    [
        (lambda p: priors.TrajectoryPrior(p.trajectory), False),
        (lambda p: priors.IsotropicPrior(contexts.Noise()), False),
        (lambda p: priors.IsotropicPrior(contexts.Adversarial(trajectory=p.trajectory)), False),
        (lambda p: priors.TrajectoryPrior(p.trajectory, contexts.Batch()), False),
        (lambda p: priors.TrajectoryPrior(p.trajectory, contexts.Box()), True),
        (lambda p: priors.IsotropicPrior(contexts.Corrupted()), True),
        (lambda p: priors.LinearizedPrior(p.bnn, contexts.External(p.x + 1)), True),
        (lambda p: priors.GPPrior(gp.kernels.RBF(4), contexts.Box()), True),
    ],
)
def test_only_input_contexts_train_the_backbone(make, reaches_backbone):
    problem = Problem()
    prior = make(problem)
    problem.bnn.posterior.loc.data += 0.1  # away from the reference
    problem.run(prior)
    gradients = problem.gradients(problem.loss - N * problem.expected_nll())
    moved = {name for name, gradient in gradients.items() if gradient.abs().max() > 1e-9}
    assert moved == {name for name in gradients if reaches_backbone or name.startswith("posterior")}


def test_the_attack_keeps_its_direction_where_the_softmax_saturates():
    problem = Problem()
    h = problem.h().detach()
    context = priors.TrajectoryPrior(problem.trajectory, temperature=1e3).context
    w = problem.paper.w(h, 1e3)
    assert (w.amax(1) == 1).all()
    distances = ((h[:, None] - problem.paper.m) ** 2 / problem.paper.s).sum(-1)
    nearest, second = problem.paper.m[distances.argsort(1)[:, :2].T]
    expected = (h - 0.1 * (nearest - second).sign()).clamp(h.amin(0), h.amax(0))
    close(context.points(Points(h, None, 5), None).features, expected)


def test_proposition_4_1():
    """With class means of one norm and a fixed m_-q, the variance rises as w_q falls, and at most twofold."""
    means = padded(torch.randn(4, 64).sign()).double()  # of one norm however the features are weighted
    w_q = torch.linspace(1, 0.5, 20).double()[:, None]
    w = torch.cat([w_q, (1 - w_q) * torch.tensor([0.5, 0.25, 0.25])], 1)
    sigma2 = torch.rand(3, 65).double()
    variance = TrajectoryNormal(w, means, torch.zeros_like(sigma2), sigma2).variance
    close(variance[0], sigma2.sum(1))
    assert (variance.diff(dim=0) > 0).all()
    assert (variance < 2 * variance[0]).all()
