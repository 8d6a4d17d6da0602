"""What the commands share: their options, training that resumes, scores cached on disk, and Markdown tables."""

import ast
import hashlib
import json
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from enum import StrEnum
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Self, TypeVar

import torch
import typer
from torch import nn
from torch.utils.data import Dataset

from pyro_rfvi import BNN, Recipe, contexts, evaluate, networks, priors, training
from pyro_rfvi.models import Predictor
from pyro_rfvi.runtime.modes import seeded
from pyro_rfvi.saving.atomic import write_atomically

from . import data

Row = dict[str, Any]
Method = Callable[["Experiment", int], Predictor]
"""Gives the uncalibrated model for a seed."""


class Budget(StrEnum):
    published = "published"
    cpu = "cpu"


BudgetOption = Annotated[Budget, typer.Option(help="The published settings, or ones that take minutes on one core.")]
DataOption = Annotated[
    Path | None, typer.Option("--data", exists=True, file_okay=False, help="Sets that it lacks are downloaded.")
]
ResultsOption = Annotated[Path, typer.Option(help="Where scores and checkpoints are kept, and resumed from.")]
SetOption = Annotated[list[str] | None, typer.Option("--set", help="Change a setting, as in --set seeds=1.")]
MethodOption = Annotated[list[str] | None, typer.Option("--method", help="Run only these rows of the table.")]
RESULTS = Path("results")


@dataclass(frozen=True, kw_only=True)
class Setup:
    """An experiment's settings. A size of None means all the rows that there are.

    :param network: a function in `pyro_rfvi.networks`, or a pretrained timm model's name.
    :param context: the outside set for priors that need one, as "name/split".
    :param switch: the share of the run that is phase I.
    :param kl_weights: the grid of λ, from which each seed takes the best by validation NLL.
    :param late_priors: start every last-layer prior from the shared phase I, where the papers start at step 0.
    """

    dataset: str
    ood: tuple[str, ...] = ()
    context: str | None = None
    train_size: int | None = None
    validation_size: int = 2000
    test_size: int | None = None
    image_size: int = 32
    network: str = "resnet18"
    width: int = 64
    epochs: int = 200
    batch_size: int = 128
    accumulate: int = 1
    optimizer: str = "sgd"
    lr: float | None = 0.1
    weight_decay: float | None = 5e-4
    clip_norm: float | None = None
    augment: bool = True
    switch: float = 0.8
    kl_weights: tuple[float, ...] = (1e-3, 1e-4, 1e-5)
    radius: float = 0.1
    top_k: int | None = 3
    late_priors: bool = False
    seeds: int = 3

    def __post_init__(self) -> None:
        if self.context is not None and self.context.partition("/")[0] in self.ood:
            raise typer.BadParameter(f"{self.context} is the context, so it cannot also be scored as OOD.")

    def changed(self, changes: Sequence[str] | None) -> Self:
        """These settings with each "name=value" applied; a value is a Python literal, or else text."""
        values = {}
        for name, _, text in (change.partition("=") for change in changes or ()):
            if name not in vars(self) or not text:
                raise typer.BadParameter(f"--set takes name=value with a name from {list(vars(self))}, got {name!r}.")
            try:
                values[name] = ast.literal_eval(text)
            except (ValueError, SyntaxError):
                values[name] = text
            if isinstance(getattr(self, name), tuple) and not isinstance(values[name], tuple):
                values[name] = (values[name],)
        return replace(self, **values)


