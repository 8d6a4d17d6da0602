import copy
import inspect
import pickle
import re
from dataclasses import replace
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, Dataset, Subset, SubsetRandomSampler, TensorDataset, WeightedRandomSampler

import pyro_rfvi as rfvi
from pyro_rfvi import likelihoods, networks, novelty, priors
from pyro_rfvi.data import reading
from pyro_rfvi.novelty.channel_stats import ChannelStats
from pyro_rfvi.training import frozen, prepare, warm_start
from pyro_rfvi.training.options import DEFAULTS, Options
from pyro_rfvi.training.recipes import RECIPES
from pyro_rfvi.training.splits import covering_sample, stratified_split
from tests.toys import blobs, curve, grains, small_bnn, train

QUIET = {"seed": 0, "progress": False, "device": "cpu"}


def fit(network, train, **options):
    return rfvi.fit(network, train, **{**QUIET, "epochs": 6, **options})


def assert_same(first, second):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)


class Listed(Dataset):
    def __init__(self, examples):
        self.examples = list(examples)

    def __len__(self):
        return len(self.examples)

    def __getitem__(self, row):
        return self.examples[row]


@pytest.mark.parametrize("method", RECIPES)
def test_every_method_classifies_and_regresses(method):
    bnn = fit(networks.mlp(4, 3), blobs(128), method=method, epochs=10)
    assert rfvi.evaluate(bnn, blobs(seed=1))["accuracy"] > 0.8
    assert bnn.recipe["method"] == method
    (x, y), (x_test, y_test) = curve(128), curve(seed=1)
    bnn = fit(networks.mlp(4, 1), (x, 500 + 30 * y), method=method, epochs=15)
    assert rfvi.evaluate(bnn, (x_test, 500 + 30 * y_test))["rmse"] < 0.75 * 30 * y_test.std()


@pytest.mark.parametrize("method", [name for name in RECIPES if name != "map"])
def test_every_methods_prior_makes_it_less_sure_than_map_far_from_the_data(method):
    torch.manual_seed(0)
    network, far, recipe = networks.mlp(4, 3), 8 * torch.randn(300, 4), RECIPES[method]

    def predict(method):
        return fit(network, blobs(128), method=method, epochs=10, calibrate=False).predict(far)

    def weightless(run):
        """The same draws and noise, so that only the KL term differs."""
        (prior,) = recipe.priors(run)
        prior.kl_weight = 1e-12
        return [prior]

    p, plain, control = predict(method), predict("map"), predict(replace(recipe, priors=weightless))
    assert p.entropy.mean() > max(plain.entropy.mean(), control.entropy.mean()) + 1e-4


@pytest.mark.parametrize("function", [rfvi.fit, rfvi.fit_ensemble, prepare])
def test_help_shows_every_option_with_fits_type_and_default_and_one_description(function):
    shown, fits = inspect.signature(function).parameters, inspect.signature(rfvi.fit).parameters
    assert {name: (shown[name].annotation, shown[name].default) for name in DEFAULTS} == {
        name: (hint.__forward_arg__, DEFAULTS[name]) for name, hint in Options.__annotations__.items()
    }
    assert all(shown[name] == fits[name] for name in ("progress", "callback", "checkpoint") if name in shown)
    assert sorted(re.findall(r":param (\w+):", function.__doc__)) == sorted(shown)


@pytest.mark.parametrize("function", [rfvi.fit, rfvi.fit_ensemble, prepare])
@pytest.mark.parametrize("keyword", ["epoch", "member"])
def test_an_unknown_keyword_is_refused(function, keyword):
    with pytest.raises(TypeError, match=f"unexpected keyword argument '{keyword}'"):
        function(networks.mlp(4, 3), blobs(), **{keyword: 1})


def test_prepare_checks_the_held_out_data_only_when_told_to_calibrate():
    network = networks.mlp(4, 3)
    runs = [prepare(network, blobs(), validation=0, calibrate=calibrate) for calibrate in (None, False)]
    assert [run.info.calibrate for run in runs] == [True, False]
    with pytest.raises(ValueError, match="calibrate=False"):
        prepare(network, blobs(), validation=0, calibrate=True)


