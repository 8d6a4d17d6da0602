"""The spectral-normalised neural Gaussian process (Liu et al., 2020)."""

import math
from typing import Self

import torch
from torch import Tensor, nn

from ...data import Data, Inputs, check_positive, inputs
from ...distributions import Head, with_bias
from ...guides import Laplace
from ...likelihoods import Likelihood
from ...predictions import Prediction
from ...predictions.classes import ClassPrediction, LabelPrediction
from ..bnn import BNN
from .spectral import bound_spectral_norms


class _Classes(ClassPrediction):
    """SNGP's mean-field approximation: the probit one, for the difference of two logits of the same variance."""

    slope = math.pi / 4

    @staticmethod
    def _logits(loc: Tensor, variance: Tensor | None) -> Tensor:
        return ClassPrediction._logits(loc if variance is None else loc / (1 + _Classes.slope * variance).sqrt(), None)


class _Labels(LabelPrediction):
    """The probit approximation."""

    slope = math.pi / 8

    @staticmethod
    def _logits(loc: Tensor, variance: Tensor | None) -> Tensor:
        return LabelPrediction._logits(loc if variance is None else loc / (1 + _Labels.slope * variance).sqrt(), None)


class RandomFeatures(nn.Module):
    """Fixed random Fourier features φ (B, D) of a backbone's features h (B, H), for the RBF kernel::

    φ(h) = amplitude · sqrt(2/D) · cos(W h + b),    φ(h)·φ(h') ≈ amplitude² · exp(-‖h - h'‖² / (2 lengthscale²))
    """

    recordable = True

    def __init__(self, backbone: nn.Module, num_features: int, size: int, lengthscale: float, amplitude: float) -> None:
        super().__init__()
        self.backbone, self.amplitude = backbone, amplitude
        self.frequencies: Tensor = nn.Buffer(torch.randn(num_features, size) / lengthscale)
        self.phases: Tensor = nn.Buffer(2 * math.pi * torch.rand(size))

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
    :param amplitude: the kernel's standard deviation. By default it is 1 for values, which `fit` standardises, and
        8 for logits, which at 1 would be slow to grow and leave the model underconfident.
    """

    recordable = True
    posterior: Laplace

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
        amplitude: float | None = None,
        name: str | None = None,
    ) -> None:
        lengthscale = math.sqrt(num_features) if lengthscale is None else lengthscale
        if amplitude is None:
            amplitude = 8.0 if likelihood.is_discrete else 1.0
        check_positive(spectral_bound=spectral_bound, ridge=ridge, lengthscale=lengthscale, amplitude=amplitude)
        features = RandomFeatures(backbone, num_features, num_random_features, lengthscale, amplitude)
        super().__init__(features, num_random_features, likelihood, num_data, posterior=Laplace, name=name)
        bound_spectral_norms(backbone, spectral_bound)
        loc = self.posterior.loc
        features.frequencies, features.phases = features.frequencies.to(loc), features.phases.to(loc)
        self.ridge = ridge
        self.factor = nn.Buffer(loc.new_ones(()))
        self._set_factor(1.0)

    @torch.no_grad()
    def fit_precision(self, train: Data) -> Self:
        """The Laplace approximation for Ψ, from one pass over the training data."""
        precision = self.ridge * torch.eye(self.num_features + 1, dtype=torch.float64, device="cpu")
        for x in self.batches(train).drawn():
            phi = self.features(x)
            curvatures = self.likelihood.curvature(Head(self.posterior.loc).mean(phi))
            curvature = curvatures.reshape(len(phi), -1).amax(-1, True)  # the outputs share one precision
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
        raw, y = self.read(validation)
        factors = torch.logspace(-4, 3, 57).to(self.factor)
        scores = [raw.rescaled(factor.new_ones(()), factor.sqrt()).log_prob(y).sum() for factor in factors]
        self._set_factor(float(factors[torch.stack(scores).nan_to_num(-math.inf).argmax()]))
        self.calibration.expire()
        return self

    def _start_from(self, linear: nn.Linear) -> None:
        """The Gaussian process replaces the network's last layer, whose weights mean nothing to random features."""
        self.backbone.to(linear.weight.device)

    @property
    def _mean_field(self) -> type[_Classes | _Labels]:
        return _Classes if self.likelihood.is_multiclass else _Labels

    def _through(self, head: Head, x: Inputs, channel_stats: bool) -> Prediction:
        p = super()._through(head, x, channel_stats)
        if not self.likelihood.is_discrete:
            return p
        return self._mean_field(
            loc=p.loc, variance=p.variance, features=p.features, channel_stats=p.channel_stats, flat=p.flat
        )

    def _set_factor(self, factor: float) -> None:
        """Put the factor into q(Ψ), so that draws of Ψ agree with `predict`. Outputs that give noise stay points."""
        slope = self._mean_field.slope if self.likelihood.is_discrete else 1.0
        self.factor.fill_(factor)
        self.posterior.gain.zero_()[: self.likelihood.num_functions] = factor / slope
