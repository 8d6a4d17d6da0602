"""Which states of a run are offered to early stopping, and how each is scored."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch

from ..contexts import InputContext
from ..models import BNN
from ..runtime import distributed
from .held_out import HeldOutOutputs
from .linear_probe import State
from .stopping import EarlyStopping

OOD_BONUS = 2.0
"""A prior at new inputs helps where held-out rows cannot see it, and the more the longer it acts. So its states get
a bonus, which grows over the usual epochs to this many nats for all the held-out rows together."""


@dataclass(frozen=True)
class Selection:
    """Scores the model's states on the held-out rows.

    :param outputs: gives the model's present outputs for the `size` held-out rows.
    :param tempered: whether a state is scored under the temperature that calibration would give it.
    """

    bnn: BNN
    stopping: EarlyStopping
    outputs: Callable[[], HeldOutOutputs]
    size: int
    tempered: bool

    def offer(self, epoch: int) -> dict[str, float]:
        """Offer the model as it is, and give its columns of the history."""
        outputs = self.outputs()
        nll = outputs.nll()
        loss = outputs.tempered_nll(self.size) if self.tempered else nll
        bonus = OOD_BONUS * min(epoch / self.stopping.usual_epochs, 1)
        has_bonus = any(isinstance(prior.context, InputContext) for prior in self.bnn.priors)
        self.stopping.consider(self.bnn, self.size * loss - bonus * has_bonus, epoch)
        return {"validation_nll": nll, "stopping_nll": loss}

    def offer_with_average(self, epoch: int) -> dict[str, float]:
        """Offer the present weights and their running average. `stopping_nll` is the better one's."""
        row = self.offer(epoch)
        with self.stopping.averaged():
            distributed.copy_from_first(self.bnn.backbone.buffers())
            return row | {"stopping_nll": min(row["stopping_nll"], self.offer(epoch)["stopping_nll"])}

    @torch.no_grad()
    def offer_path(self, states: Iterable[State]) -> None:
        """Offer these as epoch 0's, for as long as each is better than the one before."""
        own, previous = [(weight, weight.clone()) for weight in self.bnn.parameters()], torch.inf
        for state in states:
            distributed.copy_from_first([weight.copy_(value) for weight, value in state])
            if (loss := self.offer(0)["stopping_nll"]) > previous:
                break
            previous = loss
        for weight, value in own:
            weight.copy_(value)
