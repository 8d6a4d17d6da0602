"""Calibration on examples that count unequally."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pyro_rfvi import likelihoods, networks
from pyro_rfvi.calibration.conformal import quantile_table
from pyro_rfvi.data import Batches
from pyro_rfvi.runtime import distributed
from pyro_rfvi.training import prepare
from tests.toys import blobs, small_bnn

from .test_calibration import linear


@given(st.integers(2, 200), st.integers(0, 99))
def test_a_table_holds_the_weighted_quantiles(size, seed):
    rng = np.random.default_rng(seed)
    scores, weights = rng.normal(size=size), rng.lognormal(size=size)
    table = quantile_table(torch.tensor(scores), torch.tensor(weights)).numpy()
    assert len(table) == round(weights.sum() ** 2 / (weights**2).sum())
    for rank, bound in enumerate(table, 1):
        below, within = (weights[rows].sum() / weights.sum() for rows in (scores < bound, scores <= bound))
        assert below < rank / len(table) <= within + 1e-6


@pytest.mark.parametrize("weight", [1, 0.1, 1e200])
def test_equal_weights_change_nothing_and_rows_of_no_weight_drop_out(weight):
    bnn, (x, y) = small_bnn(), blobs()
    bnn.calibration.with_discriminant = True
    expected = dict(bnn.calibrate((x[:60], y[:60])).calibration.named_buffers())
    bnn.calibrate((x, y), sample_weight=weight * (np.arange(len(y)) < 60), batch_size=60)
    torch.testing.assert_close(dict(bnn.calibration.named_buffers()), expected, atol=0, rtol=0)


def test_weights_undo_a_biased_sample():
    """Noisy, wide inputs are a tenth of the population, and half of the held-out rows."""

    def draw(size, share):
        noisy = torch.rand(size) < share
        x = 3 * torch.randn(size, 3) * (1 + noisy[:, None])
        return x, torch.distributions.Categorical(logits=x / (1 + 9 * noisy[:, None])).sample(), noisy

    bnn, (x, y, noisy), (new_x, new_y, _) = (
        linear(likelihoods.Categorical(3), torch.eye(3)),
        draw(6000, 0.5),
        draw(10**4, 0.1),
    )
    scale = bnn.calibrate((new_x, new_y)).calibration.scaling.scale.item()
    assert bnn.calibrate((x, y)).calibration.scaling.scale > 1.5 * scale
    p = bnn.calibrate((x, y), sample_weight=torch.where(noisy, 1, 9)).predict(new_x)
    assert bnn.calibration.scaling.scale.item() == pytest.approx(scale, rel=0.08)
    assert p.sets(0.9)[range(len(p)), new_y].float().mean() == pytest.approx(0.9, abs=0.015)
    assert p.is_novel(0.05).float().mean() == pytest.approx(0.05, abs=0.01)


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ([1, 1], "a value for each of the 3 rows"),
        ([1, -1, 1], "-1 in row 1"),
        ([1, np.nan, 1], "finite"),
        ([0, 1, 0], "at least 2 held-out examples, got 1"),
    ],
)
def test_bad_weights_are_refused(weights, message):
    with pytest.raises(ValueError, match=message):
        small_bnn().calibrate(tuple(part[:3] for part in blobs()), sample_weight=weights)


def shard(data):
    batches = Batches(data)
    batches.is_shard = True
    return batches


def test_a_shards_weights_are_gathered_with_its_rows(monkeypatch):
    """The second of two processes, which is handed what the first one sent."""
    bnn, (x, y), weights, sent = small_bnn(), blobs(), torch.rand(96), []
    expected = dict(bnn.calibrate((x, y), sample_weight=weights).calibration.named_buffers())
    monkeypatch.setattr(distributed, "gather", lambda item: sent.append(item) or [item])
    bnn.calibrate(shard((x[:40], y[:40])), sample_weight=weights[:40])
    monkeypatch.setattr(distributed, "gather", lambda item: [sent.pop(0), item])
    bnn.calibrate(shard((x[40:], y[40:])), sample_weight=weights[40:])
    torch.testing.assert_close(dict(bnn.calibration.named_buffers()), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("frozen", [False, True])
def test_weights_count_on_cached_features(frozen):
    """Each input's label is a coin toss, and heads weigh four times as much."""
    x, y = torch.randn(1000, 3), torch.arange(1000) % 2
    network = networks.mlp(3, 2, hidden=(4,)) if frozen else torch.nn.Linear(3, 2)
    run = prepare(network, (x, y), sample_weight=1 + 3 * y, freeze_backbone=frozen, method="map", epochs=10, lr=0.05)
    assert run.is_cached
    assert run.run().finish(calibrate=False).predict(x).probs[:, 1].mean() == pytest.approx(0.8, abs=0.04)
    bnn = run.finish()
    assert bnn.predict(x).probs[:, 1].mean() == pytest.approx(0.8, abs=0.04)
    assert len(bnn.calibration.conformal.novelty) == round(250**2 / 850)