def test_both_phases_share_one_schedule(capsys):
    rows = []
    bnn = fit(networks.mlp(4, 3), blobs(200), epochs=10, progress=True, callback=lambda bnn, row: rows.append(row))
    assert rows == bnn.history
    assert [row["phase"] for row in rows] == [1] * 6 + [2] * 4
    rates = [row["lr"] for row in rows[1:]]
    assert rates == sorted(set(rates), reverse=True)
    assert rows[-1]["validation_nll"] < rows[0]["validation_nll"]
    assert (bnn.num_data, bnn.recipe["method"], type(bnn.priors[0])) == (180, "auto", priors.TrajectoryPrior)
    output = capsys.readouterr()
    assert not output.out
    assert "60/60" in output.err and "auto on cpu" in output.err


@pytest.mark.parametrize("epochs", [1, 2, 5])
def test_short_runs_have_both_phases(epochs):
    assert fit(networks.mlp(4, 3), blobs(200), epochs=epochs).history[-1]["phase"] == 2


def test_the_seed_decides_and_nothing_of_the_callers_changes():
    network, (x, y) = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 3)), blobs()
    original, state = copy.deepcopy(network), torch.get_rng_state()
    first = fit(network, (x, y))
    assert torch.equal(torch.get_rng_state(), state)
    assert_same(network, original)
    torch.manual_seed(5)
    with torch.no_grad():
        assert_same(first, fit(network, (x, y)))
    assert not torch.equal(first.posterior.loc, fit(network, (x, y), seed=1).posterior.loc)


def test_every_form_of_data_gives_the_same_model():
    network, (x, y) = networks.mlp(4, 3), blobs()
    expected, dataset = fit(network, (x, y), method="map"), Listed(zip(x, y.tolist(), strict=True))
    forms = [(x.double().numpy(), y.int().numpy()), (x, y[:, None]), TensorDataset(x, y), dataset]
    forms += [dataset.examples, (x, y.numpy().astype(np.uint16)), (x, y.byte())]
    forms += [(pd.DataFrame(x.numpy()).astype("Float64"), pd.Series(y.numpy()).astype("Int64"))]
    for form in [*forms, DataLoader(dataset, 32, shuffle=True), DataLoader(TensorDataset(x, y), 32)]:
        torch.testing.assert_close(fit(network, form, method="map").predict(x).probs, expected.predict(x).probs)


def test_a_data_frame_may_mix_booleans_with_numbers():
    network, (x, y) = networks.mlp(4, 3), blobs()
    frame, x[:, 0] = pd.DataFrame(x.numpy().copy()), x[:, 0] > 0
    frame[0] = frame[0] > 0
    assert_same(fit(network, (frame, y)), fit(network, (x, y)))
    with pytest.raises(TypeError, match="encode"):
        fit(network, (frame.astype({0: str}), y))


def test_targets_may_come_from_a_teacher_with_gradients():
    network, x = networks.mlp(4, 1), curve()[0]
    y = networks.mlp(4, 1)(x)
    assert_same(fit(network, (x, y)), fit(network, (x, y.detach())))


def test_settings_may_be_numpy_numbers():
    options = {"epochs": np.int64(5), "batch_size": np.int64(24), "validation": np.float32(0.25)}
    bnn = fit(networks.mlp(4, 3), blobs(), **options)
    assert (bnn.num_data, len(bnn.history), type(bnn.recipe["epochs"])) == (72, 5, int)


def test_a_long_stream_is_sampled_for_snapshots_and_novelty():
    x, y = blobs(6000)
    order = y.argsort()
    stream = list(zip(x[order].split(500), y[order].split(500), strict=True))
    sample = prepare(networks.mlp(4, 3), stream, validation=blobs(seed=1), seed=0).splits.sample
    assert torch.cat([labels for _, labels in sample.data]).bincount().tolist() == [342] * 3
    bnn = fit(networks.mlp(4, 3), list(zip(x.split(500), y.split(500), strict=True)), validation=blobs(seed=1))
    assert rfvi.evaluate(bnn, (x, y))["accuracy"] > 0.9


def test_a_loaders_sampler_is_respected():
    x, y = blobs(200)
    poisoned = TensorDataset(x, torch.cat([y[:100], (y[100:] + 1) % 3]))
    for dataset in (poisoned, Subset(poisoned, range(200))):
        assert fit(networks.mlp(4, 3), DataLoader(dataset, 16, sampler=SubsetRandomSampler(range(100)))).num_data == 90
    weighted = DataLoader(poisoned, 16, sampler=WeightedRandomSampler([1] * 100 + [0] * 100, 100))
    with pytest.raises(ValueError, match="own sampler"):
        fit(networks.mlp(4, 3), weighted)
    assert rfvi.evaluate(fit(networks.mlp(4, 3), weighted, validation=blobs(seed=1)), (x, y))["accuracy"] > 0.9


