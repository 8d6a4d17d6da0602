from torch import Tensor

from ..likelihoods import Likelihood
from ..predictions import Prediction
from .base import Score


class Energy(Score):
    """-log Σ_k exp(f_k) of the calibrated mean logits (Liu et al., 2020). For labels, -Σ_d log(1 + exp(f_d))."""

    def forward(self, p: Prediction) -> Tensor:
        return -p.outcome_logits.logsumexp(-1).sum(-1)

    def check(self, likelihood: Likelihood) -> None:
        if not likelihood.is_discrete:
            raise ValueError(f"Energy needs logits, and a {type(likelihood).__name__} has none: use Mahalanobis.")
