"""Calibration, conformal sets, novelty, and when they go stale."""

import copy
import gc
import pickle

import numpy as np
import pyro
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pyro import poutine
from pyro.infer import SVI, Predictive, TraceMeanField_ELBO
from scipy import optimize, special
from torch import nn

from pyro_rfvi import BNN, likelihoods, load, priors, save
from pyro_rfvi.calibration.scaling import LOG_SCALE_STD
from pyro_rfvi.models import Ensemble
from pyro_rfvi.novelty.density import FeatureDensity, log_nearest
from tests.toys import blobs, curve, small_bnn, train


def linear(likelihood, weight, std=None):
    """A model whose outputs are x @ weight.T; `std` is each weight's under the posterior."""
    bnn = BNN(nn.Identity(), weight.shape[1], likelihood, 100)
    bnn.posterior.loc.data = nn.functional.pad(weight, (0, 1))
    if std:
        bnn.set_priors(priors.WeightPrior())
        bnn.posterior.raw_scale.data.fill_(np.log(np.expm1(std)))
    return bnn


def calibrated(likelihood=None, data=blobs):
    bnn = small_bnn(likelihood)
    bnn.set_priors(priors.WeightPrior())
    train(bnn, *data(), 5)
    return bnn.calibrate(data(seed=1))


@given(st.integers(2, 30), st.integers(1, 40), st.integers(1, 6), st.integers(0, 99))
def test_leave_one_out_distances_match_refitting(size, width, num_groups, seed):
    rng = np.random.default_rng(seed)
    groups = 7 * rng.integers(num_groups, size=size)
    h = rng.normal(size=(size, width)) @ rng.normal(size=(width, width)) + groups[:, None]
    h[:, 1::5] = 0

    def residuals(h, groups):
        return h - np.stack([h[groups == group].mean(0) for group in groups])

    ridge = (width / 10 + 1) * ((residuals(h, groups) ** 2).mean() + 1e-3 * h.var(0).mean())

    def log_distance(point, h, groups):
        r = residuals(h, groups)
        gaps = point - (h - r)
        return np.log1p(size * (gaps * np.linalg.solve(r.T @ r + ridge * np.eye(width), gaps.T).T).sum(1).min())

    density, found = FeatureDensity.fit(torch.tensor(h), torch.tensor(groups), size - 1)
    refitted = [log_distance(h[i], np.delete(h, i, 0), np.delete(groups, i)) for i in range(size - 1)]
    np.testing.assert_allclose(log_nearest(found), refitted, rtol=1e-5, atol=1e-7)
    new = rng.normal(size=(1, width))
    assert density.log_distance(torch.tensor(new)).item() == pytest.approx(log_distance(new, h, groups), rel=1e-5)


@pytest.mark.parametrize("kind", ["classes", "labels", "values"])
@pytest.mark.parametrize(("width", "familiar"), [(4, 0), (100, 0), (100, 60)])
def test_sets_and_novelty_hit_their_rates_on_fresh_data(kind, width, familiar):
    """With 39 held-out examples, the expected rates are exactly 0.8 and 0.2."""
    likelihood = {"classes": likelihoods.Categorical(3), "labels": likelihoods.Bernoulli(3)}.get(kind)
    bnn = linear(likelihood or likelihoods.Gaussian(), torch.eye(3 if likelihood else 1, width))

    def draw(size):
        x = torch.randn(size, width) * torch.logspace(0.3, -1, width)
        return x, bnn.likelihood.distribution(x[:, : bnn.likelihood.num_outputs], 1.5).sample()

    covered, flagged = [], []
    for _ in range(30):
        x, y = draw(300)
        p = bnn.calibrate(draw(39), familiar=draw(familiar) if familiar else None).predict(x)
        flagged.append(p.is_novel(0.2).numpy())
        if likelihood:
            sets = p.sets(0.8)
            covered.append((sets[range(300), y] if kind == "classes" else (sets >= y).all(1)).numpy())
    assert np.mean(flagged) == pytest.approx(0.2, abs=0.04)
    assert not likelihood or np.mean(covered) == pytest.approx(0.8, abs=0.04)
    assert bnn.predict(x + 10).is_novel(0.2).all()


def test_levels_that_the_held_out_data_cannot_resolve():
    p = calibrated().predict(blobs()[0])
    assert p.sets(0.999).all()
    with pytest.raises(ValueError, match=r"at least 999 held-out examples.*calibrated on 96"):
        p.is_novel(0.001)


@pytest.mark.parametrize("temperature", [0.3, 4, 1e4])
def test_recovers_a_planted_temperature(temperature):
    x = 2 * torch.randn(4000, 5)
    y = torch.distributions.Categorical(logits=x).sample()
    bnn = linear(likelihoods.Categorical(5), temperature * torch.eye(5)).calibrate((x, y))

    def loss(log):
        log_probs = special.log_softmax(x.double().numpy() * temperature / np.exp(log), 1)
        return (log / LOG_SCALE_STD) ** 2 / 2 - log_probs[range(len(y)), y].sum()

    best = np.exp(optimize.minimize_scalar(loss, bounds=(-5, 12)).x)
    assert bnn.calibration.scaling.scale.item() == pytest.approx(best, rel=0.01)
    assert best == pytest.approx(temperature, rel=0.06)
    assert bnn.calibration.scaling.spread == 1