@dataclass(frozen=True, eq=False)
class Experiment:
    """A `Setup` with its data, and the folder that keeps its finished work."""

    setup: Any
    results: Path
    build: Callable[[], nn.Module]
    train: Any
    validation: Dataset
    test: Dataset
    ood: Mapping[str, Dataset] = field(default_factory=dict)
    context: Callable[[], Dataset] | None = None

    @classmethod
    def on_images(cls, setup: Setup, folder: Path | None, results: Path) -> Self:
        """Every seed has the same validation rows, so that any runs can form an ensemble."""
        whole = data.images(folder, setup.dataset, "train")
        classes, channels = int(whole.y.max()) + 1, whole.x.shape[1]

        def build() -> nn.Module:
            match setup.network:
                case "small_cnn":
                    return networks.small_cnn(classes, channels, setup.image_size)
                case "resnet18":
                    return networks.resnet18(classes, channels, setup.width)
                case "resnet50":
                    return networks.resnet50(classes, setup.width)
            network: Any = networks.from_timm(setup.network, classes)[0]
            if hasattr(network, "set_input_size"):  # a transformer's position embedding is resampled
                network.set_input_size((setup.image_size, setup.image_size))
            return network

        if hasattr(networks, setup.network):
            sample = whole.x[:2000] / 255
            mean, std = tuple(sample.mean((0, 2, 3)).tolist()), tuple(sample.std((0, 2, 3)).tolist())
        else:
            preprocessing = networks.from_timm(setup.network, classes, pretrained=False)[1]
            mean, std = preprocessing.mean, preprocessing.std

        def ready(images: data.Images, size: int | None) -> Dataset:
            return replace(images.rows(0, size), size=setup.image_size, mean=mean, std=std).dataset()

        return cls(
            setup,
            results,
            build,
            train=ready(whole.rows(setup.validation_size, None), setup.train_size),
            validation=ready(whole, setup.validation_size),
            test=ready(data.images(folder, setup.dataset, "test"), setup.test_size),
            ood={name: ready(data.images(folder, name, "test"), setup.test_size) for name in setup.ood},
            context=cache(lambda: ready(data.images(folder, *str(setup.context).split("/")), 50_000)),
        )

    def path(self, name: str) -> Path:
        """A file in a folder that is named after the settings and the sizes of the data."""
        sizes = [len(part) for part in (self.train, self.validation, self.test, *self.ood.values())]
        settings = {**asdict(self.setup), "sizes": sizes}
        del settings["seeds"]
        text = json.dumps(settings, indent=1)
        folder = self.results / f"{self.setup.dataset}-{hashlib.sha256(text.encode()).hexdigest()[:10]}"
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "settings.json").write_text(text)
        return folder / name

    def network(self, seed: int) -> nn.Module:
        """The network that every method starts from."""
        with seeded(seed, torch.device("cpu")):
            return self.build()

    def options(self, seed: int) -> dict[str, Any]:
        """The arguments of `fit`."""
        names = ("epochs", "batch_size", "accumulate", "optimizer", "lr", "weight_decay", "clip_norm")
        augment = contexts.corruptions.crop_and_flip if self.setup.augment else None
        settings = {name: getattr(self.setup, name) for name in names}
        return {**settings, "augment": augment, "validation": self.validation, "seed": seed}

    def phase_one(self, seed: int) -> training.Trainer:
        """The run that MAP, R-FVI and SWAG share, paused where their ways part."""
        recipe = Recipe("phase-one", switch=self.setup.switch, snapshots=5)
        run = training.prepare(self.network(seed), self.train, method=recipe, **self.options(seed))
        return self._resume(run, run.switch_step // run.steps_per_epoch)

    def phase_two(self, seed: int, name: str, build_priors: Callable[..., Any] | None = None) -> BNN:
        """Finish `phase_one` under the given priors; with none, that is MAP."""
        run = self.phase_one(seed)
        return self._resume(run.branch(replace(run.recipe, name=name, priors=build_priors))).finish(calibrate=False)

    def from_start(self, seed: int, recipe: Recipe, **options: Any) -> BNN:
        run = training.prepare(self.network(seed), self.train, method=recipe, **self.options(seed) | options)
        return self._resume(run).finish(calibrate=False)

    def under(self, seed: int, name: str, build_priors: Callable[..., Any]) -> BNN:
        """A run whose priors act from step 0, or in phase II only if the setup has `late_priors`."""
        if self.setup.late_priors:
            return self.phase_two(seed, name, build_priors)
        return self.from_start(seed, Recipe(name, build_priors))

    def _resume(self, run: training.Trainer, until: int | None = None) -> training.Trainer:
        """Go on from the run's checkpoint, if it has one."""
        run.resume(self.path(f"{run.recipe.name}-{run.seed}"))
        return run.run(until, progress=run.epoch < (run.max_epochs if until is None else until))

    def score(self, model: Predictor) -> Row:
        """The test scores, then the same as `calibrated_*` after calibrating on the validation rows."""
        raw = evaluate(model, self.test, self.ood)
        model.calibrate(self.validation)
        calibrated = {f"calibrated_{key}": value for key, value in evaluate(model, self.test, self.ood).items()}
        return {**raw, **calibrated, "kl_weight": model.recipe.get("kl_weight")}

    def cached(self, name: str, seed: int, compute: Callable[[], Row]) -> Row:
        return cached(self.path(f"{name}-{seed}.json"), compute)

    def row(self, name: str, method: Method, seed: int) -> Row:
        return self.cached(name, seed, lambda: self.score(method(self, seed)))

    def rows(self, methods: Mapping[str, Method]) -> dict[str, list[Row]]:
        """Each method's scores for each seed."""
        seeds = [{name: self.row(name, run, seed) for name, run in methods.items()} for seed in range(self.setup.seeds)]
        return {name: [rows[name] for rows in seeds] for name in methods}

    def report(self, methods: Mapping[str, Method], **more_columns: str) -> None:
        """Print a classifier's scores before and after calibration."""
        rows = self.rows(methods)
        by_entropy = {f"auroc_entropy_{name}": f"AUROC {name}, entropy" for name in self.ood}
        columns = {"nll": "NLL", "ece": "ECE", **by_entropy}
        title = f"{self.setup.dataset}, {self.setup.network}"
        show(f"{title}, before calibration", rows, {"accuracy": "Accuracy", **more_columns, **columns})
        calibrated = {f"calibrated_{key}": heading for key, heading in columns.items()}
        show(f"{title}, after calibration", rows, calibrated)


def cached(file: Path, compute: Callable[[], Row]) -> Row:
    """Scores that are computed once, and kept in `file`."""
    if not file.exists():
        write_atomically(file, json.dumps(compute(), indent=1).encode())
    return json.loads(file.read_text())


def map_estimate(experiment: Experiment, seed: int) -> BNN:
    return experiment.phase_two(seed, "map")


def rfvi(experiment: Experiment, seed: int, subset_size: int = 32) -> BNN:
    setup = experiment.setup

    def train(weight: float) -> BNN:
        context, options = contexts.Adversarial(setup.radius), {"top_k": setup.top_k, "subsets": (4, subset_size)}
        return experiment.phase_two(
            seed, f"rfvi-{weight}", lambda run: [priors.TrajectoryPrior(run.trajectory, context, weight, **options)]
        )

    return best_on_validation(train, setup.kl_weights)


def tfvi(experiment: Experiment, seed: int) -> BNN:
    """The R-FVI paper's T-FVI: an isotropic prior at 32 outside images for each batch of 128."""
    setup = experiment.setup
    context = outside(experiment, size=max(setup.batch_size // 4 // setup.accumulate, 1))

    def train(weight: float) -> BNN:
        return experiment.under(seed, f"tfvi-{weight}", lambda run: [priors.IsotropicPrior(context, weight)])

    return best_on_validation(train, setup.kl_weights)


def outside(experiment: Experiment, **options: Any) -> contexts.External:
    assert experiment.context is not None
    return contexts.External(experiment.context(), **options)


def best_on_validation(train: Callable[[float], BNN], kl_weights: Iterable[float]) -> BNN:
    models = ((train(weight), weight) for weight in kl_weights)
    best, weight = min(models, key=lambda pair: pair[0].history[-1]["validation_nll"])
    best.add_to_recipe({"kl_weight": weight})
    return best


Value = TypeVar("Value")


def choose(options: Mapping[str, Value], names: Sequence[str] | None) -> dict[str, Value]:
    """The options with these names; all of them if none is named."""
    if unknown := [name for name in names or () if name not in options]:
        raise typer.BadParameter(f"Expected names from {list(options)}, got {unknown}.")
    return {name: options[name] for name in names or options}


def show(title: str, rows: Mapping[str, Sequence[Row]], columns: Mapping[str, str]) -> None:
    """Print a Markdown table of means ± standard deviations over each method's runs."""
    lines = [["Method", "Runs", *columns.values()], ["---"] * (len(columns) + 2)]
    lines += [[name, str(len(runs)), *(_cell(key, runs) for key in columns)] for name, runs in rows.items()]
    typer.echo(f"\n{title}:\n\n" + "\n".join(f"| {' | '.join(line)} |" for line in lines))


def _cell(key: str, runs: Sequence[Row]) -> str:
    values = [run[key] for run in runs if run[key] is not None]
    if key == "kl_weight":
        return ", ".join(f"{value:g}" for value in sorted(set(values)))
    return f"{statistics.mean(values):.3f}" + (f" ± {statistics.stdev(values):.3f}" if len(values) > 1 else "")
