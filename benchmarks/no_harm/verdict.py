"""Whether the default is worse than a rival by more than the tolerance, beyond the seeds' noise."""

import statistics
from collections.abc import Sequence
from typing import NamedTuple

from .contenders import Scores

TOLERANCES = {"accuracy": 1.0, "nll": 3.0, "rmse": 3.0}
"""In points of accuracy, and in percent of the others."""


class Harm(NamedTuple):
    """The mean over the seeds of what the default loses, in the tolerance's units, and its standard error."""

    mean: float
    error: float
    tolerance: float

    @classmethod
    def of(cls, metric: str, ours: Sequence[Scores], theirs: Sequence[Scores]) -> "Harm":
        unit = -1 if metric == "accuracy" else statistics.mean(scores[metric] for scores in theirs)
        losses = [100 * (a[metric] - b[metric]) / unit for a, b in zip(ours, theirs, strict=True)]
        error = statistics.stdev(losses) / len(losses) ** 0.5 if len(losses) > 1 else 0.0
        return cls(statistics.mean(losses), error, TOLERANCES[metric])

    @property
    def is_too_much(self) -> bool:
        return not self.mean - self.error <= self.tolerance
