"""`svi.step` in phase II."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import pyro
import torch
from pyro.infer import SVI

from pyro_rfvi import RecordedELBO, networks
from pyro_rfvi.training.hardware import has_bfloat16

from . import plain, subjects
from .timing import Row, Stage, medians


def large(stage: Stage) -> Iterator[Row]:
    for name, network, x, y in subjects.image_classifiers(stage):
        bnn = subjects.in_phase_two(network, x, y)
        fused, stock = subjects.fused_svi(bnn), subjects.stock_svi(bnn)
        for lower in {has_bfloat16(stage.device), False}:
            bnn.autocast = torch.bfloat16 if lower else None
            steps = [plain.step(network, x, y, lower), _step(fused, x, y), _step(stock, x, y, validate=True)]
            theirs, ours, with_stock = medians(*steps, seconds=stage.seconds(30), rounds=5)
            what = f"Step, {name}, {'bfloat16' if lower else 'float32'}"
            yield Row(what, "plain step", ours, theirs, "≤ 1.03")
            yield Row(f"{what}, Pyro's AdamW and validation", "plain step", with_stock, theirs)


def small(stage: Stage) -> Iterator[Row]:
    x = torch.randn(32, 8, device=stage.device)
    y = x[:, 0].sin()
    bnn = subjects.in_phase_two(networks.mlp(8, 1).to(x), x, y)
    steps = [
        plain.rfvi_step(bnn, x, y),
        _step(subjects.fused_svi(bnn, RecordedELBO(bnn)), x, y),
        _step(subjects.fused_svi(bnn), x, y),
    ]
    theirs, recorded, traced = medians(*steps, seconds=stage.seconds(6), calls=20)
    yield Row("Step, 1 x 50 MLP, `RecordedELBO`", "plain step of the same objective", recorded, theirs, "≤ 1.5")
    yield Row("Step, 1 x 50 MLP, `TraceMeanField_ELBO`", "plain step of the same objective", traced, theirs, "≤ 1.5")


def _step(svi: SVI, x: Any, y: Any, validate: bool = False) -> Callable[[], float]:
    return pyro.validation_enabled(validate)(partial(svi.step, x, y))
