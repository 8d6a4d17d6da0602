"""The contract that every likelihood keeps."""

import copy
from functools import partial

import numpy as np
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import Predictive
from scipy import special, stats

import pyro_rfvi as rfvi
from pyro_rfvi import likelihoods, networks, priors
from pyro_rfvi.likelihoods import Bernoulli, Categorical, Gaussian, Likelihood, Poisson, StudentT
from pyro_rfvi.likelihoods.categorical import RareClassWarning, warn_of_rare_classes
from pyro_rfvi.predictions import RealPrediction
from tests.toys import curve, small_bnn, train

KINDS = {
    "categorical": partial(Categorical, 3),
    "weighted": partial(Categorical, 3, [1, 2, 1]),
    "bernoulli": Bernoulli,
    "bernoulli-2": partial(Bernoulli, 2),
    "gaussian": Gaussian,
    "gaussian-fixed-2": partial(Gaussian, 2, 0.5),
    "gaussian-input": partial(Gaussian, 1, "input"),
    "gaussian-input-2": partial(Gaussian, 2, "input"),
    "student": partial(StudentT, df=8),
    "student-input-2": partial(StudentT, 2, "input", df=8),
    "poisson": Poisson,
    "poisson-2": partial(Poisson, 2),
}
EXPORTED = [getattr(likelihoods, name) for name in likelihoods.__all__ if name != "Likelihood"]
KINDS |= {
    f"{kind.__name__}-2": partial(kind, 2) for kind in EXPORTED if kind not in {type(k()) for k in KINDS.values()}
}
every = pytest.mark.parametrize("kind", KINDS)
every_single = pytest.mark.parametrize("kind", [kind for kind in KINDS if not kind.endswith("-2")])


class Laplace(Likelihood):
    """What a contributor would add in one file: y ~ Laplace(f, noise), predicted as a normal of that variance."""

    def __init__(self, num_outputs=1, noise=1.0):
        super().__init__(num_outputs, num_outputs, num_outputs)
        self.noise = noise

    def distribution(self, f, scale=1.0):
        return self._per_example(dist.Laplace(self._like_targets(f), self.noise * scale))

    def prediction(self, loc, variance, features):
        noise = torch.full_like(loc, 2 * self.noise**2)
        return RealPrediction(loc=loc, variance=variance, noise=noise, features=features, flat=self.flat)

    def ideal_outputs(self, y):
        return y.reshape(len(y), -1)

    def initial_bias(self, y):
        return self.ideal_outputs(y).median(0).values

    def config(self):
        return {"noise": self.noise}


def is_real(likelihood):
    return not likelihood.distribution(torch.zeros(1, likelihood.num_outputs)).support.is_discrete


def problem(likelihood, size=96, seed=0):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(size, 4, generator=generator)
    noisy = x + 0.5 * torch.randn(size, 4, generator=generator)
    if likelihood.is_multiclass:
        return x, noisy[:, :3].argmax(1)
    y = noisy[:, : likelihood.width].squeeze(1)
    if not (likelihood.is_discrete or is_real(likelihood)):
        return x, torch.poisson((1 + y / 2).exp(), generator).long()
    return x, (y > 0).long() if likelihood.is_discrete else y


def fitted(kind, convert=lambda y: y, dtype=torch.float32, standardize=False, steps=8):
    """A calibrated model with a wide posterior, its held-out data, and its losses."""
    torch.manual_seed(0)
    bnn = small_bnn(KINDS[kind]()).to(dtype)
    (x, y), (x_held, y_held) = problem(bnn.likelihood), problem(bnn.likelihood, 40, seed=1)
    y, y_held = convert(y), convert(y_held)
    if standardize:
        bnn.likelihood.standardize(y)
    losses = train(bnn, x, y, steps, lr=0.05)
    bnn.set_priors(priors.WeightPrior())
    train(bnn, x, y, 1)
    bnn.posterior.raw_scale.data.fill_(-1.8)
    return bnn.calibrate((x_held, y_held)), x_held, y_held, losses


def fields(p, y):
    found = {name: getattr(p, name) for name in ("epistemic", "aleatoric", "novelty")}
    found |= {"log_prob": p.log_prob(y), "is_novel": p.is_novel(0.1)}
    if hasattr(p, "probs"):
        return found | {"probs": p.probs, "label": p.label, "entropy": p.entropy, "sets": p.sets(0.8)}
    low, high = p.interval(0.8)
    return found | {"mean": p.mean, "std": p.std, "low": low, "high": high, "crps": p.crps(y)}


