"""The network as one part of a user's own Pyro model."""

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.contrib import gp
from pyro.infer import MCMC, NUTS, SVI, Predictive, Trace_ELBO, TraceMeanField_ELBO
from pyro.infer.autoguide import AutoDelta, AutoMultivariateNormal, AutoNormal

import pyro_rfvi as rfvi
from pyro_rfvi import contexts, likelihoods, priors
from tests.toys import blobs, curve, small_bnn, train

EFFECTS = torch.tensor([-1.5, -0.5, 0.5, 1.5])
ELBOS = [Trace_ELBO, TraceMeanField_ELBO]


def mixed_model(prior, name="effects"):
    bnn = small_bnn(likelihoods.Gaussian(noise=0.2))
    bnn.set_priors(prior)

    def model(x, group, y=None):
        f = bnn.latent(x).f[..., 0]
        with pyro.plate("groups", 4):
            effects = pyro.sample(name, dist.Normal(0.0, 2.0))
        with pyro.plate("data", len(x)), poutine.scale(scale=bnn.num_data / len(x)):
            return pyro.sample("y", dist.Normal(f + effects[..., group], 0.2), obs=y)

    (x, y), group = curve(), torch.arange(96) % 4
    return bnn, model, (x, group, y + EFFECTS[group])


@pytest.mark.parametrize(("elbo", "particles"), [(Trace_ELBO, 1), (TraceMeanField_ELBO, 3)])
def test_random_effects_are_recovered_and_predict(elbo, particles):
    bnn, model, (x, group, y) = mixed_model(priors.IsotropicPrior(contexts.Box(), 1e-3))
    guide = bnn.joined_guide(model, AutoNormal)
    optimiser = pyro.optim.ClippedAdam({"lr": 0.1, "lrd": 0.985})
    svi = SVI(model, guide, optimiser, elbo(num_particles=particles, vectorize_particles=True))
    for _ in range(150):
        svi.step(x, group, y)
    effects = guide.auto.median()["effects"]
    torch.testing.assert_close(effects - effects.mean(), EFFECTS, rtol=0, atol=0.15)  # the bias shares their mean

    for parallel in (False, True):
        draws = Predictive(model, guide=guide, num_samples=30, parallel=parallel)(x, group)
        assert draws["effects"].reshape(30, 4).std(0).min() > 0
        assert (draws["y"].reshape(30, 96).mean(0) - y).square().mean().sqrt() < 0.25


@pytest.mark.parametrize("elbo", ELBOS)
@pytest.mark.parametrize("autoguide", [AutoNormal, AutoDelta, AutoMultivariateNormal])
@pytest.mark.parametrize(
    "make",
    [
        priors.WeightPrior,
        lambda: priors.GPPrior(gp.kernels.RBF(4)),
        lambda: priors.EmpiricalBayesPrior(small_bnn(), weight_precision=1.0),
    ],
)
def test_both_halves_train_in_one_backbone_pass(make, autoguide, elbo):
    bnn, model, data = mixed_model(make())
    guide, calls = bnn.joined_guide(model, autoguide), []
    svi = SVI(model, guide, pyro.optim.Adam({"lr": 0.01}), elbo())
    svi.step(*data)
    assert [name for name, _ in guide.auto.prototype_trace.iter_stochastic_nodes()] == ["effects"]
    before = [weight.clone() for weight in guide.parameters()]
    bnn.backbone.register_forward_hook(lambda *_: calls.append(1))
    svi.step(*data)
    assert len(calls) == 1
    assert not any(map(torch.equal, before, guide.parameters()))


@pytest.mark.parametrize("name", ["weights_of_groups", "context_effects"])
def test_a_latent_named_like_ours_is_still_fitted(name):
    bnn, model, data = mixed_model(priors.IsotropicPrior(), name)
    assert list(bnn.joined_guide(model, AutoNormal)(*data)) == [name]


def test_lambda_weighs_as_in_the_bnns_own_model():
    bnn, _, (x, _, y) = mixed_model(priors.IsotropicPrior(contexts.Noise(), 0.3))

    def model(x, y):
        f, h = bnn.latent(x)
        torch.testing.assert_close(h, bnn.backbone(x))
        with pyro.plate("data", 10), poutine.scale(scale=9.6):
            pyro.sample("y", dist.Normal(f[..., 0], 0.2), obs=y)

    losses = []
    for program in (model, bnn.model):
        torch.manual_seed(0)
        losses.append(TraceMeanField_ELBO().loss(program, bnn.guide, x[:10], y[:10]))
    assert losses[0] == pytest.approx(losses[1])


