"""Predictions of classes and of yes-or-no labels."""

import math
from abc import abstractmethod
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import Any, Self

import torch
from torch import Tensor

from ..data import as_columns, check_labels
from .base import Prediction, check_probability, conformal_quantile

NUM_DRAWS = 32
PROBIT = 0.42
"""Near even odds, E[sigmoid(f)] ≈ sigmoid(E[f] / sqrt(1 + PROBIT · Var[f])). MacKay's π/8 is the wide limit."""


def _log_odds(mean: Tensor, variance: Tensor) -> Tensor:
    """logit(E[sigmoid(f)]) for f ~ N(mean, variance).

    This has the probit approximation's slope at 0 and, unlike it, the exact limits mean ∓ variance / 2. Those
    decide the answer when many unlikely classes add up.
    """
    damping = torch.ones_like(variance).add_(variance, alpha=PROBIT)
    slope = torch.zeros_like(mean).addcdiv_(mean, damping.sqrt().add_(damping), value=2 * PROBIT)
    return torch.addcmul(mean, variance, slope.tanh_(), value=-0.5)


@lru_cache(maxsize=8)
def _fixed_noise(num_outputs: int) -> Tensor:
    """(NUM_DRAWS, Q) stand-ins for standard normal draws, with exact mean and variance in every column."""
    generator = torch.Generator().manual_seed(0)
    half = torch.randn(NUM_DRAWS // 2, num_outputs, generator=generator, dtype=torch.float64, device="cpu")
    if num_outputs <= len(half):
        half = torch.linalg.qr(half).Q
    half = half / half.square().mean(0).sqrt()
    return torch.cat([half, -half])


def _entropy(probs: Tensor) -> Tensor:
    logs = probs.clamp_min(torch.finfo(probs.dtype).tiny).log()  # torch 2.11 cannot export special.entr to ONNX
    return (probs * -logs).sum((-2, -1))


class Classification(Prediction):
    """Probabilities of C outcomes for each of D questions: one question of many classes, or many of two."""

    @staticmethod
    @abstractmethod
    def _logits(loc: Tensor, variance: Tensor | None) -> Tensor:
        """Logits (S, B, D, C) whose softmax approximates the average over f ~ N(loc, variance)."""

    @property
    def probs(self) -> Tensor:
        """The probability of each class or label."""
        return self._like_probs(self.outcome_probs)

    @property
    @abstractmethod
    def label(self) -> Tensor:
        """The most probable answer."""

    @abstractmethod
    def nonconformity(self, y: Any) -> Tensor:
        """The nonconformity score, (B,): the log odds against y, or against its least likely label."""

    @cached_property
    def _component_logits(self) -> Tensor:
        return self._logits(self.loc, self.variance)

    @cached_property
    def outcome_probs(self) -> Tensor:
        """(B, D, C)."""
        probs = self._component_logits.softmax(-1)
        return probs[0] if len(probs) == 1 else probs.mean(0)

    @property
    def outcome_logits(self) -> Tensor:
        """The mean logits, (B, D, C)."""
        return self._logits(self.loc.mean(0), None)

    def outcomes(self, y: Any) -> Tensor:
        """Targets as indices (B, D) into `outcome_probs`."""
        _, size, questions, choices = self._component_logits.shape
        y = as_columns(y, questions, size)
        check_labels(y, choices)
        return y.to(self.loc.device, torch.int64)

    def log_prob(self, y: Any) -> Tensor:
        log_probs = self._component_logits.log_softmax(-1)
        index = self.outcomes(y).unsqueeze(-1).expand(len(log_probs), -1, -1, -1)
        return log_probs.gather(-1, index).sum((-2, -1)).logsumexp(0) - math.log(len(log_probs))

    def rescaled(self, scale: Tensor, spread: Tensor) -> Self:
        return replace(self, loc=self.loc / scale, variance=self.variance * (spread / scale).square())

    @cached_property
    def entropy(self) -> Tensor:
        """The entropy of `probs` in nats, (B,): `epistemic` plus `aleatoric`."""
        return _entropy(self.outcome_probs)

    @cached_property
    def epistemic(self) -> Tensor:
        """The part of `entropy` that comes from not knowing the weights (their mutual information with y)."""
        std = self.variance.sqrt()
        total, expected_entropy = torch.zeros_like(self.outcome_probs), torch.zeros_like(self.entropy)
        draws = _fixed_noise(self.loc.shape[-1]).to(self.loc.dtype).to(self.loc.device)[:, None, None]
        for noise in draws.split(max(2**18 // self.loc.numel(), 1)):  # as many at once as the cache holds
            probs = self._logits(torch.addcmul(self.loc, std, noise).flatten(0, 1), None).softmax(-1)
            total += probs.sum(0)
            expected_entropy += _entropy(probs).sum(0)
        total, expected_entropy = (value / (NUM_DRAWS * len(self.loc)) for value in (total, expected_entropy))
        return (_entropy(total) - expected_entropy).clamp_min(0).minimum(self.entropy)

    @property
    def aleatoric(self) -> Tensor:
        """The part of `entropy` that would remain if the weights were known."""
        return self.entropy - self.epistemic

    @property
    def _uncalibrated_novelty(self) -> Tensor:
        return self.entropy

    def sets(self, level: float = 0.9) -> Tensor:
        """A mask like `probs` that holds the truth for at least the share `level` of in-distribution inputs.

        It is the split-conformal set, joined with `label`. It is full if the held-out data cannot resolve `level`.
        """
        check_probability("level", level)
        threshold = conformal_quantile(self._calibrated("sets").nonconformity, level)
        probs = self.outcome_probs
        is_answer = torch.arange(probs.shape[-1], device=probs.device) == probs.argmax(-1, keepdim=True)
        return self._like_probs(is_answer) | (self._log_odds_against <= (math.inf if threshold is None else threshold))

    @cached_property
    def _log_odds_against(self) -> Tensor:
        """The log odds against each entry of `probs`, which unlike -log p does not round to 0 when p is near 1."""
        log_probs = self._component_logits.log_softmax(-1).logsumexp(0) - math.log(len(self.loc))
        top = log_probs.argmax(-1, keepdim=True)
        rest_of_top = log_probs.scatter(-1, top, -math.inf).logsumexp(-1, keepdim=True)
        log_rest = (-log_probs.exp()).log1p().scatter(-1, top, rest_of_top)
        return self._like_probs(log_rest - log_probs)

    @abstractmethod
    def _like_probs(self, values: Tensor) -> Tensor:
        """From (B, D, C) to the shape of `probs`."""


class ClassPrediction(Classification):
    """One of Q classes for each input: `probs` is (B, Q) and `label` is (B,)."""

    @staticmethod
    def _logits(loc: Tensor, variance: Tensor | None) -> Tensor:
        if variance is None:
            return loc.unsqueeze(-2)
        # p_k = E[sigmoid(f_k - log Σ_j≠k exp f_j)]. A guess w at p gives the level that every class must reach and,
        # by the delta method, the variance that its rivals add. For zero variance this is the plain softmax.
        gap = loc - loc.amax(-1, keepdim=True)
        logits = _log_odds(gap, 1.25 * variance)
        for _ in range(2):  # one round doubles the worst error; a third gains little
            w = logits.softmax(-1)
            gap = gap - (logits.amax(-1, keepdim=True) - w.amax(-1, keepdim=True).log())  # less logsumexp(logits)
            share = w.square().mul_(variance)
            rivals = (share.sum(-1, keepdim=True) - share).div_((w - 1).square_().add_(1e-4))
            logits = _log_odds(gap, rivals.add_(variance))
        return logits.unsqueeze(-2)

    def _like_probs(self, values: Tensor) -> Tensor:
        return values.squeeze(-2)

    @property
    def label(self) -> Tensor:
        return self.probs.argmax(-1)

    def nonconformity(self, y: Any) -> Tensor:
        return self._log_odds_against.gather(-1, self.outcomes(y)).squeeze(-1)


class LabelPrediction(Classification):
    """Yes or no for each of D labels: `probs` and `label` are shaped like y, and `sets` holds every true label."""

    @staticmethod
    def _logits(loc: Tensor, variance: Tensor | None) -> Tensor:
        if variance is not None:
            loc = _log_odds(loc, variance)
        return torch.constant_pad_nd(loc.unsqueeze(-1), (1, 0))

    def _like_probs(self, values: Tensor) -> Tensor:
        return self._like_targets(values[..., 1])

    @property
    def label(self) -> Tensor:
        return (self.probs > 0.5).long()

    def nonconformity(self, y: Any) -> Tensor:
        least = torch.finfo(self.loc.dtype).min  # any set covers an example that has no labels
        return torch.where(self.outcomes(y) == 1, self._log_odds_against.reshape(len(self), -1), least).amax(-1)
