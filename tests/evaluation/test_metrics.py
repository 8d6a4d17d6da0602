from itertools import permutations, product
from statistics import mean

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import tensor

from pyro_rfvi.evaluation import metrics

PROBS = tensor([[0.7, 0.2, 0.1], [0.1, 0.3, 0.6], [0.0, 1.0, 0.0]])
SCORES = st.lists(st.integers(-10, 10), min_size=1, max_size=45)
quick = settings(derandomize=True, deadline=None, database=None, max_examples=40)


def test_reliability_by_hand():
    table = metrics.reliability(tensor([0, 0.25, 0.5, 0.875, 1]), tensor([0, 1, 1, 0, 1]).bool(), bins=4)
    assert table.counts.tolist() == [2, 1, 0, 2]
    assert table.confidence.tolist() == pytest.approx([0.125, 0.5, torch.nan, 0.9375], nan_ok=True)
    assert table.accuracy.tolist() == pytest.approx([0.5, 1, torch.nan, 0.5], nan_ok=True)


@quick
@given(st.lists(st.tuples(st.integers(1, 64), st.booleans()), min_size=1), st.integers(1, 20))
def test_ece_equals_a_loop_over_bins(rows, bins):
    gaps = [sum(c / 64 - hit for c, hit in rows if b * 64 < c * bins <= (b + 1) * 64) for b in range(bins)]
    confidence, correct = tensor(rows).T
    assert metrics.ece(confidence / 64, correct, bins) == pytest.approx(sum(map(abs, gaps)) / len(rows))


@quick
@given(st.lists(st.tuples(st.booleans(), st.integers(0, 2)), min_size=1, max_size=5))
def test_coverage_curve_is_the_mean_over_all_row_orders(rows):
    orders = [[hit for hit, _ in sorted(order, key=lambda row: row[1])] for order in permutations(rows)]
    sizes = range(1, len(rows) + 1)
    expected = [mean(sum(order[:k]) / k for order in orders) for k in sizes]
    coverage, accuracy = metrics.coverage_curve(*tensor(rows).T)
    assert coverage.tolist() == pytest.approx([k / len(rows) for k in sizes])
    assert accuracy.tolist() == pytest.approx(expected)
    assert metrics.selective_auc(*tensor(rows).T) == pytest.approx(mean(expected))


@quick
@given(SCORES, SCORES)
def test_auroc_counts_pairs(inside, ood):
    expected = mean((f > o) + (f == o) / 2 for o, f in product(inside, ood))
    assert metrics.auroc(tensor(inside), tensor(ood)) == pytest.approx(expected)


@quick
@given(SCORES, SCORES)
def test_fpr95_equals_a_search_over_thresholds(inside, ood):
    threshold = min(t for t in inside if 20 * sum(o <= t for o in inside) >= 19 * len(inside))
    expected = mean(f <= threshold for f in ood)
    assert metrics.fpr95(tensor(inside), tensor(ood)) == pytest.approx(expected)


def test_fpr95_at_exactly_95_percent():
    assert metrics.fpr95(torch.arange(1.0, 101), tensor([0, 95, 95.5, 200])) == 0.5


def test_scores_are_floats_whatever_the_dtype_and_default_device():
    probs, y = PROBS.bfloat16().requires_grad_(), tensor([0, 1, 1])
    confidence, correct = probs.amax(1), probs.argmax(1) == y
    with torch.device("meta"):
        scores = [
            metrics.ece(confidence, correct),
            metrics.selective_auc(correct, -confidence),
            metrics.auroc(confidence, confidence),
            metrics.fpr95(confidence, confidence),
        ]
    assert all(type(score) is float and 0 < score <= 1 for score in scores)


@pytest.mark.parametrize(
    ("score", "arguments", "message"),
    [
        (metrics.ece, (tensor([2.5]), tensor([True])), "not logits"),
        (metrics.ece, (tensor([0.5]), tensor([True]), 0), "bins must be a positive number"),
        (metrics.ece, (tensor([torch.nan]), tensor([True])), "confidence holds NaN"),
        (metrics.selective_auc, (torch.ones(2), torch.ones(3)), "equally long; got 2 and 3"),
        (metrics.auroc, (torch.ones(2), torch.ones(0)), "ood is empty"),
    ],
)
def test_refusals(score, arguments, message):
    with pytest.raises(ValueError, match=message):
        score(*arguments)
