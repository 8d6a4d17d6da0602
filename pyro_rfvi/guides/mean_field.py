import torch
from torch import Tensor, nn

from ..distributions import Head
from .point import Point


class MeanField(Point):
    """The paper's posterior: independent weights Ψ_qh ~ N(loc_qh, softplus(raw_scale_qh)²).

    The standard deviations start between 0.0025 and 0.0067. Keep weight decay off `raw_scale`.
    """

    recordable = stackable = True

    def __init__(self, num_outputs: int, num_features: int) -> None:
        super().__init__(num_outputs, num_features)
        self.raw_scale = nn.Parameter(torch.empty_like(self.loc).uniform_(-6, -5))
        self._last: tuple[Tensor, Tensor] | None = None

    def forward(self) -> Head:
        raw = self.raw_scale
        if torch.is_grad_enabled():
            return Head(self.loc, nn.functional.softplus(raw))
        # On a CPU, softplus takes ten times as long as a small batch's prediction, and a comparison next to nothing.
        last = self._last
        if last is None or (last[0].device, last[0].dtype) != (raw.device, raw.dtype) or not torch.equal(last[0], raw):
            last = self._last = raw.clone(), nn.functional.softplus(raw)
        return Head(self.loc, last[1])
