import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, fields, is_dataclass, replace
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor

from ..novelty.joint import Novelty


@dataclass(frozen=True)
class Reference:
    """What held-out data looked like: the yardstick for `sets`, `novelty` and `is_novel`.

    :param novelties: the sorted novelty of the held-out examples.
    :param surprises: their sorted conformal scores.
    """

    novelty: Novelty
    novelties: Tensor
    surprises: Tensor


def conformal_quantile(scores: Tensor, level: float) -> Tensor | None:
    """The bound that a new score stays under with probability `level`; None if the sorted `scores` are too few."""
    rank = math.ceil((len(scores) + 1) * level - 1e-9)
    return scores[max(rank, 1) - 1] if rank <= len(scores) else None


def _moved(value: Any, device: torch.device | str) -> Any:
    if is_dataclass(value) and not isinstance(value, type):
        return replace(value, **{field.name: _moved(getattr(value, field.name), device) for field in fields(value)})
    return value.to(device) if isinstance(value, Tensor) else value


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
    :param profile: the moments of a convolutional backbone's inner channels, (B, P), or else None.
    :param flat: whether the user's targets have the shape (B,) rather than (B, D).
    :param reference: None unless the model is calibrated.
    """

    loc: Tensor
    variance: Tensor
    features: Tensor
    profile: Tensor | None = None
    flat: bool = False
    reference: Reference | None = None

    @abstractmethod
    def log_prob(self, y: Any) -> Tensor:
        """The log predictive probability or density of each example's target, (B,)."""

    @abstractmethod
    def rescaled(self, scale: Tensor, spread: Tensor) -> Self:
        """This prediction with calibration's `scale` for the likelihood and `spread` for the posterior."""

    @property
    @abstractmethod
    def doubt(self) -> Tensor:
        """The sign of a strange input that the outputs alone give, (B,)."""

    @property
    def margin(self) -> Tensor | None:
        """How firmly the outputs favour an answer, (B,); None if there is no choice between answers."""
        return None

    @property
    def appearance(self) -> Tensor:
        """The description of each input in which a far one stands out."""
        return self.features if self.profile is None else torch.cat([self.features, self.profile], dim=1)

    @cached_property
    def novelty(self) -> Tensor:
        """How strange each input is, (B,); higher is stranger.

        This is the score of `novelty.Novelty`, which needs `calibrate`. Without that, it is `doubt` alone.
        """
        return self.doubt if self.reference is None else self.reference.novelty(self)

    def is_novel(self, rate: float = 0.05) -> Tensor:
        """Flag strange inputs, (B,), with the threshold that flags the share `rate` of ordinary ones."""
        check_probability("rate", rate)
        scores = self._calibrated("is_novel").novelties
        threshold = conformal_quantile(scores, 1 - rate)
        if threshold is None:
            raise ValueError(
                f"A rate of {rate} needs at least {math.ceil(1 / rate - 1)} held-out examples, and the model was "
                f"calibrated on {len(scores)}: raise the rate, or calibrate on more."
            )
        return self.novelty > threshold

    @classmethod
    def concatenate(cls, chunks: Sequence[Self]) -> Self:
        """One prediction for all the chunks' inputs."""
        whole = cls._join(chunks, dim=1, feature_dim=0)
        profiles = [chunk.profile for chunk in chunks if chunk.profile is not None]
        return replace(whole, profile=torch.cat(profiles)) if len(profiles) > 1 else whole

    @classmethod
    def mixture(cls, members: Sequence[Self]) -> Self:
        """The average of several models' predictions for the same inputs, with their features side by side.

        The profile is the first one's.
        """
        if len(kinds := {type(member).__name__ for member in members}) > 1:
            raise ValueError(f"Only predictions of one kind can be mixed, got {sorted(kinds)}.")
        size = math.lcm(*(len(member.loc) for member in members))  # so that a member with more draws counts no more
        parts = [member._repeated(size // len(member.loc)) for member in members]
        return replace(cls._join(parts, dim=0, feature_dim=1), reference=None)

    @classmethod
    def _join(cls, parts: Sequence[Self], dim: int, feature_dim: int) -> Self:
        if len(parts) == 1:
            return parts[0]
        joined: dict[str, Any] = {
            name: torch.cat([getattr(part, name) for part in parts], dim) for name in parts[0]._components()
        }
        return replace(parts[0], features=torch.cat([part.features for part in parts], feature_dim), **joined)

    def _components(self) -> dict[str, Tensor]:
        """The fields that have the shape (S, B, ...)."""
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        del values["features"], values["profile"]
        return {name: value for name, value in values.items() if isinstance(value, Tensor)}

    def _repeated(self, times: int) -> Self:
        repeated: dict[str, Any] = {name: value.repeat(times, 1, 1) for name, value in self._components().items()}
        return replace(self, **repeated)

    def to(self, device: torch.device | str) -> Self:
        """This prediction on another device."""
        return _moved(self, device)

    def __getitem__(self, rows: slice) -> Self:
        """The prediction for a slice of the inputs."""
        if not isinstance(rows, slice):
            raise TypeError(f"A prediction takes slices such as p[:10], got {rows!r}; index its fields instead.")
        return self.take(rows)

    def take(self, rows: slice | Tensor) -> Self:
        """The prediction for the inputs that a slice, a mask or indices pick."""
        sliced: dict[str, Any] = {name: value[:, rows] for name, value in self._components().items()}
        profile = None if self.profile is None else self.profile[rows]
        return replace(self, features=self.features[rows], profile=profile, **sliced)

    def _calibrated(self, purpose: str) -> Reference:
        if self.reference is None:
            raise RuntimeError(
                f"{purpose} needs a calibration, and the model has none or has trained since, which makes it stale: "
                "call calibrate(held_out_data), then predict again."
            )
        return self.reference

    def _like_targets(self, values: Tensor) -> Tensor:
        return values.squeeze(-1) if self.flat else values

    def __len__(self) -> int:
        return self.loc.shape[1]

    def __repr__(self) -> str:
        return f"<{type(self).__name__} for {len(self)} inputs>"
