"""Bad input gives the right result or an early error that names the cause. docs/limits.md has the table."""

import copy
import json

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import pyro_rfvi as rfvi
from pyro_rfvi import likelihoods, networks
from pyro_rfvi.networks.standardize import Standardize
from pyro_rfvi.training import prepare, standardize
from tests.toys import blobs, curve, small_bnn, train
from tests.training.test_fit import QUIET, Listed, assert_same, fit

X, Y = blobs()
AMOUNTS = curve()[1]
WORDS = np.array(["cat", "dog", "owl"])[Y]


class Once(IterableDataset):
    def __init__(self, x, y):
        self.rows = zip(x, y, strict=True)

    def __iter__(self):
        return self.rows


class Through(nn.Module):
    """A network that applies a function to its inputs first."""

    def __init__(self, function, network):
        super().__init__()
        self.function, self.network = function, network

    def forward(self, x):
        return self.network(self.function(x))


def spoiled(values, value=torch.nan):
    values = values.double().clone()
    values[70] = value
    return values


def refuses(message, network, data, entry=rfvi.fit, **options):
    with pytest.raises((ValueError, TypeError), match=message):
        entry(network, data, callback=lambda *_: pytest.fail("it trained"), **QUIET, **options)


def first_layer(network, x, y=Y, **options):
    """The `Standardize` that `fit` would add, if any."""
    backbone = prepare(network, (x, y), seed=0, device="cpu", **options).bnn.backbone
    return next((layer for layer in backbone.modules() if isinstance(layer, Standardize)), None)


def cnn(channels=1):
    return nn.Sequential(nn.Conv2d(channels, 4, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 3))


@pytest.fixture(scope="module")
def classifier():
    return fit(networks.mlp(4, 3, activation=nn.Tanh), (X, Y), epochs=2)


@pytest.fixture
def timm_name(monkeypatch):
    """Stands for a pretrained network without fetching one."""
    monkeypatch.setitem(prepare.__globals__, "from_timm", lambda name, num_outputs: (networks.mlp(4, 1), None))
    return "pretrained"


