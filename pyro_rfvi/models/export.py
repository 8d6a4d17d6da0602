"""A model's prediction as a plain module, which `torch.export` can trace."""

from typing import Any

from torch import Tensor, nn

from ..data import Inputs, inputs
from ..distributions import Head


class PlainPredictor(nn.Module):
    """From one batch to `(probs, novelty)` for classes and labels, or else to `(mean, std, novelty)`.

    It runs the model's own prediction code on a `snapshot` of its weights and calibration.

    Example::

        batch = torch.export.Dim("batch")
        program = torch.export.export(bnn.predictor(), (x,), dynamic_shapes=({0: batch},))
    """

    def __init__(self, snapshot: Any) -> None:
        super().__init__()
        self.model = snapshot
        self.fields = ("probs", "novelty") if snapshot.likelihood.is_discrete else ("mean", "std", "novelty")
        # For ONNX, whose exporter writes a broken file if an output is named like an operation, as "mean" is.
        self.output_names = [f"y_{name}" if name in ("mean", "std") else name for name in self.fields]
        self.requires_grad_(False).eval()

    def forward(self, x: Inputs) -> tuple[Tensor, ...]:
        model, x = self.model, inputs.apply(inputs.as_tensor, x)
        inputs.check_shape(x, model.input_spec.shape)
        p = model.calibration(model.raw_prediction(x, model.calibration.reads_channel_stats))
        return tuple(getattr(p, name) for name in self.fields)


class FixedHead(nn.Module):
    """q(Ψ) as numbers, whichever guide gave them."""

    def __init__(self, head: Head) -> None:
        super().__init__()
        for name, value in vars(head).items():
            self.register_buffer(name, None if value is None else value.detach().clone())

    def forward(self) -> Head:
        return Head(**self._buffers)  # type: ignore[arg-type]


def fix_flag(module: nn.Module, name: str, value: bool) -> None:
    """Put a Python flag in a buffer's place, since a traced program cannot branch on a tensor."""
    delattr(module, name)
    setattr(module, name, value)
