"""The R-FVI paper's UCI regressions: one hidden layer, on the standard splits."""

import math
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Annotated

import typer
from torch.utils.data import TensorDataset

from pyro_rfvi import BNN, networks
from pyro_rfvi.training.recipes import RECIPES

from . import data, running
from .running import Budget, Experiment, Setup


@dataclass(frozen=True, kw_only=True)
class TableSetup(Setup):
    """Each seed has its own split, and holds out a tenth of its training rows. `steps` decides `epochs`."""

    steps: int = 2000


NAMES = ("boston", "concrete", "energy", "yacht", "wine-quality-red", "protein")
SMALL = TableSetup(
    dataset="boston",
    network="mlp",
    width=50,
    batch_size=2000,  # all the rows
    optimizer="adamw",
    lr=1e-3,
    weight_decay=None,
    augment=False,
    switch=0.5,
    kl_weights=(0.1, 1.0),
    radius=0.5,
    top_k=None,
    seeds=10,
)
PUBLISHED = {name: replace(SMALL, dataset=name) for name in NAMES}
PUBLISHED["protein"] = replace(PUBLISHED["protein"], width=100, steps=80_000, batch_size=500, seeds=5)
CPU = {name: replace(setup, steps=1200, batch_size=128, lr=0.01, seeds=3) for name, setup in PUBLISHED.items()}
CPU["protein"] = replace(CPU["protein"], steps=2800)
SETUPS = {Budget.published: PUBLISHED, Budget.cpu: CPU}


def on_split(setup: TableSetup, folder: Path | None, results: Path, split: int) -> Experiment:
    rows, test = data.uci(folder, setup.dataset, split)
    held = len(rows) // 10
    train, validation = TensorDataset(*rows[held:]), TensorDataset(*rows[:held])
    epochs = math.ceil(setup.steps / math.ceil(len(train) / setup.batch_size))
    build = partial(networks.mlp, test.tensors[0].shape[1], 1, (setup.width,))
    return Experiment(replace(setup, epochs=epochs, validation_size=held), results, build, train, validation, test)


def tfvi_gp(experiment: Experiment, seed: int) -> BNN:
    return experiment.from_start(seed, RECIPES["tfvi-gp"])


def rfvi(experiment: Experiment, seed: int) -> BNN:
    """The context is a quarter of the batch."""
    return running.rfvi(experiment, seed, max(min(experiment.setup.batch_size, len(experiment.train)) // 4, 1))


METHODS: dict[str, running.Method] = {"MAP": running.map_estimate, "T-FVI-GP": tfvi_gp, "R-FVI": rfvi}
COLUMNS = {
    "kl_weight": "λ",
    "rmse": "RMSE",
    "nll": "NLL",
    "coverage": "95% coverage",
    "calibrated_nll": "NLL, calibrated",
    "calibrated_coverage": "95% coverage, calibrated",
}


def main(
    dataset: Annotated[list[str] | None, typer.Option(help=f"Of {', '.join(NAMES)}; by default all.")] = None,
    budget: running.BudgetOption = Budget.published,
    data: running.DataOption = None,
    results: running.ResultsOption = running.RESULTS,
    changes: running.SetOption = None,
    methods: running.MethodOption = None,
) -> None:
    """MAP, T-FVI with a GP prior, and R-FVI on the UCI regression sets. Scores are in the targets' units."""
    chosen, rows = running.choose(METHODS, methods), {}
    for name, setup in running.choose(SETUPS[budget], dataset).items():
        setup = setup.changed(changes)
        splits = [on_split(setup, data, results, split) for split in range(setup.seeds)]
        for label, method in chosen.items():
            rows[f"{name}, {label}"] = [split.row(label, method, seed) for seed, split in enumerate(splits)]
    running.show("UCI regression", rows, COLUMNS)


if __name__ == "__main__":
    typer.run(main)
