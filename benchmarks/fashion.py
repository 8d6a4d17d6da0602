"""MAP and R-FVI on Fashion-MNIST, with MNIST as the OOD set, and the prior's responsibilities (Figure 5)."""

from dataclasses import replace
from functools import partial

import torch
import typer

from pyro_rfvi import BNN, contexts, priors
from pyro_rfvi.training.recipes import RECIPES

from . import running
from .running import Budget, Experiment, Row, Setup

PUBLISHED = Setup(
    dataset="fashion_mnist",
    ood=("mnist",),
    validation_size=5000,
    image_size=28,
    network="small_cnn",
    epochs=20,
    optimizer="adamw",
    lr=None,
    weight_decay=None,
    augment=False,
)
SETUPS = {Budget.published: PUBLISHED, Budget.cpu: replace(PUBLISHED, train_size=40_000, epochs=10)}
RADII = (0.05, 0.1, 0.2)
TEMPERATURES = {"1/(2H), ours": None, "1, as printed": 1.0}


def named_rfvi(experiment: Experiment, seed: int) -> BNN:
    """What `fit(method="rfvi")` does."""
    return experiment.phase_two(seed, "rfvi", RECIPES["rfvi"].priors)


def responsibilities(experiment: Experiment, seed: int) -> Row:
    """The mean of Eq. 10's w_q at the end of phase I, for each temperature and each kind of feature."""
    run = experiment.phase_one(seed)
    features = {name: run.bnn.features(x) for name, x in {"test": experiment.test, **experiment.ood}.items()}
    batches = [contexts.Points(h, None, 1) for h in features["test"].split(experiment.setup.batch_size)]
    row = {}
    for label, temperature in TEMPERATURES.items():
        prototypes = priors.TrajectoryPrior(run.trajectory, temperature=temperature).prototypes
        for radius in RADII:
            attack = contexts.Adversarial(radius).guided_by(prototypes)
            features[f"r = {radius}"] = torch.cat([attack.points(batch, None).features for batch in batches])
        row[label] = {name: prototypes.responsibilities(h).amax(-1).mean().item() for name, h in features.items()}
    return row


def main(
    budget: running.BudgetOption = Budget.published,
    data: running.DataOption = None,
    results: running.ResultsOption = running.RESULTS,
    changes: running.SetOption = None,
) -> None:
    """MAP and R-FVI on Fashion-MNIST, with `fit`'s default optimiser."""
    experiment = Experiment.on_images(SETUPS[budget].changed(changes), data, results)
    experiment.report({"MAP": running.map_estimate, "R-FVI": named_rfvi})
    seeds = range(experiment.setup.seeds)
    runs = [experiment.cached("w_q", seed, partial(responsibilities, experiment, seed)) for seed in seeds]
    rows = {f"Temperature {label}": [run[label] for run in runs] for label in TEMPERATURES}
    running.show("Mean w_q", rows, {name: name for name in runs[0]["1, as printed"]})


if __name__ == "__main__":
    typer.run(main)
