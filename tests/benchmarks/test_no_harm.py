"""The guard on the default: its verdict, and the tasks whose data come with scikit-learn."""

import pytest
import torch
import typer
from typer.testing import CliRunner

from benchmarks.no_harm import __main__ as no_harm
from benchmarks.no_harm.contenders import Trial, logistic, plain
from benchmarks.no_harm.sources import Folders, bundled
from benchmarks.no_harm.tasks import TASKS, Task, linear, mlp
from benchmarks.no_harm.verdict import Harm


def run(results, *tasks):
    app = typer.Typer()
    app.command()(no_harm.main)
    return CliRunner().invoke(app, ["--results", str(results), *(f"--task={task}" for task in tasks)])


@pytest.mark.parametrize("task", ["diabetes", "digits-wrong-50", "frozen-digits"])
def test_the_default_holds(task, tmp_path, monkeypatch):
    monkeypatch.setitem(TASKS, "frozen-digits", Task(bundled("digits"), linear, 1000, epochs=5))
    result = run(tmp_path, task)
    assert result.exit_code == 0 and "holds on every task" in result.output, result.output


def test_a_default_that_loses_fails_the_command(tmp_path, monkeypatch):
    def default(trial):
        return trial.scores(torch.zeros(len(trial.truth), 10))

    monkeypatch.setitem(TASKS, "digits", Task(bundled("digits"), mlp, 200, epochs=5))
    monkeypatch.setattr(no_harm, "default", default)
    result = run(tmp_path, "digits")
    assert result.exit_code == 1 and "worse on digits (accuracy, plain), digits (nll, plain)" in result.output


@pytest.mark.parametrize(
    ("metric", "ours", "theirs", "mean", "is_too_much"),
    [
        ("accuracy", [0.88, 0.89], [0.90, 0.91], 2, True),
        ("accuracy", [0.86, 0.91], [0.90, 0.91], 2, False),  # within the seeds' noise
        ("accuracy", [0.95, 0.96], [0.90, 0.91], -5, False),
        ("nll", [0.51, 0.51], [0.5, 0.5], 2, False),
        ("rmse", [52, 52], [50, 50], 4, True),
    ],
)
def test_the_verdict(metric, ours, theirs, mean, is_too_much):
    harm = Harm.of(metric, *([{metric: value} for value in values] for values in (ours, theirs)))
    assert (harm.mean, harm.is_too_much) == (pytest.approx(mean), is_too_much)


def test_test_rows_are_never_trained_or_developed_on_and_have_the_stated_faults(tmp_path):
    rows, folders = torch.arange(9000), Folders(None, tmp_path)
    task = Task(lambda _: (rows, rows % 3), mlp, 2000, wrong=0.2, rarity=4)
    (train, _), (test, labels), truth = task.draw(folders, seed=1, development=False)
    (other_train, _), (development, _), _ = task.draw(folders, seed=2, development=True)
    assert not torch.isin(test, torch.cat([train, other_train, development])).any()
    assert not torch.isin(development, other_train).any()
    assert torch.equal(truth, test % 3) and (labels != truth).float().mean() == pytest.approx(0.2, abs=0.03)
    assert (truth.bincount() / len(truth)).tolist() == pytest.approx([4 / 7, 2 / 7, 1 / 7], abs=0.03)


@pytest.mark.parametrize("rival", [plain, logistic])
def test_the_rivals_learn(rival, tmp_path):
    scores = rival(Trial.of(Task(bundled("digits"), linear, 600), Folders(None, tmp_path), seed=0))
    assert scores["accuracy"] > 0.93 and scores["nll"] < 0.3
