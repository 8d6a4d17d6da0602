"""What every prior, context and guide promises, and that any of them combine."""

import copy
import itertools
import json
import math
import pickle
import warnings

import numpy as np
import pyro.distributions as dist
import pytest
import torch
from pyro.contrib import gp
from pyro.infer import Trace_ELBO, TraceMeanField_ELBO
from torch import nn
from torch.distributions import kl_divergence, register_kl
from torch.utils.data import DataLoader, Subset, TensorDataset

from pyro_rfvi import BNN, Trajectory, contexts, guides, likelihoods, priors
from pyro_rfvi.contexts import Points
from pyro_rfvi.data import inputs
from pyro_rfvi.distributions import with_bias
from tests.toys import blobs, curve, small_bnn, train

close = torch.testing.assert_close
GUIDES = [guides.Point, guides.MeanField, guides.Correlated]


def zeros(points):
    return points.features.new_zeros(len(points), points.num_outputs)


class Pointwise(priors.Prior):
    def distribution(self, points):
        return dist.Normal(zeros(points), 3.0).to_event(1)


class AcrossOutputs(priors.Prior):
    def distribution(self, points):
        return dist.MultivariateNormal(zeros(points), (zeros(points)[0] + 1).diag() + 0.5)


class Joint(priors.Prior):
    needs_inputs = True

    def distribution(self, points):
        x = points.inputs.flatten(1)
        return dist.MultivariateNormal(zeros(points).T, (-torch.cdist(x, x)).exp() + (zeros(points)[:, 0] + 1).diag())


class HeavyTailed(priors.Prior):
    def distribution(self, points):
        return dist.StudentT(zeros(points) + 4, zeros(points), zeros(points) + 3).to_event(1)


def walk(bnn, x, y):
    trajectory = Trajectory(bnn, bins=3)
    for _ in range(2):
        bnn.posterior.loc.data += 0.1 * torch.randn_like(bnn.posterior.loc)
        trajectory.record((x, y))
    return trajectory


PRIORS = {
    "trajectory": lambda t, **options: priors.TrajectoryPrior(t, **options),
    "isotropic": lambda t, **options: priors.IsotropicPrior(**options),
    "linearized": lambda t, **options: priors.LinearizedPrior(t.bnn, **options),
    "empirical Bayes": lambda t, **options: priors.EmpiricalBayesPrior(t.bnn, **options),
    "GP": lambda t, **options: priors.GPPrior(gp.kernels.Matern32(4), **options),
    "weight": lambda t, context=None, **options: priors.WeightPrior(**options),
    "own pointwise": lambda t, **options: Pointwise(**options),
    "own across outputs": lambda t, **options: AcrossOutputs(**options),
    "own joint": lambda t, **options: Joint(**options),
    "own sampled": lambda t, **options: HeavyTailed(**options),
}
JOINT = {"linearized", "empirical Bayes", "GP", "weight", "own joint"}
CONTEXTS = {
    "adversarial": lambda t, x: contexts.Adversarial((0.1, 0.2), t),
    "noise": lambda t, x: contexts.Noise(),
    "batch": lambda t, x: contexts.Batch(),
    "corrupted": lambda t, x: contexts.Corrupted(size=7),
    "external": lambda t, x: contexts.External(x, size=7),
    "box": lambda t, x: contexts.Box(size=7, with_batch=True),
}
sampling_allowed = pytest.mark.filterwarnings("ignore:HeavyTailed's distribution has no analytic KL")


def test_every_exported_prior_is_under_contract():
    trajectory = walk(small_bnn(), *blobs(12))
    assert {type(build(trajectory)).__name__ for build in PRIORS.values()} >= set(priors.__all__) - {"Prior"}


