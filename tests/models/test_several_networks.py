"""Several networks in one Pyro model."""

import copy
import gc
import weakref

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.contrib.autoname import scope
from pyro.infer import SVI, Predictive, Trace_ELBO, TraceMeanField_ELBO
from pyro.infer.autoguide import AutoNormal
from pyro.nn import PyroModule

from pyro_rfvi import BNN, RecordedELBO, contexts, likelihoods, priors
from pyro_rfvi.models import SNGP, AllLayersBNN
from tests.toys import curve, small_bnn


def regressor(name=None, backbone=None):
    bnn = BNN(backbone or small_bnn().backbone, 8, likelihoods.Gaussian(noise=1.0), 96, name=name)
    bnn.set_priors(priors.IsotropicPrior(contexts.Box()), priors.WeightPrior())
    return bnn


def sum_of(a, b, wrap=lambda program, prefix: program):
    def model(x, y=None):
        f = wrap(a.latent, "a")(x).f + wrap(b.latent, "b")(x).f
        with pyro.plate("data", len(x)):
            pyro.sample("y", dist.Normal(f[..., 0], 1.0), obs=y)

    def guide(x, y=None):
        wrap(a.guide, "a")(x)
        wrap(b.guide, "b")(x)

    return model, guide


def in_scope(program, prefix):
    return scope(program, prefix=prefix)


def moved(networks, model, guide, optim=None, elbo=None, steps=1):
    """For each network, the share of its parameters that the steps changed."""
    before = [[weight.clone() for weight in network.parameters()] for network in networks]
    svi = SVI(model, guide, optim or pyro.optim.Adam({"lr": 0.01}), elbo or TraceMeanField_ELBO())
    for _ in range(steps):
        svi.step(*curve())
    pairs = zip(networks, before, strict=True)
    return [1 - sum(map(torch.equal, network.parameters(), old)) / len(old) for network, old in pairs]


@pytest.mark.parametrize("elbo", [Trace_ELBO(), TraceMeanField_ELBO(2, vectorize_particles=True)])
def test_both_train_by_name_or_in_scopes(elbo):
    named, plain = (regressor("a"), regressor("b")), (regressor(), regressor())
    assert moved(named, *sum_of(*named), elbo=elbo) == [1, 1]
    assert moved(plain, *sum_of(*plain, in_scope), elbo=elbo) == [1, 1]
    assert {"a.posterior.loc", "b.posterior.loc", "a/posterior.loc", "b/posterior.loc"} < set(pyro.get_param_store())


def test_a_name_prefixes_every_site_and_changes_no_number():
    bnn = regressor()
    bnn.set_priors(*bnn.priors, priors.EmpiricalBayesPrior(bnn, contexts.Box(), weight_precision=1.0))
    named, results = copy.deepcopy(bnn), []
    named.name = "a"
    for each in (bnn, named):
        torch.manual_seed(0)
        with poutine.trace(param_only=True) as parameters:
            loss = TraceMeanField_ELBO().loss(each.model, each.guide, *curve())
        programs = (each.model, each.weight_space_model)
        sites = [name for program in programs for name in poutine.trace(program).get_trace(*curve()).nodes]
        results.append((loss, [name for name in (*sites, *parameters.trace.nodes) if name[0] != "_"]))
    assert results[1] == (results[0][0], [f"a.{name}" for name in results[0][1]])
    assert list(named.state_dict()) == list(bnn.state_dict())


@pytest.mark.parametrize("kind", [BNN, AllLayersBNN, SNGP])
def test_two_whole_models_side_by_side(kind):
    a, b = (kind(small_bnn().backbone, 8, likelihoods.Gaussian(), 96, name=name) for name in "ab")
    model, guide = lambda *data: (a.model(*data), b.model(*data)), lambda *data: (a.guide(*data), b.guide(*data))
    assert min(moved([a.backbone, b.backbone, a.likelihood, b.likelihood], model, guide)) == 1
    assert Predictive(model, guide=guide, num_samples=2)(curve()[0])["b.y"].shape == (2, 96)