def test_a_branch_and_a_pause_equal_an_unbroken_run():
    network, options = networks.mlp(4, 3), {"epochs": 10, "seed": 0, "device": "cpu"}
    run = prepare(network, blobs(), **options).run(until=6)
    plain = run.branch("map").run().finish()
    assert_same(run.run().finish(), fit(network, blobs(), **options))
    torch.testing.assert_close(plain.posterior.loc, fit(network, blobs(), method="map", **options).posterior.loc)
    with pytest.raises(ValueError, match="before its priors"):
        run.branch("map")


def test_accumulation_equals_whole_batches():
    network = networks.mlp(4, 3)
    whole, parts = (fit(network, blobs(), method="map", optimizer="sgd", accumulate=k) for k in (1, 3))
    torch.testing.assert_close(whole.posterior.loc, parts.posterior.loc)


def test_class_weights_shift_the_probabilities():
    x, y = torch.zeros(400, 1), (torch.arange(400) < 40).long()
    for weights, expected in [(None, 0.1), ("balanced", 0.5), ([1, 3], 0.25)]:
        bnn = fit(nn.Linear(1, 2), (x, y), method="map", class_weight=weights, calibrate=False, lr=0.05, epochs=12)
        assert bnn.predict(x[:1]).probs[0, 1] == pytest.approx(expected, abs=0.03)


@pytest.mark.parametrize(("shift", "unit"), [(1e9, 100), (0, 1e-9), (0, 1e9)])
def test_the_targets_units_do_not_matter(shift, unit):
    network, (x, y) = networks.mlp(4, 1), curve()
    plain, scaled = (fit(network, (x, t), method="map").predict(x) for t in (y, shift + unit * y.double()))
    torch.testing.assert_close((scaled.mean.double() - shift) / unit, plain.mean.double(), atol=1e-2, rtol=0)
    torch.testing.assert_close(scaled.std.double() / unit, plain.std.double(), atol=1e-2, rtol=0)


@pytest.mark.parametrize("method", ["rfvi", "tfvi-isotropic"])
def test_a_frozen_backbone_keeps_its_weights_statistics_and_skill(method):
    (x, y), rows = curve(200), []
    network = nn.Sequential(nn.Linear(4, 16), nn.BatchNorm1d(16), nn.Tanh(), nn.Linear(16, 1)).eval()
    y = (100 * network(x)[:, 0].detach() + 50) + torch.randn(200)
    with torch.no_grad():
        network[3].weight.mul_(100), network[3].bias.mul_(100).add_(50)
    network[0].register_forward_hook(lambda module, args, output: rows.append(len(output)))
    bnn = fit(network, (x, y), freeze_backbone=True, method=method, validation=0.1)
    assert (sum(rows) < 300) == (method == "rfvi")  # features are cached unless the prior needs inputs
    assert_same(bnn.backbone.network[:3], network[:3])
    assert rfvi.evaluate(bnn, (x, y))["rmse"] < 1.5
    assert bnn.predict(x).is_novel(0.1).float().mean() < 0.3


def test_a_trained_last_layer_keeps_its_accuracy_on_few_examples():
    centres, y = 0.3 * torch.randn(20, 64), torch.arange(5000) % 20
    h, linear = centres[y] + torch.randn(5000, 64), nn.Linear(64, 20)
    linear.load_state_dict({"weight": centres, "bias": -centres.square().sum(1) / 2})  # the best there is
    bnn = fit(linear, (h[:60], y[:60]), freeze_backbone=True, epochs=300, batch_size=27, validation=0.1)
    assert rfvi.evaluate(bnn, (h, y))["accuracy"] > (linear(h).argmax(1) == y).float().mean() - 0.005


