"""Table 1 of the R-FVI paper: seven methods on CIFAR-10 and CIFAR-100, with SVHN as the OOD set."""

from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Annotated

import typer

from pyro_rfvi import baselines, priors
from pyro_rfvi.models import Predictor

from . import running
from .running import Budget, Experiment, Setup


@dataclass(frozen=True, kw_only=True)
class CifarSetup(Setup):
    """:param draws: how many networks SWAG and VI on all layers average."""

    draws: int = 30


class Cifar(StrEnum):
    cifar10 = "cifar10"
    cifar100 = "cifar100"


CifarOption = Annotated[Cifar, typer.Option(help="CIFAR-10 has a ResNet-18, and CIFAR-100 a ResNet-50.")]

PUBLISHED = {
    Cifar.cifar10: CifarSetup(dataset="cifar10", ood=("svhn",), context="cifar100/train"),
    Cifar.cifar100: CifarSetup(
        dataset="cifar100", ood=("svhn",), context="tiny_imagenet/train", network="resnet50", switch=0.85, top_k=10
    ),
}


def setup_for(dataset: Cifar, budget: Budget) -> CifarSetup:
    if budget is Budget.published:
        return PUBLISHED[dataset]
    return replace(
        PUBLISHED[dataset],
        context="cifar100/test" if dataset is Cifar.cifar10 else "cifar10/train",
        train_size=12_000,
        validation_size=1000,
        test_size=3000,
        width=8,
        epochs=10,
        kl_weights=(1e-3,),
        late_priors=True,
        draws=10,
    )


def swag(experiment: Experiment, seed: int) -> Predictor:
    run = experiment.phase_one(seed)
    return baselines.swag(run, rank=min(20, run.num_steps - run.step), draws=experiment.setup.draws, calibrate=False)


def sngp(experiment: Experiment, seed: int) -> Predictor:
    return baselines.sngp(experiment.network(seed), experiment.train, calibrate=False, **experiment.options(seed))


def wvi_all_layers(experiment: Experiment, seed: int) -> Predictor:
    options = experiment.options(seed) | {"weight_decay": 0.0}  # the prior does its work
    model = baselines.weight_space_vi(experiment.network(seed), experiment.train, calibrate=False, **options)
    model.num_draws = experiment.setup.draws
    return model


def wvi_last_layer(experiment: Experiment, seed: int) -> Predictor:
    return experiment.under(seed, "wvi-last-layer", lambda run: [priors.WeightPrior()])


METHODS: dict[str, running.Method] = {
    "MAP": running.map_estimate,
    "SWAG": swag,
    "SNGP": sngp,
    "WVI-all": wvi_all_layers,
    "WVI-last": wvi_last_layer,
    "T-FVI": running.tfvi,
    "R-FVI": running.rfvi,
}


def main(
    dataset: CifarOption = Cifar.cifar10,
    budget: running.BudgetOption = Budget.published,
    data: running.DataOption = None,
    results: running.ResultsOption = running.RESULTS,
    changes: running.SetOption = None,
    methods: running.MethodOption = None,
) -> None:
    """Table 1 of the R-FVI paper. It uses a GPU if there is one; run it again to resume."""
    chosen = running.choose(METHODS, methods)
    Experiment.on_images(setup_for(dataset, budget).changed(changes), data, results).report(chosen, kl_weight="λ")


if __name__ == "__main__":
    typer.run(main)