@every
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_trains_and_predicts_every_field_in_the_users_shape(kind, dtype):
    bnn, x, y, losses = fitted(kind, dtype=dtype)
    assert losses[-1] < losses[0]
    with torch.device("meta"):
        bnn.calibrate((x, y))
        x, y = x[:5], y[:5]
        found, single = fields(bnn.predict(x), y), fields(bnn.predict(x[:1]), y[:1])
        assert np.isfinite(train(bnn, x[:1], y[:1], 1)).all()
    per_example = {"novelty", "log_prob", "is_novel", "entropy"}
    per_example |= {"epistemic", "aleatoric"} if bnn.likelihood.is_discrete else set()
    for name, values in found.items():
        per_class = bnn.likelihood.is_multiclass and name in ("probs", "sets")
        assert values.shape == ((5,) if name in per_example else (5, 3) if per_class else y.shape), name
        assert values.dtype == {"sets": torch.bool, "is_novel": torch.bool, "label": torch.int64}.get(name, dtype)
        assert values.isfinite().all()
        assert not values.requires_grad
        torch.testing.assert_close(single[name], values[:1], atol=1e-4, rtol=1e-4)


@every_single
def test_flat_and_column_targets_give_the_same_result(kind):
    flat, x, y, flat_losses = fitted(kind)
    column, _, _, column_losses = fitted(kind, lambda y: y.unsqueeze(1).numpy())
    assert column_losses == pytest.approx(flat_losses)
    expected, found = fields(flat.predict(x[:5]), y[:5, None]), fields(column.predict(x[:5]), y[:5])
    for name in expected:
        torch.testing.assert_close(found[name].reshape(expected[name].shape), expected[name])
    if not flat.likelihood.is_multiclass:
        assert found["probs" if "probs" in found else "mean"].shape == (5, 1)


@every
def test_bad_targets_get_clear_errors(kind):
    bnn, x, y, _ = fitted(kind, steps=0)
    fractions = () if is_real(bnn.likelihood) else (-1, 0.5)
    bad = [(y[:-1], "shape"), (y.reshape(len(y), -1).repeat(1, 3), "Expected targets of shape")]
    for value in (torch.nan, torch.inf, *fractions, *((3,) if bnn.likelihood.is_discrete else ())):
        bad.append((y.float().index_fill(0, torch.tensor(1), value), "NaN or infinite|must be whole numbers"))
    for targets, message in bad:
        for use in (partial(train, bnn, x), lambda y: bnn.calibrate((x, y)), bnn.predict(x).log_prob):
            with pytest.raises(ValueError, match=message):
                use(targets)


def assert_round_trip(kind, bnn, x, y):
    fresh = small_bnn(KINDS[kind]())
    fresh.load_state_dict(copy.deepcopy(bnn.state_dict()))
    torch.testing.assert_close(fields(fresh.predict(x), y), fields(bnn.predict(x), y), atol=0, rtol=0)


def assert_three_ways_agree(bnn, x):
    """The closed form, `samples=` and `Predictive`, under factors that are far from 1."""
    bnn.calibration.scaling.scale.fill_(0.6)
    bnn.calibration.scaling.spread.fill_(1.7)
    p, averaged = bnn.predict(x), bnn.predict(x, samples=4000)
    head = bnn.calibrated_head()
    for number, parallel in ((4000, True), (100, False)):
        draws = Predictive(
            bnn.model, guide=bnn.guide, num_samples=number, parallel=parallel, return_sites=("psi", "f", "y")
        )(x)
        error = 5 / number**0.5
        psi = draws["psi"].reshape(number, *head.loc.shape)
        assert ((psi.mean(0) - head.loc).abs() < error * head.scale).all()
        assert ((psi.std(0) / head.scale - 1).abs() < error).all()
        f, y = draws["f"].reshape(number, len(x), -1).double(), draws["y"].double()
        width = bnn.likelihood.num_functions
        loc, std = p.loc[0, :, :width], p.variance[0, :, :width].sqrt()
        assert ((f.mean(0) - loc).abs() < error * std).all()
        assert ((f.std(0) / std - 1).abs() < error).all()
        if bnn.likelihood.is_discrete:
            y = torch.eye(3)[y.long()] if bnn.likelihood.is_multiclass else y
            np.testing.assert_allclose(y.mean(0), p.probs, atol=error / 2)
            np.testing.assert_allclose(averaged.probs, p.probs, atol=0.02)
            np.testing.assert_allclose(averaged.epistemic, p.epistemic, atol=0.02)
            continue
        for mean, std in ((y.mean(0), y.std(0)), (averaged.mean, averaged.std)):
            assert mean.shape == p.mean.shape
            assert ((mean - p.mean).abs() < error * p.std).all()
            assert ((std / p.std - 1).abs() < 1.5 * error).all()
        high = p.quantile(0.9)
        assert ((y < high).double().mean(0) < 0.9 + error / 2).all()
        assert ((y <= high).double().mean(0) > 0.9 - error / 2).all()