@pytest.mark.parametrize(
    ("likelihood", "scale", "spread"),
    [
        (likelihoods.Gaussian(), 0.2, 40),
        (likelihoods.Gaussian(noise=0.01), 3, 1),
        (likelihoods.Gaussian(), 1, 150),
        (likelihoods.StudentT(), 0.2, 40),
        (likelihoods.Poisson(), 1, 40),
    ],
)
def test_recovers_planted_noise_and_spread(likelihood, scale, spread):
    bnn = linear(likelihood, torch.tensor([[0.5, 0.0]]), std=0.005)
    x = torch.randn(20_000 if type(likelihood) is likelihoods.Gaussian else 1500, 2) * torch.tensor([1, 4])
    f = 0.5 * x[:, :1] + 0.005 * spread * (1 + x.square().sum(1, True)).sqrt() * torch.randn(len(x), 1)
    bnn.calibrate((x, likelihood.distribution(f, scale).sample()))
    assert torch.stack(bnn.calibration.factors()).tolist() == pytest.approx([scale, spread], rel=0.15)


def test_little_data_changes_little():
    """The maximum-likelihood temperature of two correct answers is 0."""
    bnn = linear(likelihoods.Categorical(3), 3 * torch.eye(3), std=0.005).calibrate((torch.eye(3)[:2], torch.arange(2)))
    assert torch.stack(bnn.calibration.factors()).tolist() == pytest.approx([1, 1], abs=0.15)
    with pytest.raises(ValueError, match="at least 2 held-out examples, got 1"):
        bnn.calibrate((torch.eye(3)[:1], torch.arange(1)))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("case", ["constant", "correct", "saturated", "one class", "dead features", "huge counts"])
def test_degenerate_cases_stay_finite(case, mode):
    x = torch.randn(200, 3)
    likelihood, gain, x, y = {
        "constant": (likelihoods.Gaussian(), 0, x, torch.zeros(200)),
        "correct": (likelihoods.Categorical(3), 5, x, x.argmax(1)),
        "saturated": (likelihoods.Bernoulli(3), 1e8, x, x.flip(0) > 0),
        "one class": (likelihoods.Categorical(3), 1, x, torch.ones(200)),
        "dead features": (likelihoods.Categorical(3), 1, 0 * x, x.argmax(1)),
        "huge counts": (likelihoods.Poisson(), 100, x, torch.arange(200) * 10**6),
    }[case]
    bnn = linear(likelihood, gain * torch.eye(likelihood.num_outputs, 3), std=0.005)
    with mode():
        bnn.calibrate((x, y))
    p = bnn.predict(x + 1e3 * (torch.arange(200) % 2).unsqueeze(1))
    for values in (*bnn.calibration.buffers(), p.log_prob(y), p.novelty):
        assert values.isfinite().all()
    bnn.load_state_dict(bnn.state_dict())
    bnn.calibration.expire()
    assert bnn.predict(x).held_out is None


def assert_stale(model, x):
    p = model.predict(x)
    for ask in (p.sets, p.is_novel):
        with pytest.raises(RuntimeError, match="call calibrate"):
            ask(0.5)
    assert torch.equal(p.novelty, p.entropy)
    torch.testing.assert_close(p.probs, model.raw_prediction(x).probs)


def test_only_training_makes_it_stale():
    bnn, (x, y) = calibrated(), blobs()
    before = bnn.predict(x).sets(0.8)
    poutine.trace(bnn.guide).get_trace(x, y)
    SVI(bnn.model, bnn.guide, pyro.optim.Adam({}), TraceMeanField_ELBO()).evaluate_loss(x, y)
    Predictive(bnn.model, guide=bnn.guide, num_samples=2)(x)
    assert torch.equal(bnn.predict(x).sets(0.8), before)
    train(bnn, x, y, 1)
    assert_stale(bnn, x)


@pytest.mark.parametrize("is_real", [False, True])
def test_earlier_predictions_never_change(is_real):
    kind, data = (likelihoods.Gaussian, curve) if is_real else (lambda: None, blobs)
    bnn, (x, y) = calibrated(kind(), data), data()

    def read(p):
        return p.log_prob(y), p.epistemic, p.novelty, p.is_novel(0.3), p.std if is_real else p.sets(0.7)

    unread, expected = bnn.predict(x), read(bnn.predict(x))
    bnn.load_state_dict(calibrated(kind(), data).state_dict())
    train(bnn, x, y, 2)
    bnn.calibrate(data(seed=2))
    torch.testing.assert_close(read(unread), expected, atol=0, rtol=0)


