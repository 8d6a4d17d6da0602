"""Table 2 of the R-FVI paper: fine-tuning a vision transformer, with SVHN and CIFAR-100 as the OOD sets."""

from dataclasses import replace
from typing import Annotated

import typer

from . import running
from .running import Budget, Experiment, Setup

PETS = Setup(
    dataset="pets",
    ood=("svhn", "cifar100"),
    context="tiny_imagenet/train",
    validation_size=400,
    image_size=224,
    network="vit_base_patch16_224.augreg_in21k",
    epochs=41,
    accumulate=4,
    lr=0.01,
    weight_decay=1e-4,
    clip_norm=1.0,
    switch=0.7,
    kl_weights=(1e-5, 1e-6),
    top_k=5,
)
FLOWERS = replace(
    PETS,
    dataset="flowers17",
    context="cifar10/train",
    validation_size=170,
    test_size=300,
    image_size=96,
    network="vit_tiny_patch16_224.augreg_in21k_ft_in1k",
    epochs=8,
    batch_size=32,
    accumulate=1,
    switch=0.75,
    kl_weights=(1e-5,),
    late_priors=True,
    seeds=2,
)
SETUPS = {
    Budget.published: {
        "pets": PETS,
        "dtd": replace(PETS, dataset="dtd", epochs=77),
        "aircraft": replace(PETS, dataset="aircraft", validation_size=700, epochs=43, switch=0.5, top_k=10),
    },
    Budget.cpu: {"flowers17": FLOWERS},
}
METHODS: dict[str, running.Method] = {"MAP": running.map_estimate, "T-FVI": running.tfvi, "R-FVI": running.rfvi}


def main(
    dataset: Annotated[list[str] | None, typer.Option(help="pets, dtd or aircraft; by default all.")] = None,
    budget: running.BudgetOption = Budget.published,
    data: running.DataOption = None,
    results: running.ResultsOption = running.RESULTS,
    changes: running.SetOption = None,
    methods: running.MethodOption = None,
) -> None:
    """Table 2 of the R-FVI paper. At the CPU budget, ViT-Tiny on Flowers-17 stands in."""
    chosen = running.choose(METHODS, methods)
    for setup in running.choose(SETUPS[budget], dataset).values():
        Experiment.on_images(setup.changed(changes), data, results).report(chosen, kl_weight="λ")


if __name__ == "__main__":
    typer.run(main)