def test_clashes_are_refused():
    (x, y), a, b, parent = curve(), regressor(), regressor(), PyroModule()
    with pytest.raises(ValueError, match='name="a"'):
        moved([a, b], *sum_of(a, b))

    def both_losses(model, guide, *data):
        return sum(Trace_ELBO().differentiable_loss(each.model, each.guide, *data) for each in (a, b))

    with pytest.raises(ValueError, match="declared twice"):
        SVI(a.model, a.guide, pyro.optim.Adam({}), both_losses).step(x, y)
    parent.a, parent.b = a, b
    with pytest.raises(ValueError, match="'h' is declared twice"):
        moved([a, b], *sum_of(a, b))


def test_optimiser_settings_go_by_the_networks_names():
    a, b = regressor("a"), regressor("b")
    optim = pyro.optim.Adam(lambda name: {"lr": 0.1 if name.startswith("a.") else 0.0})
    assert moved([a, b], *sum_of(a, b), optim) == [1, 0]


def test_named_networks_under_a_parent():
    parent = PyroModule()
    parent.first, parent.second = regressor("a"), regressor("b")
    with parent._pyro_context:
        assert moved([parent], *sum_of(parent.first, parent.second)) == [1]


def test_a_parent_that_calls_the_network_trains_it_as_a_plain_layer():
    class Parent(PyroModule):
        def forward(self, x, y):
            pyro.sample("y", dist.Normal(self.net(x)[:, 0], 1.0).to_event(1), obs=y)

    parent = Parent()
    parent.net = regressor()
    assert moved([parent.net.backbone], parent, lambda x, y: None) == [1]


def test_a_shared_backbone_takes_one_step_on_both_gradients_and_is_freed():
    a = regressor("a")
    b, weight = regressor("b", a.backbone), a.backbone[0].weight
    torch.manual_seed(0)
    (gradient,) = torch.autograd.grad(TraceMeanField_ELBO().differentiable_loss(*sum_of(a, b), *curve()), weight)
    expected = weight.detach() - 1e-3 * gradient
    torch.manual_seed(0)
    moved([], *sum_of(a, b), pyro.optim.SGD({"lr": 1e-3}))
    torch.testing.assert_close(weight.detach(), expected)

    del b
    gc.collect()
    assert moved([a], a.model, a.guide, pyro.optim.Adam(lambda name: {"lr": 0.1 * name.startswith("a.")})) == [1]
    reference = weakref.ref(weight)
    del a, weight
    gc.collect()
    assert reference() is None


@pytest.mark.parametrize("parallel", [False, True])
def test_a_joined_guide_covers_several_and_predicts(parallel):
    a, b = regressor("a"), regressor("b")

    def model(x, y=None):
        f = a.latent(x).f + b.latent(x).f
        noise = pyro.sample("f", dist.HalfNormal(1.0))  # a name that is free now
        with pyro.plate("data", len(x)):
            pyro.sample("y", dist.Normal(f[..., 0], noise), obs=y)

    with pytest.raises(RuntimeError, match="other networks"):
        moved([], model, a.joined_guide(model, AutoNormal))
    guide, x = a.joined_guide(model, AutoNormal, b), curve()[0]
    assert moved([a, b], model, guide) == [1, 1]
    draws = Predictive(model, guide=guide, num_samples=200, parallel=parallel)(x)
    assert set(draws) == {"a.psi", "a.f", "b.psi", "b.f", "f", "y"}
    for bnn in (a, b):
        torch.testing.assert_close(draws[f"{bnn.name}.f"].reshape(200, 96, 1).mean(0), bnn(x), atol=0.1, rtol=0)


@pytest.mark.parametrize(("name", "wrap"), [("a", lambda program, prefix: program), (None, in_scope)])
def test_a_recorded_elbo_keeps_the_names(name, wrap):
    bnn, seen = regressor(name), set()
    optim = pyro.optim.Adam(lambda name: seen.add(name[:2]) or {"lr": 0.1})
    model, guide, elbo = wrap(bnn.model, "a"), wrap(bnn.guide, "a"), RecordedELBO(bnn)
    moved([], model, guide, elbo=elbo)
    assert moved([bnn], model, guide, optim, elbo) == [1]
    assert seen == {"a." if name else "a/"}


def test_a_recorded_elbo_refuses_to_leave_a_network_out():
    a, b = regressor("a"), regressor("b")
    with pytest.raises(ValueError, match="one BNN's own parameters"):
        moved([], *sum_of(a, b), elbo=RecordedELBO(a))