@every
def test_state_dict_and_all_ways_of_predicting_agree(kind):
    bnn, x, y, _ = fitted(kind, lambda y: y.reshape(len(y), -1) if kind == "student" else y)
    assert_round_trip(kind, bnn, x[:4], y[:4])
    assert_three_ways_agree(bnn, x[:4])


@pytest.mark.parametrize("kind", ["gaussian", "student-input-2"])
@pytest.mark.parametrize(("shift", "unit"), [(500, 30), (1e9, 100), (1e9, 1e9), (1e-9, 1e-9), (0, 1e-25)])
def test_standardised_targets_answer_in_the_users_units(kind, shift, unit):
    plain, x, y, _ = fitted(kind, standardize=True)
    bnn, _, moved, _ = fitted(kind, lambda y: shift + unit * y.double(), standardize=True)
    p, expected = bnn.predict(x), plain.predict(x)
    np.testing.assert_allclose((p.mean - shift) / unit, expected.mean, atol=0.01)
    np.testing.assert_allclose(p.std / unit, expected.std, rtol=0.02)
    np.testing.assert_allclose(p.log_prob(moved) + p.loc.shape[-1] * np.log(unit), expected.log_prob(y), atol=0.05)
    assert_round_trip(kind, bnn, x[:4], moved[:4])
    assert_three_ways_agree(bnn, x[:4])


@every
def test_fit_adapts_it_and_a_file_brings_it_back(kind, tmp_path):
    likelihood = KINDS[kind]()
    (x, y), network = problem(likelihood), networks.mlp(4, likelihood.num_outputs, (8,))
    options = {"likelihood": likelihood, "method": "map", "epochs": 1, "seed": 0, "progress": False}
    rfvi.save(bnn := rfvi.fit(network, (x, y), **options), tmp_path / "model")
    loaded = rfvi.load(tmp_path / "model")
    assert (type(loaded.likelihood), loaded.likelihood.config()) == (type(likelihood), likelihood.config())
    assert torch.equal(loaded.predict(x).log_prob(y), bnn.predict(x).log_prob(y))
    with pytest.raises(ValueError, match=r"Every label is|is constant"):
        rfvi.fit(network, (x, torch.ones_like(y)), **options)
    if not likelihood.is_multiclass:
        with pytest.raises(ValueError, match="needs class labels"):
            rfvi.fit(network, (x, y), class_weight="balanced", **options)