def test_only_a_last_layer_that_knows_something_is_held_back():
    h, linear = torch.randn(200, 64), nn.Linear(64, 2)
    rare, noisy = (h[:, 0] > 1.5).long(), (h[:, 0] + torch.randn(200) > 0).long()
    linear.bias.data, linear.weight.data[1, 1] = torch.tensor([1.5, -1.5]), 0.2  # it favours the common class
    assert prepare(linear, (h, rare), freeze_backbone=True).settings.damping == 1
    linear.bias.data, linear.weight.data[1, 0] = torch.zeros(2), 10  # overconfident
    assert prepare(linear, (h, noisy), freeze_backbone=True).settings.damping < 0.5
    lucky = nn.Linear(4, 3)
    lucky.weight.data = 0.45 * torch.eye(3, 4)
    assert prepare(lucky, (5 * torch.eye(4)[blobs()[1]], blobs()[1]), freeze_backbone=True).settings.damping == 1


def test_a_model_on_cached_features_shares_the_users_parts():
    run = prepare(networks.mlp(4, 1), curve(), freeze_backbone=True, device="cpu")
    with torch.device("meta"):
        head, _ = frozen.cache_features(run.bnn, run.splits)
    assert head.likelihood is run.bnn.likelihood and head.posterior is run.bnn.posterior
    assert all(tensor.is_cpu for tensor in [*head.parameters(), *head.buffers()])


@pytest.mark.parametrize(
    ("method", "options", "is_read"),
    [
        ("rfvi", {}, True),
        ("auto", {"novelty": novelty.KNN()}, True),
        ("rfvi", {"novelty": novelty.KNN()}, False),
        ("auto", {"calibrate": False}, False),
    ],
)
def test_a_frozen_backbone_is_hooked_for_channel_statistics_only_if_they_are_read(method, options, is_read):
    network = networks.small_cnn(3, image_size=8)
    with mock.patch.object(ChannelStats, "recording", autospec=True, side_effect=ChannelStats.recording) as recording:
        fit(network, grains(60), method=method, freeze_backbone=True, epochs=2, **options)
    assert recording.called == is_read


def test_a_branch_finds_the_channel_statistics_that_its_run_did_not_keep():
    network, x, plain = networks.small_cnn(3, image_size=8), grains(20, 3)[0], RECIPES["map"]
    options = {"freeze_backbone": True, "novelty": novelty.KNN(), "epochs": 1, "seed": 0, "device": "cpu"}
    recipe = replace(plain, discriminant=True)
    branched = prepare(network, grains(300), method=plain, **options).branch(recipe).run().finish()
    direct = prepare(network, grains(300), method=recipe, **options).run().finish()
    assert branched.calibration.has_discriminant
    torch.testing.assert_close(branched.predict(x).probs, direct.predict(x).probs, atol=1e-3, rtol=1e-3)


def test_a_backbone_without_weights_still_learns_its_statistics():
    x, y = blobs(400)
    data = (100 * x + 5000, y)
    bnn = fit(nn.Sequential(nn.BatchNorm1d(4, affine=False, momentum=0.5), nn.Linear(4, 3)), data, lr=0.1)
    assert rfvi.evaluate(bnn, data)["accuracy"] > 0.9


def test_frozen_layers_keep_their_statistics_and_thaw_at_the_backbones_rate():
    network = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 3))
    network[:2].requires_grad_(False)
    run = prepare(network.eval(), blobs(), epochs=6, lr=1e-3, seed=0, device="cpu").run(until=2)
    layers = run.bnn.backbone.network
    assert_same(layers[:2], network[:2])
    assert layers[3].running_mean.any()
    layers.requires_grad_(True)
    run.run(until=3)
    assert 0 < (layers[0].weight - network[0].weight).abs().max() < 3 * 1e-3  # three steps of Adam


@pytest.mark.parametrize(
    "change", [lambda bnn: bnn.requires_grad_(True), lambda bnn: bnn.set_priors(priors.IsotropicPrior())]
)
def test_a_change_that_cached_features_would_ignore_is_refused(change):
    with pytest.raises(ValueError, match="cached features"):
        fit(networks.mlp(4, 3), blobs(), freeze_backbone=True, callback=lambda bnn, row: change(bnn))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_of_a_fitted_ensemble_predicts_alike_and_trains_alone(duplicate):
    x, y = blobs()
    ensemble = rfvi.fit_ensemble(networks.mlp(4, 3), (x, y), members=2, epochs=6, **QUIET)
    duplicated, expected = duplicate(ensemble), ensemble.predict(x).novelty
    assert torch.equal(duplicated.predict(x).novelty, expected)
    train(duplicated.members[0].train(), x, y, steps=2)
    assert not torch.equal(duplicated.members[0].posterior.loc, ensemble.members[0].posterior.loc)
    assert not duplicated.calibration.fresh
    assert torch.equal(ensemble.predict(x).novelty, expected)