@sampling_allowed
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", PRIORS)
def test_prior(name, dtype):
    (x, y), bnn = blobs(12), small_bnn()
    trajectory = walk(bnn, x, y)
    prior = PRIORS[name](trajectory)
    bnn.set_priors(prior)
    bnn.to(dtype)
    for size in (2, 3, 5):  # fewer points than outputs, as many, and more
        points = Points(bnn.features(x[:size]), x[:size].to(dtype), 3)
        p = prior.distribution(points)
        assert prior.is_joint(p, points) == (name in JOINT)
        assert p.batch_shape + p.event_shape == ((3, size) if name in JOINT else (size, 3))
        f = p.sample()
        assert p.log_prob(f).isfinite().all()
        close(prior.distribution(points).log_prob(f), p.log_prob(f))

    frozen = copy.deepcopy(prior.state_dict())
    for elbo, particles, size in itertools.product([Trace_ELBO, TraceMeanField_ELBO], [1, 2], [1, 12]):
        objective = elbo(num_particles=particles, vectorize_particles=True, max_plate_nesting=1)
        with torch.device("meta"):
            loss = objective.differentiable_loss(bnn.model, bnn.guide, x[:size], y[:size])
        assert all(gradient.isfinite().all() for gradient in torch.autograd.grad(loss, list(bnn.parameters())))
    train(bnn, x, y, steps=1)
    close(pickle.loads(pickle.dumps(prior)).state_dict(), frozen)

    def loss_under(weight):
        bnn.set_priors(PRIORS[name](trajectory, kl_weight=weight, context=contexts.Batch()))
        torch.manual_seed(0)
        return TraceMeanField_ELBO().loss(bnn.model, bnn.guide, x, y)

    off, once, twice = map(loss_under, (0, 0.5, 1.0))
    assert once > off
    assert twice - off == pytest.approx(2 * (once - off), rel=1e-4)


@pytest.mark.parametrize("name", [*PRIORS, "plain reference"])
def test_a_state_dict_turns_another_prior_into_this_one(name):
    def build(seed, **options):
        torch.manual_seed(seed)
        trajectory = walk(small_bnn(), *blobs(12))
        if name == "plain reference":
            return priors.LinearizedPrior(nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 3)), **options)
        return PRIORS[name](trajectory, **options)

    points = Points(torch.randn(5, small_bnn().num_features), torch.randn(5, 4), 3)
    source = build(0, kl_weight=np.float32(0.5), context=contexts.Box(size=3))
    source.subsets = (2, 4)
    p = source.distribution(points)
    f = p.sample()
    for has_run in (False, True):
        target = build(1, kl_weight=0.1, context=contexts.Box(size=9))
        if has_run:
            target.distribution(points)
        target.load_state_dict(source.state_dict())
        assert (target.kl_weight, target.subsets, target.describe()) == (0.5, (2, 4), source.describe())
        close(target.distribution(points).log_prob(f), p.log_prob(f))


def test_a_prior_describes_itself_and_loads_a_state_without_settings():
    prior = priors.IsotropicPrior(contexts.Noise(0.2), 0.1, std=3.0, subsets=(2, 4))
    prior.load_state_dict({})
    assert json.loads(json.dumps(prior.describe())) == {
        "type": "IsotropicPrior",
        "context": {"type": "Noise", "radius": 0.2},
        "kl_weight": 0.1,
        "relative": False,
        "subsets": [2, 4],
        "std": 3.0,
    }


class Unexpandable(dist.TorchDistribution):
    """It has a KL, which Pyro cannot find once a plate has wrapped it."""

    arg_constraints, support = {}, dist.constraints.real_vector

    def log_prob(self, value):
        return -value.square().sum(-1)


@register_kl(dist.Independent, Unexpandable)
def _kl_unexpandable(q, p):
    return (q.mean.square() + q.variance).sum(-1) - q.entropy()


class Wrapped(priors.Prior):
    def distribution(self, points):
        return Unexpandable((len(points),), (points.num_outputs,))


@pytest.mark.parametrize("options", [{}, {"relative": True, "subsets": (2, 4)}])
@pytest.mark.parametrize("kind", [HeavyTailed, Wrapped])
def test_a_sampled_kl_warns_once(kind, options):
    bnn = small_bnn()
    bnn.set_priors(kind(**options))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert math.isfinite(train(bnn, *blobs(), steps=3)[-1])
    assert ["no analytic KL" in str(warning.message) for warning in caught] == [True]


