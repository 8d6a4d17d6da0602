"""A run that is stopped anywhere ends with an unbroken run's weights."""

import itertools
import json
import os
import random
import shutil
import signal
from dataclasses import replace

import pyro.distributions as dist
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset, WeightedRandomSampler

from pyro_rfvi import Recipe, fit, fit_ensemble, likelihoods, networks, priors
from pyro_rfvi.training import prepare, steps
from pyro_rfvi.training.checkpoint import file as checkpoint
from tests.toys import blobs, curve
from tests.training.release_0_1 import write as release

# 3 steps an epoch; snapshots after steps 8 to 12, and the switch after 12 of 15.
OPTIONS = {"method": "rfvi", "epochs": 5, "batch_size": 16, "validation": 0.25, "seed": 0, "progress": False}


class Killed(Exception):
    """Stands in for SIGKILL: nothing is written after it."""


def kill():
    raise Killed


def ctrl_c():
    signal.raise_signal(signal.SIGINT)


def network(outputs=3, seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(0.2), nn.Linear(8, outputs))


class Jitter:
    """An augmentation that counts the steps, and calls `stop` inside step number `at`."""

    def __init__(self, at=None, stop=kill):
        self.at, self.stop, self.steps = at, stop, 0

    def __call__(self, x):
        self.steps += 1
        if self.steps == self.at:
            self.stop()
        return x + 0.1 * torch.randn_like(x)


class Noisy(Dataset):
    def __init__(self, x, y, noise=lambda: torch.rand(4)):
        self.x, self.y, self.noise = x, y, noise

    def __len__(self):
        return len(self.y)

    def __getitem__(self, row):
        return self.x[row] + self.noise(), self.y[row]


def run(folder=None, data=None, model=None, **options):
    data = blobs(64) if data is None else data
    return fit(model or network(), data, checkpoint=folder, **{**OPTIONS, "augment": Jitter(), **options})


def prepared(**options):
    return prepare(network(), blobs(64), **{k: v for k, v in OPTIONS.items() if k != "progress"} | options)


def assert_same(resumed, unbroken):
    torch.testing.assert_close(resumed.state_dict(), unbroken.state_dict(), rtol=0, atol=0)
    assert resumed.history == unbroken.history and resumed.recipe == unbroken.recipe


def stop_after(epoch, error=KeyboardInterrupt):
    def callback(_, row):
        if row["epoch"] == epoch:
            raise error

    return callback


@pytest.fixture(scope="module")
def unbroken():
    return run()


@pytest.fixture
def every_epoch(monkeypatch):
    monkeypatch.setattr(checkpoint, "FREE_SECONDS", 1e9)


