import math
from collections.abc import Callable
from typing import Any, Literal, Self, TypeAlias

import pyro.distributions as dist
import torch
from torch import Tensor, nn

from ..data import as_columns
from ..data.limits import MAX_SPREAD
from ..data.targets import check_reachable, needs_float64, units_of
from ..predictions import RealPrediction
from ..runtime import converted, has_float64, moved_to
from .base import Likelihood

Noise: TypeAlias = float | Literal["learned", "input"]


class Gaussian(Likelihood):
    """y_d ~ N(shift_d + unit_d · f_d, σ_d²), for `num_outputs` real targets.

    `shift` and `unit` are 0 and 1 until `standardize` sets them, as `fit` does.

    :param noise: σ in the targets' units; "learned" for one σ per target, fitted with the weights; or
        "input" for a σ(x) whose logarithm the network gives in `num_outputs` further outputs.
    :param min_noise: added to σ, in the targets' units. It keeps the density from spiking on rounded targets.
    :param max_noise: a cap on σ(x), which would otherwise grow exponentially beyond the data. Training ignores
        it, since it would stop the gradient.
    """

    recordable = stackable = True
    has_additive_noise = True
    df = math.inf
    shift: Tensor
    unit: Tensor
    min_noise: Tensor | None
    max_noise: Tensor | None

    def __init__(
        self, num_outputs: int = 1, noise: Noise = "learned", *, min_noise: float = 0.0, max_noise: float = math.inf
    ) -> None:
        if not (noise in ("learned", "input") if isinstance(noise, str) else 0 < noise < math.inf):
            raise ValueError(f'noise must be a positive number, "learned" or "input", got {noise!r}.')
        super().__init__(num_outputs, num_outputs, 2 * num_outputs if noise == "input" else num_outputs)
        self.register_buffer("shift", torch.zeros(num_outputs))
        self.register_buffer("unit", torch.ones(num_outputs))
        if not 0 <= min_noise < max_noise or (not isinstance(noise, str) and (min_noise or max_noise < math.inf)):
            raise ValueError(
                f'Expected 0 <= min_noise < max_noise, for "learned" or "input" noise; got {min_noise} and {max_noise}.'
            )
        for name, bound in (("min_noise", min_noise), ("max_noise", max_noise)):
            value = torch.tensor(float(bound), dtype=None if 1e-30 < bound < 1e30 else torch.float64)
            self.register_buffer(name, value if 0 < bound < math.inf else None, persistent=False)
        self.fixed_noise = None if isinstance(noise, str) else float(noise)
        self.log_noise = nn.Parameter(torch.zeros(num_outputs)) if noise == "learned" else None

    def standardize(self, y: Tensor) -> None:
        """Let the network work in units where the targets y have mean 0 and standard deviation 1."""
        self.check(y)
        shift, unit = units_of(as_columns(y, self.width))
        self._set_units(shift, unit, torch.float64 if needs_float64(shift, unit, max_offset=1e3) else self.shift.dtype)

    def check_learnable(self, y: Tensor) -> None:
        super().check_learnable(y)
        spreads = y.double().amax(0) - y.double().amin(0)
        if (extreme := spreads[(spreads > MAX_SPREAD) | (spreads < 1 / MAX_SPREAD)]).numel():
            raise ValueError(
                f"The targets span {extreme[0]:.3g}, and the limits are {1 / MAX_SPREAD:g} and {MAX_SPREAD:g}: "
                "change their units, or take logarithms."
            )

    def adapt(self, y: Tensor, layer: Tensor) -> Tensor:
        """Standardise. The layer's outputs f become (f - shift) / unit, and its log σ(x) becomes log(σ(x) / unit)."""
        self.standardize(y)
        layer, shift, unit = layer.clone(), self.shift.to(layer), self.unit.to(layer)
        layer[: self.width, -1] -= shift
        layer[: self.width] /= unit.unsqueeze(1)
        layer[self.width :, -1] -= unit.log()[: len(layer) - self.width]
        return layer

    def config(self) -> dict[str, float | str]:
        return {"noise": self.fixed_noise or ("input" if self.log_noise is None else "learned")}

    def curvature(self, f: Tensor) -> Tensor:
        """unit² / Var[y], which for heavy tails is that of the Gaussian with the same variance."""
        return self.unit.square() / self.distribution(f).variance

    def distribution(self, f: Tensor, scale: Tensor | float = 1.0) -> dist.TorchDistribution:
        loc, noise = self.in_user_units(f), self._noise(f[..., self.width :]) * scale
        return self._per_example(self._family(self._like_targets(loc), self._like_targets(noise)))

    def prediction(self, loc: Tensor, variance: Tensor, features: Tensor) -> RealPrediction:
        mean = self.in_user_units(loc)
        # E[exp(2g)] = exp(2 E[g] + 2 Var[g]) for the outputs g that give the noise.
        noise = self._noise(loc[..., self.width :] + variance[..., self.width :]).square().expand_as(mean)
        variance = self.unit.square() * variance[..., : self.width]
        return RealPrediction(loc=mean, variance=variance, noise=noise, df=self.df, features=features, flat=self.flat)

    def ideal_outputs(self, y: Tensor) -> Tensor:
        return (as_columns(y, self.width).to(self.shift) - self.shift) / self.unit

    def in_user_units(self, f: Tensor, scale: Tensor | float = 1.0) -> Tensor:
        return torch.addcmul(self.shift, self.unit, f if f.shape[-1] == self.width else f[..., : self.width])

    def conform(self, y: Tensor, f: Tensor) -> Tensor:
        check_reachable(y, f, self.shift, self.unit)
        return super().conform(y, f.detach().to(self.shift.dtype))

    def misfit(self, f: Tensor, y: Tensor) -> Tensor:
        return super().misfit(f, y) - self.unit.log().sum()

    def _set_units(self, shift: Tensor, unit: Tensor, dtype: torch.dtype) -> None:
        _check_device(self.shift.device, shift, unit)
        self.shift, self.unit = (moved_to(value.to(dtype), self.shift.device) for value in (shift, unit))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        shift, unit = self.shift, self.unit
        if shift.dtype != torch.float64 or shift.is_meta or not needs_float64(shift, unit):
            return super()._apply(fn, recurse)
        _check_device(converted(fn, shift).device, shift, unit)
        super()._apply(fn, recurse)
        self._set_units(shift, unit, torch.float64)  # even after `.float()`
        return self

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        if {prefix + "shift", prefix + "unit"} <= state_dict.keys():  # keep the precision that `standardize` chose
            shift, unit = state_dict[prefix + "shift"], state_dict[prefix + "unit"]
            _check_device(self.shift.device, shift, unit)
            if has_float64(self.shift.device):
                dtype = torch.promote_types(self.shift.dtype, shift.dtype)
                self.shift, self.unit = self.shift.to(dtype), self.unit.to(dtype)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def _noise(self, noise_outputs: Tensor) -> Tensor:
        if self.fixed_noise is not None:
            return torch.full_like(self.unit, self.fixed_noise)
        log_noise = noise_outputs.clamp(-12, 12) if self.log_noise is None else self.log_noise
        noise = self.unit * log_noise.exp()
        noise = noise if self.min_noise is None else noise + self.min_noise
        return noise if self.max_noise is None or noise.requires_grad else noise.minimum(self.max_noise)

    def _family(self, loc: Tensor, scale: Tensor) -> dist.TorchDistribution:
        return dist.Normal(loc, scale)


class StudentT(Gaussian):
    """`Gaussian` with heavy-tailed noise, which outliers sway less. `noise` is the t distribution's scale.

    :param df: the degrees of freedom; above 2, so that predictions have a standard deviation.
    """

    recordable = stackable = True

    def __init__(
        self,
        num_outputs: int = 1,
        noise: Noise = "learned",
        df: float = 4.0,
        *,
        min_noise: float = 0.0,
        max_noise: float = math.inf,
    ) -> None:
        if not 2 < df < math.inf:
            raise ValueError(f"df must be finite and above 2, got {df}.")
        super().__init__(num_outputs, noise, min_noise=min_noise, max_noise=max_noise)
        self.df = df

    def config(self) -> dict[str, float | str]:
        return super().config() | {"df": self.df}

    def _family(self, loc: Tensor, scale: Tensor) -> dist.TorchDistribution:
        return dist.StudentT(loc.new_full((), self.df), loc, scale)


def _check_device(device: torch.device, shift: Tensor, unit: Tensor) -> None:
    if not has_float64(device) and needs_float64(shift, unit):
        raise ValueError(f"The model's targets need float64, which {device.type} lacks: keep the model on the CPU.")