class Flatten(nn.Module):
    def forward(self, x):
        return torch.cat([tensor.reshape(len(tensor), -1) for tensor in inputs.tensors(x)], 1)[:, :4] * 1.0


INPUTS = {
    "table": lambda: torch.randn(6, 4),
    "float64": lambda: torch.randn(6, 4).double(),
    "images": lambda: torch.randn(6, 2, 5, 7),
    "series": lambda: torch.randn(6, 2, 5),
    "mapping": lambda: {"values": torch.randn(6, 4), "mask": torch.ones(6, 4).long()},
    "tokens": lambda: {"input_ids": torch.randint(50, (6, 5)), "attention_mask": torch.ones(6, 5).long()},
}


@pytest.mark.parametrize("size", [1, 6])
@pytest.mark.parametrize("form", INPUTS)
@pytest.mark.parametrize("name", CONTEXTS)
def test_context(name, form, size):
    everything, bnn = INPUTS[form](), BNN(Flatten(), 4, likelihoods.Categorical(3), 6)
    bnn.to(torch.float64 if form == "float64" else torch.float32)
    prior = priors.IsotropicPrior(CONTEXTS[name](walk(bnn, everything, torch.arange(6) % 3), everything))
    bnn.set_priors(prior)
    x = inputs.take(everything, slice(size))
    before = copy.deepcopy(x)

    def draw(seed):
        torch.manual_seed(seed)
        with torch.device("meta"):
            return bnn.context_points(x, {0: prior})[1][0]

    if (name, form) == ("box", "tokens"):
        with pytest.raises(TypeError, match="for tokens use"):
            draw(0)
        return
    points = draw(0)
    assert points.features.shape == ({"corrupted": 7, "external": 7, "box": size + 7}.get(name, size), 4)
    assert (points.features.dtype, points.num_outputs) == (bnn.posterior.loc.dtype, 3)
    assert points.features.isfinite().all()
    assert (points.inputs is not None) == prior.context.has_inputs
    if points.inputs is not None:
        close(points.features, bnn.features(points.inputs))
        close(inputs.take(points.inputs, slice(0)), inputs.take(x, slice(0)))  # the same keys, shapes and dtypes
    close(x, before)
    assert torch.equal(draw(0).features, points.features)
    if size > 1 and name != "batch":
        assert not torch.equal(draw(1).features, points.features)


def test_a_box_is_filled():
    x = torch.tensor([[0.0, 10.0], [2.0, 14.0]])
    for box, low, high in [
        (contexts.Box(size=2000), [-1.0, 8.0], [3.0, 16.0]),
        (contexts.Box(-1, [1, 3], size=2000), [-1.0, -1.0], [1.0, 3.0]),
    ]:
        close(tuple(box.new_inputs(x).aminmax(dim=0)), (torch.tensor(low), torch.tensor(high)), rtol=0, atol=0.03)


@pytest.mark.parametrize("wrap", [lambda d: d.tensors[0].numpy(), lambda d: d, lambda d: Subset(d, [0, 1]), DataLoader])
def test_external_mixes_outside_examples_in(wrap):
    outside = wrap(TensorDataset(torch.tensor([[8.0], [16.0]]), torch.arange(2)))
    context, x = contexts.External(outside, 0.25), torch.full((3, 1), 4.0)
    with torch.device("meta"):
        mixed = context.new_inputs(x)
    assert mixed.unique().tolist() == [5, 7]


@pytest.mark.parametrize("shape", [(32,), (32, 1), (32, 3)])
def test_corrupted_rows_are_not_training_rows(shape):
    x = torch.randn(shape)
    new = contexts.Corrupted().new_inputs(x)
    assert (new.reshape(32, 1, -1) == x.reshape(32, -1)).all(-1).sum() <= 1


