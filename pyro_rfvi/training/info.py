from collections.abc import Callable
from dataclasses import dataclass

from ..data import Inputs


@dataclass(frozen=True, kw_only=True)
class FitInfo:
    """What a run needs to know besides its recipe, its optimiser's settings and its data."""

    seed: int
    member: int = 0  # its number in an ensemble
    calibrate: bool = True  # whether the model is to get a temperature, under which early stopping then compares
    ordered: bool = False  # whether the rows are in order of time
    freeze_backbone: bool = False
    pretrained: bool = False  # whether the backbone gets the fine-tuning rate, which may be a guess
    is_new: bool = False  # whether it is surely untrained, so that its weights may be redrawn and its inputs scaled
    head_fits: bool = False  # whether its own last layer predicts these data well already
    augment: Callable[[Inputs], Inputs] | None = None  # changes each training batch's inputs, on the device
