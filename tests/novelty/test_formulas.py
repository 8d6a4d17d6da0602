"""Each score against NumPy, SciPy and scikit-learn. A held-out example's is found by fitting again without it."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats
from scipy.spatial.distance import cdist
from sklearn.neighbors import NearestNeighbors
from sklearn.preprocessing import normalize
from torch import nn

from pyro_rfvi import BNN, likelihoods, novelty
from tests.toys import blobs, curve, small_bnn, train


def calibrated(score, likelihood=None, data=blobs, **options):
    """Predictions for the held-out inputs and for others, and the held-out targets."""
    bnn, (x, y) = small_bnn(likelihood).double(), data(seed=1)
    train(bnn, *data(), 30)
    bnn.calibrate((x, y), novelty=score, **options)
    return bnn.predict(x), bnn.predict(3 * torch.randn(20, 4)), y.numpy()


def log_distances(h, y, new, standardize=False):
    """log(1 + d²) to the nearest class: of each row of h under the others, and of the new rows under all."""
    size, width = h.shape
    if standardize:
        std = h.std(0, ddof=1)
        h, new = (values / (std + (0.05 + 50 / size) * std.mean()) for values in (h, new))

    def means(h, y):
        return np.stack([h[y == label].mean(0) for label in y])

    ridge = (width / 10 + 1) * (((h - means(h, y)) ** 2).mean() + 1e-3 * h.var(0).mean())

    def nearest(points, h, y):
        covariance = ((h - means(h, y)).T @ (h - means(h, y)) + ridge * np.eye(width)) / size
        return np.log1p(cdist(points, means(h, y), "mahalanobis", VI=np.linalg.inv(covariance)).min(1) ** 2)

    left_out = [nearest(h[[row]], np.delete(h, row, 0), np.delete(y, row))[0] for row in range(size)]
    return np.array(left_out), nearest(new, h, y)


def assert_scores(known, p, held_out, new):
    np.testing.assert_allclose(known.held_out.novelty, np.sort(held_out), rtol=1e-5, atol=1e-5)
    np.testing.assert_allclose(p.novelty, new, rtol=1e-5, atol=1e-5)


def test_mahalanobis():
    known, p, y = calibrated(novelty.Mahalanobis())
    assert_scores(known, p, *log_distances(known.features.numpy(), y, p.features.numpy()))


@pytest.mark.parametrize("constants", [(0.5, 4, 2, 1.5), (1.3, 2, 0.5, 3)])
def test_joint(constants):
    known, p, y = calibrated(novelty.Joint(*constants))
    h, new = known.features.numpy(), p.features.numpy()
    direction, pooled = (log_distances(normalize(h), labels, normalize(new)) for labels in (y, 0 * y))
    far, terms = log_distances(h, y, new, standardize=True), []
    for side, q in enumerate((known, p)):
        logits, size = q.loc[0].numpy(), np.linalg.norm(q.features.numpy() - h.mean(0), axis=1)
        ambiguity = np.log(size / (1 + logits.max(1) - logits.mean(1)))
        terms.append(np.stack([ambiguity, direction[side], direction[side] - pooled[side], far[side]], 1))
    near_weight, far_weight, threshold, beta = constants
    z = [((values - terms[0].mean(0)) / terms[0].std(0, ddof=1).clip(0.05)).T for values in terms]
    scores = [
        a + near_weight * (d + r) + far_weight * np.logaddexp(0, beta * (f - threshold)) / beta for a, d, r, f in z
    ]
    assert_scores(known, p, *scores)


@given(st.integers(1, 12), st.sampled_from([1, 3]), st.sampled_from([40, 1100]))
def test_knn_leaves_out_each_held_out_rows_group(k, group_size, size):
    x, new = torch.randn(size, 3, dtype=torch.float64), torch.randn(9, 3, dtype=torch.float64)
    bnn, groups = BNN(nn.Identity(), 3, likelihoods.Categorical(2), 9).double(), np.arange(size) // group_size
    p = bnn.calibrate((x, torch.arange(size) % 2), novelty=novelty.KNN(k), groups=groups).predict(new)
    expected = NearestNeighbors(n_neighbors=k).fit(normalize(x)).kneighbors(normalize(new))[0][:, -1]
    np.testing.assert_allclose(p.novelty, expected, atol=1e-7)
    apart = np.where(groups[:, None] == groups, np.inf, cdist(normalize(x), normalize(x)))
    assert np.abs(p.held_out.novelty.numpy()[:, None] - np.sort(apart)[:, k - 1]).min(1).max() < 1e-7


def test_knn_keeps_a_regressions_lengths_and_a_bounded_sample():
    known, p, _ = calibrated(novelty.KNN(2, max_size=32), likelihoods.Gaussian(), curve)
    expected = NearestNeighbors(n_neighbors=2).fit(known.features[::3]).kneighbors(p.features)[0][:, -1]
    np.testing.assert_allclose(p.novelty, expected, atol=1e-7)


def test_energy():
    known, p, _ = calibrated(novelty.Energy())
    assert_scores(known, p, *(-special.logsumexp(q.loc[0], 1) for q in (known, p)))
    labels = likelihoods.Bernoulli(4)
    known, p, _ = calibrated(novelty.Energy(), labels, lambda seed=0: (x := blobs(seed=seed)[0], (x > 0).float()))
    assert_scores(known, p, *(special.log_expit(-q.loc[0].numpy()).sum(1) for q in (known, p)))


def test_entropy_also_of_a_widened_regression():
    known, p, _ = calibrated(novelty.Entropy())
    assert_scores(known, p, *(stats.entropy(q.probs, axis=1) for q in (known, p)))
    known, p, _ = calibrated(novelty.Entropy(), likelihoods.Gaussian(1, "input"), curve, widen=1.5)
    assert_scores(known, p, *(stats.norm(scale=q.std).entropy() - stats.norm().entropy() for q in (known, p)))


def test_a_tie_between_two_classes_is_not_out_of_distribution():
    x = torch.randn(500, 4)
    bnn = BNN(nn.Identity(), 4, likelihoods.Categorical(2), 100)
    bnn.posterior.loc.data = torch.tensor([[-1.0, 0, 0, 0, 0], [1, 0, 0, 0, 0]])
    bnn.calibrate((x, torch.bernoulli((2 * x[:, 0]).sigmoid()).long()))
    assert bnn.predict(torch.tensor([[0.0, 1, 1, 0], [1, 4, 4, 0]])).is_novel(0.05).tolist() == [False, True]
