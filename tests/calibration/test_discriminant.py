"""The linear discriminant that calibration may add to a classifier's logits."""

import torch
from pyro.infer import Predictive

import pyro_rfvi as rfvi
from pyro_rfvi import networks
from tests.toys import blobs, grains, small_bnn, untrained_cnn


def test_it_is_the_gaussians_log_density_and_helps_only_when_asked():
    (x, y), bnn = grains(300, 3), untrained_cnn()
    p, density = bnn.predict(x), bnn.calibration.novelty.far
    squared = torch.cdist((p.channel_stats - density.origin) @ density.whitener, density.centres).square()
    ratio = bnn.calibration.shift(p.features, p.channel_stats) / (squared.mean(1, keepdim=True) - squared)
    assert ratio.median() > 0 and (ratio / ratio.median() - 1).abs().median() < 1e-3
    assert (p.label == y).float().mean() > 0.8

    plain = untrained_cnn(discriminant=False)
    calibrated = plain.predict(x).label
    plain.calibration.expire()
    assert torch.equal(calibrated, plain.predict(x).label)


def test_without_convolutions_the_discriminant_reads_the_features():
    bnn, (x, y) = small_bnn(), blobs(300, seed=2)
    p = bnn.calibrate(blobs(300, seed=1), discriminant=True).predict(x)
    assert p.channel_stats is None and (p.label == y).float().mean() > 0.9


def test_a_useless_discriminant_gets_next_to_no_weight():
    bnn, (x, y) = untrained_cnn(), grains(300, 1)
    bnn.calibrate((x, y[torch.randperm(300)]))
    assert (bnn.predict(grains(300, 3)[0]).probs - 1 / 3).abs().mean() < 0.05


def test_its_logit_for_absent_and_single_classes_is_finite():
    bnn, (x, y) = untrained_cnn(), grains(60, 1)
    for labels in (y % 2, torch.where(torch.arange(60) == 0, 2, y % 2)):
        p = bnn.calibrate((x, labels)).predict(x)
        assert p.log_prob(y).isfinite().all() and p.novelty.isfinite().all()


def test_every_way_to_predict_includes_the_discriminant(tmp_path):
    bnn, (x, y) = untrained_cnn(), grains(6, 3)
    expected = bnn.predict(x)
    f = Predictive(bnn.model, guide=bnn.guide, num_samples=1)(x)["f"].reshape(6, 3)
    drawn = torch.tensor(rfvi.to_arviz(bnn, x, y).posterior["f"].values[0, 0])
    rfvi.save(bnn, tmp_path / "model")
    served = bnn.predictor()(x)
    for probs in (f.softmax(1), drawn.softmax(1), rfvi.load(tmp_path / "model").predict(x).probs, served[0]):
        torch.testing.assert_close(probs.float(), expected.probs, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(served[1], expected.novelty)


def test_a_frozen_backbones_cached_statistics_calibrate_as_fresh_ones_do():
    run = rfvi.training.prepare(networks.small_cnn(3, image_size=8), grains(1500), freeze_backbone=True, epochs=1)
    assert run.is_cached and len(run.splits.sample) < len(run.splits.train)
    bnn, x = run.run().finish(), grains(20, 3)[0]
    cached = bnn.predict(x)
    run.splits.calibrate(bnn)
    assert bnn.calibration.has_discriminant
    torch.testing.assert_close(bnn.predict(x).probs, cached.probs, atol=1e-3, rtol=1e-3)
    torch.testing.assert_close(bnn.predict(x).novelty, cached.novelty, atol=1e-2, rtol=1e-2)


def test_familiar_rows_that_are_also_held_out_change_nothing():
    bnn, (x, y), (more, more_y) = untrained_cnn(), grains(60, 1), grains(90, 2)
    expected = bnn.calibrate((x, y), familiar=(more, more_y)).predict(x)
    p = bnn.calibrate((x, y), familiar=(torch.cat([more, x]), torch.cat([more_y, y]))).predict(x)
    torch.testing.assert_close(p.held_out.novelty, expected.held_out.novelty, atol=1e-2, rtol=1e-2)
    assert torch.equal(bnn.calibrate((x, y), familiar=(x, y)).predict(x).probs, bnn.calibrate((x, y)).predict(x).probs)


def test_folds_rule_out_the_discriminant_and_class_weights_do_not():
    x, y = blobs()
    options = {"epochs": 3, "progress": False}
    assert rfvi.fit(networks.mlp(4, 3), (x, y), **options).calibration.has_discriminant
    assert rfvi.fit(networks.mlp(4, 3), (x, y), class_weight="balanced", **options).calibration.has_discriminant
    assert not rfvi.fit_ensemble(
        networks.mlp(4, 3), (x, y), members=2, folds=True, **options
    ).calibration.has_discriminant


def test_a_calibrated_ensemble_leaves_out_its_members_discriminants():
    members, held_out, x = [untrained_cnn(), untrained_cnn()], grains(300, 1), grains(20, 3)[0]
    ensemble = rfvi.Ensemble(members)
    torch.testing.assert_close(ensemble.predict(x).probs, sum(member.predict(x).probs for member in members) / 2)
    plain = torch.cat([member.raw_prediction(x).loc / member.calibration.scaling.scale for member in members])
    torch.testing.assert_close(ensemble.read((x, held_out[1][:20]))[0].loc, plain, atol=1e-3, rtol=1e-3)
    assert ensemble.calibrate(held_out).calibration.has_discriminant
    torch.testing.assert_close(ensemble.raw_prediction(x).loc, plain, atol=1e-3, rtol=1e-3)


def test_the_choice_of_it_is_kept_for_the_next_calibration(tmp_path):
    rfvi.save(untrained_cnn(), tmp_path / "model")
    bnn, held_out = rfvi.load(tmp_path / "model"), grains(60)
    assert bnn.calibrate(held_out).calibration.has_discriminant
    assert not bnn.calibrate(held_out, discriminant=False).calibrate(held_out).calibration.has_discriminant