def test_a_relative_weight_is_refused():
    bnn, model, data = mixed_model(priors.IsotropicPrior(relative=True))
    with pytest.raises(ValueError, match="use a number"):
        bnn.joined_guide(model, AutoNormal)(*data)


def by_hand(x, y):
    pyro.sample("h", dist.Normal(torch.zeros(len(x), 8), 1).to_event(2))
    pyro.sample("f", dist.Normal(torch.zeros(len(x), 3), 1).to_event(2))


@pytest.mark.parametrize("elbo", ELBOS)
@pytest.mark.parametrize("make", [AutoNormal, AutoDelta, AutoMultivariateNormal, lambda model: by_hand])
def test_the_model_refuses_other_guides(make, elbo):
    bnn = small_bnn()
    with pytest.raises(RuntimeError, match="weight_space_model"):
        SVI(bnn.model, make(bnn.model), pyro.optim.Adam({}), elbo()).step(*blobs())


def test_the_model_refuses_nuts():
    with pytest.raises(RuntimeError, match="weight_space_model"):
        MCMC(NUTS(small_bnn().model), 1, disable_progbar=True).run(*blobs())


def trained_in_own_model():
    bnn, model, (x, group, y) = mixed_model(priors.IsotropicPrior())
    SVI(model, bnn.joined_guide(model, AutoNormal), pyro.optim.Adam({}), Trace_ELBO()).step(x, group, y)
    return bnn, x, y


@pytest.mark.parametrize(
    "ask",
    [
        lambda bnn, x, y: bnn.predict(x),
        lambda bnn, x, y: bnn.predict(x, samples=3),
        lambda bnn, x, y: bnn.calibrate((x, y)),
        lambda bnn, x, y: rfvi.Ensemble([bnn]).predict(x),
        lambda bnn, x, y: rfvi.to_arviz(bnn, x, y),
        lambda bnn, x, y: bnn.weight_space_model,
        lambda bnn, x, y: bnn.predictor(),
        lambda bnn, x, y: rfvi.Ensemble([bnn]).predictor(),
        lambda bnn, x, y: Predictive(bnn.model, guide=bnn.guide, num_samples=2)(x),
    ],
)
def test_a_likelihood_that_took_no_part_in_training_does_not_answer(ask):
    with pytest.raises(RuntimeError, match=r"Predictive\(model, guide=guide\)"):
        ask(*trained_in_own_model())


def test_the_refusal_is_saved_with_the_weights(tmp_path):
    (bnn, x, _), fresh = trained_in_own_model(), small_bnn(likelihoods.Gaussian(noise=0.2))
    fresh.load_state_dict(bnn.state_dict())
    rfvi.save(bnn, tmp_path / "model.safetensors")
    for copy in (fresh, rfvi.load(tmp_path / "model.safetensors")):
        with pytest.raises(RuntimeError, match="trained through `latent`"):
            copy.predict(x)


def test_f_can_still_be_read_and_the_likelihood_trained_or_trusted():
    bnn, x, y = trained_in_own_model()
    torch.testing.assert_close(rfvi.function_draws(bnn, x).mean(0), bnn(x), atol=0.05, rtol=0)
    torch.testing.assert_close(bnn.trust_likelihood().predict(x).mean, bnn(x)[:, 0])
    bnn, x, y = trained_in_own_model()
    train(bnn, x, y, steps=1)
    torch.testing.assert_close(bnn.predict(x).mean, bnn(x)[:, 0])


def test_only_training_in_an_own_model_counts_and_the_features_alone_are_enough():
    bnn, model, (x, group, y) = mixed_model(priors.IsotropicPrior())
    expected = bnn.calibrate((x, y)).predict(x).std
    SVI(model, bnn.joined_guide(model, AutoNormal), pyro.optim.Adam({}), Trace_ELBO()).evaluate_loss(x, group, y)
    assert torch.equal(bnn.predict(x).std, expected)

    def on_features(x, y):
        pyro.sample("y", dist.Normal(bnn.latent(x).h.sum(1), 1.0).to_event(1), obs=y)

    SVI(on_features, bnn.guide, pyro.optim.Adam({}), Trace_ELBO()).step(x, y)
    assert not bnn.calibration.fresh
    with pytest.raises(RuntimeError, match="trained through"):
        bnn.predict(x)
