"""A model's prediction as a plain module, which `torch.export` can trace."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from ..calibration import Calibration
from ..data.inputs import Inputs
from ..distributions import Head
from ..guides import Point
from ..predictions import Prediction
from ..runtime.modes import seeded
from .base import Predictor
from .bnn import BNN
from .ensemble import Ensemble
from .last_layer import LastLayerNetwork


class PlainPredictor(nn.Module):
    """From one batch to `(probs, novelty)` for classes and labels, or else to `(mean, std, novelty)`.

    It runs the model's own prediction code on a copy of its weights and calibration.

    Example::

        batch = torch.export.Dim("batch")
        program = torch.export.export(bnn.predictor(), (x,), dynamic_shapes=({0: batch},))
    """

    def __init__(self, model: Predictor) -> None:
        super().__init__()
        with torch.no_grad(), seeded(0, model.calibration.scale.device):
            self.model = _snapshot(model)
        self.fields = ("probs", "novelty") if model.likelihood.is_discrete else ("mean", "std", "novelty")
        # For ONNX, whose exporter writes a broken file if an output is named like an operation, as "mean" is.
        self.output_names = [f"y_{name}" if name in ("mean", "std") else name for name in self.fields]
        self.requires_grad_(False).eval()

    def forward(self, x: Inputs) -> tuple[Tensor, ...]:
        prediction = self.model.predict(x)
        return tuple(getattr(prediction, name) for name in self.fields)


class _InOnePass(Predictor):
    def predict(self, x: Inputs, **_: Any) -> Prediction:
        """Without chunks, whose number would depend on the batch's size."""
        return self.calibration(self.raw_prediction(x))


class _Network(_InOnePass, LastLayerNetwork):
    def head(self) -> Head:
        return self.posterior()


class _Ensemble(_InOnePass, Ensemble):
    pass


class _FixedHead(nn.Module):
    """q(Ψ) as numbers, whichever guide gave them."""

    def __init__(self, head: Head) -> None:
        super().__init__()
        for name, value in vars(head).items():
            self.register_buffer(name, None if value is None else value.detach().clone())

    def forward(self) -> Head:
        return Head(**self._buffers)  # type: ignore[arg-type]


def _snapshot(model: Any) -> Predictor:
    snapshot: Any
    if type(model) is Ensemble:
        snapshot = _Ensemble(map(_snapshot, model.members))
    elif type(model) is BNN:
        model.check_likelihood()
        backbone, profiled, likelihood = copy.deepcopy((model.backbone, model.profiled, model.likelihood))
        snapshot = _Network(backbone, model.num_features, likelihood, Point)
        snapshot.posterior, snapshot.profiled = _FixedHead(model.head()), profiled
    else:
        raise TypeError(
            f"predictor() is for a BNN or an Ensemble of them, and a {type(model).__name__} may predict in its own "
            "way: call its predict instead."
        )
    snapshot.calibration, snapshot.recipe = _settled(model.calibration), dict(model.recipe)
    return snapshot


def _settled(calibration: Calibration) -> Calibration:
    """A copy whose `fresh` is a Python flag, since a traced program cannot branch on a tensor."""
    settled: Any = copy.deepcopy(calibration)
    del settled.fresh
    settled.fresh = bool(calibration.fresh)
    return settled
