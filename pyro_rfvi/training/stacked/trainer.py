"""Training an ensemble's members in one loop, at little more than the cost of one."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from ...data.examples import Examples, Tensors
from ...models import BNN
from ...runtime import distributed
from ..held_out import HeldOutOutputs
from ..info import FitInfo
from ..recipes import Recipe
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
        with first._seeded():
            stacked = StackedBNN([run.bnn for run in runs])
        super().__init__(
            stacked, first.recipe, first.settings, first.data, FitInfo(seed=first.seed, calibrate=first.info.calibrate)
        )
        train, validation = zip(*((run.data.train, run.data.validation) for run in runs), strict=True)
        self.data = replace(
            self.data, train=_SideBySide.of(train), validation=validation[0] and _SideBySide.of(validation)
        )

    @staticmethod
    def accepts(run: Trainer) -> bool:
        """Whether runs like this one can step together, with the same objective as apart."""
        return (
            _has_stackable_priors(run.recipe)
            and run.augment is None
            and run.settings.clip_norm is None  # it would bound all the members' gradients together
            and distributed.world_size() == 1
            and run.info.is_new  # members that start alike need their own batches to differ
            and StackedBNN.accepts(run.whole)
            and isinstance(run.data.train, Tensors)
            and isinstance(run.data.validation, Tensors | None)
            and isinstance(x := run.data.train.first_batch()[0], torch.Tensor)
            and x.ndim == 2
        )

    def run(self, until: int | None = None, progress: bool = False, callback: Callback | None = None) -> Self:
        def report(_: BNN, row: dict[str, float]) -> None:
            row["loss"] /= len(self.runs)
            for run in self.runs:
                run.whole.calibration.expire()  # a callback may have calibrated it before these steps
                run.whole.history.append(dict(row))
                if callback is not None:
                    callback(run.whole, row)

        super().run(until, progress, report)
        if self.is_over:
            self.stopping.restore_best(self.bnn)
            self.bnn.release()
            for run in self.runs if self.keeps_best else ():
                run.whole.add_to_recipe({"best_epoch": self.stopping.best_epoch})
        return self

    def _begin_priors(self) -> None:
        for run in self.runs:
            run._begin_priors()
        self.bnn.follow_priors()

    def _take_snapshot(self) -> None:
        for run in self.runs:
            run._take_snapshot()

    def _nll(self, examples: Examples) -> float:
        return self._outputs(examples).nll()

    @torch.no_grad()
    def _outputs(self, examples: Examples) -> HeldOutOutputs:
        self.bnn.backbone.eval()
        f, y = zip(*((self.bnn.mean_outputs(x), y) for x, y in examples.data), strict=True)
        return HeldOutOutputs(self.bnn.likelihood, torch.cat(f, dim=1), torch.cat(y), examples.weights)


def _has_stackable_priors(recipe: Recipe) -> bool:
    """Whether its priors broadcast over members: ours on the trajectory do, and a callable may set `stacks = True`."""
    is_ours = recipe.snapshots > 0 and getattr(recipe.priors, "__module__", "").startswith("pyro_rfvi.")
    return recipe.priors is None or getattr(recipe.priors, "stacks", is_ours)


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
        return self._load(torch.arange(len(self), device="cpu").unsqueeze(1).expand(-1, len(self.parts)).split(1024))

    def subset(self, rows: Tensor) -> Self:
        return self.of([part.subset(rows) for part in self.parts])

    def _load(self, batches: Iterable[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
        batches = list(batches)
        streams = (part._load([rows[:, member] for rows in batches]) for member, part in enumerate(self.parts))
        for loaded in zip(*streams, strict=True):
            x, y = zip(*loaded, strict=True)
            yield torch.stack(x, 1), torch.stack(y, 1)
