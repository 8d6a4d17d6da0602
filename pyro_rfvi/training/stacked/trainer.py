"""Training an ensemble's members in one loop, at little more than the cost of one."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self, cast

import torch
from torch import Tensor

from ...data import Examples, Tensors
from ...models import BNN
from ...runtime import declares, distributed, seeded
from ..held_out import HeldOutOutputs
from ..info import FitInfo
from ..trainer import Callback, Trainer
from .model import StackedBNN


class Together(Trainer):
    """Steps the fresh `runs` as one `StackedBNN`. Each keeps its own data, trajectory and priors.

    The members' data must be of one size. They share a history, with the means of their losses and of their NLLs,
    and early stopping chooses one epoch for all.
    """

    bnn: StackedBNN

    def __init__(self, runs: Sequence[Trainer]) -> None:
        first, self.runs = runs[0], runs
        with seeded(first.seed, first.bnn.device):
            stacked = StackedBNN([run.bnn for run in runs])
        super().__init__(
            stacked, first.recipe, first.settings, first.data, FitInfo(seed=first.seed, calibrate=first.info.calibrate)
        )
        train, validation = zip(*((run.data.train, run.data.validation) for run in runs), strict=True)
        self.step_data = replace(
            self.data, train=_SideBySide.of(train), validation=validation[0] and _SideBySide.of(validation)
        )

    @staticmethod
    def accepts(run: Trainer) -> bool:
        """Whether runs like this one can step together, with the same objective as apart."""
        return (
            (run.recipe.priors is None or run.recipe.stackable)
            and run.augment is None
            and run.settings.clip_norm is None  # it would bound all the members' gradients together
            and distributed.world_size() == 1
            and run.info.is_new  # members that start alike need their own batches to differ
            and StackedBNN.accepts(run.bnn)
            and isinstance(run.data.train, Tensors)
            and isinstance(run.data.validation, Tensors | None)
            and isinstance(x := run.data.train.first_batch()[0], Tensor)
            and x.ndim == 2
        )

    def run(self, until: int | None = None, progress: bool = False, callback: Callback | None = None) -> Self:
        super().run(until, progress, callback)
        if self.is_over:
            self.stopping.restore_best(self.bnn)
            self.bnn.release()
            for run in self.runs if self.keeps_best else ():
                run.note_best_epoch(self.stopping.best_epoch)
        return self

    def state_dict(self) -> dict[str, Any]:
        members = [{"history": run.bnn.history, "trajectory": run.trajectory.state_dict()} for run in self.runs]
        return super().state_dict() | {"members": members}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for run, saved in zip(self.runs, state["members"], strict=True):
            run.bnn.history[:] = saved["history"]
            run.trajectory.load_state_dict(saved["trajectory"])
        super().load_state_dict(state)

    def begin_priors(self) -> None:
        for run in self.runs:
            run.begin_priors()
            parts = [part for prior in run.bnn.priors for part in (prior, prior.context)]
            if unfit := [type(part).__name__ for part in parts if not declares(part, "stackable")]:
                raise ValueError(
                    f"The recipe {self.recipe.name!r} is stackable, but {unfit[0]} is not: give the recipe "
                    "stackable=False, or set `stackable = True` on that class if it broadcasts over members."
                )
        self.bnn.follow_priors()

    def take_snapshot(self) -> None:
        for run in self.runs:
            run.take_snapshot()

    def _add_to_history(self, row: dict[str, float]) -> list[BNN]:
        row["loss"] /= len(self.runs)
        for run in self.runs:
            run.bnn.calibration.expire()  # a callback may have calibrated it before these steps
            run.bnn.history.append(dict(row))
        return [run.bnn for run in self.runs]

    def _nll(self, examples: Examples) -> float:
        return self._outputs(examples).nll()

    @torch.no_grad()
    def _outputs(self, examples: Examples) -> HeldOutOutputs:
        backbone, head = self.bnn.backbone.eval(), self.bnn.head()
        f, y = zip(*((head.mean(backbone(cast(Tensor, x).transpose(0, 1))), y) for x, y in examples.data), strict=True)
        return HeldOutOutputs(self.bnn.likelihood, torch.cat(f, dim=1), torch.cat(y), examples.weights)


@dataclass(frozen=True)
class _SideBySide(Examples):
    """The members' examples, whose batches are x (B, E, D) and y (B, E, ...), and whose weights are (E, N)."""

    parts: Sequence[Examples]

    @classmethod
    def of(cls, parts: Sequence[Examples]) -> Self:
        weights = [part.weights for part in parts if part.weights is not None]
        return cls(parts[0].targets, parts[0].batch_size, parts, weights=torch.stack(weights) if weights else None)

    def epoch_order(self) -> Tensor:
        """(N, E). Without weights the members share one order."""
        if self.weights is None:
            return super().epoch_order().unsqueeze(1).expand(-1, len(self.parts))
        return torch.stack([part.epoch_order() for part in self.parts], 1)

    @property
    def data(self) -> Any:
        return self.load(torch.arange(len(self), device="cpu").unsqueeze(1).expand(-1, len(self.parts)).split(1024))

    def subset(self, rows: Tensor) -> Self:
        return self.of([part.subset(rows) for part in self.parts])

    def load(self, batches: Iterable[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
        batches = list(batches)
        streams = (part.load([rows[:, member] for rows in batches]) for member, part in enumerate(self.parts))
        for loaded in zip(*streams, strict=True):
            x, y = zip(*loaded, strict=True)
            yield torch.stack(x, 1), torch.stack(y, 1)
