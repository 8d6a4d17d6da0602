"""Whether context inputs skew BatchNorm's statistics so that in-distribution predictions suffer."""

from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from unittest import mock

import typer

from pyro_rfvi import BNN, Recipe, contexts, priors
from pyro_rfvi.models import training_pass

from . import fashion, running
from .running import Budget, Experiment

PUBLISHED = replace(fashion.PUBLISHED, width=8, kl_weights=(0.01,))
CPU = replace(PUBLISHED, train_size=5000, validation_size=500, test_size=3000, epochs=5, switch=0.6)
SETUPS = {Budget.published: PUBLISHED, Budget.cpu: CPU}


def with_context(experiment: Experiment, seed: int, joint: bool, late: bool) -> BNN:
    """An isotropic prior on corrupted inputs. In a `joint` batch, BatchNorm treats them as training inputs."""

    def train(weight: float) -> BNN:
        name, prior = f"context-{weight}-{joint=}-{late=}", priors.IsotropicPrior(contexts.Corrupted(), weight)
        if late:
            return experiment.phase_two(seed, name, lambda run: [prior])
        return experiment.from_start(seed, Recipe(name, lambda run: [prior]))

    with mock.patch.object(training_pass, "TrainingRowsOnly", lambda *_: nullcontext()) if joint else nullcontext():
        return running.best_on_validation(train, experiment.setup.kl_weights)


METHODS: dict[str, running.Method] = {
    "No context": running.map_estimate,
    "Ours, in phase II": partial(with_context, joint=False, late=True),
    "Joint batch, in phase II": partial(with_context, joint=True, late=True),
    "Ours, from step 0": partial(with_context, joint=False, late=False),
    "Joint batch, from step 0": partial(with_context, joint=True, late=False),
}


def main(
    budget: running.BudgetOption = Budget.published,
    data: running.DataOption = None,
    results: running.ResultsOption = running.RESULTS,
    changes: running.SetOption = None,
    methods: running.MethodOption = None,
) -> None:
    """Context inputs kept out of BatchNorm's statistics, against one joint batch, on Fashion-MNIST."""
    Experiment.on_images(SETUPS[budget].changed(changes), data, results).report(running.choose(METHODS, methods))


if __name__ == "__main__":
    typer.run(main)
