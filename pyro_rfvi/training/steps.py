"""One optimiser step, in parts if the batch is large, and together with the other processes if there are any."""

from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from pyro import poutine
from pyro.infer import SVI, TraceMeanField_ELBO
from pyro.infer.util import torch_item
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from ..data import Inputs, inputs
from ..infer import FusedOptim, RecordedELBO
from ..infer.recorded_elbo import is_safe_to_record
from ..models import BNN
from ..runtime import distributed

MIN_RECORDED_STEPS = 500
"""Below this, recording the ELBO costs more time than it saves."""


@dataclass
class PartOfEpoch:
    """The steps that an epoch has had so far, their summed loss, and the generators' states after them, by device."""

    lr: float
    steps: int = 0
    loss: float = 0.0
    random: dict[str, Tensor] = field(default_factory=dict)

    def note_random(self, device: torch.device) -> None:
        self.random = self.random | {"cpu": torch.get_rng_state()}
        if device.type != "cpu":
            self.random[device.type] = torch.get_device_module(device).get_rng_state(device)

    def restore_random(self, device: torch.device) -> None:
        if "cpu" in self.random:
            torch.set_rng_state(self.random["cpu"])
        if device.type != "cpu" and device.type in self.random:
            torch.get_device_module(device).set_rng_state(self.random[device.type], device)


class Stepper:
    """`SVI` on the ELBO over N, the scale that published learning rates assume, for the priors that are set now.

    :param accumulate: the number of parts in which a batch goes through the network.
    :param num_steps: how many steps the run has.
    """

    def __init__(self, bnn: BNN, optim: FusedOptim, accumulate: int, num_steps: int) -> None:
        self.priors, self.accumulate, self.ddp = bnn.priors, accumulate, None
        self.scale = distributed.world_size() / bnn.num_data  # DDP averages the gradients, and shares should add up
        loss: Any = TraceMeanField_ELBO(max_plate_nesting=1)
        if distributed.world_size() > 1:
            # Around the whole ELBO, so that the last layer is averaged too. Phase I leaves its scales unused.
            ddp = DistributedDataParallel(
                loss(bnn.model, bnn.guide), broadcast_buffers=False, find_unused_parameters=True
            )
            self.ddp, loss = ddp, lambda model, guide, x, y: ddp(x, y)
        elif num_steps >= MIN_RECORDED_STEPS and _is_small(bnn) and is_safe_to_record(bnn):
            loss = RecordedELBO(bnn)
        self.is_recorded = isinstance(loss, RecordedELBO)
        self.svi = SVI(bnn.model, bnn.guide, optim, loss)

    def skips_code(self, bnn: BNN) -> bool:
        """Whether its steps are recorded, although the model has since gained hooks or unknown layers."""
        return self.is_recorded and not is_safe_to_record(bnn)

    def __call__(self, x: Inputs, y: Tensor, share: float = 1.0) -> float:
        """Step on (x, y), which is the given `share` of all the processes' batch. Return that share of the loss."""
        size = y.shape[0]
        parts = min(self.accumulate, max(size // 2, 1)) if self.ddp is None else self.accumulate
        loss = 0.0
        for part in range(parts):
            rows = slice(part * size // parts, (part + 1) * size // parts)
            batch = (inputs.take(x, rows), y[rows]) if parts > 1 else (x, y)
            with poutine.scale(scale=self.scale * share * (rows.stop - rows.start) / size):
                if part == parts - 1:
                    loss += self.svi.step(*batch)
                    continue
                with nullcontext() if self.ddp is None else self.ddp.no_sync():
                    loss += torch_item(self.svi.loss_and_grads(self.svi.model, self.svi.guide, *batch))
        return loss / distributed.world_size()


def _is_small(bnn: BNN) -> bool:
    """Whether Python's share of a step is worth saving. Recording is automatic only on the CPU, where it is tested."""
    size = sum(parameter.numel() for parameter in bnn.parameters() if parameter.requires_grad)
    return bnn.compiler is None and bnn.device.type == "cpu" and size < 500_000
