"""The MAP estimate of calibration's few numbers, whose priors hold them back when held-out data are few."""

import math
from collections.abc import Callable
from functools import cache
from itertools import product

from torch import Tensor

from ..data import effective
from ..predictions import Prediction

MAX_LOG_FACTOR = 14.0
MAX_EXAMPLES, MAX_NUMBERS = 2**14, 2**22
"""The numbers are fitted on evenly spaced examples: at most this many, with this many outputs in all."""

Point = tuple[float, ...]


def spaced_rows(raw: Prediction) -> slice:
    return slice(None, None, math.ceil(max(len(raw) / MAX_EXAMPLES, raw.loc.numel() / MAX_NUMBERS)))


def most_probable(log_prob: Callable[[Point], Tensor], weights: Tensor, stds: Point) -> Point:
    """A pattern search for the mode of three numbers with normal priors around 0. A std of 0 keeps a number at 0.

    It needs no gradients, which vanish for saturated logits and for a posterior that starts far too narrow.
    """
    weights = effective(weights)

    @cache
    def loss(point: Point) -> float:
        if max(map(abs, point)) > MAX_LOG_FACTOR:
            return math.inf
        penalty = sum((value / std) ** 2 for value, std in zip(point, stds, strict=True) if std) / 2
        value = penalty - (weights * log_prob(point).cpu().double()).sum().item()
        return math.inf if math.isnan(value) else value

    # The scale trades against each of the others, so it also moves together with either.
    moves = [move for move in product(*((0, 1, -1) if std else (0,) for std in stds)) if not (move[1] and move[2])]
    best: Point = (0.0, 0.0, 0.0)
    for step in (2.0**-power for power in range(-1, 8)):
        while True:
            near = [tuple(value + step * sign for value, sign in zip(best, move, strict=True)) for move in moves]
            if stds[1] and step >= 0.25:  # the loss is flat in a spread that is too small to matter
                near += [(best[0], best[1] + leap, best[2]) for leap in range(1, 9)]
            candidate = min(near, key=loss)
            if not loss(candidate) < loss(best):
                break
            best = candidate
    return best
