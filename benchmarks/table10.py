"""Table 10 of the R-FVI paper: deep ensembles and Multi R-FVI. The members are Table 1's runs, and more like them."""

from dataclasses import replace
from functools import partial
from typing import Annotated

import typer

from pyro_rfvi import Ensemble

from . import running, table1
from .running import Budget, Experiment


def ensemble(experiment: Experiment, index: int, method: running.Method, members: int) -> Ensemble:
    """No two ensembles share a seed."""
    return Ensemble(method(experiment, seed) for seed in range(index * members, (index + 1) * members))


def main(
    dataset: table1.CifarOption = table1.Cifar.cifar10,
    budget: running.BudgetOption = Budget.published,
    data: running.DataOption = None,
    results: running.ResultsOption = running.RESULTS,
    changes: running.SetOption = None,
    members: Annotated[int | None, typer.Option(min=2, help="By default 5, or 3 at the CPU budget.")] = None,
) -> None:
    """Table 10 of the R-FVI paper. Here `seeds` is the number of ensembles: 3, or 1 at the CPU budget."""
    setup = table1.setup_for(dataset, budget)
    if budget is Budget.cpu:
        setup = replace(setup, seeds=1)
    members = members or (3 if budget is Budget.cpu else 5)
    methods = {
        "R-FVI": running.rfvi,
        f"Deep ensemble of {members}": partial(ensemble, method=running.map_estimate, members=members),
        f"Multi R-FVI of {members}": partial(ensemble, method=running.rfvi, members=members),
    }
    Experiment.on_images(setup.changed(changes), data, results).report(methods)


if __name__ == "__main__":
    typer.run(main)
