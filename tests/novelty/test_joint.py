"""The profile, the evidence that it gives for each class, and the joint novelty score."""

import copy
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pyro.infer import Predictive
from scipy import special
from torch import nn

import pyro_rfvi as rfvi
from pyro_rfvi import BNN, likelihoods, networks
from pyro_rfvi.novelty.channel_stats import channel_moments, profiled_layers
from pyro_rfvi.novelty.density import FeatureDensity
from tests.toys import blobs, small_bnn, train


def grains(size, seed=0):
    """Noise whose strength is the class."""
    generator = torch.Generator().manual_seed(seed)
    y = torch.arange(size) % 3
    return torch.randn(size, 1, 8, 8, generator=generator) * (1 + 0.5 * y.view(-1, 1, 1, 1)), y


def untrained(evidence=True):
    """Its last layer knows nothing, so any skill comes from the profile."""
    bnn = BNN.from_network(networks.small_cnn(3, image_size=8), grains(4)[0], likelihoods.Categorical(3), 100)
    bnn.recipe["evidence"] = evidence
    return bnn.calibrate(grains(300, 1), familiar=grains(600, 2))


@given(st.integers(1, 45), st.integers(1, 45), st.integers(1, 140))
def test_channel_moments_match_numpy(height, width, channels):
    maps = np.random.default_rng(channels).normal(3, 2, size=(2, channels, height, width))
    grid = maps[:, :128, :: max(height // 14, 1), :: max(width // 14, 1)]
    mean, std = grid.mean((2, 3)), grid.std((2, 3)) + 1e-3
    expected = np.hstack([mean, np.log(std), np.arcsinh(mean / std)])
    np.testing.assert_allclose(channel_moments(torch.tensor(maps)), expected, atol=1e-9)


@pytest.mark.parametrize(("depth", "chosen"), [(1, []), (2, [0, 1]), (4, [0, 1, 2, 3]), (20, [0, 3, 7, 10])])
def test_which_layers_are_profiled(depth, chosen):
    network = nn.Sequential(*(nn.Conv2d(1, 1, 1) for _ in range(depth)))
    assert profiled_layers(network) == tuple(network[index] for index in chosen)


def test_the_profile_is_each_inputs_own_and_leaves_no_hooks():
    bnn, (x, _) = untrained(), grains(40, 3)
    p = bnn.predict(x)
    torch.testing.assert_close(p.profile[:, :96], channel_moments(bnn.profiled[0](x)))
    with ThreadPoolExecutor(4) as pool:
        parts = list(pool.map(bnn.predict, x.split(2)))
    for other in (parts, [bnn.predict(x, batch_size=7)], [p[:9], p[9:]], [copy.deepcopy(bnn).predict(x)]):
        for name in ("probs", "novelty"):
            joined = torch.cat([getattr(part, name) for part in other])
            torch.testing.assert_close(joined, getattr(p, name), atol=1e-3, rtol=1e-3)
    assert not any(layer._forward_hooks for layer in bnn.modules())


def test_evidence_is_the_discriminant_and_helps_only_when_asked():
    (x, y), bnn = grains(300, 3), untrained()
    p, density = bnn.predict(x), bnn.calibration.reference().novelty.of_appearance
    squared = torch.cdist((p.profile - density.origin) @ density.whitener, density.centres).square()
    ratio = bnn.calibration.evidence(p.features, p.profile) / (squared.mean(1, keepdim=True) - squared)
    assert ratio.median() > 0 and (ratio / ratio.median() - 1).abs().median() < 1e-3
    assert (p.label == y).float().mean() > 0.8

    plain = untrained(evidence=False)
    calibrated = plain.predict(x).label
    plain.calibration.expire()
    assert torch.equal(calibrated, plain.predict(x).label)


def test_without_convolutions_the_evidence_reads_the_features():
    bnn, (x, y) = small_bnn(), blobs(300, seed=2)
    bnn.recipe["evidence"] = True
    p = bnn.calibrate(blobs(300, seed=1)).predict(x)
    assert p.profile is None and (p.label == y).float().mean() > 0.9


def test_useless_evidence_gets_next_to_no_weight():
    bnn, (x, y) = untrained(), grains(300, 1)
    bnn.calibrate((x, y[torch.randperm(300)]))
    assert (bnn.predict(grains(300, 3)[0]).probs - 1 / 3).abs().mean() < 0.05


def test_evidence_for_absent_and_single_classes_is_finite():
    bnn, (x, y) = untrained(), grains(60, 1)
    for labels in (y % 2, torch.where(torch.arange(60) == 0, 2, y % 2)):
        p = bnn.calibrate((x, labels)).predict(x)
        assert p.log_prob(y).isfinite().all() and p.novelty.isfinite().all()


def test_every_way_to_predict_includes_the_evidence(tmp_path):
    bnn, (x, y) = untrained(), grains(6, 3)
    expected = bnn.predict(x)
    f = Predictive(bnn.model, guide=bnn.guide, num_samples=1)(x)["f"].reshape(6, 3)
    drawn = torch.tensor(rfvi.to_arviz(bnn, x, y).posterior["f"].values[0, 0])
    rfvi.save(bnn, tmp_path / "model")
    served = bnn.predictor()(x)
    for probs in (f.softmax(1), drawn.softmax(1), rfvi.load(tmp_path / "model").predict(x).probs, served[0]):
        torch.testing.assert_close(probs.float(), expected.probs, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(served[1], expected.novelty)


def test_novelty_is_the_documented_formula():
    bnn = small_bnn().double()
    x, y = blobs()
    train(bnn, x.double(), y, 30)
    held_out, labels = blobs(seed=1)
    p, known = bnn.calibrate((held_out, labels)).predict(3 * torch.randn(20, x.shape[1])), bnn.predict(held_out)

    def signs(p, distances):
        loc = p.loc[0].numpy()
        size = np.linalg.norm(p.features - known.features.mean(0), axis=1)
        far, of_classes, of_all = (np.log1p(squared.numpy().min(1)) for squared in distances)
        return np.stack([np.log(size / (1 + loc.max(1) - loc.mean(1))), of_classes, of_classes - of_all, far])

    unit = nn.functional.normalize
    fits = [
        FeatureDensity.fit(known.features, labels, len(labels), mixed_units=True),
        FeatureDensity.fit(unit(known.features), labels, len(labels)),
        FeatureDensity.fit(unit(known.features), 0 * labels, len(labels)),
    ]
    usual = signs(known, [squared for _, squared in fits])
    points = (p.features, unit(p.features), unit(p.features))
    new = [torch.cdist((h - d.origin) @ d.whitener, d.centres) ** 2 for h, (d, _) in zip(points, fits, strict=True)]
    z = (signs(p, new) - usual.mean(1, keepdims=True)) / usual.std(1, ddof=1, keepdims=True).clip(0.05)
    expected = z[0] + (z[1] + z[2]) / 2 - 4 / 1.5 * special.log_expit(-1.5 * (z[3] - 2))
    np.testing.assert_allclose(p.novelty, expected, rtol=1e-6, atol=1e-6)


def test_a_frozen_backbones_cached_profiles_calibrate_as_fresh_ones_do():
    run = rfvi.training.prepare(networks.small_cnn(3, image_size=8), grains(1500), freeze_backbone=True, epochs=1)
    assert run.bnn is not run.whole and len(run.splits.sample) < len(run.splits.train)
    bnn, x = run.run().finish(), grains(20, 3)[0]
    cached = bnn.predict(x)
    run.splits.calibrate(bnn)
    assert bnn.calibration.has_evidence
    torch.testing.assert_close(bnn.predict(x).probs, cached.probs, atol=1e-3, rtol=1e-3)
    torch.testing.assert_close(bnn.predict(x).novelty, cached.novelty, atol=1e-2, rtol=1e-2)


def test_familiar_rows_that_are_also_held_out_change_nothing():
    bnn, (x, y), (more, more_y) = untrained(), grains(60, 1), grains(90, 2)
    expected = bnn.calibrate((x, y), familiar=(more, more_y)).predict(x)
    p = bnn.calibrate((x, y), familiar=(torch.cat([more, x]), torch.cat([more_y, y]))).predict(x)
    torch.testing.assert_close(p.reference.novelties, expected.reference.novelties, atol=1e-2, rtol=1e-2)
    assert torch.equal(bnn.calibrate((x, y), familiar=(x, y)).predict(x).probs, bnn.calibrate((x, y)).predict(x).probs)


def test_folds_rule_out_the_evidence_and_class_weights_do_not():
    x, y = blobs()
    options = {"epochs": 3, "progress": False}
    assert rfvi.fit(networks.mlp(4, 3), (x, y), **options).calibration.has_evidence
    assert rfvi.fit(networks.mlp(4, 3), (x, y), class_weight="balanced", **options).calibration.has_evidence
    assert not rfvi.fit_ensemble(networks.mlp(4, 3), (x, y), members=2, folds=True, **options).calibration.has_evidence


class WithPositions(nn.Module):
    def __init__(self):
        super().__init__()
        self.image, self.positions = nn.Conv2d(1, 4, 3), nn.Conv2d(1, 4, 3)

    def forward(self, x):
        frames = x.reshape(-1, 1, 8, 8)
        maps = self.image(frames) + self.positions(torch.eye(8)[None, None])
        return maps.relu().mean((2, 3)).view(len(x), -1, 4).mean(1)


def test_constant_layers_and_folded_frames_keep_the_profiles_width():
    bnn, (x, y) = BNN(WithPositions(), 4, likelihoods.Categorical(3), 100), grains(30)
    together = bnn.calibrate((x, y)).predict(x)
    torch.testing.assert_close(bnn.predict(x[:1]).novelty, together.novelty[:1], atol=1e-2, rtol=1e-2)
    clips = x[:, None]
    bnn.calibrate((clips, y))
    assert bnn.predict(clips.repeat(1, 2, 1, 1, 1)).novelty.isfinite().all()


def test_a_tie_between_two_classes_is_not_the_strangest_input():
    x = torch.randn(500, 4)
    bnn = BNN(nn.Identity(), 4, likelihoods.Categorical(2), 100)
    bnn.posterior.loc.data = torch.tensor([[-1.0, 0, 0, 0, 0], [1, 0, 0, 0, 0]])
    bnn.calibrate((x, torch.bernoulli((2 * x[:, 0]).sigmoid()).long()))
    assert bnn.predict(torch.tensor([[0.0, 1, 1, 0], [1, 4, 4, 0]])).is_novel(0.05).tolist() == [False, True]


def test_a_calibrated_ensemble_leaves_out_its_members_evidence():
    members, held_out, x = [untrained(), untrained()], grains(300, 1), grains(20, 3)[0]
    ensemble = rfvi.Ensemble(members)
    torch.testing.assert_close(ensemble.predict(x).probs, sum(member.predict(x).probs for member in members) / 2)
    plain = torch.cat([member.raw_prediction(x).loc / member.calibration.scale for member in members])
    torch.testing.assert_close(ensemble.read((x, held_out[1][:20]))[0].loc, plain, atol=1e-3, rtol=1e-3)
    assert ensemble.calibrate(held_out).calibration.has_evidence
    torch.testing.assert_close(ensemble.raw_prediction(x).loc, plain, atol=1e-3, rtol=1e-3)
