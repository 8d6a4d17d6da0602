"""The training loop: `SVI` steps, with the snapshots and the switch to the priors at their times."""

import copy
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import asdict, replace
from itertools import islice
from typing import Any, Self

import pyro
import torch
from torch import Tensor
from tqdm.auto import tqdm

from ..data import Examples, Inputs, Stream
from ..distributions import Head
from ..models import BNN
from ..priors import Prior
from ..runtime import distributed, seeded
from ..saving import state as module_state
from ..saving.container import PathLike
from ..trajectory import Trajectory
from . import frozen
from .checkpoint import fingerprint
from .checkpoint.file import Checkpoint
from .divergence import LossWatch, check_weights
from .held_out import HeldOutOutputs
from .info import FitInfo
from .linear_probe import offer_probes
from .recipes import Recipe, resolve
from .settings import Settings
from .splits import Splits
from .steps import PartOfEpoch, Stepper
from .stopping import STRETCH, EarlyStopping

Callback = Callable[[BNN, dict[str, float]], object]


class Trainer:
    """One run, which can be paused after any epoch and branched. `prepare` builds it from `fit`'s arguments.

    `bnn` is the model, `splits` its data as given, and `data` those ready for its device. The steps run on
    `stepped` and `step_data`: the same two or, if `is_cached`, the last layer alone and a frozen backbone's features.

    Example::

        run = prepare(network, train, method="rfvi", epochs=20).run(until=16)
        plain = run.branch("map").run().finish()
        bayesian = run.run().finish()
    """

    def __init__(self, bnn: BNN, recipe: Recipe, settings: Settings, splits: Splits, info: FitInfo) -> None:
        self.recipe, self.settings, self.info = recipe, settings, info
        self.seed, self.augment = info.seed, info.augment
        self.frozen = frozen.is_frozen(bnn, info.freeze_backbone)
        is_repeatable = info.augment is None and not isinstance(splits.train, Stream)
        self.is_cached = self.frozen and recipe.on_features and is_repeatable
        self.bnn = bnn
        self.splits, self.data = splits, splits if self.is_cached else splits.to(bnn.posterior.loc)
        self._keeps_stats = info.calibrate and self._reads_stats
        self.stepped, self.step_data = bnn, self.data
        if self.is_cached:
            self.stepped, self.step_data = frozen.cache_features(bnn, splits, self._keeps_stats)
        self.steps_per_epoch = splits.train.num_batches(settings.batch_size)
        self.switch_step, self.snapshot_steps = recipe.schedule(settings.epochs, self.steps_per_epoch)
        self.stopping = EarlyStopping(settings.epochs)
        self.max_epochs = settings.epochs * (STRETCH if settings.open_ended and self.keeps_best else 1)
        self.num_steps = self.max_epochs * self.steps_per_epoch
        self.optim = settings.build_optimizer(self.stepped, self.num_steps)
        self.trajectory = Trajectory(self.stepped)
        self.epoch = self.step = 0
        self.part: PartOfEpoch | None = None
        self.watch, self.is_at_rest = LossWatch(), False
        self.checkpoint: Checkpoint | None = None
        self._stepper: Stepper | None = None
        least = distributed.world_size() * settings.accumulate
        if distributed.world_size() > 1 and len(splits.train) // self.steps_per_epoch < least:
            raise ValueError(f"Each process needs a row for each part of a batch: raise batch_size to {2 * least}.")
        if recipe.snapshots and self.num_steps < 3:
            raise ValueError(
                f"{recipe.name} needs at least 3 steps, and this run has {self.num_steps}: train for more epochs."
            )

    @property
    def keeps_best(self) -> bool:
        return self.recipe.early_stopping and self.splits.validation is not None

    @property
    def is_over(self) -> bool:
        """Whether the epochs are used up, or an open-ended run is in phase II and has stopped gaining."""
        may_stop = self.settings.open_ended and self.keeps_best and self.step > self.switch_step and self.part is None
        return self.epoch >= self.max_epochs or (may_stop and self.stopping.has_had_enough(self.epoch))

    @property
    def _reads_stats(self) -> bool:
        """Whether calibration will read the backbone's channel statistics."""
        return self.recipe.discriminant or self.bnn.calibration.novelty.reads_channel_stats

    def resume(self, folder: PathLike | None) -> Self:
        """Go to where the folder's checkpoint is, if it has one, and keep the run there from now on."""
        if folder is None:
            return self
        if self.step and self.stepped.priors:
            raise ValueError(f"Only a run in phase I can resume, and this one is at step {self.step}: prepare another.")
        stops_by = self.max_epochs if self.keeps_best else None
        with self._seeded():
            facts = fingerprint.of_run(
                self.bnn, self.recipe, self.settings, self.splits, self.info, stops_by, self.is_cached
            )
        self.checkpoint = Checkpoint(self, folder, facts)
        return self

    def run(self, until: int | None = None, progress: bool = False, callback: Callback | None = None) -> Self:
        """Train to the end of epoch `until`, counted from 1, or to the end of the run.

        :param callback: called after each epoch with the model and that epoch's row of the history.
        """
        last = self.max_epochs if until is None else min(until, self.max_epochs)
        if distributed.rank() > 0:  # one process speaks for all
            progress, callback = False, None
        title, total = f"{self.recipe.name} on {self.bnn.device}", last * self.steps_per_epoch
        with (
            tqdm(desc=title, total=total, initial=self.step, unit="step", disable=not progress) as bar,
            self.checkpoint.keeping() if self.checkpoint else nullcontext(),
        ):
            while self.epoch < last and not self.is_over:
                try:
                    row = self._run_epoch(bar)
                except (ValueError, RuntimeError) as error:
                    check_weights(self.stepped, self.step)  # divergence may first show as another error
                    error.add_note(f"Training stopped at step {self.step}, in epoch {self.epoch + 1}.")
                    raise
                models = self._add_to_history(row)
                bar.set_postfix({name: row[name] for name in ("phase", "loss", "validation_nll") if name in row}, False)
                self.is_at_rest = True
                if callback is not None:
                    for model in models:
                        callback(model, model.history[-1])
                self._rest()
            bar.total = self.step
        return self

    def branch(self, recipe: Recipe | str) -> Self:
        """A copy that goes on with another recipe's priors, from the same weights, optimiser and trajectory.

        The settings and the learning rate's schedule stay those of this run.
        """
        if self.stepped.priors:
            raise ValueError(
                f"A run can branch only before its priors begin, at step {self.switch_step}; it is at {self.step}."
            )
        recipe = resolve(recipe, self.bnn.likelihood)
        if self.is_cached and not recipe.on_features:
            raise ValueError(f"This run is on cached features, and {recipe.name} needs inputs: prepare a run for it.")
        if recipe.priors is not None and type(self.bnn.posterior) is not recipe.posterior:
            raise ValueError(
                f"This run's posterior is a {type(self.bnn.posterior).__name__}, and {recipe.name} needs a "
                f"{recipe.posterior.__name__}: prepare the run with that method, and branch the others from it."
            )
        branch = copy.deepcopy(self)
        if not self.step:  # a copied scheduler cannot see its optimiser's first step, and would warn
            branch.optim = self.settings.build_optimizer(branch.stepped, self.num_steps)
        branch.recipe, branch.stepped.weight_noise = recipe, recipe.weight_noise
        branch.switch_step, branch.snapshot_steps = recipe.schedule(self.settings.epochs, self.steps_per_epoch)
        return branch

    def finish(self, calibrate: bool = True) -> BNN:
        """The model, in eval mode and calibrated on the validation data. Early stopping's is in its best state."""
        if self.keeps_best and self.stopping.best:
            self.stopping.restore_best(self.stepped)
            self.note_best_epoch(self.stopping.best_epoch)
        self.bnn.calibration.with_discriminant = self.recipe.discriminant
        if calibrate:
            with self._seeded():
                if self.is_cached and self._reads_stats and not self._keeps_stats:  # as after a branch
                    self.splits.calibrate(self.bnn)
                else:
                    self.step_data.calibrate(self.stepped)
        self.bnn.add_to_recipe({**self.recipe.describe(self.bnn), **asdict(self.settings), "seed": self.seed})
        return self.bnn.eval()

    def state_dict(self) -> dict[str, Any]:
        """How far the run has come, as dicts and lists of plain values and of tensors, which are not copies."""
        tensors, kinds = module_state.collect(self.stepped)
        return {
            "plan": {"seed": self.seed, "steps": self.num_steps},
            "model": {"epoch": self.epoch, "step": self.step, "tensors": tensors, "kinds": kinds},
            "priors": [prior.state_dict() for prior in self.stepped.priors] or None,
            "optimizer": self.optim.get_state(),
            "trajectory": self.trajectory.state_dict(),
            "history": self.bnn.history,
            "part": self.part and asdict(self.part),
            "watch": asdict(self.watch),
            "stopping": self.stopping.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go to the `state` of a run that was prepared alike. The recipe builds its priors from the loaded model."""
        model, plan = state["model"], state.get("plan")  # a checkpoint of 0.1.0 has it in its fingerprint
        if plan is not None and (plan["seed"], plan["steps"]) != (self.seed, self.num_steps):
            raise ValueError(
                f"The state is of a run with seed={plan['seed']} and {plan['steps']} steps, and this one has "
                f"seed={self.seed} and {self.num_steps}: prepare it alike, or it trains on that run's held-out rows."
            )
        if model["step"] < self.step:
            raise ValueError(f"This run is at step {self.step}, and cannot go back: prepare another.")
        self.epoch, self.step = model["epoch"], model["step"]
        module_state.restore(self.stepped, model["tensors"], **model["kinds"], assign=False)
        self.optim.set_state(state["optimizer"])
        self.trajectory.load_state_dict(state["trajectory"])
        self.bnn.history[:] = state["history"]
        self.part = state["part"] and PartOfEpoch(**state["part"])
        self.watch = LossWatch(**state["watch"])
        self.stopping = replace(self.stopping, **copy.deepcopy(state["stopping"]))
        if state["priors"] is not None and not self.stepped.priors:
            self._begin_epoch()  # for the modes that `_run_epoch` builds them in
            with self._seeded(), _unchecked():
                self.begin_priors()
        for prior, saved in zip(self.stepped.priors, state["priors"] or (), strict=False):
            _load_prior(prior, saved, self.bnn.device)

    def begin_priors(self) -> None:
        """The switch to phase II."""
        self.bnn.set_priors(*self.recipe.priors(self) if self.recipe.priors else ())
        if self.is_cached and any(prior.needs_inputs for prior in self.bnn.priors):
            raise ValueError(f"{self.recipe.name}'s priors read the inputs: give the recipe on_features=False.")
        self.stepped.set_priors(*self.bnn.priors)

    def take_snapshot(self) -> None:
        distributed.copy_from_first(self.stepped.backbone.buffers())
        self.trajectory.record(self.step_data.sample.shard)

    def note_best_epoch(self, epoch: int) -> None:
        """Record that the validation data chose the model's state, which calibration must allow for."""
        self.bnn.add_to_recipe({"best_epoch": epoch})
        self.splits, self.step_data = replace(self.splits, chose_model=True), replace(self.step_data, chose_model=True)

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_stepper": None, "checkpoint": None}

    def _begin_epoch(self) -> None:
        """Set the modes, and take in what a callback has changed."""
        if self.is_cached and (not frozen.is_frozen(self.bnn, True) or self.bnn.priors != self.stepped.priors):
            raise ValueError(
                "This run is on a frozen backbone's cached features, so its backbone and priors cannot change: "
                "leave part of the backbone trainable, or pass the priors in a Recipe."
            )
        if self._stepper is not None and self._stepper.skips_code(self.stepped):
            self._stepper = None
        if self.keeps_best:
            self.stopping.watch(self.stepped)
        self.stepped.train()
        frozen.hold_frozen_statistics(self.stepped.backbone)
        if self.frozen:
            self.stepped.backbone.eval()

    def _run_epoch(self, bar: tqdm) -> dict[str, float]:
        self._begin_epoch()
        if self.step == 0 and self.keeps_best:
            self.is_at_rest = False
            with self._seeded(), _unchecked():
                self._offer_untrained()
        part = self.part = self.part or PartOfEpoch(self.optim.optimizer.param_groups[0]["lr"])
        # Each epoch has its own seeds, so a run that was paused or branched goes on as an unbroken one.
        with self._seeded(self.epoch):
            batches = self.step_data.train.shuffled_parts(self.settings.batch_size)
        with self._seeded(self.epoch, distributed.rank()), _unchecked():
            for _ in islice(batches, part.steps):  # read again, since a DataLoader has random numbers of its own
                pass
            part.restore_random(self.bnn.device)
            for (x, y), share in batches:
                self.is_at_rest = False
                if self.step >= self.switch_step and self.recipe.priors is not None and not self.stepped.priors:
                    with self.checkpoint.switching() if self.checkpoint else nullcontext(), self._seeded():
                        self.begin_priors()
                part.loss += self._take_step(x, y, share)
                part.steps += 1
                if self.step in self.snapshot_steps:
                    self.take_snapshot()
                bar.update()
                self._rest()
            return self._end_epoch(part)

    def _take_step(self, x: Inputs, y: Tensor, share: float) -> float:
        if self.augment is not None:
            x = self.augment(self.stepped.as_inputs(x))
        if self._stepper is None or self._stepper.priors != self.stepped.priors:
            self._stepper = None  # the old DDP wrapper must let go of the parameters first
            self._stepper = Stepper(self.stepped, self.optim, self.settings.accumulate, self.num_steps)
        loss = self._stepper(x, y, share)
        self.step += 1
        if self.keeps_best:
            self.stopping.follow(self.step)
        self.watch.see(loss, self.step, len(self.stepped.priors))
        return loss

    def _end_epoch(self, part: PartOfEpoch) -> dict[str, float]:
        self.is_at_rest = False
        loss = sum(distributed.gather(part.loss)) / self.steps_per_epoch
        distributed.copy_from_first(self.stepped.backbone.buffers())
        row = {"epoch": self.epoch + 1, "phase": 2 if self.stepped.priors else 1, "lr": part.lr, "loss": loss}
        if self.keeps_best:
            row["validation_nll"], own = self._offer(self.epoch + 1)
            with self.stopping.averaged():
                distributed.copy_from_first(self.stepped.backbone.buffers())
                row["stopping_nll"] = min(own, self._offer(self.epoch + 1)[1])
        elif self.step_data.validation is not None:
            row["validation_nll"] = self._nll(self.step_data.validation)
        self.epoch, self.part = self.epoch + 1, None
        if self.is_over:
            self.watch.check_ending(self.step)
            check_weights(self.stepped, self.step)
        return row

    def _offer(self, epoch: int) -> tuple[float, float]:
        """Offer the model as it is to early stopping. Return its held-out NLL, and the loss that it was judged by.

        That is the NLL under the temperature that calibration would give it, if the run is to be calibrated.
        """
        held_out = self.step_data.validation
        assert held_out is not None
        outputs = self._outputs(held_out)
        nll = outputs.nll()
        loss = outputs.tempered_nll(len(held_out)) if self.info.calibrate else nll
        self.stopping.consider(self.stepped, len(held_out) * loss, epoch)
        return nll, loss

    def _offer_untrained(self) -> None:
        """Epoch 0's states: a network that fits already, or else linear probes of cached features.

        An ensemble's later members get no probes, which would make them all alike.
        """
        if self.info.head_fits:
            self._offer(0)
        elif self.is_cached and not self.info.member:
            offer_probes(self.stepped, self.step_data.train, lambda: self._offer(0)[1])

    def _add_to_history(self, row: dict[str, float]) -> list[BNN]:
        """Give an epoch's row to the user's models, and return those."""
        self.bnn.history.append(row)
        return [self.bnn]

    def _rest(self) -> None:
        """Let the checkpoint write. Within an epoch, several processes differ in random numbers and statistics."""
        if self.checkpoint is None or (self.part is not None and distributed.world_size() > 1):
            return
        if self.part is not None:
            self.part.note_random(self.bnn.device)
        self.is_at_rest = True
        self.checkpoint.rest(within_epoch=self.part is not None, is_sound=self.watch.sound_step == self.step)

    def _nll(self, examples: Examples) -> float:
        batches = self.stepped.batches(examples.shard)
        total = sum(self.stepped.predict(x).log_prob(y).sum().item() for x, y in batches)
        return -sum(batches.gather(total)) / len(examples)

    @torch.no_grad()
    def _outputs(self, examples: Examples) -> HeldOutOutputs:
        batches, head = self.stepped.batches(examples.shard), Head(self.bnn.posterior.loc)
        f, y = zip(*((head.mean(self.stepped.features(x)), y) for x, y in batches), strict=True)
        return HeldOutOutputs(
            self.bnn.likelihood, torch.cat(f), torch.cat(y), examples.own_part.weights, batches.gather
        )

    def _seeded(self, *keys: int) -> AbstractContextManager[None]:
        return seeded(hash((self.seed, *keys)) % 2**63, self.bnn.device)


def _load_prior(prior: Prior, state: dict[str, Tensor], device: torch.device) -> None:
    """A buffer that began as None, or has grown, takes its saved shape. A checkpoint leaves frozen networks out."""
    for name, value in state.items():
        path, _, key = name.rpartition(".")
        own = getattr(prior.get_submodule(path), key, value)
        if own is None or own.shape != value.shape:
            setattr(prior.get_submodule(path), key, torch.empty_like(value, device=device))
    prior.load_state_dict(state, strict=False)


@contextmanager
def _unchecked() -> Iterator[None]:
    """Training without Pyro's checks at each step: `prepare` has checked the data, and the loop checks the loss."""
    with pyro.validation_enabled(False), torch.enable_grad(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Encountered NaN")
        yield
