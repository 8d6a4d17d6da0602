"""Calibration gives rare classes their true rates, whatever training made of them."""

import pytest
import torch
from pyro.infer import Predictive
from torch.distributions import Categorical

import pyro_rfvi as rfvi
from pyro_rfvi import likelihoods, networks
from pyro_rfvi.models import AllLayersBNN

from .test_calibration import linear


def draw(size, rates):
    """Gaussian classes, for which the true logits are x + log(rates)."""
    y = Categorical(rates).sample((size,))
    return torch.eye(len(rates))[y] + torch.randn(size, len(rates)), y


def skewed(rates, share=1.0, class_weight=True, std=None):
    """The model that balanced training reaches, or one that went only a `share` of the way."""
    bnn = linear(likelihoods.Categorical(len(rates), 1 / rates if class_weight else None), torch.eye(len(rates)), std)
    bnn.posterior.loc.data[:, -1] = (1 - share) * rates.log()
    return bnn


def assert_true(probs, x, rates, tolerance=0.015):
    truth = (x + rates.log()).softmax(-1)
    assert (probs - truth).abs().sum(-1).mean() / 2 < 2 * tolerance
    torch.testing.assert_close(probs.mean(0), truth.mean(0), rtol=10 * tolerance, atol=0)


RARE = torch.tensor([0.94, 0.06])
ZIPF = 1 / torch.arange(1.0, 41) / (1 / torch.arange(1.0, 41)).sum()


@pytest.mark.parametrize("share", [0, 0.4, 1])
@pytest.mark.parametrize("rates", [RARE, ZIPF])
def test_as_much_of_the_skew_is_taken_out_as_there_is(rates, share):
    x = draw(2000, rates)[0]
    assert_true(skewed(rates, share).calibrate(draw(6000, rates)).predict(x).probs, x, rates)


@pytest.mark.parametrize("case", ["class weights", "resampled", "uninformed"])
def test_the_discriminant_keeps_the_rates(case):
    bnn, x = skewed(RARE, share=case != "uninformed", class_weight=case == "class weights"), draw(2000, RARE)[0]
    bnn.posterior.loc.data[:, :-1] *= case != "uninformed"
    bnn.calibration.with_discriminant = True
    assert_true(bnn.calibrate(draw(6000, RARE)).predict(x).probs, x, RARE)


def test_balanced_classes_get_no_offset():
    rates = torch.ones(20) / 20
    bnn = skewed(rates, class_weight=False)
    bnn.calibration.with_discriminant = True
    assert not bnn.calibrate(draw(400, rates)).calibration.has_offset


def test_every_way_to_predict_has_the_true_rates(tmp_path):
    bnn, x = skewed(RARE, std=0.01).calibrate(draw(6000, RARE)), draw(300, RARE)[0]
    rfvi.save(bnn, tmp_path / "model")
    restored = skewed(RARE, std=0.01)
    restored.load_state_dict(bnn.state_dict())
    for probs in (
        bnn.predict(x, samples=50).probs,
        bnn.predictor()(x)[0],
        Predictive(bnn.model, guide=bnn.guide, num_samples=20)(x)["f"].reshape(20, 300, 2).softmax(-1).mean(0),
        rfvi.load(tmp_path / "model").predict(x).probs,
        restored.predict(x).probs,
    ):
        assert_true(probs, x, RARE)


@pytest.mark.parametrize("discriminant", [False, True])
def test_a_sampled_networks_predictive_has_the_true_rates(discriminant):
    bnn, x = skewed(RARE, share=not discriminant), draw(300, RARE)[0]
    model = AllLayersBNN(bnn.backbone, 2, bnn.likelihood, 100)
    model.posterior.loc.data = bnn.posterior.loc.data * (not discriminant)
    model.calibration.with_discriminant = discriminant
    model.calibrate(draw(6000, RARE))
    f = Predictive(model.model, guide=model.guide, num_samples=5)(x)["f"]
    assert_true(f.reshape(5, 300, 2).softmax(-1).mean(0), x, RARE)


def test_the_folds_nll_is_the_calibrated_models():
    options = {"class_weight": "balanced", "epochs": 4, "lr": 0.02, "seed": 0, "progress": False}
    x, y = draw(3000, RARE)
    model = rfvi.fit_ensemble(networks.mlp(2, 2, (8,)), (x, y), folds=True, **options)
    assert model.recipe["held_out_nll"] == pytest.approx(-model.predict(x).log_prob(y).mean().item(), abs=0.02)


@pytest.mark.parametrize("calibrated", [0, 2])
def test_an_ensemble_takes_out_what_its_members_have_not(calibrated):
    members, held_out, x = [skewed(RARE), skewed(RARE)], draw(6000, RARE), draw(2000, RARE)[0]
    for member in members[:calibrated]:
        member.calibrate(held_out)
    ensemble = rfvi.Ensemble(members).calibrate(held_out)
    assert_true(ensemble.predict(x).probs, x, RARE)
    assert_true(ensemble.predictor()(x)[0], x, RARE)


@pytest.mark.parametrize("folds", [None, False, True])
def test_fitting_with_class_weights(folds):
    train, (x, y) = draw(3000, RARE), draw(4000, RARE)
    options = {"class_weight": "balanced", "epochs": 4, "lr": 0.02, "seed": 0, "progress": False}
    if folds is None:
        model = rfvi.fit(networks.mlp(2, 2, (8,)), train, **options)
    else:
        model = rfvi.fit_ensemble(networks.mlp(2, 2, (8,)), train, members=2, folds=folds, **options)
    probs = model.predict(x).probs
    assert probs[:, 1].mean() == pytest.approx(0.06, abs=0.02)
    balanced = (probs * model.likelihood.class_weight).argmax(1)
    assert min((balanced[y == label] == label).float().mean() for label in (0, 1)) > 0.6  # 0.76 at best


def test_the_classwise_error_shows_what_the_top_label_hides():
    """Every answer is class 0 with the right confidence, and the rest goes to the wrong one of two rare classes."""
    bnn = linear(likelihoods.Categorical(3), torch.zeros(3, 1))
    bnn.posterior.loc.data[:, -1] = torch.tensor([0.7, 0.05, 0.25]).log()
    scores = rfvi.evaluate(bnn, (torch.zeros(100, 1), torch.tensor([0] * 70 + [1] * 25 + [2] * 5)))
    assert [scores["ece"], scores["classwise_ece"]] == pytest.approx([0, 0.4 / 3], abs=1e-6)
