"""The estimators' network and training, which depend on the size of the table and on nothing else."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from ..likelihoods import Likelihood
from ..models import Ensemble
from ..modes import seeded
from ..networks import mlp
from ..networks.ramps import Ramps
from ..training import fit_ensemble

BINS, MAX_RAMPS = 8, 1024

SHORT_SHARE, SHORT_MARGIN = 1 / 12, 0.1
"""A short run has this share of the steps. It must win by this many nats, since averaging helps long runs more."""


def train(
    x: Tensor, y: Tensor, likelihood: Likelihood, hidden: Sequence[int], epochs: int | None, seed: int, **options: Any
) -> Ensemble:
    """An ensemble on folds. Without `epochs`, the better of a long run and a short one, which suits noisy data.

    :param options: passed to `fit_ensemble`.
    """
    ramps = Ramps.fit(x, bins=min(BINS, MAX_RAMPS // max(_count_varied(x), 1)))
    width = x.shape[1] + ramps.size
    with seeded(seed, x.device):
        network = nn.Sequential(ramps, *mlp(width, likelihood.num_outputs, hidden, nn.GELU))
    batch_size = min(max(len(x) // 32, 96), 256)
    options |= {"batch_size": batch_size, "lr": 0.025 * min(math.sqrt(128 / width), 1), "weight_decay": 0.05}
    options |= {"likelihood": likelihood, "folds": True, "standardize": False, "device": x.device, "seed": seed}
    if epochs is not None:
        return fit_ensemble(network, (x, y), epochs=epochs, **options)
    steps = 900 * max(math.sqrt(len(x) / 2000), 1)
    epochs = math.ceil(steps / max(round(max(0.8 * len(x), len(x) - 1000) / batch_size), 1))
    short, long = (
        fit_ensemble(network, (x, y), epochs=n, **options) for n in (math.ceil(epochs * SHORT_SHARE), epochs)
    )
    return short if short.recipe["held_out_nll"] + SHORT_MARGIN < long.recipe["held_out_nll"] else long


def _count_varied(x: Tensor) -> int:
    """How many columns have more than two values."""
    return int(((x > x.amin(0)) & (x < x.amax(0))).any(0).sum())
