"""Telling when a run has diverged."""

import math
from dataclasses import dataclass

from torch import nn

PATIENCE = 10
"""A loss that is high for fewer steps than this is a spike."""


def _diverged(what: str) -> FloatingPointError:
    return FloatingPointError(f"{what}: lower lr, scale the inputs, or look for NaN in them.")


def has_finite_weights(model: nn.Module) -> bool:
    return all(weight.isfinite().all() for weight in model.parameters())


def check_weights(model: nn.Module, step: int) -> None:
    if not has_finite_weights(model):
        raise _diverged(f"The weights became NaN or infinite at step {step}")


@dataclass
class LossWatch:
    """Catches a loss that is not finite, and one that explodes but stays finite, as when a learned noise absorbs it.

    :param ceiling: the highest loss that counts as sound: well above the first, which training should only lower.
    :param sound_step: the last step that had such a loss.
    :param num_priors: how many priors that step had.
    """

    ceiling: float = -math.inf
    sound_step: int = 0
    num_priors: int = -1

    def see(self, loss: float, step: int, num_priors: int) -> None:
        if not math.isfinite(loss):
            raise _diverged(f"The loss became {loss} at step {step}")
        is_sound = self.ceiling == -math.inf or step - self.sound_step <= PATIENCE
        if num_priors != self.num_priors and is_sound:  # a new objective begins
            self.ceiling, self.num_priors = max(self.ceiling, loss + 2 * max(abs(loss), 1)), num_priors
        if loss <= self.ceiling:
            self.sound_step = step

    def check_ending(self, step: int) -> None:
        """Raise if the loss was high throughout the last tenth of the run. Before that, it may yet come back."""
        if step - self.sound_step >= max(PATIENCE, step / 10):
            raise _diverged(f"The loss shot up at step {self.sound_step + 1} and never came back")