@pytest.mark.parametrize("kind", GUIDES)
def test_guide(kind):
    """Its distributions of Ψ, of f at each point and of f across points must describe the same thing."""
    posterior, h = kind(3, 4).double(), torch.randn(6, 4).double()
    for name, weight in posterior.named_parameters():
        weight.data = 0.5 * torch.randn_like(weight) - float(name == "raw_scale")
    with torch.device("meta"):
        head = posterior()
        q, pointwise, joint = head.weights(), head.at(h), head.jointly_at(h, 1e-9)
        draws = [q.rsample((20_000,)), head.draws(20_000, torch.Generator().manual_seed(0)).loc]
    assert (q.batch_shape, q.event_shape, q.expand((2,)).sample().shape) == ((), (3, 5), (2, 3, 5))
    assert (pointwise.batch_shape, joint.batch_shape) == ((6,), (3,))
    close((q.mean, pointwise.mean, joint.mean.T), (posterior.loc, *[with_bias(h) @ posterior.loc.T] * 2))
    close(pointwise.variance, joint.variance.T)
    close(head.first(2).variance(h), pointwise.variance[:, :2])
    close(head.widened(2).variance(h), 4 * pointwise.variance)
    covariance = torch.zeros(3, 6, 6).double() if kind is guides.Point else joint.covariance_matrix
    for psi in draws:
        f = (psi @ with_bias(h).T).flatten(1)
        close(f.mean(0), joint.mean.flatten(), rtol=0, atol=0.04)
        close(f.T.cov(), torch.block_diag(*covariance), rtol=0.03, atol=0.08)
    p = priors.WeightPrior().weights(posterior.loc)
    close((q.log_prob(draws[0]) - p.log_prob(draws[0])).mean(), kl_divergence(q, p), rtol=0.01, atol=0)
    assert all(g.any() for g in torch.autograd.grad(draws[0].square().sum(), list(posterior.parameters())))


def test_correlated_memory_does_not_grow_as_outputs_times_features_squared():
    posterior, sizes = guides.Correlated(50, 63), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()) or t, lambda t: t):
        head = posterior()
        head.at(torch.randn(8, 63))
        head.weights().log_prob(head.weights().rsample())
        kl_divergence(head.weights(), priors.WeightPrior().weights(head.loc))
    assert max(sizes) <= 64**2


TASKS = [
    (lambda: likelihoods.Categorical(3), lambda x, y: x[:, :3].argmax(1)),
    (likelihoods.Bernoulli, lambda x, y: y > 0),
    (lambda: likelihoods.Bernoulli(2), lambda x, y: (x[:, :2] > 0).float()),
    (likelihoods.Gaussian, lambda x, y: y),
    (lambda: likelihoods.Gaussian(2, "input"), lambda x, y: x[:, :2]),
    (likelihoods.StudentT, lambda x, y: y[:, None]),
    (likelihoods.Poisson, lambda x, y: y.exp().long()),
]


@sampling_allowed
@pytest.mark.parametrize("task", range(len(TASKS)))
@pytest.mark.parametrize("name", PRIORS)
def test_every_pair_of_parts_trains_or_is_refused(name, task):
    """Every prior, context and likelihood meet, and the guides take turns."""
    x, y = curve(12)
    likelihood, y = TASKS[task][0], TASKS[task][1](x, y)
    for turn, (context, make) in enumerate(CONTEXTS.items()):
        bnn = small_bnn(likelihood(), posterior=GUIDES[(task + turn) % 3], batch_norm=True)
        trajectory = walk(bnn, x, y)
        if name in JOINT - {"weight"} and context in ("adversarial", "noise"):
            with pytest.raises(ValueError, match=r"needs inputs, and \w+ gives only features"):
                PRIORS[name](trajectory, context=make(trajectory, x))
            continue
        bnn.set_priors(PRIORS[name](trajectory, context=make(trajectory, x)))
        before = copy.deepcopy(bnn.posterior.state_dict())
        assert math.isfinite(train(bnn, x, y, steps=1)[0])
        for key, after in bnn.posterior.state_dict().items():
            assert after.isfinite().all()
            assert not torch.equal(after, before[key])


def returning(make):
    return type("Mine", (priors.Prior,), {"distribution": lambda self, points: make(zeros(points))})()


