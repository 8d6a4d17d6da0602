"""What every novelty score promises. A new one is tested here as soon as it is exported."""

import copy
import pickle
from functools import partial

import pytest
import torch
from sklearn.ensemble import IsolationForest
from torch import nn

import pyro_rfvi as rfvi
from pyro_rfvi import BNN, likelihoods, novelty
from pyro_rfvi.runtime.parts import settings_of
from tests.toys import blobs, curve, grains, small_bnn, untrained_cnn


class Distance(novelty.Score):
    """A user's own, which declares nothing beforehand."""

    def fit(self, p, data):
        self.centre, self._unit = data.features.mean(0), data.features.std().item()
        return self(p)

    def forward(self, p):
        return (p.features - self.centre).norm(dim=1) / self._unit


EXPORTED = [getattr(novelty, name) for name in novelty.__all__]
BUILT_IN = [kind for kind in EXPORTED if issubclass(kind, novelty.Score) and kind is not novelty.Score]
every_score = pytest.mark.parametrize("kind", [*BUILT_IN, Distance])


def corners(size):
    """Three classes, each along its own axis, and a linear model that knows them."""
    y = torch.arange(size) % 3
    bnn = BNN(nn.Identity(), 6, likelihoods.Categorical(3), 100)
    bnn.posterior.loc.data = torch.eye(3, 7)
    return bnn, 3 * torch.eye(3, 6)[y] + torch.randn(size, 6), y


def answers(p):
    return p.novelty, p.is_novel(0.2), p.probs


@every_score
def test_it_flags_the_rate_that_is_asked_for_and_finds_a_new_class(kind):
    flagged = []
    for _ in range(20):
        bnn, x, y = corners(499)
        p = bnn.calibrate((x[:49], y[:49]), familiar=(x[49:99], y[49:99]), novelty=kind()).predict(x[99:])
        flagged.append(p.is_novel(0.2).float().mean())
    assert torch.stack(flagged).mean() == pytest.approx(0.2, abs=0.04)
    new = torch.tensor([0, 0, 0, 6, 0, 0]) + 0.3 * torch.randn(100, 6)
    assert rfvi.evaluate(bnn, (x, y), ood={"new": new})["auroc_new"] > 0.85


@every_score
def test_an_inputs_score_is_its_own_and_the_probabilities_do_not_depend_on_it(kind):
    bnn, x = untrained_cnn(), grains(20, 3)[0]
    before = bnn.predict(x).probs
    p = bnn.calibrate(grains(300, 1), familiar=grains(600, 2), novelty=kind()).predict(x)
    assert p.novelty.shape == (20,) and torch.equal(p.probs, before)
    for part in (p[5:9], p.to("cpu")[5:9], bnn.predict(x[5:9]), bnn.predict(x[5:9], batch_size=1)):
        torch.testing.assert_close(part.novelty, p.novelty[5:9], atol=1e-3, rtol=1e-3)


@every_score
def test_every_way_to_keep_a_model_keeps_it(kind, tmp_path):
    bnn, x, own = untrained_cnn(novelty=kind()), 1.2 * grains(20, 3)[0], {"novelty": kind()} if kind is Distance else {}
    rfvi.save(bnn, tmp_path / "model")
    other = untrained_cnn(False, **own)
    other.load_state_dict(bnn.state_dict())
    for model in (rfvi.load(tmp_path / "model", **own), other, copy.deepcopy(bnn), pickle.loads(pickle.dumps(bnn))):
        torch.testing.assert_close(answers(model.predict(x)), answers(bnn.predict(x)), atol=0, rtol=0)
        assert type(model.calibrate(grains(30)).calibration.novelty) is kind


@every_score
def test_it_exports(kind):
    bnn, x, y = corners(60)
    predictor = bnn.calibrate((x, y), novelty=kind()).predictor()
    program = torch.export.export(predictor, (x[:2],), dynamic_shapes=({0: torch.export.Dim("batch")},))
    torch.testing.assert_close(program.module()(2 * x)[1], bnn.predict(2 * x).novelty)


@every_score
def test_it_follows_the_models_dtype_and_leaves_the_given_score_and_earlier_predictions_alone(kind):
    (bnn, x, y), given = corners(60), kind()
    unread, expected = bnn.calibrate((x, y), novelty=given).predict(x), bnn.predict(x).novelty
    assert not any(buffer.numel() for buffer in given.buffers())
    torch.testing.assert_close(bnn.double().predict(x).novelty, expected.double(), atol=1e-3, rtol=1e-3)
    bnn.calibrate((2 * x, y))
    assert torch.equal(unread.novelty, expected)


@every_score
@pytest.mark.parametrize("size", [2, 5, 40])
def test_few_and_identical_rows_give_finite_scores(kind, size):
    bnn, x, y = corners(size)
    for rows in (x, x[:1].repeat(size, 1) + torch.tensor([1.0, 0, 0, 0, 0, 0])):
        assert bnn.calibrate((rows, y), novelty=kind()).predict(x).novelty.isfinite().all()


