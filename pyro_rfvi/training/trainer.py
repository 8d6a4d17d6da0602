"""The training loop: `SVI` steps, with the snapshots and the switch to the priors at their times."""

import copy
import math
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from typing import Any, Self

import pyro
import torch
from pyro import poutine
from pyro.infer import SVI, TraceMeanField_ELBO
from torch import Tensor
from tqdm.auto import tqdm

from .. import inputs
from ..inputs import Inputs
from ..models import BNN
from ..modes import seeded
from ..trajectory import Trajectory
from . import frozen
from .examples import Stream
from .recipes import Recipe, resolve
from .settings import Settings
from .splits import Splits

Callback = Callable[[BNN, dict[str, float]], Any]


class Trainer:
    """One run, which can be paused after any epoch and branched. `prepare` builds it from `fit`'s arguments.

    :param augment: changes each training batch's inputs, on the device.

    Example::

        run = prepare(network, train, method="rfvi", epochs=20).run(until=16)
        plain = run.branch("map").run().finish()
        bayesian = run.run().finish()
    """

    def __init__(
        self,
        bnn: BNN,
        recipe: Recipe,
        settings: Settings,
        splits: Splits,
        seed: int,
        augment: Callable[[Any], Inputs] | None = None,
    ) -> None:
        self.recipe, self.settings, self.seed, self.augment = recipe, settings, seed, augment
        self.frozen = not any(parameter.requires_grad for parameter in bnn.backbone.parameters())
        # `whole` and `splits` are the user's model and data; `bnn` and `data` are what the steps run on.
        self.whole, self.splits = bnn, splits
        if self.frozen and recipe.on_features and augment is None and not isinstance(splits.train, Stream):
            self.bnn, self.data = frozen.last_layer_of(bnn), splits.map(partial(frozen.features_of, bnn))
        else:
            self.bnn, self.data = bnn, splits.map(lambda examples: examples.to(bnn.posterior.loc))
        self.steps_per_epoch = splits.train.num_batches(settings.batch_size)
        self.num_steps = settings.epochs * self.steps_per_epoch
        self.optim = settings.build_optimizer(self.bnn, self.num_steps)
        self.trajectory = Trajectory(self.bnn)
        self.epoch = self.step = 0
        if recipe.snapshots and len(self.snapshot_steps) < 2:
            raise ValueError(
                f"{recipe.name} needs at least 3 steps, and this run has {self.num_steps}: train for more epochs."
            )

    @property
    def switch_step(self) -> int:
        """The number of steps in phase I: whole epochs, unless the run is very short."""
        unit = self.steps_per_epoch if self.settings.epochs >= 5 else 1
        return min(unit * round(self.recipe.switch * self.num_steps / unit), self.num_steps - unit)

    @property
    def snapshot_steps(self) -> range:
        spacing = max(self.num_steps // 50, 1)
        return range(self.switch_step, 0, -spacing)[: self.recipe.snapshots]

    def run(self, until: int | None = None, progress: bool = False, callback: Callback | None = None) -> Self:
        """Train to the end of epoch `until`, counted from 1, or to the end of the run.

        :param callback: called after each epoch with the model and that epoch's row of the history.
        """
        last = self.settings.epochs if until is None else min(until, self.settings.epochs)
        svi = SVI(self.bnn.model, self.bnn.guide, self.optim, TraceMeanField_ELBO(max_plate_nesting=1))
        total = last * self.steps_per_epoch
        with tqdm(desc=self.recipe.name, total=total, initial=self.step, unit="step", disable=not progress) as bar:
            while self.epoch < last:
                # Each epoch has its own seed, so a run that was paused or branched goes on as an unbroken one.
                with seeded(hash((self.seed, self.epoch)) % 2**63, self.bnn.posterior.loc.device):
                    row = self._run_epoch(svi, bar)
                self.whole.history.append(row)
                bar.set_postfix({name: row[name] for name in ("phase", "loss", "validation_nll") if name in row}, False)
                if callback is not None:
                    callback(self.whole, row)
        return self

    def branch(self, recipe: Recipe | str) -> Self:
        """A copy that goes on with another recipe's priors, from the same weights, optimiser and trajectory.

        The posterior's family and the settings stay those of this run.
        """
        if self.bnn.priors:
            raise ValueError(
                f"A run can branch only before its priors begin, at step {self.switch_step}; it is at {self.step}."
            )
        recipe = resolve(recipe, self.bnn.likelihood)
        if self.bnn is not self.whole and not recipe.on_features:
            raise ValueError(f"This run is on cached features, and {recipe.name} needs inputs: prepare a run for it.")
        twin = copy.deepcopy(self)
        twin.recipe = recipe
        twin.bnn.weight_noise = recipe.weight_noise
        return twin

    def finish(self, calibrate: bool = True) -> BNN:
        """The model, in eval mode and calibrated on the validation data."""
        if calibrate:
            with seeded(self.seed, self.bnn.posterior.loc.device):
                self.data.calibrate(self.bnn)
        self.whole.recipe |= {"method": self.recipe.name, **asdict(self.settings), "seed": self.seed}
        return self.whole.eval()

    def _run_epoch(self, svi: SVI, bar: tqdm) -> dict[str, float]:
        self.bnn.train()
        if self.frozen:
            self.bnn.backbone.eval()
        switch, snapshots = self.switch_step, self.snapshot_steps
        losses, lr = [], self.optim.optimizer.param_groups[0]["lr"]
        with pyro.validation_enabled(False), torch.enable_grad():  # `prepare` has checked the data once
            for x, y in self.data.train.shuffled(self.settings.batch_size):
                if self.step >= switch and self.recipe.priors is not None and not self.bnn.priors:
                    self.whole.set_priors(*self.recipe.priors(self))
                    self.bnn.set_priors(*self.whole.priors)
                losses.append(self._take_step(svi, x, y))
                self.step += 1
                if self.step in snapshots:
                    self.trajectory.record(self.data.sample.data)
                bar.update()
        self.epoch += 1
        row = {
            "epoch": self.epoch,
            "phase": 2 if self.bnn.priors else 1,
            "lr": lr,
            "loss": sum(losses) / len(losses),
        }
        if self.data.validation is not None:
            scores = [self.bnn.predict(x).log_prob(y) for x, y in self.bnn.batches(self.data.validation.data)]
            row["validation_nll"] = -torch.cat(scores).mean().item()
        return row

    def _take_step(self, svi: SVI, x: Inputs, y: Tensor) -> float:
        """One optimiser step on the ELBO over N, the scale that published learning rates assume."""
        if self.augment is not None:
            x = self.augment(inputs.move(x, self.bnn.posterior.loc))
        parts = min(self.settings.accumulate, max(len(y) // 2, 1))
        loss = 0.0
        for part in range(parts):
            rows = slice(part * len(y) // parts, (part + 1) * len(y) // parts)
            batch = (inputs.take(x, rows), y[rows]) if parts > 1 else (x, y)
            with poutine.scale(scale=len(batch[1]) / len(y) / self.bnn.num_data):
                loss += svi.step(*batch) if part == parts - 1 else svi.loss_and_grads(svi.model, svi.guide, *batch)
        if not math.isfinite(loss):
            raise FloatingPointError(
                f"The loss became {loss} at step {self.step + 1}, in epoch {self.epoch + 1}: "
                "lower lr, scale the inputs, or look for NaN in them."
            )
        return loss
