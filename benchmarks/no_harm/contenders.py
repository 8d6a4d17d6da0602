"""The default and its rivals. The rivals share its first weights and its held-out rows, and none of its code."""

import copy
import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from scipy.optimize import minimize_scalar
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression, RidgeCV
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, mse_loss, pad

import pyro_rfvi as rfvi
from pyro_rfvi.runtime.modes import seeded
from pyro_rfvi.training import Trainer, prepare

from .sources import Folders, Pair
from .tasks import Task, linear

Scores = dict[str, float]


@dataclass(frozen=True)
class Trial:
    """One seed of one task. Accuracy is against the `truth`, and NLL against the test rows' own labels."""

    task: Task
    seed: int
    network: nn.Module
    train: Pair
    test: Pair
    truth: Tensor

    @classmethod
    def of(cls, task: Task, folders: Folders, seed: int, development: bool = False) -> "Trial":
        train, test, truth = task.draw(folders, seed, development)
        outputs = 1 if truth.is_floating_point() else int(max(train[1].max(), test[1].max())) + 1
        with seeded(seed, torch.device("cpu")):
            return cls(task, seed, task.build(train[0], outputs), train, test, truth)

    @property
    def options(self) -> dict[str, Any]:
        return {"epochs": self.task.epochs, "augment": self.task.augment, "seed": self.seed, "device": "cpu"}

    @cached_property
    def plain_run(self) -> Trainer:
        """What `fit` would choose for a plain network: the split, the rates, the batches and the epochs."""
        return prepare(self.network, self.train, method="map", **self.options)

    @cached_property
    def splits(self) -> list[Pair]:
        splits = self.plain_run.splits
        parts = (zip(*self.plain_run.bnn.batches(rows.data), strict=True) for rows in (splits.train, splits.validation))
        return [(torch.cat(x), torch.cat(y)) for x, y in parts]

    def scores(self, outputs: Tensor) -> Scores:
        """From logits, or from a regression's means."""
        if self.truth.is_floating_point():
            return {"rmse": mse_loss(outputs, self.truth).sqrt().item()}
        accuracy = (outputs.argmax(1) == self.truth).double().mean().item()
        return {"accuracy": accuracy, "nll": cross_entropy(outputs, self.test[1]).item()}


def default(trial: Trial) -> Scores:
    p = rfvi.fit(trial.network, trial.train, progress=False, **trial.options).predict(trial.test[0])
    return trial.scores(p.mean if trial.truth.is_floating_point() else p.probs.clamp_min(1e-30).log())


def plain(trial: Trial) -> Scores:
    """AdamW under a cosine, kept at the epoch with the lowest held-out loss, and given a temperature."""
    (x, y), (x_held, y_held) = trial.splits
    settings, network = trial.plain_run.settings, copy.deepcopy(trial.network).to(memory_format=torch.channels_last)
    is_regression = y.is_floating_point()

    def loss(f: Tensor, targets: Tensor) -> Tensor:
        return mse_loss(f[:, 0], (targets - y.mean()) / y.std()) if is_regression else cross_entropy(f, targets)

    @torch.no_grad()
    def outputs(inputs: Tensor) -> Tensor:
        return torch.cat([network.eval()(part) for part in inputs.split(200)])

    steps = settings.epochs * (batches := max(round(len(x) / settings.batch_size), 1))
    adam = torch.optim.AdamW(network.parameters(), settings.lr, weight_decay=settings.weight_decay, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        adam, lambda step: min((step + 1) / (0.05 * steps), (1 + math.cos(math.pi * step / steps)) / 2)
    )
    lowest, best = math.inf, {}
    with seeded(trial.seed, torch.device("cpu")):
        for _ in range(settings.epochs):
            for rows in torch.randperm(len(x)).tensor_split(batches):
                with torch.autocast("cpu", enabled=trial.plain_run.bnn.autocast is not None):
                    f = network.train()(x[rows] if trial.task.augment is None else trial.task.augment(x[rows]))
                adam.zero_grad()
                loss(f.float(), y[rows]).backward()
                adam.step()
                schedule.step()
            if (held_out := loss(outputs(x_held), y_held).item()) < lowest:
                lowest, best = held_out, copy.deepcopy(network.state_dict())
    network.load_state_dict(best)
    f = outputs(trial.test[0])
    return trial.scores(y.mean() + y.std() * f[:, 0] if is_regression else f / _temperature(outputs(x_held), y_held))


def logistic(trial: Trial) -> Scores:
    """scikit-learn's, with the penalty and the temperature that are best on the held-out rows."""
    (x, y), (x_held, y_held) = trial.splits
    model, tries = LogisticRegression(max_iter=200, warm_start=True), []

    def logits(inputs: Tensor) -> Tensor:
        known = torch.tensor(model.decision_function(inputs.numpy())).float().reshape(len(inputs), -1)
        f = known.amin(1, keepdim=True).clamp_max(0).repeat(1, trial.network.out_features)  # for absent classes
        f[:, model.classes_] = pad(known, (len(model.classes_) - known.shape[1], 0))  # two classes have one logit
        return f

    for power in range(-3, 5):
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            inverse_penalty = 10.0**power / x.var(0).sum().item()  # as a weight, since its name varies by release
            model.fit(x.numpy(), y.numpy(), torch.full(y.shape, inverse_penalty).numpy())
        temperature = _temperature(f := logits(x_held), y_held)
        tries.append((cross_entropy(f / temperature, y_held).item(), logits(trial.test[0]) / temperature))
    return trial.scores(min(tries, key=lambda attempt: attempt[0])[1])


def ridge(trial: Trial) -> Scores:
    """scikit-learn's, on the same training rows, with the penalty that has the least leave-one-out error."""
    x, y = trial.splits[0]
    model = RidgeCV(torch.logspace(-4, 5, 37).tolist()).fit(x.double().numpy(), y.numpy())
    return trial.scores(torch.tensor(model.predict(trial.test[0].numpy())).float())


def rivals(trial: Trial) -> list[Callable[[Trial], Scores]]:
    if trial.task.build is not linear:
        return [plain]
    return [plain, ridge if trial.truth.is_floating_point() else logistic]


def _temperature(f: Tensor, y: Tensor) -> float:
    """Between 1/4 and 4, since a few held-out rows that are all right would take it to 0."""
    best = minimize_scalar(lambda log: cross_entropy(f / 2**log, y).item(), bounds=(-2, 2), method="bounded")
    return 2**best.x
