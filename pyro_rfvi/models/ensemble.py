from collections.abc import Iterable
from typing import Any

from torch import nn

from ..inputs import Inputs
from ..predictions import Prediction
from .predictor import Predictor


class Ensemble(Predictor):
    """The equal mixture of several models' predictions: a deep ensemble, or Multi R-FVI.

    Each member's own calibration applies first, and the ensemble's then applies to the mixture. Calibrate again
    after training a member.
    """

    def __init__(self, members: Iterable[Predictor]) -> None:
        super().__init__()
        members = list(members)
        kinds = {(type(member.likelihood).__name__, member.likelihood.num_functions) for member in members}
        if len(kinds) != 1:
            raise ValueError(f"An ensemble needs members with one kind of likelihood and output, got {sorted(kinds)}.")
        self.members: Any = nn.ModuleList(members)
        first = members[0]
        self.class_names, self.preprocessing, self.recipe = (
            first.class_names,
            first.preprocessing,
            first.recipe,
        )
        self.calibration.to(first.calibration.scale)

    @property
    def likelihood(self) -> Any:  # type: ignore[override]
        return self.members[0].likelihood

    def raw_prediction(self, x: Inputs) -> Prediction:
        return Prediction.mixture([member.predict(x) for member in self.members])