@every_score
@pytest.mark.parametrize("members", [1, 2])
def test_fit_takes_it_for_a_regression_or_refuses_before_training(kind, members):
    (x, y), epochs = curve(200), []
    options = {"epochs": 2, "progress": False, "novelty": kind(), "callback": lambda *_: epochs.append(1)}
    fit, options = (rfvi.fit, options) if members == 1 else (rfvi.fit_ensemble, options | {"members": members})
    if kind is novelty.Energy:
        with pytest.raises(ValueError, match="Energy needs logits"):
            fit(rfvi.networks.mlp(4, 1), (x, y), **options)
        assert not epochs
    else:
        model = fit(rfvi.networks.mlp(4, 1), (x, y), **options)
        assert type(model.calibration.novelty) is kind and model.predict(x).is_novel(0.1).float().mean() < 0.4


def test_constants_are_saved_with_the_tables(tmp_path):
    bnn, x, y = corners(60)
    for score in (novelty.Joint(far_weight=1.0), novelty.KNN(k=3)):
        rfvi.save(bnn.calibrate((x, y), novelty=score), tmp_path / "model")
        loaded = rfvi.load(tmp_path / "model")
        assert settings_of(loaded.calibration.novelty) == settings_of(score)
        assert torch.equal(loaded.predict(2 * x).novelty, bnn.predict(2 * x).novelty)


class Forest(novelty.Score):
    """It holds an object that only pickle can keep, and a layer that must not be left training."""

    def __init__(self):
        super().__init__()
        self._forest, self.dropout = IsolationForest(n_estimators=5, random_state=0), nn.Dropout()

    def fit(self, p, data):
        self._forest.fit(data.features.numpy())
        return self(p)

    def forward(self, p):
        return -torch.tensor(self._forest.score_samples(self.dropout(p.features).numpy()))


@pytest.mark.parametrize("fit", [rfvi.fit, partial(rfvi.fit_ensemble, members=2)])
def test_a_state_dict_holds_all_that_a_score_keeps(fit, tmp_path):
    network, (x, y), options = rfvi.networks.mlp(4, 3), blobs(), {"epochs": 2, "progress": False, "device": "cpu"}
    model = fit(network, (x, y), novelty=Forest(), checkpoint=tmp_path, **options).train()
    other = fit(network, (x, y), **options)
    other.calibration.choose(Forest())
    other.load_state_dict(pickle.loads(pickle.dumps(model.state_dict())))
    assert torch.equal(other.predict(x).novelty, model.predict(x).novelty)
    with pytest.raises(TypeError, match="cannot hold the novelty score's '_forest'"):
        rfvi.save(model, tmp_path / "model")


def test_a_score_that_fails_later_is_not_taken_for_in_distribution():
    bnn, x, y = corners(60)
    bnn.calibrate((x, y), novelty=Distance()).calibration.novelty._unit = torch.nan
    assert bnn.predict(x).is_novel().all()
    del bnn.calibration.novelty._unit
    with pytest.raises(AttributeError, match="no attribute '_unit'"):
        bnn.predict(x).is_novel()


def test_load_names_what_is_wrong_with_a_score(tmp_path):
    bnn = small_bnn().calibrate(blobs(), novelty=Distance())
    bnn.calibration.novelty.late = nn.Linear(2, 2)
    rfvi.save(bnn, tmp_path / "model")
    with pytest.raises(TypeError, match="must be an instance"):
        rfvi.load(tmp_path / "model", novelty=Distance)
    with pytest.raises(ValueError, match="build its layers in __init__"):
        rfvi.load(tmp_path / "model", novelty=Distance())


def test_a_users_score_is_never_replaced_by_a_built_in_one_of_its_name(tmp_path):
    bnn = small_bnn().calibrate(blobs(), novelty=type("KNN", (Distance,), {})())
    rfvi.save(bnn, tmp_path / "model")
    for load in (lambda: rfvi.load(tmp_path / "model"), lambda: small_bnn().load_state_dict(bnn.state_dict())):
        with pytest.raises(ValueError, match="whose code is not saved"):
            load()


@pytest.mark.parametrize(
    "score",
    [
        novelty.KNN,
        "knn",
        type("Wide", (novelty.Score,), {"forward": lambda self, p: p.features})(),
        type("Undefined", (novelty.Score,), {"forward": lambda self, p: torch.nan * p.entropy})(),
    ],
)
def test_a_wrong_score_is_refused_and_the_calibration_stays(score):
    bnn, x, y = corners(60)
    expected = answers(bnn.calibrate((x, y)).predict(x))
    with pytest.raises((TypeError, ValueError), match=r"must be an instance|must return a tensor of shape \(60,\)"):
        bnn.calibrate((2 * x, y), novelty=score)
    torch.testing.assert_close(answers(bnn.predict(x)), expected, atol=0, rtol=0)