def test_an_ensemble_leaves_the_callers_random_numbers_alone():
    network, dataset = networks.mlp(4, 3), Listed(zip(*blobs(), strict=True))
    state = torch.get_rng_state()
    rfvi.fit_ensemble(network, dataset, members=1, epochs=2, **QUIET)
    assert torch.equal(torch.get_rng_state(), state)


def test_recurrent_and_attention_weights_are_drawn_anew():
    bnn = small_bnn()
    bnn.backbone = nn.ModuleList([nn.LSTM(8, 8), nn.MultiheadAttention(8, 2), nn.Embedding(9, 8)])
    before = copy.deepcopy(bnn.backbone.state_dict())
    warm_start.reinitialize(bnn)
    changed = {name for name, value in bnn.backbone.state_dict().items() if not torch.equal(value, before[name])}
    assert changed == {"0.weight_ih_l0", "0.weight_hh_l0", "1.in_proj_weight", "1.out_proj.weight"}


def test_the_wrong_kind_of_network_or_input_is_named():
    x, y = blobs()
    with pytest.raises(TypeError, match="run SVI"):
        fit(small_bnn(), (x, y))
    with pytest.raises(RuntimeError, match="convert integers to floats"):
        fit(networks.mlp(4, 3), (x.long(), y))


def test_a_network_that_needs_the_usual_memory_layout():
    class Viewing(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.linear = nn.Conv2d(3, 4, 3), nn.Linear(16, 3)

        def forward(self, x):
            return self.linear(self.conv(x).view(len(x), -1))

    x, y = blobs(width=48)
    assert rfvi.evaluate(fit(Viewing(), (x.view(-1, 3, 4, 4), y)), (x.view(-1, 3, 4, 4), y))["accuracy"] > 0.9


def test_bfloat16_is_for_the_backbone_in_training_only():
    network, seen = networks.mlp(4, 3), set()
    network[0].register_forward_hook(lambda module, args, output: seen.add((module.training, output.dtype)))
    bnn = fit(network, blobs(), precision="bfloat16")
    assert seen == {(True, torch.bfloat16), (False, torch.float32)}
    assert rfvi.evaluate(bnn, blobs(seed=1))["accuracy"] > 0.8


def test_a_hugging_face_classifier_on_mapping_batches():
    from transformers import BertConfig, BertForSequenceClassification

    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    network = BertForSequenceClassification(BertConfig(vocab_size=10, **sizes))
    tokens = [torch.randint(5, (6,)) + 5 * (row % 2) for row in range(96)]
    rows = [{"input_ids": t, "attention_mask": torch.ones_like(t), "labels": int(t[0] > 4)} for t in tokens]
    loader = DataLoader(Listed(rows), 16)
    assert rfvi.evaluate(fit(network, loader), loader)["accuracy"] > 0.9


def test_a_timm_name_on_an_image_folder(tmp_path, monkeypatch):
    import timm
    from torchvision.datasets import ImageFolder

    create = timm.create_model
    small = {"pretrained": False, "pretrained_cfg_overlay": {"input_size": (3, 32, 32)}}
    monkeypatch.setattr(timm, "create_model", lambda name, **options: create(name, **{**options, **small}))
    for folder, names in [("train", ["blue", "lime", "red"]), ("test", ["red"]), ("other", ["teal"])]:
        for name in names:
            (tmp_path / folder / name).mkdir(parents=True)
            for row in range(8):
                Image.new("RGB", (40 + row, 36), name).save(tmp_path / folder / name / f"{row}.png")
    bnn = fit("test_resnet", ImageFolder(tmp_path / "train"), lr=0.01, batch_size=7, epochs=15)
    assert bnn.class_names == ["blue", "lime", "red"]
    assert bnn.predict([Image.new("RGBA", (50, 70), "red"), Image.new("RGB", (9, 9), "blue")]).label.tolist() == [2, 0]
    assert len(bnn.predict(Image.new("L", (9, 9)))) == 1
    assert rfvi.evaluate(bnn, ImageFolder(tmp_path / "test"))["accuracy"] == 1  # matched by name, not by number
    with pytest.raises(ValueError, match="teal"):
        rfvi.evaluate(bnn, ImageFolder(tmp_path / "other"))
    assert len(bnn.predict(ImageFolder(tmp_path / "other"))) == 8
    folder = ImageFolder(tmp_path / "train")
    folder.samples = folder.samples[8:]
    assert prepare("test_resnet", DataLoader(folder, 7)).splits.train.targets.unique().tolist() == [1, 2]


def test_ensemble_members_differ_and_are_averaged():
    (x, y), options = blobs(), {**QUIET, "members": 3, "epochs": 6}
    raw = rfvi.fit_ensemble(networks.mlp(4, 3), (x, y), calibrate=False, **options)
    torch.testing.assert_close(raw.predict(x).probs, torch.stack([m.predict(x).probs for m in raw.members]).mean(0))
    weights = torch.stack([next(member.backbone.parameters()).flatten() for member in raw.members])
    assert weights.corrcoef().triu(1).abs().max() < 0.4
    p = rfvi.fit_ensemble(networks.mlp(4, 3), (x, y), **options).predict(x)
    assert p.sets(0.8)[torch.arange(96), y].float().mean() > 0.6


@given(st.lists(st.integers(1, 60), min_size=1, max_size=6), st.floats(0, 0.5))
def test_splits_are_stratified(counts, share):
    groups = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    kept, held = stratified_split(groups, round(share * len(groups)), torch.Generator().manual_seed(0))
    assert sorted([*kept.tolist(), *held.tolist()]) == list(range(len(groups)))
    assert groups[kept].unique().tolist() == list(range(len(counts)))
    assert np.abs(groups[held].bincount(minlength=len(counts)).numpy() - share * np.array(counts)).max() < 3.5
    sample = groups[covering_sample(groups, 10, torch.Generator().manual_seed(0))].bincount()
    assert all(min(count, 8) <= size <= 11 for count, size in zip(counts, sample, strict=True))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x, y: {"train": (x, y + 1)}, "from 0 to 2, got 3"),
        (lambda x, y: {"train": (x, y - 1)}, "got -1"),
        (lambda x, y: {"train": (x, y * 0)}, "at least 2 classes"),
        (lambda x, y: {"train": (x, y.float())}, "likelihood="),
        (lambda x, y: {"train": (x.log(), y)}, "NaN"),
        (lambda x, y: {"train": (x[:0], y[:0])}, "no rows"),
        (lambda x, y: {"validation": 0}, "calibrate=False"),
        (lambda x, y: {"validation": 1.5}, "share"),
        (lambda x, y: {"method": "laplace"}, "tfvi-gp"),
        (lambda x, y: {"epochs": 0}, "epochs"),
        (lambda x, y: {"epochs": 1, "batch_size": 96}, "more epochs"),
        (lambda x, y: {"precision": "half"}, "bfloat16"),
        (lambda x, y: {"likelihood": likelihoods.Poisson()}, "3 outputs"),
    ],
)
def test_mistakes_are_named_before_training(change, message):
    options = {"train": blobs(), "callback": lambda bnn, row: pytest.fail("it trained"), **change(*blobs())}
    with pytest.raises(ValueError, match=message):
        fit(networks.mlp(4, 3), **options)


def test_divergence_names_the_step():
    with pytest.raises(FloatingPointError, match=r"at step \d"):
        fit(networks.mlp(4, 1), curve(), lr=1e6, optimizer="sgd")


def test_compile_changes_the_speed_only():
    graphs = []
    torch._dynamo.register_backend(lambda graph, _: graphs.append(graph) or graph.forward, name="counting")
    network = networks.mlp(4, 3)
    assert_same(fit(network, blobs(), compile="counting"), fit(network, blobs()))
    assert len(graphs) == 1


@given(st.integers(2, 3000), st.integers(1, 200))
def test_an_epoch_has_equal_batches_and_leaves_few_rows_out(size, batch_size):
    rows = torch.arange(size)
    batches = [y for _, y in reading.read((rows[:, None], rows)).shuffled(batch_size)]
    assert len({len(y) for y in batches}) == 1
    assert min(2, batch_size) <= len(batches[0]) <= batch_size
    left_out = size - len(torch.cat(batches).unique())
    assert left_out <= size % batch_size
    assert left_out <= len(batches)
