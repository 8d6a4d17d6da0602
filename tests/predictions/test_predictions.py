"""Predictions against scipy, numerical integration and Monte Carlo."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, special, stats

from pyro_rfvi.predictions import ClassPrediction, CountPrediction, LabelPrediction, Prediction, RealPrediction


def make(kind, loc, variance, **more):
    loc = torch.as_tensor(loc, dtype=torch.float32)
    loc = loc.reshape((1,) * (3 - loc.ndim) + loc.shape)
    more = {name: torch.as_tensor(value).expand_as(loc) if name == "noise" else value for name, value in more.items()}
    variance = torch.as_tensor(variance, dtype=loc.dtype).expand_as(loc)
    return kind(loc=loc, variance=variance, features=loc.new_zeros(loc.shape[1], 1), **more)


def normals(number, width):
    half = torch.randn(number // 2, width)
    return torch.cat([half, -half]) / half.square().mean(0).sqrt()


def contests(classes):
    """Logits with no leader, one or two, over crowds from even to widely scattered."""
    rows = []
    for scatter in (0, 1, 3):
        for lead in ((0, 0), (2, 0), (4, 0), (7, 0), (10, 0), (14, 0), (7, 6), (12, 11)):
            rows.append(scatter * torch.randn(classes))
            rows[-1][:2] += torch.tensor(lead)
    return torch.stack(rows)


@pytest.mark.parametrize(
    ("classes", "bounds"),
    [(2, (0.01, 0.01, 0.01)), (10, (0.02, 0.04, 0.04)), (100, (0.02, 0.08, 0.08)), (1000, (0.02, 0.15, 0.05))],
)
def test_closed_form_class_probabilities_match_monte_carlo(classes, bounds):
    """The bounds are for logits with standard deviations near 1, 2 and 4; unequal ones range from half to twice."""
    noise = normals(max(1000, 40_000 // classes), classes)
    for std, bound in zip((1.0, 2.0, 4.0), bounds, strict=True):
        for unequal in (False, True):
            loc = contests(classes)
            scale = std * 2 ** (unequal * (2 * torch.rand_like(loc) - 1))
            exact = torch.stack([(m + s * noise).softmax(-1).mean(0) for m, s in zip(loc, scale, strict=True)])
            error = (make(ClassPrediction, loc, scale**2).probs - exact).abs().max()
            print(f"{classes=} {std=} {unequal=} {error=:.3f}")
            assert error < bound


def test_label_probabilities_match_the_integral_even_far_out():
    z = np.linspace(-12, 12, 4001)
    loc = torch.linspace(-40, 40, 161).unsqueeze(1)
    for std in (0.3, 1, 2, 4, 10):
        exact = special.expit(loc.double().numpy() + std * z) @ special.softmax(-(z**2) / 2)
        p = make(LabelPrediction, loc, std**2, flat=True)
        assert np.abs(p.probs.numpy() - exact).max() < 0.01
        if std <= 4:
            assert np.abs(p.log_prob(torch.ones(161)).numpy() - np.log(exact)).max() < 0.5


@given(st.integers(2, 50), st.floats(-3, 4), st.floats(-8, 4), st.integers(0, 99))
def test_class_probabilities_are_orderly_at_any_scale(classes, log_size, log_variance, seed):
    torch.manual_seed(seed)
    loc = 10**log_size * torch.randn(5, classes)
    variance = 10**log_variance * torch.rand(5, classes)
    p = make(ClassPrediction, loc, variance)
    assert p.log_prob(torch.zeros(5)).isfinite().all()
    torch.testing.assert_close(p.probs.sum(-1), torch.ones(5))
    torch.testing.assert_close(p[2:3].probs, p.probs[2:3], atol=1e-3, rtol=0)
    order = torch.randperm(classes)
    shuffled = make(ClassPrediction, loc[:, order], variance[:, order])
    torch.testing.assert_close(shuffled.probs, p.probs[:, order], atol=1e-3, rtol=0)
    torch.testing.assert_close(make(ClassPrediction, loc, 0).probs, loc.softmax(-1))
    assert torch.equal(make(ClassPrediction, loc, 10**log_variance).label, loc.argmax(-1))


@pytest.mark.parametrize(("kind", "width"), [(ClassPrediction, 3), (ClassPrediction, 30), (LabelPrediction, 2)])
@pytest.mark.parametrize("members", [1, 3])
def test_entropy_splits_as_monte_carlo_does(kind, width, members):
    loc, std = 2 * torch.randn(members, 6, width), 1.5 * torch.rand(members, 6, width)
    f = (loc + std * normals(2000, width)[:, None, None]).flatten(0, 1)
    probs = f.softmax(-1).unsqueeze(-2) if kind is ClassPrediction else torch.stack([f, -f], -1).sigmoid()
    total, aleatoric = (stats.entropy(q, axis=-1).sum(-1) for q in (probs.mean(0), probs))
    p = make(kind, loc, std**2)
    np.testing.assert_allclose(p.entropy, total, atol=0.03)
    np.testing.assert_allclose(p.aleatoric, aleatoric.mean(0), atol=0.06)
    np.testing.assert_allclose(p.epistemic, total - aleatoric.mean(0), atol=0.06)
    np.testing.assert_allclose(make(kind, loc[:1], 0).epistemic, 0, atol=1e-5)


def test_a_mixture_weighs_members_alike_whatever_their_number_of_draws():
    one, three = make(ClassPrediction, torch.randn(1, 5, 4), 1), make(ClassPrediction, torch.randn(3, 5, 4), 0)
    mixed, y = Prediction.mixture([one, three]), torch.arange(5) % 4
    torch.testing.assert_close(mixed.probs, (one.probs + three.probs) / 2)
    torch.testing.assert_close(mixed.log_prob(y), mixed.probs[range(5), y].log())


def test_gaussian_mixture_matches_scipy():
    means, variances = np.array([-1.0, 0.5, 4.0]), np.array([0.2, 1.0, 0.05])
    p = make(RealPrediction, means.reshape(3, 1, 1), variances.reshape(3, 1, 1), noise=0.3, flat=True)
    parts = stats.norm(means, np.sqrt(variances + 0.3))
    assert p.mean.item() == pytest.approx(means.mean())
    assert p.epistemic.item() == pytest.approx(means.var() + variances.mean())
    assert p.aleatoric.item() == pytest.approx(0.3)
    assert p.log_prob([2.0]).item() == pytest.approx(math.log(parts.pdf(2).mean()), rel=1e-5)
    for level in (1e-9, 0.025, 0.4, 0.5, 0.9, 1 - 1e-9):
        q = p.quantile(level).item()
        assert (parts.cdf(q).mean(), parts.sf(q).mean()) == pytest.approx((level, 1 - level), rel=1e-3)
    below, above = (
        integrate.quad(lambda t: parts.cdf(t).mean() ** 2, -20, 2),
        integrate.quad(lambda t: parts.sf(t).mean() ** 2, 2, 20),
    )
    assert p.crps([2.0]).item() == pytest.approx(below[0] + above[0], rel=1e-5)
    np.testing.assert_allclose(
        torch.cat(make(RealPrediction, 3.0, 1, noise=3.0, flat=True).interval(0.9)),
        stats.norm(3, 2).interval(0.9),
        1e-5,
    )


@pytest.mark.parametrize("df", [2.1, 4, 30, 1e5])
def test_student_t_matches_scipy_even_for_outliers(df):
    t = stats.t(df, 1, 0.5)
    y = torch.tensor([1, 1.3, -2, 9, 500, -1e5][: 6 if df < 100 else 4])
    p = make(RealPrediction, torch.ones(len(y), 1), 0, noise=0.25, df=df, flat=True)
    np.testing.assert_allclose(p.log_prob(y), t.logpdf(y), rtol=1e-3, atol=1e-4)
    assert p.std[0].item() == pytest.approx(t.std())
    for level in (0.5, 0.95, 0.999):
        np.testing.assert_allclose(torch.stack(p.interval(level))[:, 0], t.interval(level), rtol=1e-3)
    crps = (
        integrate.quad(lambda u: t.cdf(u) ** 2, -np.inf, -2)[0] + integrate.quad(lambda u: t.sf(u) ** 2, -2, np.inf)[0]
    )
    assert p.crps(y)[2].item() == pytest.approx(crps, rel=1e-3)

    f = np.linspace(-20, 20, 4001)
    weights = special.softmax(-(f**2) / 8)
    wide = make(RealPrediction, torch.ones(len(y), 1), 4, noise=0.25, df=df, flat=True)
    exact = special.logsumexp(t.logpdf(y.double().numpy()[:, None] - f), -1, weights)
    np.testing.assert_allclose(wide.log_prob(y), exact, rtol=1e-3)
    assert t.cdf(wide.quantile(0.9)[0].item() - f) @ weights == pytest.approx(0.9, abs=1e-4)


@pytest.mark.parametrize("rate", [0.05, 3, 400, 1e6])
@pytest.mark.parametrize("std", [0, 0.05, 0.5, 2])
def test_counts_match_the_integral(rate, std):
    # The rate's cumulative probability at many quantiles of Gamma(k + 1) is the count's, by Poisson's identity.
    loc, levels = np.float32(math.log(rate)).item(), (np.arange(2000) + 0.5) / 2000

    def cdf(k):
        if k < 0 or std * math.sqrt(k + 1) < 1:
            return stats.poisson.cdf(k, np.exp(loc + std * special.ndtri(levels))).mean()
        return special.ndtr((np.log(special.gammaincinv(k + 1, levels)) - loc) / std).mean()

    p = make(CountPrediction, loc, std**2, flat=True)
    assert p.mean.item() == pytest.approx(rate * math.exp(std**2 / 2), rel=1e-5)
    assert p.epistemic.item() == pytest.approx(stats.lognorm(std, scale=rate).var() if std else 0, rel=1e-4)
    for level in (0.025, 0.5, 0.975):
        k = p.quantile(level).item()
        assert k == round(k)
        assert cdf(k - 1) - 5e-4 < level < cdf(k) + 5e-4
    for y in (0, round(rate), round(3 * rate) + 5):
        ends = (loc, math.log(y + 0.01))
        f = np.linspace(min(ends) - 8 * std, max(ends) + 8 * std, 100_001)
        log_pmf = stats.poisson.logpmf(y, np.exp(f if std else loc))
        exact = special.logsumexp(log_pmf + stats.norm.logpdf(f, loc, std), b=f[1] - f[0]) if std else log_pmf
        assert p.log_prob([y]).item() == pytest.approx(exact, rel=1e-4, abs=1e-3)


@pytest.mark.parametrize(("rate", "std"), [(0.05, 0), (3, 0.5), (3, 1.5), (400, 0), (1e5, 0.3)])
def test_count_crps_matches_monte_carlo(rate, std):
    y = torch.tensor([0, rate, 2 * rate, 50 * rate + 9]).round()
    loc = math.log(rate) + torch.tensor([0, 0.1]).view(2, 1, 1)
    draws = np.sort(torch.poisson((loc + std * torch.randn(2, 1, 100_000)).exp().double()).flatten())
    half_gap = draws @ np.linspace(-1, 1, len(draws)) / len(draws)
    exact = np.abs(draws - y.numpy()[:, None]).mean(1) - half_gap
    p = make(CountPrediction, loc.expand(2, 4, 1), std**2, flat=True)
    np.testing.assert_allclose(p.crps(y), exact, rtol=0.01, atol=1e-4)


def test_counts_far_from_the_data_hold_no_nan():
    p = make(CountPrediction, [[200.0], [-200.0], [0.0], [200.0]], [[0.0], [0.0], [1e4], [1e4]], flat=True)
    assert p.novelty.tolist() == [0, 0, 1, 1]
    for values in (p.mean, *p.interval(), p.log_prob([1] * 4), p.crps([1] * 4)):
        assert values.isfinite().all()


def test_bad_arguments_are_named():
    p = make(CountPrediction, torch.zeros(2, 1), 1, flat=True)
    with pytest.raises(ValueError, match="level must lie strictly between 0 and 1, got 95"):
        p.interval(95)
    with pytest.raises(ValueError, match="Counts must be whole numbers"):
        p.log_prob([1.5, 2])
    with pytest.raises(TypeError, match="takes slices"):
        p[0]
    many = make(ClassPrediction, torch.zeros(1, 1000), 0)
    assert many.log_prob(torch.tensor([250], dtype=torch.uint8)).item() == pytest.approx(-math.log(1000))