@pytest.mark.parametrize(
    ("at", "seconds"),
    [(2, 1e9), (5, 0), (11, 1e9), (13, 1e9), (15, 0)],
    ids=["first epoch", "phase I", "snapshots", "switch", "phase II"],
)
def test_a_killed_run_goes_on_from_its_last_write(at, seconds, unbroken, every_epoch, tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint, "SECONDS_WITHIN_EPOCH", seconds)
    with pytest.raises(Killed):
        run(tmp_path, augment=Jitter(at))
    assert_same(run(tmp_path, augment=(rest := Jitter())), unbroken)
    assert 15 - rest.steps == (at - 1 if seconds == 0 else (at - 1) // 3 * 3)


@settings(max_examples=4)
@given(stops=st.lists(st.integers(1, 5), min_size=1, max_size=3))
def test_ctrl_c_loses_no_step_however_often(stops, unbroken, tmp_path_factory):
    folder, handler = tmp_path_factory.mktemp("run"), signal.getsignal(signal.SIGINT)
    for at in stops:
        with pytest.raises(KeyboardInterrupt):
            run(folder, augment=Jitter(at, ctrl_c))
    assert_same(run(folder, augment=(rest := Jitter())), unbroken)
    assert rest.steps == 15 - sum(stops) and signal.getsignal(signal.SIGINT) is handler


def test_a_second_ctrl_c_stops_at_once_and_writes_no_half_step(unbroken, every_epoch, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        run(tmp_path, augment=Jitter(5, lambda: (ctrl_c(), ctrl_c())))
    assert_same(run(tmp_path, augment=(rest := Jitter())), unbroken)
    assert rest.steps == 12


def test_a_kill_while_writing_leaves_the_write_before(unbroken, every_epoch, tmp_path, monkeypatch):
    writes = itertools.count()
    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(os, "fsync", lambda _: next(writes) == 3 and kill())
        patch.setattr("pathlib.Path.unlink", lambda *_, **__: None)
        run(tmp_path)
    assert len(list(tmp_path.iterdir())) == 2
    assert_same(run(tmp_path, augment=(rest := Jitter())), unbroken)
    assert rest.steps == 9 and len(list(tmp_path.iterdir())) == 1
    assert_same(run(tmp_path, augment=Jitter(1)), unbroken)  # a finished run takes no more steps


def from_the_moment(run):
    """Priors that depend on the weights at the switch, on the step and on random numbers."""
    weight = torch.rand(()).item() / run.step
    return [priors.LinearizedPrior(run.bnn, kl_weight=weight), priors.TrajectoryPrior(run.trajectory)]


def sampled():
    x, y = blobs(48)
    return DataLoader(TensorDataset(x, y), 16, sampler=WeightedRandomSampler(y + 1.0, 48))


@pytest.mark.parametrize(
    "options",
    [
        lambda: {"method": Recipe("mine", from_the_moment, switch=0.4, snapshots=2)},
        lambda: {"method": "auto"},
        lambda: {"method": "fseb-vi", "optimizer": "sgd", "accumulate": 2, "clip_norm": 1.0},
        lambda: {"data": curve(64), "model": network(1)},
        lambda: {"data": Noisy(*blobs(64))},
        lambda: {"data": sampled(), "validation": blobs(16, seed=1)},
        lambda: {
            "data": (torch.arange(64 * 16.0).sin().view(64, 1, 4, 4), blobs(64)[1]),
            "model": nn.Sequential(nn.Conv2d(1, 2, 1), nn.Conv2d(2, 3, 3), nn.Flatten(), nn.Linear(12, 3)),
        },
    ],
    ids=["priors of the moment", "auto", "sgd", "regression", "random dataset", "sampler", "images"],
)
def test_other_kinds_of_run(options, tmp_path):
    options = options()
    with pytest.raises(KeyboardInterrupt):
        run(tmp_path, **options, augment=Jitter(14, ctrl_c))
    assert_same(run(tmp_path, **options), run(**options))


@pytest.mark.parametrize("kind", ["recorded", "frozen", "thawed"])
def test_runs_without_augmentation(kind, tmp_path, monkeypatch):
    def thaw(bnn, row):
        if row["epoch"] == 1:
            bnn.requires_grad_(True)

    monkeypatch.setattr(steps, "MIN_RECORDED_STEPS", 0 if kind == "recorded" else 500)
    model = network()
    model[0].requires_grad_(kind != "thawed")
    options = {"model": model, "augment": None, "freeze_backbone": kind == "frozen", "epochs": 6}
    with pytest.raises(KeyboardInterrupt):
        run(tmp_path, **options, callback=lambda *args: (kind == "thawed" and thaw(*args), stop_after(5)(*args)))
    assert_same(run(tmp_path, **options), run(**options, callback=thaw if kind == "thawed" else None))


@pytest.mark.parametrize("clip_norm", [None, 10.0], ids=["together", "apart"])
def test_an_ensemble(clip_norm, tmp_path):
    def fitted(folder, **options):
        return fit_ensemble(start, curve(64), members=2, checkpoint=folder, clip_norm=clip_norm, **OPTIONS, **options)

    start, signals = networks.mlp(4, 1, (8,)), [ctrl_c]
    with pytest.raises(KeyboardInterrupt):
        fitted(tmp_path, callback=lambda _, row: row["epoch"] == 4 and signals and signals.pop()())
    resumed, unbroken = fitted(tmp_path), fitted(None)
    for pair in zip([resumed, *resumed.members], [unbroken, *unbroken.members], strict=True):
        assert_same(*pair)


def test_a_script_with_no_seed_resumes_although_it_draws_another_network(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        run(tmp_path, model=network(seed=1), seed=None, callback=stop_after(2))
    resumed = run(tmp_path, model=network(seed=2), seed=None)
    assert_same(resumed, run(model=network(seed=1), seed=resumed.recipe["seed"]))


def test_a_dataset_with_random_numbers_of_its_own_is_recognised(tmp_path):
    data = Noisy(*blobs(64), noise=random.random)
    with pytest.raises(KeyboardInterrupt):
        run(tmp_path, data, callback=stop_after(4))
    assert len(run(tmp_path, data, augment=(rest := Jitter())).history) == 5 and rest.steps == 3


def test_another_run_is_refused_and_the_checkpoint_stays(tmp_path):
    x, y = blobs(64)
    changed = x.clone()
    changed[37, 2] += 1e-3
    recipe = Recipe("mine", lambda _: [priors.IsotropicPrior()])
    run(tmp_path, method=recipe)
    before = (tmp_path / "checkpoint.safetensors").read_bytes()
    for options, named in [
        ({"data": (changed, y)}, "data"),
        ({"data": Noisy(changed, y, noise=lambda: 0)}, "data"),
        ({"data": (x, (y + 1) % 3)}, "data"),
        ({"epochs": 6}, r"epochs \(5, not 6\)"),
        ({"lr": 0.003}, "lr"),
        ({"seed": 1}, "seed"),
        ({"method": "map"}, "method"),
        ({"method": replace(recipe, priors=lambda _: [priors.IsotropicPrior(kl_weight=0.5)])}, "priors"),
        ({"model": networks.mlp(4, 3, (8,))}, "network"),
        ({"likelihood": likelihoods.Categorical(3, [1, 2, 3])}, "likelihood"),
        ({"augment": None}, "augment"),
    ]:
        with pytest.raises(ValueError, match=f"differs in .*{named}"):
            run(tmp_path, **{"method": recipe, **options})
    assert (tmp_path / "checkpoint.safetensors").read_bytes() == before

    (tmp_path / "checkpoint.safetensors").write_bytes(before[:-1])
    with pytest.raises(ValueError, match="cut short"):
        run(tmp_path, method=recipe)
    assert (tmp_path / "checkpoint.safetensors").read_bytes() == before[:-1]


def test_other_frozen_weights_are_refused(tmp_path):
    run(tmp_path, freeze_backbone=True, augment=None)
    with pytest.raises(ValueError, match="frozen weights"):
        run(tmp_path, model=network(seed=1), freeze_backbone=True, augment=None)


def test_priors_from_a_callback_stop_the_writes_and_lose_nothing(every_epoch, tmp_path):
    def callback(bnn, row):
        if row["epoch"] == 3:
            bnn.set_priors(priors.WeightPrior())

    with pytest.warns(UserWarning, match="pass them in a Recipe"):
        first, second = (run(tmp_path, method="map", callback=callback) for _ in range(2))
    assert_same(second, first)


def test_writes_take_a_small_share_of_a_run_of_tiny_epochs(tmp_path, monkeypatch):
    """On a clock where an epoch takes as long as a write."""
    clock = {"writing": 0.0, "training": 0.0}
    monkeypatch.setattr(checkpoint, "time", type("Clock", (), {"monotonic": lambda: sum(clock.values())}))
    monkeypatch.setattr(os, "fsync", lambda _: clock.update(writing=clock["writing"] + 1))
    options = {"epochs": 100, "batch_size": 64, "validation": 0, "calibrate": False, "method": "map"}
    run(tmp_path, **options, callback=lambda *_: clock.update(training=clock["training"] + 1))
    assert 3 <= clock["writing"] <= 3 + 0.02 * 100


def test_divergence_keeps_the_last_good_checkpoint(every_epoch, tmp_path):
    def poison(bnn, row):
        if row["epoch"] == 3:
            bnn.posterior.loc.data[0, 0] = torch.nan

    with pytest.raises(FloatingPointError, match=r"(?s)at step 10:.*as it was after step 6"):
        run(tmp_path, callback=poison)
    kept, paused = (prepared(augment=Jitter()) for _ in range(2))
    assert_same(kept.resume(tmp_path).finish(), paused.run(until=2).finish())


@pytest.mark.parametrize("validation", [0, 0.25])
def test_weights_that_the_last_step_ruins_are_not_returned(validation):
    def poison(bnn, row):
        if row["epoch"] == 1:
            next(bnn.backbone.parameters()).register_hook(lambda gradient: gradient * torch.nan)

    with pytest.raises(FloatingPointError, match="weights became NaN or infinite at step 2"):
        run(method="map", epochs=2, batch_size=64, validation=validation, calibrate=False, callback=poison)


def test_a_loss_that_explodes_and_stays_finite_is_an_error():
    with pytest.raises(FloatingPointError, match=r"shot up at step \d and never came back"):
        fit(networks.mlp(4, 1), curve(200), method="map", lr=1.0, epochs=5, seed=0, progress=False)


def test_a_run_resumes_on_hardware_with_another_precision(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        run(tmp_path, precision="bfloat16", callback=stop_after(2))
    assert len(run(tmp_path, precision="float32", augment=(rest := Jitter())).history) == 5 and rest.steps == 9


def test_other_sample_weights_are_refused(tmp_path):
    run(tmp_path, sample_weight=1 + torch.arange(64) % 2)
    with pytest.raises(ValueError, match="differs in sample_weight"):
        run(tmp_path, sample_weight=1 + torch.arange(64) % 3)


def test_a_checkpoint_of_version_0_1_resumes_as_that_version_would(tmp_path):
    shutil.copytree(release.FOLDER / "rfvi", tmp_path, dirs_exist_ok=True)
    expected, epochs = json.loads((release.FOLDER / "expected.json").read_text()), []
    bnn = release.fit("rfvi", checkpoint=tmp_path, callback=lambda _, row: epochs.append(row["epoch"]))
    assert epochs == [release.STOPPED_AFTER + 1] and [row["phase"] for row in bnn.history[-3:]] == [1, 2, 2]
    assert [row["loss"] for row in bnn.history] == pytest.approx(expected["losses"], rel=1e-4)
    torch.testing.assert_close(bnn.posterior.loc, torch.tensor(expected["last layer"]), rtol=0, atol=1e-4)
    assert_same(release.fit("rfvi", checkpoint=tmp_path), bnn)


def test_one_of_its_runs_that_would_now_stop_early_is_refused_and_left_intact(tmp_path):
    shutil.copytree(release.FOLDER / "auto", tmp_path, dirs_exist_ok=True)
    before = (tmp_path / "checkpoint.safetensors").read_bytes()
    with pytest.raises(ValueError, match="had no early stopping"):
        release.fit("auto", checkpoint=tmp_path)
    assert (tmp_path / "checkpoint.safetensors").read_bytes() == before


class Remembering(priors.Prior):
    """Its mean at each place in the batch is a running mean of the first features that came there."""

    def __init__(self):
        super().__init__(kl_weight=0.5)
        self.register_buffer("means", None)

    def distribution(self, points):
        h = points.features[:, :3].detach()
        self.means = h.clone() if self.means is None else self.means.lerp(h, 0.3)
        self.kl_weight *= 0.9
        return dist.Normal(self.means, 1.0).to_event(1)


def test_a_prior_that_gathers_state_resumes_and_a_frozen_network_is_not_written(tmp_path):
    recipe = Recipe("mine", lambda run: [Remembering(), priors.LinearizedPrior(run.bnn)], switch=0.4)
    with pytest.raises(KeyboardInterrupt):
        run(tmp_path, method=recipe, augment=Jitter(11, ctrl_c))
    names = checkpoint.FORMAT.read(tmp_path / "checkpoint.safetensors")[1]
    assert "/priors/0/means" in names and not any("reference" in name for name in names)
    resumed, unbroken = run(tmp_path, method=recipe), run(method=recipe)
    assert_same(resumed, unbroken)
    assert unbroken.priors[0].means.any() and torch.equal(resumed.priors[0].means, unbroken.priors[0].means)


@pytest.mark.parametrize(("method", "epoch"), [("auto", 2), ("auto", 4), ("tfvi-linearized", 3)])
def test_a_runs_state_dict_goes_through_torch_save(method, epoch, tmp_path):
    first, second = prepared(method=method).run(until=epoch), prepared(method=method)
    torch.save(first.state_dict(), tmp_path / "run.pt")
    second.load_state_dict(state := torch.load(tmp_path / "run.pt", weights_only=True))
    assert_same(second.run().finish(), first.run().finish())
    with pytest.raises(ValueError, match="at step 15, and cannot go back"):
        second.load_state_dict(state)


@pytest.mark.parametrize("change", [{"seed": 77}, {"epochs": 9}])
def test_a_run_refuses_the_state_of_another_split_or_length(change):
    with pytest.raises(ValueError, match="prepare it alike"):
        prepared(**change).load_state_dict(prepared().run(until=1).state_dict())


def test_a_branch_has_a_checkpoint_of_its_own(tmp_path):
    def branch(**options):
        return prepared(method=Recipe("first", switch=0.6, snapshots=2)).run(until=3).branch(mine).resume(**options)

    mine = Recipe("mine", from_the_moment, switch=0.6)
    in_phase_two = branch(folder=tmp_path).run(until=4)
    resumed = branch(folder=tmp_path)
    assert resumed.epoch == 4
    assert_same(resumed.run().finish(), branch(folder=None).run().finish())
    with pytest.raises(ValueError, match="Only a run in phase I can resume"):
        in_phase_two.resume(tmp_path / "other")
