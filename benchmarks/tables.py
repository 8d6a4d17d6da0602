"""`RFVIRegressor`'s one default on the UCI sets: the standard splits, gaps, extrapolation and an ablation."""

import math
import statistics
import time
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer
from scipy import stats
from sklearn.exceptions import ConvergenceWarning
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, ConstantKernel, WhiteKernel

from pyro_rfvi import contexts, priors
from pyro_rfvi.distributions import Head
from pyro_rfvi.estimators import RFVIRegressor
from pyro_rfvi.training.recipes import Run, auto

from . import data, running
from .running import Row

Table = tuple[np.ndarray, np.ndarray]

PUBLISHED = {
    # MC dropout, deep ensembles, and the best of those, deep evidential regression, deep GPs and WGBoost
    "boston": (-2.40, -2.41, -2.35),
    "concrete": (-2.93, -3.06, -2.83),
    "energy": (-1.21, -1.38, -0.53),
    "yacht": (-1.25, -1.18, -0.16),
    "wine-quality-red": (-0.93, -0.94, -0.89),
    "protein": (-2.87, -2.83, -2.63),
}
SHIFTED_COLUMNS = (1, 5)
"""The defaults were chosen with gaps in even columns."""


class _Isotropic(priors.IsotropicPrior):
    """With gradients through the variance too, as the trajectory prior has."""

    stackable = True

    def pair(self, head: Head, points: contexts.Points) -> Any:
        return head.at(points.features), self.distribution(points)


def _isotropic(run: Run) -> list[priors.Prior]:
    return [_Isotropic(contexts.Redrawn(), auto.REDRAWN_KL_WEIGHT, std=1.0)]


def ours(method: Any, train: Table, test: Table, inside: np.ndarray | None = None) -> Row:
    """The scores on `test`. "widening" compares the median interval there with that at the new inputs `inside`."""
    began, began_cpu = time.perf_counter(), time.process_time()
    model = RFVIRegressor(method=method, random_state=0).fit(*train)
    row = {"seconds": time.perf_counter() - began, "cpu": time.process_time() - began_cpu}
    (x, y), prediction = test, model.predict_distribution(test[0])
    low, high = model.predict_interval(x)
    row |= _scores(y, prediction.log_prob(y).numpy(), prediction.mean.numpy(), low, high)
    if inside is not None:
        row["widening"] = np.median(high - low) / np.median(np.ptp(model.predict_interval(inside), axis=0))
    if (y % 1 == 0).all():  # a spike would raise the density at y, and not the probability of rounding to y
        densities = [prediction.log_prob(y + offset).exp().numpy() for offset in np.arange(-0.49, 0.5, 0.02)]
        row |= {"rounded": np.log(np.mean(densities, 0)).mean(), "peak": np.max(densities)}
    return row


def exact_gp(train: Table, test: Table) -> Row:
    """An RBF kernel with a length scale for each input, fitted by the marginal likelihood."""
    kernel = ConstantKernel() * RBF(np.full(train[0].shape[1], 3.0)) + WhiteKernel(0.1)
    began, began_cpu = time.perf_counter(), time.process_time()
    with warnings.catch_warnings(category=ConvergenceWarning, action="ignore"):
        model = GaussianProcessRegressor(kernel, normalize_y=True).fit(*train)
    row = {"seconds": time.perf_counter() - began, "cpu": time.process_time() - began_cpu}
    normal = stats.norm(*model.predict(test[0], return_std=True))
    return row | _scores(test[1], normal.logpdf(test[1]), normal.mean(), *normal.interval(0.95))


def _scores(y: np.ndarray, log_prob: np.ndarray, mean: np.ndarray, low: np.ndarray, high: np.ndarray) -> Row:
    return {
        "ll": log_prob.mean(),
        "rmse": math.sqrt(np.mean((mean - y) ** 2)),
        "cover": np.mean((low <= y) & (y <= high)),
    }


METHODS: dict[str, Callable[..., Row]] = {
    "auto": partial(ours, "auto"),
    "no-trajectory": partial(ours, replace(auto.VALUES, name="no-trajectory", priors=_isotropic)),
    "no-input-contexts": partial(ours, "rfvi"),
    "no-prior": partial(ours, "map"),
    "gp": exact_gp,
}


