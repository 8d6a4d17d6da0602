"""The FS-EB talk's tables: Fashion-MNIST, CIFAR-10, and transfer from ImageNet to CIFAR-10."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated

import typer

from pyro_rfvi import BNN, Recipe, contexts, guides, priors

from . import running
from .running import Budget, Experiment, Setup


@dataclass(frozen=True, kw_only=True)
class FsebSetup(Setup):
    """`kernel_scale`, `diagonal` and `weight_precision` are `EmpiricalBayesPrior`'s, and `fseb_lr` is its runs' rate.

    :param full_size: the N that those settings are for. On fewer rows, the priors keep their weight per example.
    :param with_batch: whether FS-EB regularises the training batch too.
    :param weight_variance: FS-VI's, or None where the talk has no FS-VI.
    """

    kernel_scale: float
    diagonal: float
    weight_precision: float
    fseb_lr: float
    full_size: int = 50_000
    context_size: int = 32
    with_batch: bool = True
    weight_variance: float | None = None


FASHION = FsebSetup(
    dataset="fashion_mnist",
    ood=("mnist",),
    context="kmnist/train",
    image_size=28,
    network="small_cnn",
    epochs=50,
    lr=0.05,
    augment=False,
    kernel_scale=0.01,
    diagonal=1.0,
    weight_precision=10.0,
    fseb_lr=0.05,
    full_size=60_000,
    context_size=128,
    weight_variance=1.0,
)
CIFAR = FsebSetup(
    dataset="cifar10",
    ood=("svhn",),
    context="cifar100/train",
    kernel_scale=1.0,
    diagonal=10.0,
    weight_precision=333.0,
    fseb_lr=0.005,
    weight_variance=0.1,
)
TRANSFER = FsebSetup(
    dataset="cifar10",
    ood=("svhn",),
    context="tiny_imagenet/train",
    image_size=224,
    network="resnet50.tv_in1k",
    epochs=20,
    lr=0.005,
    kernel_scale=1e-5,
    diagonal=0.01,
    weight_precision=1.0,
    fseb_lr=0.005,
    with_batch=False,
)
reduced = partial(replace, train_size=6000, validation_size=500, test_size=2000, epochs=5, seeds=1)
SETUPS = {
    Budget.published: {"fashion": FASHION, "cifar10": CIFAR, "transfer": TRANSFER},
    Budget.cpu: {
        "fashion": reduced(FASHION, context="kmnist/test"),
        "cifar10": reduced(CIFAR, context="cifar100/test", width=8, fseb_lr=0.1),
        "transfer": reduced(
            TRANSFER,
            context="cifar100/test",
            train_size=2000,
            image_size=64,
            network="resnet18.a1_in1k",
            batch_size=64,
            lr=0.05,
            fseb_lr=0.05,
        ),
    },
}


def ps_map(experiment: Experiment, seed: int) -> BNN:
    return experiment.from_start(seed, Recipe("ps-map", posterior=guides.Point))


def fs_eb(experiment: Experiment, seed: int, corrupted: bool) -> BNN:
    setup = experiment.setup
    options = {"size": setup.context_size, "with_batch": setup.with_batch}
    context = (
        contexts.Corrupted([contexts.corruptions.fseb], **options)
        if corrupted
        else running.outside(experiment, **options)
    )
    prior = priors.EmpiricalBayesPrior(
        experiment.network(seed),
        context,
        _once_per_data_set(setup, context),
        kernel_scale=setup.kernel_scale,
        diagonal=setup.diagonal,
        weight_precision=setup.weight_precision * len(experiment.train) / setup.full_size,
    )
    recipe = Recipe(f"fs-eb-{corrupted=}", lambda run: [prior], posterior=guides.Point)
    return experiment.from_start(seed, recipe, lr=setup.fseb_lr, weight_decay=0.0)


def fs_vi(experiment: Experiment, seed: int) -> BNN:
    setup = experiment.setup
    context = running.outside(experiment, with_batch=setup.dataset == "cifar10")
    weight = _once_per_data_set(setup, context)
    prior = priors.LinearizedPrior(experiment.network(seed), context, weight, weight_variance=setup.weight_variance)
    return experiment.from_start(seed, Recipe("fs-vi", lambda run: [prior]))


def _once_per_data_set(setup: FsebSetup, context: contexts.InputContext) -> float:
    """λ = M / N, which is what kl_weight="elbo" means on the full set."""
    return (context.size + context.with_batch * setup.batch_size) / setup.full_size


METHODS: dict[str, running.Method] = {
    "PS-MAP": ps_map,
    "FS-EB-corrupted": partial(fs_eb, corrupted=True),
    "FS-EB-outside": partial(fs_eb, corrupted=False),
    "FS-VI": fs_vi,
}


def main(
    table: Annotated[list[str] | None, typer.Option(help="fashion, cifar10 or transfer; by default all.")] = None,
    budget: running.BudgetOption = Budget.published,
    data: running.DataOption = None,
    results: running.ResultsOption = running.RESULTS,
    changes: running.SetOption = None,
    methods: running.MethodOption = None,
) -> None:
    """The FS-EB talk's tables. Transfer has only PS-MAP and FS-EB-outside, unless --method names others."""
    for setup in running.choose(SETUPS[budget], table).values():
        setup = setup.changed(changes)
        chosen = running.choose(METHODS, methods or (None if setup.weight_variance else ["PS-MAP", "FS-EB-outside"]))
        if not setup.weight_variance:
            chosen.pop("FS-VI", None)
        Experiment.on_images(setup, data, results).report(chosen, selective_auc="Selective AUC")


if __name__ == "__main__":
    typer.run(main)
