"""The parts from which the models and guides make their sites, and by which they share one backbone pass."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, NoReturn

import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.poutine.indep_messenger import IndepMessenger
from pyro.poutine.messenger import Messenger
from pyro.poutine.runtime import Message
from torch import Tensor
from torch.distributions import register_kl

from ..data import as_tensor
from ..likelihoods import Likelihood
from ..priors.base import Term

Shape = Sequence[int]

WRONG_GUIDE = (
    "bnn.model works only with bnn.guide, since its sites h and f are computed rather than free. Give autoguides and "
    "NUTS bnn.weight_space_model; for latents of your own use bnn.joined_guide(model, AutoNormal), and pass "
    "that any other networks too."
)


class Step(NamedTuple):
    """All that one backbone pass gives: the features, q(f) at the batch, and each acting prior's term."""

    h: Tensor
    q_f: dist.TorchDistribution
    terms: dict[int, Term]


class Computed(dist.TorchDistribution):
    """A value that is computed from `source`, only if nobody supplies it, and adds nothing to the ELBO."""

    arg_constraints = {}  # noqa: RUF012
    has_rsample = True

    def __init__(self, compute: Callable[[], Tensor], source: Tensor, event: Shape, batch: Shape = ()) -> None:
        self.compute, self.source = compute, source
        super().__init__(torch.Size(batch), torch.Size(event), validate_args=False)

    @property
    def support(self) -> NoReturn:  # what autoguides and NUTS ask for first
        raise RuntimeError(WRONG_GUIDE)

    def expand(self, batch_shape: Shape, _instance: object = None) -> "Computed":
        return Computed(self.compute, self.source, self.event_shape, batch_shape)

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        return self.compute()

    def log_prob(self, value: Tensor) -> Tensor:
        return self.source.new_zeros(self.batch_shape)  # `render_model` sees the dependence on `source`


@register_kl(Computed, Computed)
@register_kl(dist.MaskedDistribution, Computed)
def _kl_computed(q: dist.TorchDistribution, p: Computed) -> float:
    return 0.0


class Receiver(Messenger):
    """Around the model's site `h`: takes the `Step` that replay copies from the guide's, or else computes one."""

    _step: Step | None = None

    def __init__(self, compute: Callable[[], Step]) -> None:
        self.compute = compute

    def features(self) -> Tensor:
        self._step = self.compute()
        return self._step.h

    def step(self) -> Step:
        if self._step is None:
            raise RuntimeError(WRONG_GUIDE)
        return self._step

    def _pyro_post_sample(self, msg: Message) -> None:
        self._step = msg["infer"].get("step", self._step)  # type: ignore[assignment, union-attr]


def sample_posterior(prefix: str, q: dist.TorchDistribution) -> None:
    """In a guide under `Predictive`, draw Ψ and mark it as the fitted posterior's, to which calibration belongs.

    `Predictive` hands the model nothing but the values of sites, so the mark is a site.
    """
    pyro.sample(prefix + "psi", q, infer={"is_posterior": True})  # type: ignore[arg-type]
    _is_fitted(prefix, True)


def is_posterior(prefix: str, drawn: poutine.Trace) -> bool:
    """Whether the Ψ that was just `drawn` is from `sample_posterior`. The prior's draws stay free of the mark."""
    *_, site = drawn.nodes.values()  # a reparametrisation's sites come before it
    is_supplied = site["is_observed"] or "is_posterior" in (site["infer"] or ())
    return is_supplied and _is_fitted(prefix, False)


def _is_fitted(prefix: str, default: bool) -> bool:
    return bool(pyro.sample(prefix + "psi_is_fitted", dist.Delta(torch.tensor(float(default), device="cpu"))).all())


def plate(name: str, size: int, device: torch.device) -> IndepMessenger:
    """`pyro.plate` at dim -1, without the subsampling and broadcasting that take a tenth of a small network's step."""
    return IndepMessenger(name, size, dim=-1, device=device)  # type: ignore[arg-type]


def per_plate(matrix: Tensor) -> Tensor:
    """Drop the dimension that a particle plate leaves for the data plate: (..., 1, A, B) to (..., A, B)."""
    return matrix.squeeze(-3) if matrix.ndim > 2 else matrix


def weighted_targets(
    likelihood: Likelihood, f: Tensor, y: Tensor | None, num_data: int
) -> tuple[Tensor | None, Tensor | float]:
    """y as the likelihood scores it, and the weights by which the batch stands for all `num_data` examples."""
    weight = num_data / f.shape[-2]
    if y is None:
        return None, weight
    y = likelihood.conform(as_tensor(y), f)
    example_weights = likelihood.example_weights(y)
    return y, weight if example_weights is None else weight * example_weights


def observe(
    prefix: str, likelihood: Likelihood, f: Tensor, y: Tensor | None, num_data: int, scale: Tensor | float = 1.0
) -> Tensor:
    """The site `y`, under calibration's `scale`."""
    y, weight = weighted_targets(likelihood, f, y, num_data)
    with plate(prefix + "data", f.shape[-2], f.device), poutine.scale(scale=weight):
        return pyro.sample(prefix + "y", likelihood.distribution(f, scale), obs=y)
