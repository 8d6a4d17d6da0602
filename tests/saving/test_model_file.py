"""`save` and `load` give back the same model, or say why not."""

import copy
import json
import os
import stat
import subprocess
import sys
from collections import OrderedDict
from dataclasses import replace

import numpy as np
import pytest
import timm
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from safetensors.torch import save_file
from torch import nn

import pyro_rfvi as rfvi
from pyro_rfvi import BNN, Ensemble, guides, likelihoods, networks, priors
from pyro_rfvi.models import SNGP, AllLayersBNN, SWAGNetwork
from pyro_rfvi.saving.container import to_json
from pyro_rfvi.saving.model_file import FORMAT
from tests.toys import blobs, curve, small_bnn, train
from tests.version_1 import write as version_1


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def answers(model, x):
    p = model.predict(x)
    return [p.loc, p.variance, p.novelty, *([p.probs] if hasattr(p, "probs") else [p.mean, p.std])]


def notes(model):
    """Every public attribute but the settings of training, so that a new one cannot be forgotten."""
    skipped = ("training", "priors", "autocast", "compiler", "metadata")
    public = {name: value for name, value in vars(model).items() if name[0] != "_" and name not in skipped}
    return public | {"recipe": model.recipe}


def round_trip(model, x, path, network=None):
    rfvi.save(model, path)
    loaded = rfvi.load(path, network)
    torch.testing.assert_close(answers(loaded, x), answers(model, x), rtol=0, atol=0)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0, check_stride=True)
    assert type(loaded) is type(model) and notes(loaded) == notes(model)
    return loaded


def ready(bnn, x, y):
    bnn.set_priors(priors.WeightPrior())
    return bnn.calibrate((x, y))


def rewrite(path, old, new):
    """Change the description's text, and leave a checksum that is right."""
    description, tensors = FORMAT.read(path)
    FORMAT.write(path, json.loads(to_json(description).replace(old, new)), tensors)


class Custom(nn.Module):
    def __init__(self, width=8, activation=nn.Tanh):
        super().__init__()
        self.projection = torch.randn(4, width)
        self.register_buffer("offset", torch.randn(width), persistent=False)
        self.first, self.second, self.head = nn.Linear(width, width), nn.Linear(width, width), nn.Linear(width, 3)
        self.second.weight = self.first.weight
        self.activation = activation()

    def forward(self, x):
        return self.head(self.second(self.activation(self.first(x @ self.projection + self.offset))))


