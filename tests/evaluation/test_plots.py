import subprocess
import sys

import numpy as np
import pytest
import torch
from matplotlib import pyplot as plt

from pyro_rfvi import evaluate, function_draws, likelihoods, plots, priors
from pyro_rfvi.evaluation import metrics
from tests.toys import blobs, curve, small_bnn, train


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


@pytest.fixture
def classifier():
    bnn, (x, y) = small_bnn(), blobs()
    train(bnn, x, y, 3)
    return bnn.calibrate(blobs(seed=1)), *blobs(seed=2)


@pytest.fixture
def regressor():
    bnn, (x, y) = small_bnn(likelihoods.Gaussian(), width=1), curve(width=1)
    bnn.likelihood.standardize(100 + 10 * y)
    bnn.set_priors(priors.WeightPrior())
    return bnn.calibrate((x, 100 + 10 * y)), x


def legend(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def test_importing_the_package_loads_nothing_heavy():
    code = "import sys, pyro_rfvi; pyro_rfvi.plots.history, pyro_rfvi.to_arviz; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"matplotlib", "arviz", "xarray", "sklearn", "timm", "typer"} & set(loaded)


def test_reliability_shows_the_bins_behind_ece(classifier):
    bnn, x, y = classifier
    p, (_, ax) = bnn.predict(x), plt.subplots()
    assert plots.reliability(p, y, bins=5, ax=ax) is ax
    table = metrics.reliability(p.probs.amax(-1), p.label == y, 5)
    assert np.allclose(ax.lines[-1].get_xydata(), torch.stack(table[:2], 1)[table.counts > 0])


def test_reliability_of_a_regression_is_diagonal_only_for_its_own_noise(regressor):
    p = regressor[0].predict(torch.randn(3000, 1))
    errors = p.std * torch.randn(3000)
    level, right = plots.reliability(p, p.mean + errors).lines[-1].get_data()
    _, overconfident = plots.reliability(p, p.mean + 3 * errors).lines[-1].get_data()
    assert np.allclose(right, level, atol=0.03) and (overconfident < level).all()


def test_each_of_several_labels_is_an_answer():
    x = torch.randn(10, 4)
    p, y = small_bnn(likelihoods.Bernoulli(2)).predict(x), (x[:, :2] > 0).long()
    accuracy = plots.accuracy_coverage(p, y).lines[0].get_ydata()
    assert len(accuracy) == 20 and accuracy[-1] == pytest.approx((p.label == y).double().mean().item())


def test_the_area_under_accuracy_coverage_is_selective_auc(classifier):
    bnn, x, y = classifier
    accuracy = plots.accuracy_coverage(bnn.predict(x), y).lines[0].get_ydata()
    assert accuracy.mean() == pytest.approx(evaluate(bnn, (x, y))["selective_auc"])


def test_novelty_counts_every_input_and_marks_the_threshold(classifier):
    bnn, x, y = classifier
    p, noise = bnn.predict(x), 10 * torch.randn(30, 4)
    ax = plots.novelty(p, {"noise": bnn.predict(noise)}, rate=0.1)
    assert [patch.get_data().values.sum() for patch in ax.patches] == pytest.approx([1, 1])
    assert torch.equal(p.novelty > ax.lines[0].get_xdata()[0], p.is_novel(0.1))
    assert legend(ax)[1] == f"noise (AUROC {evaluate(bnn, (x, y), {'noise': noise})['auroc_noise']:.3f})"
    ax = plots.novelty(small_bnn().predict(x), log=True)
    assert ax.get_xscale() == "log" and ax.patches[0].get_data().values.sum() == pytest.approx(1)


def test_functions_are_sorted_and_in_the_users_units(regressor):
    bnn, x = regressor
    ax, p = plots.functions(bnn, x, draws=4), bnn.predict(x.sort(0).values)
    assert len(ax.lines) == 5 and np.allclose(ax.lines[0].get_xdata(), x.sort(0).values[:, 0])
    assert np.allclose(ax.lines[0].get_ydata(), p.mean, atol=0.2 * p.epistemic.sqrt().max().item())

    band = plots.functions(bnn, x, priors.IsotropicPrior(std=1.0)).collections[0].get_paths()[0].vertices[:, 1]
    reach = np.abs(band - bnn.likelihood.shift.item()) / bnn.likelihood.unit.item()
    assert reach.mean() == pytest.approx(1.96, abs=0.05)


def test_function_draws_of_a_point_estimate_are_its_calibrated_logits(classifier):
    bnn, x, _ = classifier
    assert torch.allclose(function_draws(bnn, x, draws=2).softmax(-1), bnn.predict(x).probs, atol=1e-5)


@pytest.mark.parametrize(("phases", "marks"), [((1, 1, 2), [2.5]), ((1, 1, 1), []), ((2, 2, 2), [])])
def test_history_marks_the_switch_if_there_was_one(phases, marks):
    bnn = small_bnn()
    bnn.history = [{"epoch": epoch, "phase": phase, "loss": 1 / epoch} for epoch, phase in enumerate(phases, 1)]
    loss, *rest = plots.history(bnn).lines
    assert list(loss.get_ydata()) == [1, 1 / 2, 1 / 3] and [line.get_xdata()[0] for line in rest] == marks


def test_labels_stay_text(classifier):
    bnn, x, y = classifier
    name, p = r"_from $5 \nonsense{ to $6", bnn.predict(x)
    bnn.class_names = [name, "b", "c"]
    _, axes = plt.subplots(1, 4)
    plots.reliability(p, y, label=name, ax=axes[0])
    plots.accuracy_coverage(p, y, label=name, ax=axes[1])
    plots.novelty(p, {name: p}, label=name, ax=axes[2])
    plots.functions(bnn, x, along=x[:, 0], output=name, label=name, ax=axes[3])
    axes[0].figure.canvas.draw()  # as maths, the name would not parse
    assert all("nonsense" in legend(ax)[0] for ax in axes) and "nonsense" in axes[3].get_ylabel()


def test_mistakes_are_named_before_a_figure_opens(classifier, regressor):
    bnn, x, y = classifier
    for call, error, message in [
        (lambda: plots.reliability(bnn, y), TypeError, r"bnn\.predict"),
        (lambda: plots.accuracy_coverage(regressor[0].predict(x[:, :1]), y), TypeError, "classes or labels"),
        (lambda: plots.novelty(bnn.predict(x), bnn.predict(x)), TypeError, "map names"),
        (lambda: plots.novelty(small_bnn().predict(x), rate=0.1), RuntimeError, "calibrate"),
        (lambda: plots.functions(bnn, x), ValueError, "along="),
        (lambda: plots.history(bnn), ValueError, "no history"),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert not plt.get_fignums()
