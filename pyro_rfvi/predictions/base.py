import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn


class HeldOutScores(NamedTuple):
    """The held-out examples' sorted scores, whose quantiles are the thresholds of `is_novel` and `sets`.

    :param score: the `novelty.Score` that gave `novelty`.
    """

    score: nn.Module
    novelty: Tensor
    nonconformity: Tensor


def conformal_quantile(scores: Tensor, level: float) -> Tensor | None:
    """The bound that a new score stays under with probability `level`; None if the sorted `scores` are too few."""
    rank = math.ceil((len(scores) + 1) * level - 1e-9)
    return scores[max(rank, 1) - 1] if rank <= len(scores) else None


def check_probability(name: str, value: float) -> None:
    if not 0 < value < 1:
        raise ValueError(f"{name} must lie strictly between 0 and 1, got {value}.")


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Prediction(ABC):
    """The predictive distribution for B inputs. Each summary is computed when it is first read.

    It is an equal mixture of S Gaussians over the outputs f, passed through the likelihood. S is 1 for a
    `BNN`, and otherwise the number of draws or ensemble members.

    :param loc: the means of f, (S, B, Q).
    :param variance: the variances of f, (S, B, Q).
    :param features: the last layer's inputs, (B, H).
    :param channel_stats: the moments of a convolutional backbone's inner channels, (B, P), if calibration reads them.
    :param flat: whether the user's targets have the shape (B,) rather than (B, D).
    :param held_out: None unless the model is calibrated.
    """

    loc: Tensor
    variance: Tensor
    features: Tensor
    channel_stats: Tensor | None = None
    flat: bool = False
    held_out: HeldOutScores | None = None

    @abstractmethod
    def log_prob(self, y: Any) -> Tensor:
        """The log predictive probability or density of each example's target, (B,)."""

    @abstractmethod
    def rescaled(self, scale: Tensor, spread: Tensor) -> Self:
        """This prediction with calibration's `scale` for the likelihood and `spread` for the posterior."""

    @property
    @abstractmethod
    def _uncalibrated_novelty(self) -> Tensor: ...

    @cached_property
    def novelty(self) -> Tensor:
        """Each input's out-of-distribution (OOD) score, (B,), by the `novelty.Score` that `calibrate` fitted.

        Without a calibration it is the entropy, or a regression's epistemic share of the variance.
        """
        return self._uncalibrated_novelty if self.held_out is None else self.held_out.score(self)

    def is_novel(self, rate: float = 0.05) -> Tensor:
        """Flag OOD inputs, (B,), at the threshold that flags the share `rate` of in-distribution ones."""
        threshold = self.novelty_threshold(rate)
        return ~(self.novelty <= threshold)  # NaN is flagged too

    def novelty_threshold(self, rate: float = 0.05) -> Tensor:
        """The `novelty` above which `is_novel(rate)` flags an input."""
        check_probability("rate", rate)
        scores = self._calibrated("is_novel").novelty
        threshold = conformal_quantile(scores, 1 - rate)
        if threshold is None:
            raise ValueError(
                f"A rate of {rate} needs at least {math.ceil(1 / rate - 1)} held-out examples, and the model was "
                f"calibrated on {len(scores)}: raise the rate, or calibrate on more."
            )
        return threshold

    @classmethod
    def concatenate(cls, chunks: Sequence[Self]) -> Self:
        """One prediction for all the chunks' inputs."""
        if len(chunks) == 1:
            return chunks[0]
        features = torch.cat([chunk.features for chunk in chunks])
        stats = [chunk.channel_stats for chunk in chunks if chunk.channel_stats is not None]
        return cls._join(chunks, dim=1, features=features, channel_stats=torch.cat(stats) if stats else None)

    @classmethod
    def mixture(cls, members: Sequence[Self]) -> Self:
        """The average of several models' predictions for the same inputs, with their features side by side.

        The channel statistics are the first one's.
        """
        if len(kinds := {type(member).__name__ for member in members}) > 1:
            raise ValueError(f"Only predictions of one kind can be mixed, got {sorted(kinds)}.")
        size = math.lcm(*(len(member.loc) for member in members))  # so that a member with more draws counts no more
        parts = [member for member in members for _ in range(size // len(member.loc))]
        return cls._join(parts, dim=0, features=torch.cat([member.features for member in members], 1), held_out=None)

    @classmethod
    def _join(cls, parts: Sequence[Self], dim: int, **changes: Any) -> Self:
        for name in parts[0]._components():
            changes[name] = torch.cat([getattr(part, name) for part in parts], dim)
        return replace(parts[0], **changes)

    def _components(self) -> dict[str, Tensor]:
        """The fields that have the shape (S, B, ...)."""
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        del values["features"], values["channel_stats"]
        return {name: value for name, value in values.items() if isinstance(value, Tensor)}

    def to(self, device: torch.device | str) -> Self:
        """This prediction on another device."""
        tensors: dict[str, Any] = {field.name: getattr(self, field.name) for field in fields(self)}
        tensors = {name: value.to(device) for name, value in tensors.items() if isinstance(value, Tensor)}
        held_out = self.held_out and HeldOutScores._make(part.to(device) for part in copy.deepcopy(self.held_out))
        return replace(self, held_out=held_out, **tensors)

    def __getitem__(self, rows: slice) -> Self:
        """The prediction for a slice of the inputs."""
        if not isinstance(rows, slice):
            raise TypeError(f"A prediction takes slices such as p[:10], got {rows!r}; index its fields instead.")
        return self.take(rows)

    def take(self, rows: slice | Tensor) -> Self:
        """The prediction for the inputs that a slice, a mask or indices pick."""
        sliced: dict[str, Any] = {name: value[:, rows] for name, value in self._components().items()}
        stats = None if self.channel_stats is None else self.channel_stats[rows]
        return replace(self, features=self.features[rows], channel_stats=stats, **sliced)

    def _calibrated(self, purpose: str) -> HeldOutScores:
        if self.held_out is None:
            raise RuntimeError(
                f"{purpose} needs a calibration, and the model has none or has trained since, which makes it stale: "
                "call calibrate(held_out_data), then predict again."
            )
        return self.held_out

    def _like_targets(self, values: Tensor) -> Tensor:
        return values.squeeze(-1) if self.flat else values

    def __getattr__(self, name: str) -> Any:
        """Which summaries exist depends on the likelihood, which a type checker cannot know."""
        if hasattr(type(self), name):  # a summary that failed: let its own error through
            return object.__getattribute__(self, name)
        raise AttributeError(
            f"A {type(self).__name__} has no {name!r}. Classes and labels have probs, label, entropy and sets, and "
            "values have mean, std, interval and quantile."
        )

    def __len__(self) -> int:
        return self.loc.shape[1]

    def __repr__(self) -> str:
        return f"<{type(self).__name__} for {len(self)} inputs>"
