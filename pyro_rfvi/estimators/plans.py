"""The estimators' network and training, which depend on the size of the table and on its held-out rows."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from torch import Tensor, nn

from ..likelihoods import Likelihood
from ..models import Ensemble
from ..networks import mlp
from ..networks.ramps import Ramps
from ..runtime import seeded
from ..training import fit_ensemble

BINS, MAX_RAMPS = 8, 1024


class Plan(NamedTuple):
    """`steps` grows as the root of the rows beyond 2,000, and `lr` falls as the root of the inputs beyond 128."""

    steps: int
    lr: float
    weight_decay: float
    ramp_dropout: float


WEAKLY_REGULARISED, STRONGLY_REGULARISED = Plan(900, 0.025, 0.05, 0.1), Plan(250, 0.015, 2.0, 0.5)

MARGIN = 0.1
"""The nats by which a regression's strongly regularised members must win: averaging gains more for the others."""


def train(
    x: Tensor, y: Tensor, likelihood: Likelihood, hidden: Sequence[int], epochs: int | None, seed: int, **options: Any
) -> Ensemble:
    """An ensemble on folds. Without `epochs`, the better of a weakly and a strongly regularised one.

    :param options: passed to `fit_ensemble`.
    """
    num_varied = int(((x > x.amin(0)) & (x < x.amax(0))).any(0).sum())
    batch_size = min(max(len(x) // 32, 96), 256)
    if epochs is not None and epochs > 0:  # the shortest run still needs some steps before its prior, and some after
        batch_size = min(batch_size, epochs * len(x) // 10)
    steps_per_epoch = max(round(max(0.8 * len(x), len(x) - 1000) / batch_size), 1)  # without a member's fold

    def follow(plan: Plan) -> Ensemble:
        ramps = Ramps.fit(x, min(BINS, MAX_RAMPS // max(num_varied, 1)), plan.ramp_dropout)
        width, steps = x.shape[1] + ramps.size, plan.steps * max(math.sqrt(len(x) / 2000), 1)
        with seeded(seed, x.device):
            network = nn.Sequential(ramps, *mlp(width, likelihood.num_outputs, hidden, nn.GELU))
        ensemble = fit_ensemble(
            network,
            (x, y),
            folds=True,
            likelihood=likelihood,
            epochs=math.ceil(steps / steps_per_epoch) if epochs is None else epochs,
            batch_size=batch_size,
            lr=plan.lr * min(math.sqrt(128 / width), 1),
            weight_decay=plan.weight_decay,
            pretrained=False,
            standardize=False,
            device=x.device,
            seed=seed,
            **options,
        )
        for model in (ensemble, *ensemble.members):
            model.input_spec = replace(model.input_spec, chunk_size=None)  # the batch size was no limit on memory
        return ensemble

    weak = follow(WEAKLY_REGULARISED)
    if epochs is not None:
        return weak
    strong, margin = follow(STRONGLY_REGULARISED), 0 if likelihood.is_discrete else MARGIN
    return strong if strong.recipe["held_out_nll"] + margin < weak.recipe["held_out_nll"] else weak