def other(**options):
    return walk(small_bnn(**options), *blobs(12))


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda t: priors.IsotropicPrior(contexts.Batch), TypeError, "an instance"),
        (lambda t: priors.IsotropicPrior(kl_weight=-1), ValueError, "kl_weight must"),
        (lambda t: priors.IsotropicPrior(kl_weight=None), ValueError, "kl_weight must"),
        (lambda t: priors.IsotropicPrior(kl_weight=math.nan), ValueError, "kl_weight must"),
        (lambda t: priors.IsotropicPrior(kl_weight="ELBO"), ValueError, "kl_weight must"),
        (lambda t: priors.IsotropicPrior(kl_weight="elbo", relative=True), ValueError, "must be a number"),
        (lambda t: priors.IsotropicPrior(subsets=4), ValueError, "subsets must"),
        (lambda t: priors.IsotropicPrior(subsets=(0, 4)), ValueError, "subsets must"),
        (lambda t: priors.IsotropicPrior(std=0), ValueError, "std must"),
        (lambda t: priors.IsotropicPrior(contexts.Adversarial()), ValueError, "needs class means"),
        (lambda t: priors.IsotropicPrior(contexts.Adversarial(0.1, other(features=5))), ValueError, "has 5 features"),
        (lambda t: priors.TrajectoryPrior(other(features=5)), ValueError, "trajectory of this network"),
        (lambda t: priors.TrajectoryPrior(t.bnn), TypeError, "Expected a Trajectory"),
        (lambda t: priors.TrajectoryPrior(t, top_k=0), ValueError, "top_k must"),
        (lambda t: priors.TrajectoryPrior(t, mean="paper"), ValueError, "mean must"),
        (lambda t: priors.TrajectoryPrior(t, temperature=math.inf), ValueError, "temperature must"),
        (lambda t: priors.LinearizedPrior("resnet18"), TypeError, "reference must"),
        (lambda t: priors.LinearizedPrior(small_bnn(likelihoods.Categorical(5))), ValueError, "has 5 outputs"),
        (lambda t: priors.EmpiricalBayesPrior(t.bnn, weight_precision=-1), ValueError, "weight_precision must"),
        (lambda t: priors.GPPrior(gp.kernels.RBF), TypeError, "kernel must"),
        (lambda t: priors.GPPrior.fit(torch.zeros(4, 2), torch.zeros(3)), ValueError, "of one length"),
        (lambda t: contexts.Adversarial((0.2, 0.1)), ValueError, "radius must"),
        (lambda t: contexts.Adversarial(t), ValueError, "radius must"),
        (lambda t: contexts.Noise(-1), ValueError, "radius must"),
        (lambda t: contexts.Box(0), ValueError, "both corners"),
        (lambda t: contexts.Box(0, math.inf), ValueError, "finite corners"),
        (lambda t: contexts.Box(margin=-1), ValueError, "margin must"),
        (lambda t: contexts.Corrupted(size=0), ValueError, "size must"),
        (lambda t: contexts.Corrupted(torch.neg), TypeError, "list of functions"),
        (lambda t: contexts.External(torch.zeros(3, 4), 0), ValueError, "mixing must"),
    ],
)
def test_bad_arguments_are_refused_before_training(make, error, message):
    trajectory = other()
    with pytest.raises(error, match=message):
        trajectory.bnn.set_priors(make(trajectory))


@pytest.mark.parametrize(
    ("prior", "error", "message"),
    [
        (returning(lambda f: dist.Normal(f, 1)), ValueError, r"needs batch \(12,\) and event \(3,\)"),
        (returning(lambda f: torch.distributions.Normal(f, 1)), TypeError, "one of pyro.distributions"),
        (Joint(subsets=(2, 4)), ValueError, "cannot use subsets"),
        (priors.LinearizedPrior(nn.Linear(4, 1000)), ValueError, "has 1000 outputs"),
        (Pointwise(contexts.Box(torch.zeros(32, 1), 1)), ValueError, r"shape of one input, \(4,\)"),
        (Pointwise(contexts.External(torch.zeros(3, 5))), ValueError, "prepare both alike"),
    ],
)
def test_what_only_a_batch_can_show_is_refused_at_the_first_step(prior, error, message):
    bnn = small_bnn()
    bnn.set_priors(prior)
    with pytest.raises(error, match=message):
        train(bnn, *blobs(12), steps=1)
