"""The class means of the features, and a feature's soft assignment to them."""

import math

from torch import Tensor, nn

VARIANCE_FLOOR = 1e-2
"""The least variance that a feature is given, as a share of the mean variance: dead features have none."""


def rows_of(table: Tensor, index: Tensor) -> Tensor:
    """table[index] for a table (..., K, H) and an index (..., M)."""
    return table.gather(-2, index.unsqueeze(-1).expand(*index.shape, table.shape[-1]))


class Prototypes(nn.Module):
    """Eq. 10's responsibilities, w_k(h) = softmax_k(-τ ‖h - m_k‖²_{1/s}).

    The paper's τ is 1, which makes w one-hot for nearly every input. The default is 1/(2H).

    :param means: m, of shape (K, H), for the groups that have examples.
    :param variance: s, the variance of each feature within groups, (H,).
    :param are_classes: whether the groups are classes, rather than bins of a regression's targets.
    """

    recordable = True
    means: Tensor
    origin: Tensor
    slopes: Tensor
    offsets: Tensor

    def __init__(self, means: Tensor, variance: Tensor, are_classes: bool, temperature: float | None = None) -> None:
        super().__init__()
        if temperature is not None and not 0 < temperature < math.inf:
            raise ValueError(f"temperature must be positive, got {temperature}.")
        self.are_classes = are_classes
        origin = means.mean(0)
        centred = means - origin
        # Where nothing varies within groups, the spread of the means is the only scale there is.
        typical = variance.mean().clamp_min(1e-8 * centred.square().mean() + 1e-30)
        precision = (temperature or 1 / (2 * len(variance))) / variance.clamp_min(VARIANCE_FLOOR * typical)
        self.register_buffer("means", means)
        self.register_buffer("origin", origin)
        self.register_buffer("slopes", 2 * precision * centred)
        self.register_buffer("offsets", -(precision * centred.square()).sum(-1))

    def logits(self, h: Tensor) -> Tensor:
        """log w, up to the term ‖h‖² that all groups share: from (M, H) to (M, K)."""
        return (h - self.origin) @ self.slopes.mT + self.offsets

    def responsibilities(self, h: Tensor) -> Tensor:
        return self.logits(h).softmax(-1)