@every
def test_a_layer_that_is_adapted_gives_the_same_distribution(kind):
    likelihood = KINDS[kind]()
    y, h = problem(likelihood)[1], torch.randn(96, 3).index_fill(1, torch.tensor(2), 1)
    y, layer = 7 + 3 * y if is_real(likelihood) else y, torch.randn(likelihood.num_outputs, 3)
    before = likelihood.distribution(h @ layer.T)
    after = likelihood.distribution(h @ likelihood.adapt(y, layer).T)
    for name in ["probs"] if likelihood.is_multiclass else ["mean", "variance"] if "input" in kind else ["mean"]:
        torch.testing.assert_close(getattr(after, name), getattr(before, name), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", ["categorical", "bernoulli-2", "gaussian", "gaussian-fixed-2", "poisson-2"])
def test_curvature_is_the_hessians_diagonal(kind):
    likelihood = KINDS[kind]()
    y, f = problem(likelihood, 5)[1], torch.randn(5, likelihood.num_outputs)
    likelihood.adapt(y, torch.zeros(likelihood.num_outputs, 2))
    y = likelihood.conform(y, f)
    hessian = torch.autograd.functional.hessian(lambda f: -likelihood.distribution(f).log_prob(y).sum(), f)
    torch.testing.assert_close(likelihood.curvature(f).flatten(), hessian.reshape(f.numel(), -1).diagonal())


def test_a_new_likelihood_needs_only_its_class_and_to_be_saved_an_export(tmp_path, monkeypatch):
    (x, y), (x_test, y_test) = curve(300), curve(seed=1)
    y, y_test = y + 100, y_test + 100  # too far for so short a run, but for `initial_bias`
    bnn = rfvi.fit(networks.mlp(4, 1), (x, y), likelihood=Laplace(noise=0.2), epochs=10, seed=0, progress=False)
    assert rfvi.evaluate(bnn, (x_test, y_test))["rmse"] < 0.5 * y_test.std()
    expected = fields(bnn.predict(x_test), y_test)

    rebuilt = rfvi.BNN.from_network(networks.mlp(4, 1), x, Laplace(noise=0.2), 270)
    rebuilt.load_state_dict(bnn.state_dict())
    with pytest.raises(TypeError, match="state_dict"):
        rfvi.save(bnn, tmp_path / "model")
    monkeypatch.setattr(likelihoods, "Laplace", Laplace, raising=False)
    monkeypatch.setattr(likelihoods, "__all__", [*likelihoods.__all__, "Laplace"])
    rfvi.save(bnn, tmp_path / "model")
    for model in (rebuilt, rfvi.load(tmp_path / "model")):
        torch.testing.assert_close(fields(model.predict(x_test), y_test), expected, atol=0, rtol=0)


def test_class_weights_keep_a_subclass():
    class Own(Categorical):
        pass

    data = torch.randn(100, 4), (torch.arange(100) < 20).long()
    run = rfvi.training.prepare(networks.mlp(4, 2), data, likelihood=Own(2), class_weight="balanced", validation=0.1)
    assert (type(run.bnn.likelihood), run.bnn.likelihood.class_weight.tolist()) == (Own, [0.625, 2.5])


def test_rare_classes_are_named():
    with pytest.warns(RareClassWarning, match=r"Classes \['a', 'd'\] have one example each"):
        warn_of_rare_classes(torch.tensor([0, 1, 1, 3]), ["a", "b", "c", "d"])


def test_densities_match_scipy():
    f, scale = torch.randn(6, 4), 1.5
    real, counts, labels = torch.randn(6, 2) * 3 + 5, torch.arange(24).view(6, 4) % 5, torch.arange(6) % 4
    gaussian, fixed, student = Gaussian(2, "input"), Gaussian(2, 0.3), StudentT(2, df=3)
    for likelihood in (gaussian, fixed, student):
        likelihood.standardize(real)
    unit = real.std(0, correction=0)
    mean = real.mean(0) + unit * f[:, :2]
    for likelihood, y, expected in [
        (gaussian, real, stats.norm.logpdf(real, mean, scale * unit * f[:, 2:].exp()).sum(1)),
        (fixed, real, stats.norm.logpdf(real, mean, scale * 0.3).sum(1)),
        (student, real, stats.t.logpdf(real, 3, mean, scale * unit).sum(1)),
        (Poisson(4), counts, stats.poisson.logpmf(counts, f.exp()).sum(1)),
        (Bernoulli(4), counts > 2, stats.bernoulli.logpmf((counts > 2).long(), (f / scale).sigmoid()).sum(1)),
        (Categorical(4), labels, special.log_softmax(f.numpy() / scale, 1)[range(6), labels]),
    ]:
        outputs = f[:, : likelihood.num_outputs]
        found = likelihood.distribution(outputs, scale).log_prob(likelihood.conform(y, outputs))
        np.testing.assert_allclose(found.detach(), expected, rtol=1e-4)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (partial(Categorical, 1), "at least 2 classes"),
        (partial(Categorical, 2, [1, 0]), "2 positive numbers"),
        (partial(Poisson, 0), "at least one output"),
        (partial(Gaussian, 1, 0.0), "noise must be"),
        (partial(Gaussian, 1, "learnt"), "noise must be"),
        (partial(StudentT, df=2), "above 2"),
        (lambda: Gaussian().standardize(torch.tensor([0, torch.nan])), "NaN or infinite"),
    ],
)
def test_bad_settings_are_refused(build, message):
    with pytest.raises(ValueError, match=message):
        build()
