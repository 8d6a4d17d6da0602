"""Each benchmark command from end to end, at a tiny size, on made-up data."""

import json
import math
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import timm
import torch
import typer
from PIL import Image
from torch.utils.data import TensorDataset
from typer.testing import CliRunner

from benchmarks import batch_norm, data, fashion, fseb, running, table1, table2, table10, uci
from benchmarks.auto import __main__ as contest
from benchmarks.auto.tasks import TASKS, Task
from pyro_rfvi import Recipe, networks, priors
from pyro_rfvi.training import Trainer
from pyro_rfvi.training.checkpoint import file as checkpoint
from tests.toys import blobs

TINY = {
    "train_size": 24,
    "validation_size": 12,
    "test_size": 12,
    "image_size": 8,
    "network": "small_cnn",
    "epochs": 5,
    "batch_size": 12,
    "lr": 0.01,
    "seeds": 1,
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Images whose class is their brightest third, noise as the OOD and context sets, and a linear table."""
    root, rng = tmp_path_factory.mktemp("data"), np.random.default_rng(0)
    (root / "images").mkdir()
    y = np.arange(36) % 3

    def pictures(colour, labelled):
        stripes = labelled * 60 * (np.arange(9)[:, None] // 3 == y[:, None, None])
        x = (rng.integers(100, size=(36, 9, 9)) + stripes).astype(np.uint8)
        return x[..., None].repeat(3, -1) if colour else x

    for name in ("fashion_mnist", "mnist", "kmnist", "cifar10", "cifar100", "svhn"):
        for split in ("train", "test"):
            x = pictures("mnist" not in name, name in ("fashion_mnist", "cifar10"))
            np.savez(root / "images" / f"{name}_{split}.npz", x=x, y=y)
    for split in ("train", "test"):
        for row, picture in enumerate(pictures(True, True)):
            (place := root / "images" / "flowers17" / split / str(y[row])).mkdir(parents=True, exist_ok=True)
            Image.fromarray(picture).save(place / f"{row}.jpg")
    (root / "uci").mkdir()
    x = np.column_stack([rng.normal(100, 10, size=(60, 2)), np.ones(60)])
    np.savez(root / "uci" / "yacht.npz", x=x, y=x[:, 0] - x[:, 1], test_index=np.arange(20).reshape(2, 10))
    return root


@pytest.fixture(autouse=True)
def no_downloads(monkeypatch, tmp_path):
    monkeypatch.setattr(data, "DOWNLOADS", tmp_path / "downloads")
    monkeypatch.setattr(data.datasets.utils, "_urlretrieve", lambda *_, **__: pytest.fail("a download began"))


@pytest.fixture
def command(folder, tmp_path):
    """Runs a command at the CPU budget, and gives its tables as {method: {column: text}}."""

    def run(module, *arguments, base=TINY, **changes):
        app = typer.Typer()
        app.command()(module.main)
        settings = [f"--set={name}={value}" for name, value in (base | changes).items()]
        places = ["--data", str(folder), "--results", str(tmp_path)]
        result = CliRunner().invoke(app, ["--budget", "cpu", *places, *settings, *arguments], catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return [read_table(block) for block in result.stdout.split("\n\n") if block.startswith("| Method")]

    return run


def read_table(text):
    header, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in text.strip().splitlines())
    return {row[0]: dict(zip(header[1:], row[1:], strict=True)) for row in rows}


def mean(cell):
    return float(cell.partition("±")[0])


def distinct_nlls(results):
    return {json.loads(file.read_text())["nll"] for file in results.glob("*/*-0.json")}


def forbid_training(monkeypatch):
    monkeypatch.setattr(Trainer, "_run_epoch", lambda *_: pytest.fail("finished work was trained again"))


def test_fashion_learns_and_resumes_from_its_scores(command, monkeypatch, tmp_path):
    tables = before, after, w_q = command(fashion, seeds=2)
    assert list(before) == list(after) == ["MAP", "R-FVI"]
    assert all(mean(row["Accuracy"]) > 0.9 and "±" in row["NLL"] for row in before.values())
    assert mean(after["R-FVI"]["NLL"]) < math.log(3)
    ours, printed = (mean(row["mnist"]) for row in w_q.values())
    assert 1 / 3 < ours < printed <= 1

    forbid_training(monkeypatch)
    for file in tmp_path.glob("*/*/checkpoint.safetensors"):
        file.unlink()
    assert command(fashion, seeds=2) == tables
    with pytest.raises(pytest.fail.Exception, match="trained again"):
        command(fashion, lr=0.02)


def test_batch_norm_compares_two_different_treatments(command, tmp_path):
    before, _ = command(batch_norm)
    assert list(before) == list(batch_norm.METHODS)
    assert len(distinct_nlls(tmp_path)) == 5


def test_table1_has_seven_methods_and_table10_reuses_its_runs(command, monkeypatch):
    before, after = command(table1, draws=2)
    assert list(before) == list(table1.METHODS)
    assert all(math.isfinite(mean(row["NLL"])) for row in [*before.values(), *after.values()])
    command(table1, "--method", "MAP", "--method", "R-FVI", draws=2, seeds=2)

    forbid_training(monkeypatch)
    ensembles, _ = command(table10, "--members", "2", draws=2)
    assert list(ensembles) == ["R-FVI", "Deep ensemble of 2", "Multi R-FVI of 2"]
    assert ensembles["R-FVI"]["NLL"] == before["R-FVI"]["NLL"] != ensembles["Multi R-FVI of 2"]["NLL"]


def test_table2_fine_tunes_a_transformer_on_an_image_folder(command, monkeypatch):
    create = timm.create_model
    small = {"pretrained": False, "depth": 1, "embed_dim": 12, "img_size": 32}
    monkeypatch.setattr(timm, "create_model", lambda name, **options: create(name, **options | small))
    changes = {"network": table2.FLOWERS.network, "image_size": 48, "accumulate": 2, "late_priors": False}
    before, after = command(table2, **changes)
    assert [row["λ"] for row in before.values()] == ["", "1e-05", "1e-05"]
    assert {"AUROC svhn, entropy", "AUROC cifar100, entropy"} < set(after["R-FVI"])


def test_uci_reports_in_the_targets_units(command):
    (table,) = command(uci, "--dataset", "yacht", base={"steps": 20, "lr": 0.05, "seeds": 1})
    assert list(table) == ["yacht, MAP", "yacht, T-FVI-GP", "yacht, R-FVI"]
    assert 0.3 < mean(table["yacht, MAP"]["RMSE"]) < 7  # the targets' standard deviation is 14


def test_fseb_prints_the_three_tables(command, tmp_path):
    tables = command(fseb, epochs=1, context_size=4, fseb_lr=0.01)
    assert [list(table) for table in tables[::2]] == [*[list(fseb.METHODS)] * 2, ["PS-MAP", "FS-EB-outside"]]
    assert len(distinct_nlls(tmp_path)) == 9  # at this size, the last two tables have the same PS-MAP


@pytest.mark.parametrize("stop", [2, 4], ids=["phase I", "phase II"])
def test_an_interrupted_run_ends_as_an_unbroken_one(folder, tmp_path, monkeypatch, stop):
    setup = replace(table1.setup_for(table1.Cifar.cifar10, running.Budget.cpu), **TINY, switch=0.6)
    unbroken = running.rfvi(running.Experiment.on_images(setup, folder, tmp_path / "unbroken"), seed=0)
    run_epoch, epochs = Trainer._run_epoch, []

    def failing_once(run, *arguments):
        epochs.append(run.epoch)
        if len(epochs) == stop + 1:
            raise InterruptedError
        return run_epoch(run, *arguments)

    monkeypatch.setattr(checkpoint, "FREE_SECONDS", 1e9)
    monkeypatch.setattr(Trainer, "_run_epoch", failing_once)
    experiment = running.Experiment.on_images(setup, folder, tmp_path / "broken")
    with pytest.raises(InterruptedError):
        running.rfvi(experiment, seed=0)
    resumed = running.rfvi(experiment, seed=0)
    assert epochs == sorted([*range(5), stop])
    assert resumed.history == unbroken.history
    torch.testing.assert_close(resumed.state_dict(), unbroken.state_dict(), rtol=0, atol=0)


def test_a_finished_run_comes_back_with_its_posterior(folder, tmp_path):
    experiment = running.Experiment.on_images(replace(fashion.PUBLISHED, **TINY), folder, tmp_path)
    recipe = Recipe("weights", lambda run: [priors.WeightPrior()])
    first, again = (experiment.from_start(0, recipe).predict(experiment.test) for _ in range(2))
    assert again.variance.min() > 0
    assert torch.equal(first.probs, again.probs)


def test_the_kl_weight_is_chosen_by_validation_nll(folder, tmp_path):
    setup = replace(fashion.PUBLISHED, **TINY, context="kmnist/test", kl_weights=(100.0, 1e-6, 10.0))
    assert running.tfvi(running.Experiment.on_images(setup, folder, tmp_path), 0).recipe["kl_weight"] == 1e-6


def test_uci_inputs_are_standardised_on_the_training_rows(folder):
    train, test = data.uci(folder, "yacht", split=1)
    assert (len(train), len(test)) == (50, 10)
    assert not set(train.tensors[1].tolist()) & set(test.tensors[1].tolist())
    torch.testing.assert_close(train.tensors[0].mean(0), torch.zeros(3))
    torch.testing.assert_close(train.tensors[0].std(0, correction=0), torch.tensor([1.0, 1.0, 0.0]))


def test_a_set_that_the_folder_lacks_comes_from_torchvision(folder, monkeypatch):
    def pets(root, split, download):
        assert (root, split, download) == (data.DOWNLOADS, "trainval", True)
        return [(Image.new("RGB", size, "white"), label) for label, size in enumerate([(300, 240), (100, 100)])]

    monkeypatch.setattr(data.datasets, "OxfordIIITPet", pets)
    images = data.images(folder, "pets", "train")
    assert images.x.shape == (2, 3, 224, 224)
    assert sorted(images.y.tolist()) == [0, 1]
    with pytest.raises(typer.BadParameter, match="flowers17 has no download"):
        data.images(None, "flowers17", "train")


def test_settings_are_read_as_literals_or_text():
    setup = fashion.PUBLISHED.changed(["kl_weights=1e-3", "network=resnet18", "top_k=None"])
    assert setup == replace(fashion.PUBLISHED, kl_weights=(1e-3,), network="resnet18", top_k=None)


@pytest.mark.parametrize(("change", "message"), [("epoch=3", "name=value"), ("context=mnist/train", "OOD")])
def test_bad_settings_are_refused(change, message):
    with pytest.raises(typer.BadParameter, match=message):
        fashion.PUBLISHED.changed([change])


def test_the_contest_gives_each_column_its_best_rival(monkeypatch, tmp_path, capsys):
    (x, y), (x_test, y_test) = blobs(240), blobs(60, seed=1)
    ood = {"far: shifted": TensorDataset(x_test + 20, y_test)}
    task = Task(partial(networks.mlp, 4, 3), TensorDataset(x, y), TensorDataset(x_test, y_test), ood, {"epochs": 5})
    monkeypatch.setitem(TASKS, "table", lambda folder: task)
    contest.main(["table"], seeds=1, results=tmp_path)
    rows = json.loads((tmp_path / "auto" / "table-0" / "scores.json").read_text())
    best = min(rows["MAP"]["nll"], rows["MAP + temperature"]["nll"])
    assert any(
        line.startswith("| Best rival") and f"{best:.4f}" in line for line in capsys.readouterr().out.split("\n")
    )
    assert (
        rows["auto"]["accuracy"] > 0.9
        and min(rows[name]["far: shifted"] for name in ("auto", "MAP, Mahalanobis")) > 0.9
    )

    forbid_training(monkeypatch)
    (scores := tmp_path / "auto" / "table-0" / "scores.json").unlink()
    contest.main(["table"], seeds=1, results=tmp_path)
    assert json.loads(scores.read_text()) == rows
