"""Early stopping: a running average of the weights, the best state so far, and when to stop looking for a better."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, fields
from typing import Any

import torch
from torch import Tensor

from ..contexts import InputContext
from ..models import BNN
from ..runtime.private import NormBase

STRETCH = 4
"""How many times the usual epochs an open-ended run may take."""

SLOWDOWN = 3
"""What divides a new regression network's rate in such a run. As a learned noise shrinks, the gradients do not, so
Adam's steps would stay as large as the first ones until the schedule's distant end."""

AVERAGE_EVERY, AVERAGE_POWER = 4, 3
"""Every fourth step joins the average, with a weight of about its number cubed: the last sixth counts for half."""

OOD_BONUS = 2.0
"""A prior at new inputs helps where held-out rows cannot see it, and the more the longer it acts. So its states get
a bonus, which grows over the usual epochs to this many nats for all the held-out rows together."""


@dataclass
class EarlyStopping:
    """Tensors are kept by their names in the model. A loss is in nats, summed over the held-out rows.

    :param usual_epochs: how long the run would be without early stopping.
    :param average: of the trained weights and the normalisation statistics.
    :param best: those and the backbone's other buffers, on the CPU, as they were when `best_loss` was seen.
    :param gain_epoch: the last epoch that gained a nat, and `gain_loss` its loss.
    """

    usual_epochs: int
    average: dict[str, Tensor] = field(default_factory=dict)
    best: dict[str, Tensor] = field(default_factory=dict)
    best_epoch: int = 0
    best_loss: float = math.inf
    gain_epoch: int = 0
    gain_loss: float = math.inf

    def __post_init__(self) -> None:
        self._live: dict[str, Tensor] = {}

    def state_dict(self) -> dict[str, Any]:
        return {each.name: getattr(self, each.name) for each in fields(self)}

    def watch(self, bnn: BNN) -> None:
        """Find the tensors that training changes. Those that were frozen until now join as they are."""
        self._live = {name: w for name, w in bnn.named_parameters() if w.requires_grad or name in self.average}
        for prefix, layer in bnn.backbone.named_modules(prefix="backbone"):
            if isinstance(layer, NormBase):
                self._live |= {name: b for name, b in layer.named_buffers(prefix) if b.is_floating_point()}
        for name, tensor in self._live.items():
            if name not in self.average and self.best:
                self.best.setdefault(name, _on_cpu(tensor))
            kept = self.average.get(name, tensor)
            if kept is tensor or kept.device != tensor.device:  # a checkpoint's are on the CPU
                self.average[name] = torch.empty_like(tensor).copy_(kept.detach())

    def follow(self, step: int) -> None:
        if step % AVERAGE_EVERY == 0:
            share = (AVERAGE_POWER + 1) / (step // AVERAGE_EVERY + AVERAGE_POWER)
            with torch.no_grad():
                torch._foreach_lerp_([self.average[name] for name in self._live], list(self._live.values()), share)

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """Let the average stand in for the model's own weights."""

        def swap() -> None:
            for name, tensor in self._live.items():
                tensor.data, self.average[name] = self.average[name], tensor.data

        swap()
        try:
            yield
        finally:
            swap()

    def consider(self, bnn: BNN, loss: float, epoch: int) -> None:
        """Keep the model's present state if its `loss` is the lowest yet, after any `OOD_BONUS`."""
        if any(isinstance(prior.context, InputContext) for prior in bnn.priors):
            loss -= OOD_BONUS * min(epoch / self.usual_epochs, 1)
        if loss < self.best_loss:
            tensors = self._live | dict(bnn.backbone.named_buffers("backbone"))
            self.best = {name: _on_cpu(tensor) for name, tensor in tensors.items()}
            self.best_epoch, self.best_loss = epoch, loss
        if loss < self.gain_loss - 1:
            self.gain_epoch, self.gain_loss = epoch, loss

    def has_had_enough(self, epoch: int) -> bool:
        """Whether no nat was gained in half the usual run, plus a quarter of the time that the last gain took."""
        return epoch - self.gain_epoch >= self.usual_epochs / 2 + self.gain_epoch / 4

    @torch.no_grad()
    def restore_best(self, bnn: BNN) -> None:
        for name, tensor in (*bnn.named_parameters(), *bnn.named_buffers()):
            # A buffer that has changed its shape is a cache, such as a table of positions.
            if name in self.best and tensor.shape == self.best[name].shape:
                tensor.copy_(self.best[name])
        bnn.calibration.expire()


def _on_cpu(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", copy=True)
