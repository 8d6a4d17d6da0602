"""Pictures of a model. Each function draws on `ax`, or on a new figure, and returns the Axes.

To compare models, draw on the same Axes again with another `label`::

    ax = plots.reliability(bnn.predict(x), y, label="R-FVI")
    plots.reliability(plain.predict(x), y, label="MAP", ax=ax)
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from ..data import Data, as_tensor, check_positive
from ..data.forms import in_memory
from ..models import BNN, Predictor
from ..predictions import Classification, Prediction, ValuePrediction
from ..predictions.base import check_probability
from ..priors import Prior
from . import metrics
from .draws import function_draws, output_indices, output_names
from .evaluate import example_scores

if TYPE_CHECKING:
    from matplotlib.axes import Axes

__all__ = ["accuracy_coverage", "errors", "functions", "history", "novelty", "reliability"]

Array = Tensor | ArrayLike

_REFERENCE_LINE: dict[str, Any] = {"color": "0.5", "linestyle": "--", "linewidth": 1, "zorder": 1}


def reliability(p: Prediction, y: Array, *, bins: int = 15, label: str | None = None, ax: Axes | None = None) -> Axes:
    """What the prediction p promised against what happened. Below the diagonal it is overconfident.

    For classes that is accuracy against confidence, in `bins` bins, with each dot's area growing with its bin's
    share of the examples. For values it is the share of targets inside each of `bins` central intervals.
    """
    check_positive(bins=bins)
    if isinstance(p, ValuePrediction):
        y = p.targets(y).reshape(p.mean.shape)
        promised = torch.arange(1, bins + 1, device="cpu") / (bins + 1)
        happened = torch.stack(
            [((low <= y) & (y <= high)).float().mean() for low, high in map(p.interval, promised.tolist())]
        )
        sizes, titles = np.full(bins, 16.0), ("Level of the interval", "Share of targets inside")
    else:
        scores = example_scores(_checked(p), y)
        table = metrics.reliability(scores["confidence"], scores["correct"], bins)
        promised, happened, counts = (column[table.counts > 0] for column in table)
        sizes, titles = 10 + 250 * _array(counts / counts.sum()), ("Confidence (dot area: examples)", "Accuracy")
    ax = _axes(ax)
    ax.plot([0, 1], [0, 1], **_REFERENCE_LINE)
    (line,) = ax.plot(_array(promised), _array(happened), linewidth=0.8, label=_plain(label))
    ax.scatter(_array(promised), _array(happened), sizes, color=line.get_color(), alpha=0.75, linewidths=0, zorder=3)
    ax.set(xlim=(-0.05, 1.05), ylim=(-0.05, 1.05))
    return _finish(ax, *titles)


def novelty(
    p: Prediction,
    ood: Mapping[str, Prediction] | None = None,
    *,
    rate: float | None = None,
    label: str = "in-distribution",
    bins: int = 40,
    log: bool = False,
    ax: Axes | None = None,
) -> Axes:
    """Histograms of `novelty` for one model's predictions: p on in-distribution inputs, and each named one in `ood`.

    :param rate: mark the threshold above which `is_novel(rate)` flags an input.
    :param log: use a logarithmic axis, which suits an uncalibrated classifier, whose novelty is its entropy.
    """
    if not isinstance(ood, Mapping | None):
        raise TypeError(f'ood must map names to predictions, as in {{"svhn": p}}, got {type(ood).__name__}.')
    scores = [(name, _checked(each).novelty) for name, each in [(label, p), *(ood or {}).items()]]
    threshold = None if rate is None else p.novelty_threshold(rate)
    pooled = np.concatenate([_array(values) for _, values in scores])
    if log and pooled.min() <= 0:
        raise ValueError(f"log=True needs positive scores, and the least is {pooled.min():g}: leave it off.")
    edges = np.exp(np.histogram_bin_edges(np.log(pooled), bins)) if log else np.histogram_bin_edges(pooled, bins)
    ax = _axes(ax)
    ax.set_xscale("log" if log else "linear")
    for index, (name, values) in enumerate(scores):
        text = f"{name} (AUROC {metrics.auroc(scores[0][1], values):.3f})" if index else name
        counts, _ = np.histogram(_array(values).clip(edges[0], edges[-1]), edges)
        ax.stairs(counts / len(values), edges, fill=True, alpha=0.6, label=_plain(text))
    if threshold is not None:
        ax.axvline(float(threshold), label=f"is_novel({rate:g})", **_REFERENCE_LINE)
    ax.set_ylim(0, 1.3 * ax.dataLim.ymax)  # room for the legend
    return _finish(ax, "Novelty", "Share of inputs")


def accuracy_coverage(p: Classification, y: Array, *, label: str | None = None, ax: Axes | None = None) -> Axes:
    """The accuracy when only the answers of lowest entropy are given. The area under it is `selective_auc`."""
    scores = example_scores(_checked(p, Classification, "classes or labels"), y)
    coverage, accuracy = metrics.coverage_curve(scores["correct"], scores["uncertainty"])
    ax = _axes(ax)
    ax.plot(_array(coverage), _array(accuracy), label=_plain(label))
    ax.set_xlim(0, 1.02)
    return _finish(ax, "Coverage: share answered, surest first", "Accuracy")


def errors(
    p: ValuePrediction, y: Array, *, level: float = 0.95, label: str | None = None, ax: Axes | None = None
) -> Axes:
    """Each predicted value, with its interval at `level`, against its target. A bar off the diagonal is a miss."""
    _checked(p, ValuePrediction, "values")
    targets, mean, low, high = (_array(values).ravel() for values in (p.targets(y), p.mean, *p.interval(level)))
    ax = _axes(ax)
    ax.plot(*2 * [[targets.min(), targets.max()]], **_REFERENCE_LINE)
    (dots,) = ax.plot(targets, mean, ".", markersize=4, alpha=0.7, label=_plain(label))
    ax.vlines(targets, low, high, color=dots.get_color(), alpha=0.2, linewidth=0.8)
    return _finish(ax, "Target", f"Mean and {100 * level:g}% interval")


def functions(
    bnn: BNN,
    x: Data,
    prior: Prior | None = None,
    *,
    along: Array | None = None,
    output: int | str = 0,
    draws: int = 10,
    level: float = 0.95,
    label: str | None = None,
    seed: int = 0,
    ax: Axes | None = None,
) -> Axes:
    """Draws of one output f at the inputs x, from the posterior or from `prior`, without the likelihood's noise.

    The thick line is the median, and the band holds the share `level`; both are estimated from 1,000 draws.
    A pointwise prior's draws are independent at each input, so they are jagged.

    :param along: each input's place on the horizontal axis, (B,); by default x itself, if it has one column.
    :param output: a number or a class name.
    :param draws: how many to show as thin lines.
    """
    check_probability("level", level)
    if draws < 0:
        raise ValueError(f"draws must be 0 or more, got {draws}.")
    f = function_draws(bnn, x, prior, draws=max(draws, 1000), outputs=[output], seed=seed)
    whole, size = in_memory(x), f.shape[1]
    places = as_tensor(along) if along is not None else whole and whole[0]
    if not isinstance(places, Tensor) or places.numel() != size:
        raise ValueError(f"Expected one number for each of the {size} inputs to plot against: pass along=x[:, 0], say.")
    order = _array(places).ravel().argsort()
    horizontal, values = _array(places).ravel()[order], _array(f)[:, order, 0]
    low, median, high = np.quantile(values, [(1 - level) / 2, 0.5, (1 + level) / 2], axis=0)

    ax = _axes(ax)
    (line,) = ax.plot(horizontal, median, linewidth=2, label=_plain(label), zorder=3)
    ax.fill_between(horizontal, low, high, color=line.get_color(), alpha=0.2, linewidth=0)
    for draw in values[:draws]:
        ax.plot(horizontal, draw, color=line.get_color(), alpha=0.35, linewidth=0.6)
    names = output_names(bnn)
    return _finish(ax, "Input", "f" if len(names) == 1 else f"f[{names[output_indices(bnn, [output])[0]]}]")


def history(model: Predictor, *, ax: Axes | None = None) -> Axes:
    """The training loss and the held-out NLL by epoch, from `fit`, with a line where the priors began.

    From that line on the loss includes the priors' weighted KL terms, so a jump there is expected.
    """
    rows = model.history
    if not rows:
        raise ValueError("The model has no history: `fit` records one, and an ensemble's is in each of its members.")
    ax = _axes(ax)
    epochs = [row["epoch"] for row in rows]
    for key, name in (("loss", "training loss, NLL + weighted KL"), ("validation_nll", "held-out NLL")):
        if key in rows[0]:
            ax.plot(epochs, [row[key] for row in rows], marker="." if len(rows) < 30 else None, label=name)
    switch = next((row["epoch"] for row in rows if row["phase"] == 2), None)
    if switch is not None and rows[0]["phase"] == 1:
        ax.axvline(switch - 0.5, label="priors begin", **_REFERENCE_LINE)
    ax.locator_params(axis="x", integer=True)
    return _finish(ax, "Epoch", "Nats per example")


def _checked(p: Prediction, kind: type = Prediction, of: str = "classes, labels or values") -> Prediction:
    if not isinstance(p, kind):
        raise TypeError(f"Expected a prediction of {of}, as from bnn.predict(x), got {type(p).__name__}.")
    return p


def _axes(ax: Axes | None) -> Axes:
    if ax is not None:
        return ax
    from matplotlib import pyplot

    return pyplot.subplots(figsize=(5, 4), layout="constrained")[1]


def _finish(ax: Axes, xlabel: str, ylabel: str) -> Axes:
    ax.set(xlabel=xlabel, ylabel=_plain(ylabel))
    ax.spines[["top", "right"]].set_visible(False)
    if ax.get_legend_handles_labels()[0]:
        ax.legend(fontsize="small", edgecolor="none", framealpha=0.9)
    return ax


def _plain(label: object) -> str | None:
    """Text that matplotlib shows as it is. It would read $...$ as maths, and hide a label that starts with _."""
    if label is None:
        return None
    text = str(label).replace("$", r"\$")
    return "\N{ZERO WIDTH SPACE}" + text if text.startswith("_") else text


def _array(values: Tensor) -> np.ndarray:
    return values.detach().cpu().double().numpy()
