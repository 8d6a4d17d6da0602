"""The spectral-normalised neural Gaussian process (Liu et al., 2020)."""

import math
from typing import Self

import torch
from torch import Tensor, nn

from .. import inputs
from ..data import Data
from ..guides import Laplace
from ..head import Head, with_bias
from ..inputs import Inputs
from ..likelihoods import Categorical, Gaussian, Likelihood
from ..predictions.classes import PROBIT
from ..priors.base import check_positive
from .bnn import BNN
from .spectral import bound_spectral_norms


class RandomFeatures(nn.Module):
    """Fixed random Fourier features φ (B, D) of a backbone's features h (B, H), for the RBF kernel::

    φ(h) = amplitude · sqrt(2/D) · cos(W h + b),    φ(h)·φ(h') ≈ amplitude² · exp(-‖h - h'‖² / (2 lengthscale²))
    """

    frequencies: Tensor
    phases: Tensor

    def __init__(self, backbone: nn.Module, num_features: int, size: int, lengthscale: float, amplitude: float) -> None:
        super().__init__()
        self.backbone, self.amplitude = backbone, amplitude
        self.register_buffer("frequencies", torch.randn(num_features, size) / lengthscale)
        self.register_buffer("phases", 2 * math.pi * torch.rand(size))

    def forward(self, x: Inputs, /) -> Tensor:
        h = inputs.call(self.backbone, x)
        with torch.autocast(h.device.type, enabled=False):  # bfloat16 is too coarse for an angle
            angles = torch.addmm(self.phases, h.to(self.phases.dtype), self.frequencies)
        return self.amplitude * math.sqrt(2 / len(self.phases)) * angles.cos()


class SNGP(BNN):
    """A Gaussian process, in random features φ, on a backbone whose layers' spectral norms are bounded.

    Train it under SVI as a `BNN` with no prior, and then call `fit_precision` and `tune_factor`::

        precision = ridge · I + Σ_n curvature_n φ_n φ_nᵀ,    variance(x) = φᵀ precision⁻¹ φ
        p(y | x)  = softmax(f / sqrt(1 + factor · variance)),  or N(f, factor · variance + σ²) for values

    The sites are `BNN`'s. More training goes back to the point estimate, until `fit_precision` runs again.

    :param backbone: its layers are bounded, and it is trained, in place.
    :param lengthscale: the kernel's; by default sqrt(`num_features`), which suits features of about unit size.
    :param amplitude: the kernel's standard deviation. At 1, φ is so short that SGD hardly moves the last layer.
    """

    posterior: Laplace
    factor: Tensor

    def __init__(
        self,
        backbone: nn.Module,
        num_features: int,
        likelihood: Likelihood,
        num_data: int,
        *,
        num_random_features: int = 1024,
        spectral_bound: float = 6.0,
        ridge: float = 1.0,
        lengthscale: float | None = None,
        amplitude: float = 4.0,
    ) -> None:
        lengthscale = math.sqrt(num_features) if lengthscale is None else lengthscale
        check_positive(spectral_bound=spectral_bound, ridge=ridge, lengthscale=lengthscale, amplitude=amplitude)
        features = RandomFeatures(backbone, num_features, num_random_features, lengthscale, amplitude)
        super().__init__(features, num_random_features, likelihood, num_data, posterior=Laplace)
        bound_spectral_norms(backbone, spectral_bound)
        loc = self.posterior.loc
        features.frequencies, features.phases = features.frequencies.to(loc), features.phases.to(loc)
        self.ridge = ridge
        self.register_buffer("factor", loc.new_ones(()))
        self._set_factor(1.0)

    @torch.no_grad()
    def fit_precision(self, train: Data) -> Self:
        """The Laplace approximation for Ψ, from one pass over the training data."""
        precision = self.ridge * torch.eye(self.num_features + 1, dtype=torch.float64, device="cpu")
        for x in self.batches(train).unlabelled():
            phi = self.features(x)
            curvature = self._curvature(Head(self.posterior.loc).mean(phi)).reshape(len(phi), -1).amax(-1, True)
            weighted = (curvature.sqrt() * with_bias(phi)).cpu().double()
            precision.addmm_(weighted.T, weighted)
        self.posterior.set_precision(precision)
        self.bayesian.fill_(True)
        self.calibration.expire()
        return self

    @torch.no_grad()
    def tune_factor(self, validation: Data) -> Self:
        """Choose the factor, from 1e-4 to 1e3, under which held-out data are most likely."""
        if not self.bayesian:
            raise RuntimeError("The factor multiplies the variance, and there is none yet: call fit_precision(train).")
        self._set_factor(1.0)
        raw, y = self._read(validation)
        factors = torch.logspace(-4, 3, 57).to(self.factor)
        scores = [raw.rescaled(factor.new_ones(()), factor.sqrt()).log_prob(y).sum() for factor in factors]
        self._set_factor(float(factors[torch.stack(scores).nan_to_num(-math.inf).argmax()]))
        self.calibration.expire()
        return self

    def _set_factor(self, factor: float) -> None:
        # Predictions divide logits by sqrt(1 + PROBIT · v), where v is the variance of one logit, or of the
        # difference of two classes' logits. This gain makes that SNGP's formula, and lets draws of Ψ agree with it.
        likelihood = self.likelihood
        built_in = 2 * PROBIT if isinstance(likelihood, Categorical) else PROBIT if likelihood.is_discrete else 1.0
        self.factor.fill_(factor)
        self.posterior.gain.zero_()[: likelihood.num_functions] = factor / built_in

    def _curvature(self, f: Tensor) -> Tensor:
        """The diagonal of the NLL's Hessian in f, (B, ...). The outputs share one precision, from the largest."""
        p = self.likelihood.distribution(f)
        if isinstance(self.likelihood, Categorical):
            return p.probs * (1 - p.probs)
        return self.likelihood.unit.square() / p.variance if isinstance(self.likelihood, Gaussian) else p.variance