FORMS = {
    "tensors": lambda x, y: (x, y),
    "arrays": lambda x, y: (np.asarray(x), np.asarray(y)),
    "frames": lambda x, y: (pd.DataFrame(np.asarray(x)), pd.Series(np.asarray(y))),
    "lists": lambda x, y: (x.tolist(), y.tolist()),
    "dataset": lambda x, y: Listed(zip(x, y.tolist(), strict=True)),
    "loader": lambda x, y: DataLoader(Listed(zip(x, y.tolist(), strict=True)), 32),
}
BAD = {
    "from 0 to 2, got 3": (X, Y + 1),
    "from 0 to 2, got -1": (X, Y - 1),
    "from 0 to 2, got 1000000000": (X, spoiled(Y, 1e9).long()),
    "'cat'.*encode labels": (X, WORDS),
    "hold nan in row": (spoiled(X), Y),
    "hold -?inf in row": (spoiled(X, -torch.inf), Y),
    r"hold 1e\+30 in row": (spoiled(X, 1e30), Y),
    "no rows": (X[:0], Y[:0]),
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_bad_data_are_named_by_every_interface(classifier, form):
    before = copy.deepcopy(classifier)
    for message, pair in BAD.items():
        data = form(*pair)
        refuses(message, networks.mlp(4, 3), data)
        refuses(message, networks.mlp(4, 3), data, rfvi.fit_ensemble)
        refuses(message, networks.mlp(4, 3), (X, Y), validation=data)
        for call in (rfvi.BNN.calibrate, rfvi.evaluate, rfvi.to_arviz, lambda bnn, d: rfvi.Trajectory(bnn).record(d)):
            with pytest.raises((ValueError, TypeError), match=message):
                call(classifier, data)
    assert_same(classifier, before)


@pytest.mark.parametrize("message", BAD)
def test_a_bad_batch_leaves_the_weights_of_your_own_loop_alone(message):
    bnn = small_bnn(batch_norm=True)
    before = copy.deepcopy(bnn)
    with pytest.raises((ValueError, TypeError), match=message):
        train(bnn, *BAD[message], steps=1)
    torch.testing.assert_close(list(bnn.parameters()), list(before.parameters()), rtol=0, atol=0)
    assert bnn.backbone[1].running_var.isfinite().all()


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_a_bad_row_is_found_by_its_number(form):
    refuses("nan in row 70,", networks.mlp(4, 3), form(spoiled(X), Y))
    refuses("infinite values, the first in row 70", networks.mlp(4, 1), form(X, spoiled(AMOUNTS, torch.inf)))


@pytest.mark.parametrize(
    ("message", "outputs", "data", "likelihood"),
    [
        ("same number of rows", 3, (X, Y[1:]), None),
        ("differ in length", 3, ([[1.0, 2.0], [1.0]], [0, 1]), None),
        ("<NA> in row 70: fill in", 3, (pd.DataFrame(spoiled(X).numpy()).astype("Float64"), Y), None),
        ("read the data first", 3, "train.csv", None),
        ("read only once", 3, zip(X, Y, strict=True), None),
        ("read only once", 3, (iter(X), iter(Y)), None),
        ("Every label is 0", 1, (X, 0 * Y), likelihoods.Bernoulli()),
        ("column 0 is constant, at 5", 1, (X, 0 * AMOUNTS + 5), None),
        ("column 1 is constant", 2, (X, torch.stack([AMOUNTS, 0 * AMOUNTS], 1)), None),
        ("Pass integer labels", 3, (X, Y.float()), None),
        (r"Bernoulli\(1\)", 1, (X, (Y > 0).float()), None),
        ("all 0 or 1", 3, (X, torch.eye(3)[Y]), None),
        ("change their units", 1, (X, 1e-200 * AMOUNTS.double()), None),
        ("as a count", 1, (X, 10**9 + Y), likelihoods.Poisson()),
        ("subtract its mean", 3, (X.double() + 1e9, Y), None),
    ],
)
def test_other_mistakes_are_named_before_training(message, outputs, data, likelihood):
    refuses(message, networks.mlp(4, outputs), data, likelihood=likelihood)


def test_an_iterator_inside_a_dataset_is_named():
    refuses("only once", networks.mlp(4, 3), DataLoader(Once(X, Y), 32), validation=(X, Y))
    refuses("only once", networks.mlp(4, 3), (X, Y), validation=Once(X, Y))


def test_lists_give_the_same_model_as_tensors():
    network = networks.mlp(4, 3)
    expected = fit(network, (X, Y), epochs=2)
    for form in ([X.tolist(), Y.tolist()], (list(X), list(Y)), (list(X.numpy()), list(Y.numpy()))):
        assert_same(fit(network, form, epochs=2), expected)
    assert len(expected.predict(X[:2].tolist())) == 2


@pytest.mark.parametrize("labels", [[1, 2, 3], [0, 2, 5]])
def test_labels_keep_their_numbers_under_a_new_head(timm_name, labels):
    (x, y), labels = blobs(seed=1), torch.tensor(labels)
    p = fit(timm_name, (X, labels[Y]), epochs=30).predict(x)
    assert p.probs.shape[1] == labels[-1] + 1
    assert (p.label == labels[y]).float().mean() > 0.9
    assert p.probs[:, labels].sum(1).mean() > 0.97


def test_a_new_head_is_not_sized_from_doubtful_labels(timm_name):
    refuses("reach 1,000,000,002, but only 3 occur", timm_name, (X, Y + 10**9))
    refuses("got -1", timm_name, (X, Y - 1))
    refuses("Every label is 0", timm_name, (X, 0 * Y))
    refuses("whole numbers from 1 to 3", timm_name, (X, Y + 1.0))
    refuses("normalised", timm_name, (255 * torch.rand(96, 4), Y))


def test_validation_classes_are_matched_by_name():
    data, held_out = Listed(zip(X, Y, strict=True)), Listed((x, 0) for x in X[Y == 2])
    data.classes, held_out.classes = ["cat", "dog", "owl"], ["owl"]
    assert prepare(networks.mlp(4, 3), data, validation=held_out).splits.validation.targets.unique().tolist() == [2]


def test_a_class_with_one_example_is_warned_of():
    with pytest.warns(UserWarning, match=r"Classes \[3\] have one example"):
        bnn = fit(networks.mlp(4, 4), (X, spoiled(Y, 3).long()))
    assert rfvi.evaluate(bnn, blobs(seed=1))["accuracy"] > 0.8


def test_fewer_examples_than_features():
    bnn, (x, y) = fit(networks.mlp(300, 3), blobs(24, width=300)), blobs(width=300, seed=1)
    scores = rfvi.evaluate(bnn, (x, y), ood={"far": 5 * torch.randn(50, 300)})
    assert scores["accuracy"] > 0.9
    assert np.isfinite(list(scores.values())).all()


def test_large_counts_start_from_their_mean():
    x, y = curve(200)
    rate = 1e5 * (0.3 * y).exp()
    bnn = fit(networks.mlp(4, 1), (x, torch.poisson(rate)), likelihood=likelihoods.Poisson(), method="map", epochs=20)
    assert (bnn.predict(x).mean / rate).log().square().mean().sqrt() < 0.1


@pytest.mark.parametrize(("shift", "unit"), [(1e9, 1), (0, 1e-9)])
def test_your_own_loop_asks_for_extreme_targets_to_be_standardised(shift, unit):
    (x, y), bnn = curve(), small_bnn(likelihoods.Gaussian())
    targets = shift + unit * y.double()
    with pytest.raises(ValueError, match=r"likelihood\.standardize"):
        train(bnn, x, targets)
    bnn.likelihood.standardize(targets)
    train(bnn, x, targets, steps=60)
    assert rfvi.evaluate(bnn, (x, targets))["rmse"] < 0.3 * unit


def test_unscaled_columns_are_learned_as_well_as_scaled_ones():
    network, (x, y), (x_test, y_test) = networks.mlp(4, 1), curve(200), curve(seed=1)
    clean = rfvi.evaluate(fit(network, (x, y), epochs=12), (x_test, y_test))["rmse"]
    for shift, units in [(0, [1e-3, 1e6, 1, 1]), (1e4, 1), (0, 1e-4), (5, [0.1, 1, 1, 1])]:
        raw, raw_test = (shift + torch.tensor(units) * values for values in (x, x_test))
        bnn = fit(network, (raw, y), epochs=12)
        assert rfvi.evaluate(bnn, (raw_test, y_test))["rmse"] < 1.1 * clean < 0.6 * y_test.std()
        assert bnn.predict(raw_test).is_novel(0.1).float().mean() < 0.35


@pytest.mark.parametrize("network", [networks.mlp(4, 3), nn.Linear(4, 3), Through(torch.clone, networks.mlp(4, 3))])
def test_a_saved_model_keeps_its_standardisation_and_shape(network, tmp_path):
    bnn, path = fit(network, (1e3 * X, Y), epochs=2), tmp_path / "model.safetensors"
    rfvi.save(bnn, path)
    for passed in [network] if isinstance(network, Through) else [network, None]:
        loaded = rfvi.load(path, passed)
        assert torch.equal(loaded.predict(1e3 * X).probs, bnn.predict(1e3 * X).probs)
        assert loaded.recipe["input_shape"] == [4]


def test_an_ensemble_learns_unscaled_columns():
    ensemble = rfvi.fit_ensemble(networks.mlp(4, 3), (1e4 + 1e-1 * X, Y), members=2, epochs=8, **QUIET)
    assert rfvi.evaluate(ensemble, (1e4 + 1e-1 * X, Y))["accuracy"] > 0.9


@given(st.floats(-1e6, 1e6), st.floats(-8, 8), st.floats(-1e9, 1e9))
@example(0.0, -1.0, 40.0)
@example(0.0, -8.0, 1e9)
def test_any_column_ends_near_unit_size_despite_an_outlier(shift, log_unit, outlier):
    column = (shift + curve(500)[0][:, :1].double()) * 10**log_unit
    table = torch.cat([column, (shift + outlier) * column.new_full((1, 1), 10**log_unit)])
    shift, unit = standardize.column_scales(table)
    scaled = (column - shift) / unit
    is_spread_by_the_outlier = unit == 1 and table.std() > 0.2  # it may be a rare event, among rounding errors
    assert (is_spread_by_the_outlier or scaled.std() > 0.15) and scaled.std() < 9
    assert scaled.mean().abs() < 2.2 * max(scaled.std(), 1)


def test_raw_images_are_standardised_by_channel():
    images = torch.rand(96, 3, 5, 5) * torch.tensor([255, 100, 50]).view(3, 1, 1)
    last = images.permute(0, 2, 3, 1)
    for x, network, axes in [
        (images, cnn(3), (0, 2, 3)),
        (last, Through(lambda x: x.permute(0, 3, 1, 2), cnn(3)), (0, 1, 2)),
        (images, nn.Sequential(nn.Flatten(), networks.mlp(75, 3)), (0, 2, 3)),
    ]:
        std, mean = torch.std_mean(first_layer(network, x)(x), axes)
        torch.testing.assert_close(torch.stack([std - 1, mean]), torch.zeros(2, 3), atol=0.1, rtol=0)


def test_inputs_of_unit_size_are_left_alone():
    one_hot = torch.eye(40)[torch.arange(96).clamp_max(39)]
    embeddings = nn.functional.normalize(torch.randn(96, 768))
    for x in (X, one_hot, embeddings, torch.rand(96, 20), torch.randn(96, 20).relu(), torch.ones(96, 2)):
        assert first_layer(networks.mlp(x.shape[1], 3), x) is None
    images = torch.rand(96, 1, 5, 5)
    assert first_layer(cnn(), images) is None
    assert first_layer(Through(lambda x: x / 255, cnn()), (255 * images).byte()) is None
    assert first_layer(nn.Sequential(nn.BatchNorm2d(1), cnn()), 255 * images) is None
    assert first_layer(cnn(), 255 * images, standardize=False) is None
    assert first_layer(cnn(), 255 * images, freeze_backbone=True) is None


def test_a_network_that_was_trained_on_raw_inputs_keeps_them():
    network = nn.Linear(4, 1)
    network.load_state_dict({"weight": torch.full((1, 4), 1e-3), "bias": torch.zeros(1)})
    assert first_layer(network, 1e3 * X, X.sum(1) + AMOUNTS) is None


def test_unscaled_inputs_that_cannot_be_standardised_are_refused():
    refuses("unscaled values", Through(lambda x: x[:, :3], networks.mlp(3, 3)), (1e3 * X, Y))
    refuses("unscaled values", Through(lambda x: x.float(), cnn()), ((255 * torch.rand(96, 1, 5, 5)).byte(), Y))


def test_shapes_that_a_network_would_accept_are_refused():
    images = torch.rand(96, 3, 4, 5)
    flat, pooled = (
        fit(network, DataLoader(TensorDataset(images, Y), 32), epochs=2)
        for network in (nn.Sequential(nn.Flatten(), nn.Linear(60, 3)), cnn(3))
    )
    for bnn, x in [(flat, images.permute(0, 2, 3, 1)), (flat, images.mT), (pooled, images[..., :4]), (flat, images[0])]:
        for call in (bnn.predict, lambda x, bnn=bnn: bnn.calibrate((x, Y[: len(x)]))):
            with pytest.raises(ValueError, match=r"trained on inputs of shape \(N, 3, 4, 5\)"):
                call(x)
    refuses(
        "trained on inputs of shape",
        nn.Sequential(nn.Flatten(), nn.Linear(60, 3)),
        (images, Y),
        validation=(images.permute(0, 2, 3, 1), Y),
    )
    resized = fit(cnn(3), (images, Y), validation=(images[..., :4], Y), epochs=2)
    assert json.dumps(resized.recipe["input_shape"]) == "[3, 4, null]"


def test_sequences_may_change_in_length_and_a_kernel_refuses_tokens():
    tokens, signals = torch.randint(9, (96, 6)), torch.randn(96, 6, 4)
    bag = nn.Sequential(nn.EmbeddingBag(9, 4), nn.Linear(4, 3))
    for network, x in [(bag, tokens), (Through(lambda x: x.mean(1), nn.Linear(4, 3)), signals)]:
        bnn = fit(network, (x, Y), epochs=2)
        torch.testing.assert_close(bnn.predict(torch.cat([x, x], 1)).probs, bnn.predict(x).probs)
    refuses("for tokens use", bag, (tokens, Y), method="tfvi-gp")


def test_a_frames_columns_must_keep_their_order():
    frame = pd.DataFrame(X.numpy(), columns=list("abcd"))
    bnn, shuffled = fit(networks.mlp(4, 3), (frame, Y), epochs=2), frame[list("dcba")]
    with pytest.raises(ValueError, match="trained on the columns"):
        bnn.predict(shuffled)
    refuses("trained on the columns", networks.mlp(4, 3), (frame, Y), validation=(shuffled, Y))
    assert torch.equal(bnn.predict(shuffled[bnn.recipe["columns"]]).probs, bnn.predict(X).probs)


@given(st.floats(0, 38))
def test_huge_inputs_give_an_answer_or_an_error_but_no_nan(power):
    bnn = rfvi.BNN(nn.Linear(4, 8), 8, likelihoods.Categorical(3), 96).calibrate((X, Y))
    if power < 13:
        p = bnn.predict(10**power * X)
        assert p.probs.isfinite().all()
        assert p.novelty.isfinite().all()
    elif power > 15:
        with pytest.raises(ValueError, match="beyond"):
            bnn.predict(10**power * X)


def test_sizes_beyond_the_limits_are_refused(classifier):
    with pytest.raises(ValueError, match="limit is 100,000"):
        likelihoods.Categorical(10**9)
    refuses("limit is 16,384", nn.Linear(20_000, 3), (torch.zeros(6, 20_000), Y[:6]))
    with pytest.raises(ValueError, match="fewer draws"):
        rfvi.to_arviz(classifier, X, Y, draws=10**9, outputs=[0])
