"""Training an ensemble's members in one loop, at little more than the cost of one."""

from collections.abc import Sequence
from typing import Self

import torch

from .. import distributed
from ..models import BNN
from ..models.stacked import StackedBNN
from .recipes import RECIPES
from .trainer import Callback, Trainer


class Together(Trainer):
    """Steps the fresh `runs` as one `StackedBNN`. Each keeps its own trajectory and priors.

    The members see the same batches. They share a history, with their mean loss and their mixture's NLL.
    """

    bnn: StackedBNN

    def __init__(self, runs: Sequence[Trainer]) -> None:
        first, self.runs = runs[0], runs
        with first._seeded():
            stacked = StackedBNN([run.bnn for run in runs])
        super().__init__(stacked, first.recipe, first.settings, first.data, first.seed, first.augment)

    @staticmethod
    def accepts(run: Trainer) -> bool:
        """Whether runs like this one can step together, with the same objective as apart."""
        return (
            run.recipe.priors in (None, RECIPES["rfvi"].priors)
            and run.settings.clip_norm is None  # it would bound all the members' gradients together
            and distributed.world_size() == 1
            and not run.whole.recipe["pretrained"]  # members that start alike need their own batches to differ
            and StackedBNN.accepts(run.whole)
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
        if self.epoch == self.settings.epochs:
            self.bnn.release()
        return self

    def _begin_priors(self) -> None:
        for run in self.runs:
            run._begin_priors()
        self.bnn.follow_priors()

    def _take_snapshot(self) -> None:
        for run in self.runs:
            run._take_snapshot()