@pytest.mark.parametrize("clone", [lambda model: model, copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_an_ensemble_goes_stale_with_any_member(clone):
    x, y = blobs()
    ensemble = Ensemble([calibrated(), calibrated()])
    assert_stale(ensemble, x)  # its members' calibrations are not its own
    torch.testing.assert_close(ensemble.predict(x).probs, sum(m.predict(x).probs for m in ensemble.members) / 2)
    ensemble = clone(ensemble.calibrate((x, y)))
    for change in (lambda member: member.calibrate((x, y)), lambda member: train(member, x, y, 1)):
        restored = Ensemble([small_bnn(), small_bnn()])
        restored.load_state_dict(ensemble.state_dict())
        assert torch.equal(restored.predict(x).sets(0.8), ensemble.predict(x).sets(0.8))
        change(ensemble.members[1])
        assert_stale(ensemble, x)
        ensemble.calibrate((x, y))


def test_an_ensemble_refuses_members_that_differ():
    named = small_bnn()
    named.class_names = ["a", "b", "c"]
    for members in (
        [],
        [small_bnn(), small_bnn(likelihoods.Categorical(4))],
        [small_bnn(likelihoods.StudentT(df=3)), small_bnn(likelihoods.StudentT(df=9))],
        [small_bnn(), named],
    ):
        with pytest.raises(ValueError, match="An ensemble needs members with"):
            Ensemble(members)


def test_an_ensembles_draws_take_its_spread():
    members = [linear(likelihoods.Gaussian(), torch.ones(1, 2), std=0.01) for _ in range(2)]
    ensemble, x = Ensemble(members).calibrate(curve(width=2)), 5 * torch.randn(8, 2)
    ensemble.calibration.scaling.spread.fill_(100)
    torch.testing.assert_close(ensemble.predict(x, samples=4000).std, ensemble.predict(x).std, rtol=0.05, atol=0)


@pytest.mark.parametrize("likelihood", [likelihoods.Categorical(3), likelihoods.Bernoulli(3), likelihoods.Bernoulli()])
def test_a_set_always_holds_the_most_probable_answer(likelihood):
    bnn, x = linear(likelihood, 4 * torch.eye(likelihood.num_outputs, 3)), torch.randn(2000, 3)
    y = likelihood.distribution(4 * x[:, : likelihood.num_outputs]).sample().long()
    p, y = bnn.calibrate((x[:1000], y[:1000])).predict(x[1000:]), y[1000:]
    answer, truth = p.label, y
    if isinstance(likelihood, likelihoods.Categorical):
        answer, truth = (nn.functional.one_hot(labels, 3) for labels in (p.label, y))
    for level in (0.1, 0.6, 0.9, 0.98):
        assert (p.sets(level) >= answer).all()
        assert (p.sets(level) >= truth).reshape(1000, -1).all(1).float().mean() > level - 0.025
    assert torch.equal(p.sets(0.1), answer.bool())


def test_discarded_ensembles_leave_no_trace_in_a_member():
    member = calibrated()
    size = len(pickle.dumps(member))
    ensembles = [Ensemble([member]).calibrate(blobs()) for _ in range(3)]
    assert len(pickle.dumps(member)) == size
    copy.deepcopy(member).calibration.expire()
    assert ensembles[0].calibration.fresh
    del ensembles
    gc.collect()
    assert not member.calibration.dependents


def test_a_loaded_ensemble_goes_stale_with_a_member_of_its_member(tmp_path):
    save(Ensemble([Ensemble([calibrated()]), calibrated()]).calibrate(blobs()), tmp_path / "model")
    for ensemble in (load(tmp_path / "model"), copy.deepcopy(load(tmp_path / "model"))):
        assert ensemble.calibration.fresh
        train(ensemble.members[0].members[0], *blobs(), 1)
        assert_stale(ensemble, blobs()[0])


def test_an_ensemble_has_input_checks_of_its_own():
    members, x = [small_bnn(), small_bnn()], blobs()[0]
    expected = Ensemble(members).predict(x).probs
    ensemble = Ensemble(member.expect_inputs(input_shape=(5,)) for member in members)
    for predict in (ensemble.predict, ensemble.predictor()):
        with pytest.raises(ValueError, match="trained on inputs of shape"):
            predict(x)
    assert torch.equal(ensemble.expect_inputs(input_shape=None).predict(x).probs, expected)
    torch.testing.assert_close(ensemble.predictor()(x)[0], expected)
    assert [member.input_spec.shape for member in members] == [[5]] * 2


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("members", [1, 2])
def test_half_precision_leaves_the_calibration_alone(members, dtype):
    models = [calibrated() for _ in range(members)]
    model = Ensemble(models) if members > 1 else models[0]
    model.calibration.with_discriminant = True
    x = torch.cat([blobs(300, seed=2)[0], 8 * torch.randn(100, 4)])
    before, tables = model.calibrate(blobs(300, seed=1)).predict(x), copy.deepcopy(model.calibration.state_dict())
    p = model.to(dtype).predict(x)
    torch.testing.assert_close(model.calibration.state_dict(), tables, atol=0, rtol=0)
    torch.testing.assert_close(p.probs, before.probs, atol=0.03, rtol=0)
    assert (p.novelty - before.novelty).abs().median() < 0.1
    assert (p.is_novel() == before.is_novel()).float().mean() > 0.98
    assert model.calibrate(blobs(300, seed=1)).predict(x).novelty.isfinite().all()
