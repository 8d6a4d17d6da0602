"""`evaluate` against scikit-learn and scipy."""

import weakref

import numpy as np
import pytest
import torch
from scipy import stats
from sklearn import metrics
from torch.utils.data import DataLoader, TensorDataset

from pyro_rfvi import evaluate
from pyro_rfvi.likelihoods import Bernoulli, Categorical, Gaussian, Poisson, StudentT
from pyro_rfvi.models import Ensemble
from tests.likelihoods.test_likelihoods import fitted, problem
from tests.toys import blobs, small_bnn, train


def trained(likelihood):
    bnn = small_bnn(likelihood)
    train(bnn, *problem(likelihood), 5)
    return bnn


def classwise_ece(probs, y):
    gaps, bins = probs - np.eye(probs.shape[1])[y], np.ceil(15 * probs)
    return sum(abs(gap[own == b].sum()) for gap, own in zip(gaps.T, bins.T, strict=True) for b in set(own)) / gaps.size


def class_scores(probs, y):
    confidence, correct = probs.max(1), probs.argmax(1) == y
    bins = np.ceil(15 * confidence)
    ranked = correct[stats.entropy(probs, axis=1).argsort()]
    return {
        "accuracy": metrics.accuracy_score(y, probs.argmax(1)),
        "nll": metrics.log_loss(y, probs),
        "ece": sum(abs((confidence - correct)[bins == b].sum()) for b in set(bins)) / len(y),
        "classwise_ece": classwise_ece(probs, y),
        "brier": ((probs - np.eye(probs.shape[1])[y]) ** 2).sum(1).mean(),
        "selective_auc": np.mean([ranked[: n + 1].mean() for n in range(len(y))]),
    }


@pytest.mark.parametrize("members", [1, 3])
def test_classes_and_ood_sets(members):
    models = [trained(Categorical(3)) for _ in range(members)]
    model = (Ensemble(models) if members > 1 else models[0]).calibrate(problem(Categorical(3), seed=1))
    (x, y), far = problem(Categorical(3), 100, seed=2), 1 + 2 * torch.randn(50, 4)
    p, q = model.predict(x), model.predict(far)
    is_far = np.arange(150) >= 100
    false, true, _ = metrics.roc_curve(~is_far, -torch.cat([p.novelty, q.novelty]), drop_intermediate=False)
    expected = class_scores(p.probs.numpy(), y.numpy()) | {
        "auroc_far": metrics.roc_auc_score(is_far, torch.cat([p.novelty, q.novelty])),
        "fpr95_far": false[true >= 0.95][0],
        "auroc_entropy_far": metrics.roc_auc_score(is_far, stats.entropy(torch.cat([p.probs, q.probs]), axis=1)),
    }
    for test, ood in [
        ((x, y), far),
        ((x.numpy(), y.numpy()[:, None]), (far, torch.full((50,), 99))),
        (TensorDataset(x, y), DataLoader(far, 7)),
        (DataLoader(TensorDataset(x, y), 33, shuffle=True), TensorDataset(far)),
    ]:
        assert evaluate(model, test, {"far": ood}) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("width", [1, 2])
def test_labels(width):
    bnn, (x, y) = trained(Bernoulli(width)), problem(Bernoulli(width), seed=2)
    yes = bnn.predict(x).probs.flatten().numpy()
    expected = class_scores(np.stack([1 - yes, yes], 1), y.flatten().numpy())
    expected["nll"] *= width
    each = zip(yes.reshape(-1, width).T, y.reshape(-1, width).T.numpy(), strict=True)
    expected["classwise_ece"] = np.mean([classwise_ece(np.stack([1 - p, p], 1), truth) for p, truth in each])
    assert expected["brier"] == pytest.approx(2 * metrics.brier_score_loss(y.flatten(), yes), rel=1e-5)
    assert evaluate(bnn, DataLoader(TensorDataset(x, y), 19)) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("likelihood", [Gaussian(), Gaussian(2, "input"), StudentT(2, 0.4), Poisson(), Poisson(2)])
def test_values(likelihood):
    bnn, (x, y) = trained(likelihood), problem(likelihood, 41, seed=2)
    p, y = bnn.predict(x), y.numpy()
    mean, std = p.mean.numpy(), p.std.numpy()
    if isinstance(likelihood, Poisson):
        exact, grid = stats.poisson(mean), np.arange(100)
    else:
        exact = stats.t(4, mean, 0.4) if isinstance(likelihood, StudentT) else stats.norm(mean, std)
        grid = np.linspace(-15, 15, 1501)
    grid = grid.reshape(-1, *[1] * y.ndim)
    low, high = exact.interval(0.95)
    found = evaluate(bnn, DataLoader(TensorDataset(x, torch.tensor(y)), 20), ood={"far": 9 * x})
    assert {name: found[name] for name in ("rmse", "nll", "crps", "coverage")} == pytest.approx(
        {
            "rmse": metrics.root_mean_squared_error(y.ravel(), mean.ravel()),
            "nll": -(exact.logpmf if isinstance(likelihood, Poisson) else exact.logpdf)(y).sum() / len(y),
            "crps": ((exact.cdf(grid) - (y <= grid)) ** 2).sum(0).mean() * (grid[1] - grid[0]).item(),
            "coverage": ((low <= y) & (y <= high)).mean(),
        },
        rel=3e-3,
    )
    widths = torch.cat([p.std, bnn.predict(9 * x).std]).reshape(82, -1).prod(1)
    assert found["auroc_entropy_far"] == pytest.approx(metrics.roc_auc_score(np.arange(82) >= 41, widths), abs=1e-3)


def test_a_regression_ensemble_is_scored_as_a_mixture():
    members, (x, y) = [trained(Gaussian()) for _ in range(2)], problem(Gaussian(), seed=2)
    parts = [member.predict(x) for member in members]
    found = evaluate(Ensemble(members), (x, y))
    assert found["rmse"] == pytest.approx(metrics.root_mean_squared_error(y, sum(p.mean for p in parts) / 2))
    assert found["nll"] == pytest.approx(-np.log(sum(stats.norm.pdf(y, p.mean, p.std) for p in parts) / 2).mean())


def test_options_reach_predict_and_overflow_still_ranks():
    bnn, x, y, _ = fitted("poisson")
    assert evaluate(bnn, (x, y), samples=3)["nll"] == pytest.approx(-bnn.predict(x, samples=3).log_prob(y).mean())
    bnn.backbone[1] = torch.nn.Identity()
    assert evaluate(bnn, (x / 9, y), {"far": 1e4 * x})["auroc_entropy_far"] == 1


def test_no_batchs_prediction_outlives_the_next():
    bnn, seen, alive = small_bnn(), [], []

    def watch(module, inputs, features):
        seen.append(weakref.ref(features))
        alive.append(sum(ref() is not None for ref in seen))

    bnn.backbone.register_forward_hook(watch)
    loader = DataLoader(TensorDataset(*blobs()), 8)
    evaluate(bnn, loader, {"same": loader})
    assert len(alive) == 24
    assert max(alive) == 1


def test_bad_data_are_refused():
    x, y = blobs()
    with pytest.raises(TypeError, match="ood must map names to inputs"):
        evaluate(small_bnn(), (x, y), x)
    with pytest.raises(TypeError, match="no targets"):
        evaluate(small_bnn(), x)
    with pytest.raises(ValueError, match="from 0 to 2, got 3"):
        evaluate(small_bnn(), (x, y + 1))