CASES = {
    "classes": (lambda: likelihoods.Categorical(3, [1.0, 2.0, 3.0]), lambda y: (y > 0).long()),
    "label": (likelihoods.Bernoulli, lambda y: (y > 0).float()),
    "labels": (lambda: likelihoods.Bernoulli(2), lambda y: torch.stack([y > 0, y > 1], 1).float()),
    "column": (likelihoods.Gaussian, lambda y: y.unsqueeze(1)),
    "huge": (likelihoods.Gaussian, lambda y: 1e9 + y.double()),
    "fixed noise": (lambda: likelihoods.Gaussian(noise=0.3), lambda y: y),
    "input noise": (lambda: likelihoods.StudentT(2, "input", df=3.5), lambda y: torch.stack([y, -y], 1)),
    "counts": (likelihoods.Poisson, lambda y: y.exp().round()),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(
    ("posterior", "dtype"),
    [(guides.Point, torch.float32), (guides.MeanField, torch.float64), (guides.Correlated, torch.float32)],
)
def test_every_likelihood_and_posterior(case, posterior, dtype, path):
    x, y = curve(32)
    likelihood, y = CASES[case][0](), CASES[case][1](y)
    bnn = small_bnn(likelihood, batch_norm=True, posterior=posterior).to(dtype)
    if isinstance(likelihood, likelihoods.Gaussian):
        likelihood.standardize(y)
    bnn.set_priors(priors.WeightPrior())
    train(bnn, x, y, 1)
    loaded = round_trip(bnn.calibrate((x, y)), x, path)
    assert torch.equal(loaded.predict(x).log_prob(y), bnn.predict(x).log_prob(y))
    assert torch.equal(loaded.predict(x).is_novel(0.2), bnn.predict(x).is_novel(0.2))
    if case == "classes":
        assert loaded.likelihood.class_weight.tolist() == [1, 2, 3]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("case", ["classes", "huge"])
def test_a_half_precision_model_stays_so(case, dtype, path):
    x, y = curve(32)
    likelihood, y = CASES[case][0](), CASES[case][1](y)
    if case == "huge":
        likelihood.standardize(y)
    bnn = ready(small_bnn(likelihood, batch_norm=True), x, y).to(dtype)
    for network in (None, copy.deepcopy(bnn.backbone).float()):
        assert next(round_trip(bnn, x, path, network).backbone.parameters()).dtype == dtype


def test_a_network_from_a_larger_model_keeps_its_name_and_still_refuses_to_predict(path):
    x, _ = blobs(8)
    bnn = BNN(nn.Linear(4, 8), 8, likelihoods.Categorical(3), 8, name="first")
    bnn.latent(x).f.sum().backward()
    rfvi.save(bnn, path)
    loaded = rfvi.load(path)
    assert loaded.name == "first" and torch.equal(loaded(x), bnn(x))
    with pytest.raises(RuntimeError, match="trained through `latent`"):
        loaded.predict(x)


def test_absent_and_stale_calibration_stay_so_and_a_loaded_model_trains(path):
    x, y = blobs()
    bnn = round_trip(small_bnn(), x, path).calibrate((x, y))
    losses = train(bnn, x, y, 5)
    assert losses[-1] < losses[0]
    with pytest.raises(RuntimeError, match="stale"):
        round_trip(bnn, x, path).predict(x).sets(0.9)


def test_a_fitted_ensemble_keeps_its_notes_and_still_follows_its_members(path):
    x, y = blobs()
    ensemble = rfvi.fit_ensemble(networks.mlp(4, 3, (8,)), (x, y), members=2, method="rfvi", epochs=2, progress=False)
    ensemble.class_names, ensemble.metadata = ["=1+1", "é", "<b>"], {"rows": np.int64(96), "columns": ["a", None]}
    loaded = round_trip(ensemble, x, path)
    assert loaded.metadata == {"rows": 96, "columns": ["a", None]}
    assert [notes(member) for member in loaded.members] == [notes(member) for member in ensemble.members]
    train(loaded.members[1], x, y, 1)
    assert not loaded.calibration.fresh


@pytest.mark.parametrize(
    "build",
    [
        lambda: networks.small_cnn(3, 3, 8),
        lambda: networks.resnet18(3, width=2),
        lambda: networks.resnet50(3, width=1),
    ],
)
def test_built_in_networks_need_no_network_and_keep_their_layout(build, path):
    x, y = torch.randn(12, 3, 8, 8), torch.arange(12) % 3
    bnn = BNN.from_network(build(), x, likelihoods.Categorical(3), 12)
    bnn.backbone.to(memory_format=torch.channels_last).network[0].requires_grad_(False)
    loaded = round_trip(ready(bnn, x, y), x, path)
    assert [p.requires_grad for p in loaded.parameters()] == [p.requires_grad for p in bnn.parameters()]


def test_the_inner_layers_are_the_saved_ones_whatever_this_release_would_choose(path):
    x, y = torch.randn(12, 3, 8, 8), torch.arange(12) % 3
    bnn = BNN.from_network(networks.small_cnn(3, 3, 8), x, likelihoods.Categorical(3), 12)
    bnn.channel_stats.positions, bnn.channel_stats.max_channels = [1], 5
    assert torch.equal(round_trip(ready(bnn, x, y), x, path).predictor()(x)[1], bnn.predict(x).novelty)


STEPS = [
    lambda: nn.Linear(4, 4, bias=False),
    lambda: nn.LeakyReLU(0.3),
    lambda: nn.GELU("tanh"),
    lambda: nn.PReLU(4),
    lambda: nn.ReLU6(),
    lambda: nn.Dropout(0.2),
    lambda: nn.LayerNorm(4, 0.1, bias=False),
    lambda: nn.LayerNorm(4, elementwise_affine=False),
    lambda: nn.BatchNorm1d(4, momentum=None, affine=False),
    lambda: nn.GroupNorm(2, 4),
    lambda: nn.Sequential(nn.Unflatten(1, (1, 4)), nn.Conv1d(1, 2, 3, padding="same"), nn.MaxPool1d(2), nn.Flatten()),
    lambda: nn.Sequential(OrderedDict(named=nn.Softplus(2.0))),
]


@given(order=st.lists(st.integers(0, len(STEPS) - 1), max_size=6))
def test_any_sequential_of_stock_layers_even_with_repeats(order, tmp_path_factory):
    steps, x = [step() for step in STEPS], blobs(8)[0]
    bnn = BNN.from_network(
        nn.Sequential(*(steps[index] for index in order), nn.Linear(4, 3)), x, likelihoods.Categorical(3), 8
    )
    loaded = round_trip(bnn, x, tmp_path_factory.getbasetemp() / "sequential.safetensors")
    assert repr(loaded.backbone) == repr(bnn.backbone)
    assert len(list(loaded.parameters())) == len(list(bnn.parameters()))


def test_a_bare_linear_layer(path):
    x, _ = blobs(8)
    bnn = BNN.from_network(nn.Linear(4, 3), x, likelihoods.Categorical(3), 8)
    round_trip(bnn, x, path)
    round_trip(bnn, x, path, nn.Linear(4, 3))


def test_a_network_with_code_is_passed_in_and_left_untouched(path):
    x, y = blobs()
    bnn, network = ready(BNN.from_network(Custom(), x, likelihoods.Categorical(3), 96), x, y), Custom()
    before, random_state = network(x), torch.get_rng_state()
    loaded = round_trip(bnn, x, path, network).backbone.network
    assert torch.equal(network(x), before) and network.training and torch.equal(torch.get_rng_state(), random_state)
    assert loaded.first.weight is loaded.second.weight
    with pytest.raises(ValueError, match=r"Custom with code.*load\(path, network\)"):
        rfvi.load(path)


def test_the_scaling_that_fit_adds_comes_back(path):
    x, y = blobs()
    bnn = rfvi.fit(networks.mlp(4, 3), (1000 * x, y), epochs=2, progress=False)
    for network in (None, networks.mlp(4, 3), bnn.backbone):
        assert round_trip(bnn, 1000 * x, path, network).backbone.network[0].unit.min() > 100


def test_an_ensemble_of_different_backbones_takes_a_list(path):
    x, _ = blobs(8)
    ensemble = Ensemble(BNN(Custom(width), 3, likelihoods.Categorical(3), 8) for width in (5, 6))
    round_trip(ensemble, x, path, [Custom(5), Custom(6)])
    with pytest.raises(ValueError, match="each of the 2 members"):
        rfvi.load(path, [Custom(5)])


def test_a_network_that_differs_is_refused(path):
    rfvi.save(BNN.from_network(Custom(), blobs()[0], likelihoods.Categorical(3), 96), path)
    longer = Custom()
    longer.gain = nn.Parameter(torch.ones(1))
    for network, detail in [
        (Custom(9), "8 inputs"),
        (Custom(activation=nn.ReLU), r"is ReLU\(\), not Tanh\(\)"),
        (networks.mlp(4, 3), "'head' is missing"),
        (longer, "gain"),
    ]:
        with pytest.raises(ValueError, match=f"does not match.*{detail}"):
            rfvi.load(path, network)


def test_stock_layers_with_a_hook_are_not_rebuilt_without_it(path):
    bnn = small_bnn()
    bnn.backbone[0].register_forward_hook(lambda _, __, output: 2 * output)
    round_trip(bnn, blobs()[0], path, copy.deepcopy(bnn.backbone))
    with pytest.raises(ValueError, match="holds no code"):
        rfvi.load(path)


def test_timm_networks_come_from_the_registry_whatever_they_were_fetched_by(path, tmp_path):
    folder = tmp_path / "download"
    folder.mkdir()
    config = {"architecture": "test_resnet", "pretrained_cfg": {"input_size": [3, 16, 16]}}
    (folder / "config.json").write_text(json.dumps(config))
    network, preprocessing = networks.from_timm(f"local-dir:{folder}", 3, pretrained=False)
    (folder / "config.json").unlink()
    bnn = BNN.from_network(network, torch.zeros(2, 3, 16, 16), likelihoods.Categorical(3), 8)
    bnn.preprocessing = preprocessing
    round_trip(bnn, [Image.effect_noise((20, 30), 50)], path)

    rewrite(path, '"timm":"test_resnet', f'"timm":"local-dir:{folder.as_posix()}')
    with pytest.raises(ValueError, match="fetches nothing"):
        rfvi.load(path)


def test_a_timm_network_with_other_settings_must_be_passed_in(path):
    x, network = torch.randn(2, 3, 16, 16), timm.create_model("test_resnet", num_classes=3, global_pool="max")
    round_trip(BNN.from_network(network, x, likelihoods.Categorical(3), 8), x, path, network)
    with pytest.raises(ValueError, match="settings of its own"):
        rfvi.load(path)


def test_a_block_that_only_shares_torchvisions_name_is_not_rebuilt_as_theirs(path):
    network = nn.Sequential(type("BasicBlock", (nn.Tanh,), {"stride": 1})(), nn.Linear(4, 3))
    round_trip(BNN.from_network(network, blobs()[0], likelihoods.Categorical(3), 8), blobs()[0], path, network)
    with pytest.raises(ValueError, match="code or settings of its own"):
        rfvi.load(path)


def test_what_a_file_cannot_hold_is_refused_and_the_old_file_stays(path):
    def own(base):
        return type(base.__name__, (base,), {})

    rfvi.save(small_bnn(), path)
    before, classes = path.read_bytes(), likelihoods.Categorical(3)
    with_function, with_object = small_bnn(), small_bnn()
    with_function.preprocessing, with_object.metadata = lambda image: image, {"path": path}
    for model in [
        SNGP(nn.Linear(4, 8), 8, classes, 8, num_random_features=4),
        SWAGNetwork(nn.Linear(4, 8), 8, classes),
        Ensemble([AllLayersBNN(nn.Linear(4, 8), 8, classes, 8)]),
        own(BNN)(nn.Linear(4, 8), 8, classes, 8),
        small_bnn(own(likelihoods.Categorical)(3)),
        small_bnn(posterior=own(guides.MeanField)),
        with_function,
        with_object,
        "model.safetensors",
    ]:
        with pytest.raises(TypeError, match=r"holds no code|as JSON|save\(model, path\)"):
            rfvi.save(model, path)
    assert path.read_bytes() == before and list(path.parent.iterdir()) == [path]


@given(share=st.floats(0, 1, exclude_max=True))
def test_a_file_cut_anywhere_is_refused(share, tmp_path_factory):
    path = tmp_path_factory.getbasetemp() / "cut.safetensors"
    rfvi.save(small_bnn(), path)
    os.truncate(path, int(share * path.stat().st_size))
    with pytest.raises(ValueError, match="cut short"):
        rfvi.load(path)


def test_other_newer_and_missing_files_are_refused(path):
    with pytest.raises(FileNotFoundError):
        rfvi.load(path)
    for write in (torch.save, save_file):
        write(nn.Linear(2, 2).state_dict(), path)
        with pytest.raises(ValueError, match="not a pyro-rfvi model file"):
            rfvi.load(path)
    replace(FORMAT, version=3).write(path, {}, {})
    with pytest.raises(ValueError, match=r"version 3.*upgrade"):
        rfvi.load(path)
    for old, new, message in [
        ('"Tanh"', '"DataParallel"', "layer 'DataParallel'"),
        ('"Categorical"', '"Ordinal"', "later release: 'Ordinal'"),
    ]:
        rfvi.save(small_bnn(), path)
        rewrite(path, old, new)
        with pytest.raises(ValueError, match=message):
            rfvi.load(path)


def test_a_full_disk_leaves_the_old_file_whole(path, monkeypatch):
    def full(_):
        raise OSError("No space left on device")

    rfvi.save(small_bnn(), path)
    before = path.read_bytes()
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        rfvi.save(small_bnn(), path)
    assert path.read_bytes() == before and list(path.parent.iterdir()) == [path]


def test_permissions_are_those_of_any_new_file_or_of_the_file_replaced(tmp_path):
    path, other = tmp_path / "new folder" / "model", tmp_path / "other"
    other.touch()
    rfvi.save(small_bnn(), path)
    assert path.stat().st_mode == other.stat().st_mode
    path.chmod(0o600)
    rfvi.save(small_bnn(), path)
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


def test_a_new_process_predicts_the_same_bits(tmp_path):
    bnn, regressor = version_1.write(tmp_path)
    script = (
        "import json, pathlib, sys, torch; from tests.version_1.write import answers; torch.set_num_threads(1); "
        "print(json.dumps(answers(pathlib.Path(sys.argv[1]))))"
    )
    output = subprocess.check_output([sys.executable, "-c", script, tmp_path], cwd=version_1.FOLDER.parents[1])
    assert json.loads(output) == version_1.answers_of(bnn, regressor)


def test_a_classifier_keeps_its_classes_columns_and_metadata(path):
    x, y = version_1.table(60)
    classifier = rfvi.RFVIClassifier(hidden=(4,), members=2, epochs=3, random_state=0)
    with pytest.raises(ValueError, match="call fit first"):
        rfvi.save(classifier, path)
    classifier.fit(x, np.where(y > 130, "dear", "cheap")).metadata = {"target": "price"}
    rfvi.save(classifier, path)
    loaded = rfvi.load(path)
    assert loaded.get_params() == classifier.get_params() and loaded.metadata == {"target": "price"}
    assert loaded.predict(x).tolist() == classifier.predict(x).tolist()
    assert np.array_equal(loaded.predict_proba(x), classifier.predict_proba(x))
    rewrite(path, '"class_dtype":"<U5"', '"class_dtype":"<U1000000"')
    assert rfvi.load(path).classes_.dtype == classifier.classes_.dtype
