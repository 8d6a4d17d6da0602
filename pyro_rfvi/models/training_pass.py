"""A training step's one backbone pass, over the batch and every context's new inputs."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import cache

import torch
from torch import Tensor

from ..contexts import Points
from ..data import Inputs, inputs
from ..priors import Prior
from .batch_norm import TrainingRowsOnly
from .pyro_network import PyroNetwork
from .recomputation import recomputable


def points_of(
    x: Inputs, priors: Mapping[int, Prior], num_outputs: int, features: Callable[[Inputs, int], Tensor]
) -> tuple[Points, dict[int, Points]]:
    """The batch and each prior's context as `Points`, from one call of `features(all rows, the batch's size)`."""
    extras = {i: extra for i, prior in priors.items() if (extra := prior.context.new_inputs(x)) is not None}
    size = inputs.count(x)
    h = features(inputs.concatenate([x, *extras.values()]), size)
    h, *parts = h.split([size, *map(inputs.count, extras.values())], dim=-2) if extras else (h,)
    batch = Points(h, x, num_outputs)
    new = {i: Points(part, extras[i], num_outputs) for i, part in zip(extras, parts, strict=True)}
    return batch, {i: prior.context.points(batch, new.get(i)) for i, prior in priors.items()}


def training_features(network: PyroNetwork, weights: Mapping[str, Tensor] | None, rows: Inputs, size: int) -> Tensor:
    """h for all `rows`, under the network's `autocast` and `compiler`, with any `weights` in place of the backbone's.

    Only the first `size` rows make BatchNorm's statistics.
    """
    backbone, total = network.backbone, inputs.count(rows)
    is_lowered = network.autocast is not None and backbone.training
    call = _compiled_call(network.compiler) if network.compiler and backbone.training else inputs.call
    rows_only = TrainingRowsOnly(size, total) if total > size else None

    def run() -> Tensor:
        with torch.autocast(network.device.type, network.autocast) if is_lowered else nullcontext():
            return network.as_features(call(backbone, rows), rows)

    return recomputable(run, backbone, rows_only, weights, network.posterior.loc) if rows_only or weights else run()


@cache
def _compiled_call(backend: str) -> Callable[..., Tensor]:
    return torch.compile(inputs.call, backend=backend)
