"""The moments of a convolutional backbone's inner layers."""

import copy
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import pyro_rfvi as rfvi
from pyro_rfvi import BNN, likelihoods, networks, novelty
from pyro_rfvi.novelty.channel_stats import ChannelStats
from tests.toys import grains, untrained_cnn


@given(st.integers(1, 45), st.integers(1, 45), st.integers(1, 140))
def test_channel_moments_match_numpy(height, width, channels):
    maps = np.random.default_rng(channels).normal(3, 2, size=(2, channels, height, width))
    grid = maps[:, :128, :: max(height // 14, 1), :: max(width // 14, 1)]
    mean, std = grid.mean((2, 3)), grid.std((2, 3)) + 1e-3
    expected = np.hstack([mean, np.log(std), np.arcsinh(mean / std)])
    np.testing.assert_allclose(ChannelStats(nn.Identity()).moments(torch.tensor(maps)), expected, atol=1e-9)


@pytest.mark.parametrize(("depth", "chosen"), [(1, []), (2, [0, 1]), (4, [0, 1, 2, 3]), (20, [0, 3, 7, 10])])
def test_which_layers_are_read(depth, chosen):
    network = nn.Sequential(*(nn.Conv2d(1, 1, 1) for _ in range(depth)))
    assert ChannelStats(network).positions == chosen


def test_they_are_each_inputs_own_and_leave_no_hooks():
    bnn, (x, _) = untrained_cnn(), grains(40, 3)
    p = bnn.predict(x)
    torch.testing.assert_close(p.channel_stats[:, :96], bnn.channel_stats.moments(bnn.backbone.network[0](x)))
    with ThreadPoolExecutor(4) as pool:
        parts = list(pool.map(bnn.predict, x.split(2)))
    for other in (parts, [bnn.predict(x, batch_size=7)], [p[:9], p[9:]], [copy.deepcopy(bnn).predict(x)]):
        for name in ("probs", "novelty"):
            joined = torch.cat([getattr(part, name) for part in other])
            torch.testing.assert_close(joined, getattr(p, name), atol=1e-3, rtol=1e-3)
    assert not any(layer._forward_hooks for layer in bnn.modules())


class WithPositions(nn.Module):
    def __init__(self):
        super().__init__()
        self.image, self.positions = nn.Conv2d(1, 4, 3), nn.Conv2d(1, 4, 3)

    def forward(self, x):
        frames = x.reshape(-1, 1, 8, 8)
        maps = self.image(frames) + self.positions(torch.eye(8)[None, None])
        return maps.relu().mean((2, 3)).view(len(x), -1, 4).mean(1)


def test_constant_layers_and_folded_frames_keep_their_width():
    bnn, (x, y) = BNN(WithPositions(), 4, likelihoods.Categorical(3), 100), grains(30)
    together = bnn.calibrate((x, y)).predict(x)
    torch.testing.assert_close(bnn.predict(x[:1]).novelty, together.novelty[:1], atol=1e-2, rtol=1e-2)
    clips = x[:, None]
    bnn.calibrate((clips, y))
    assert bnn.predict(clips.repeat(1, 2, 1, 1, 1)).novelty.isfinite().all()


def hooks_during(bnn, call):
    """How many hooks the first convolution has whenever `call` runs it."""
    layer, counts = bnn.backbone.network[0], set()
    with layer.register_forward_pre_hook(lambda *_: counts.add(len(layer._forward_hooks))):
        call()
    return counts


@pytest.mark.parametrize(
    ("score", "discriminant", "hooks"),
    [
        (novelty.Joint, False, 1),
        (novelty.Mahalanobis, True, 1),
        (novelty.Mahalanobis, False, 0),
        (novelty.KNN, False, 0),
    ],
)
def test_only_a_reader_pays_for_the_hooks(score, discriminant, hooks):
    bnn, (x, y) = untrained_cnn(), grains(40)
    assert hooks_during(bnn, lambda: bnn.calibrate((x, y), novelty=score(), discriminant=discriminant)) == {hooks}
    assert hooks_during(bnn, lambda: bnn.predict(x).novelty) == {hooks}
    assert hooks_during(bnn, lambda: rfvi.function_draws(bnn, x, draws=2)) == {int(discriminant)}
    bnn.calibration.expire()
    assert hooks_during(bnn, lambda: bnn.predict(x)) == {0}


def test_an_ensemble_hooks_its_first_member_alone():
    ensemble, (x, y) = rfvi.Ensemble([untrained_cnn(), untrained_cnn()]), grains(40)
    ensemble.calibrate((x, y))
    assert [hooks_during(member, lambda: ensemble.predict(x)) for member in ensemble.members] == [{1}, {0}]


@pytest.mark.parametrize("ordered", [False, True])
@pytest.mark.parametrize("score", [novelty.Joint, novelty.KNN])
def test_folds_are_read_as_the_score_needs(score, ordered):
    options = {"members": 2, "folds": True, "ordered": ordered, "method": "map", "epochs": 1, "progress": False}
    ensemble = rfvi.fit_ensemble(networks.small_cnn(3, image_size=8), grains(60), novelty=score(), **options)
    p = ensemble.predict(grains(9, 1)[0])
    assert p.novelty.isfinite().all() and (p.channel_stats is not None) == score.reads_channel_stats