def standard(folder: Path | None, name: str, split: int) -> list[Table]:
    return [tuple(part.double().numpy() for part in rows.tensors) for rows in data.uci(folder, name, split)]


def shifted(folder: Path | None, name: str, column: int, start: float, stop: float) -> tuple[Table, Table, np.ndarray]:
    """Leave out the rows between two quantiles of a column, and a tenth of the others as in-distribution inputs."""
    x, y = map(np.concatenate, zip(*standard(folder, name, 0), strict=True))
    place = x[:, column].argsort(stable=True).argsort() / len(x)
    is_test = (start <= place) & (place < stop)
    is_inside = ~is_test & (np.arange(len(x)) % 10 == 0)
    is_train = ~is_test & ~is_inside
    return (x[is_train], y[is_train]), (x[is_test], y[is_test]), x[is_inside]


TASKS = {
    "standard": standard,
    "gap": partial(shifted, start=1 / 3, stop=2 / 3),
    "beyond": partial(shifted, start=0.8, stop=1),
}


def score(folder: Path | None, results: Path, task: str, name: str, part: int, method: str) -> Row:
    """One fit's scores, which are kept on disk. `part` is the split's number or the column's."""

    def compute() -> Row:
        return {key: float(value) for key, value in METHODS[method](*TASKS[task](folder, name, part)).items()}

    return running.cached(results / "tables" / f"{task}-{name}-{part}-{method}.json", compute)


def main(
    dataset: Annotated[list[str] | None, typer.Option(help=f"Of {', '.join(PUBLISHED)}; by default all.")] = None,
    table: Annotated[list[str] | None, typer.Option(help="Of standard, rivals, gap, beyond; by default all.")] = None,
    splits: Annotated[int, typer.Option(min=1, max=20, help="How many standard splits; Protein has 5.")] = 20,
    rival_splits: Annotated[int, typer.Option(min=1, max=20, help="How many for the ablation and the GP.")] = 2,
    data: running.DataOption = None,
    results: running.ResultsOption = running.RESULTS,
) -> None:
    """Scores are in the targets' units. Only the table "standard" has Protein."""
    names, run = running.choose(PUBLISHED, dataset), partial(score, data, results)
    small = [name for name in names if name != "protein"]
    columns = {"ll": "Log-likelihood", "rmse": "RMSE", "cover": "95% coverage"}
    times = {"cpu": "CPU seconds", "seconds": "Seconds"}
    for kind in running.choose(dict.fromkeys(("standard", "rivals", "gap", "beyond")), table):
        if kind == "standard":
            counts = {name: splits if name in small else min(splits, 5) for name in names}
            rows = {name: [run(kind, name, split, "auto") for split in range(counts[name])] for name in names}
            running.show("Standard splits", rows, columns | times)
            for name, runs in rows.items():
                typer.echo(f"{name}: MC dropout, deep ensembles and the best published figure are {PUBLISHED[name]}.")
                if "rounded" in runs[0]:
                    rounded, peak = statistics.mean(r["rounded"] for r in runs), max(r["peak"] for r in runs)
                    typer.echo(
                        f"{name}: the log probability of y ± 0.5 is {rounded:.3f}; the peak density, {peak:.2f}."
                    )
        elif kind == "rivals":
            parts = range(rival_splits)
            rows = {f"{n}, {m}": [run("standard", n, part, m) for part in parts] for n in small for m in METHODS}
            running.show("The ablation and an exact GP", rows, columns | times)
        else:
            methods = [method for method in METHODS if method != "gp"]
            rows = {f"{n}, {m}": [run(kind, n, c, m) for c in SHIFTED_COLUMNS] for n in small for m in methods}
            rows |= {f"all, {m}": [row for n in small for row in rows[f"{n}, {m}"]] for m in methods}
            running.show(f"Rows left out: {kind}", rows, columns | {"widening": "Widening"})


if __name__ == "__main__":
    typer.run(main)
