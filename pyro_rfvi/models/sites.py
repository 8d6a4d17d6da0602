"""The Pyro plumbing that lets the guide and the model share one backbone pass.

The guide runs the backbone and sends what it computed along with the site `h`. Pyro's replay hands that to the
model, which computes it itself only when it runs alone.
"""

import weakref
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, NoReturn, TypeVar

import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.poutine.indep_messenger import IndepMessenger
from pyro.poutine.mask_messenger import MaskMessenger
from pyro.poutine.messenger import Messenger
from pyro.poutine.scale_messenger import ScaleMessenger
from torch import Tensor, nn
from torch.distributions import register_kl

from ..data.inputs import as_tensor
from ..likelihoods import Likelihood
from ..priors.base import Term
from .names import check_unused, scoped

Cargo = TypeVar("Cargo", bound=tuple[Any, ...])

FOREIGN_GUIDE = (
    "bnn.model works only with bnn.guide, since its sites h and f are computed rather than free. Give autoguides and "
    "NUTS bnn.weight_space_model; for latents of your own use bnn.joined_guide(model, AutoNormal), and pass "
    "that any other networks too."
)


class Program(nn.Module):
    """A module's method as a module, so that `elbo(model, guide).parameters()` finds the parameters."""

    def __init__(self, owner: nn.Module, method: Callable[..., Any]) -> None:
        super().__init__()
        self.owner, self.method = owner, method

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.method(*args, **kwargs)


# Kept here rather than on the owner, where a cycle would keep a deleted model's memory until the next collection.
_programs: weakref.WeakValueDictionary[tuple[int, str], Program] = weakref.WeakValueDictionary()


def program(owner: nn.Module, method: str) -> Program:
    """The `Program` of the owner's method: the same object for as long as anybody holds it."""
    found = _programs.get((id(owner), method))
    if found is None:
        found = _programs[id(owner), method] = Program(owner, getattr(owner, method))
    return found


class Computed(dist.TorchDistribution):
    """A value that is computed from `source`, only if nobody supplies it, and adds nothing to the ELBO."""

    arg_constraints = {}  # noqa: RUF012
    has_rsample = True

    def __init__(self, compute: Callable[[], Tensor], source: Tensor, event_shape: Any, batch_shape: Any = ()) -> None:
        self.compute, self.source = compute, source
        super().__init__(torch.Size(batch_shape), torch.Size(event_shape), validate_args=False)

    @property
    def support(self) -> NoReturn:  # what autoguides and NUTS ask for first
        raise RuntimeError(FOREIGN_GUIDE)

    def expand(self, batch_shape: Any, _instance: Any = None) -> "Computed":
        return Computed(self.compute, self.source, self.event_shape, batch_shape)

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        return self.compute()

    def log_prob(self, value: Tensor) -> Tensor:
        return self.source.new_zeros(self.batch_shape)  # `render_model` sees the dependence on `source`


@register_kl(Computed, Computed)
@register_kl(dist.MaskedDistribution, Computed)
def _kl_computed(q: Any, p: Computed) -> float:
    return 0.0


class _Inbox(Messenger):
    cargo: Any = None
    is_observed = False

    def _pyro_post_sample(self, msg: Any) -> None:
        self.is_observed = msg["is_observed"]
        self.cargo = msg["infer"].get("cargo", self.cargo)


def send(name: str, cargo: tuple[Any, ...]) -> None:
    """In a guide, declare the site `name` with the value cargo[0], and attach the rest for the model."""
    check_unused(scoped(name))
    value = cargo[0]
    pyro.sample(name, Computed(lambda: value, value, value.shape), infer={"cargo": cargo})  # type: ignore[arg-type]


def receive(name: str, shape: tuple[int, ...], like: Tensor, compute: Callable[[], Cargo]) -> tuple[Tensor, Cargo]:
    """In a model, declare the site `name`. Return its value and the guide's cargo, or `compute()` without a guide."""

    def alone() -> Tensor:
        inbox.cargo = compute()
        return inbox.cargo[0]

    with _Inbox() as inbox:
        value = pyro.sample(name, Computed(alone, like, shape))
    if inbox.cargo is None:
        raise RuntimeError(FOREIGN_GUIDE)
    return value, inbox.cargo


def send_weights(prefix: str, q: dist.TorchDistribution) -> None:
    """In a guide under `Predictive`, draw Ψ and mark it as the fitted posterior's, to which calibration belongs.

    `Predictive` hands the model nothing but the values of sites, so the mark is a site.
    """
    pyro.sample(prefix + "psi", q, infer={"cargo": ()})  # type: ignore[arg-type]
    _is_fitted(prefix, True)


def receive_weights(prefix: str, p: dist.TorchDistribution) -> tuple[Tensor, bool]:
    """In a model under `Predictive`: Ψ, and whether it is from `send_weights` rather than from p or, say, NUTS."""
    with _Inbox() as inbox:
        psi = pyro.sample(prefix + "psi", p)
    is_supplied = inbox.is_observed or inbox.cargo is not None  # asking only then keeps the mark out of the results
    return psi, is_supplied and _is_fitted(prefix, False)


def _is_fitted(prefix: str, default: bool) -> bool:
    return bool(pyro.sample(prefix + "psi_is_fitted", dist.Delta(torch.tensor(float(default), device="cpu"))).all())


def declare(
    prefix: str, index: int, term: Term, fn: dist.TorchDistribution, device: Any, obs: Tensor | None = None
) -> None:
    """Declare a prior's site under its weight. The model and the guide must both weigh it, and alike."""
    with ScaleMessenger(term.scale):
        if term.in_weight_space:
            pyro.sample(prefix + "psi", fn)
            return
        masked = nullcontext() if term.mask is None else MaskMessenger(term.mask)  # type: ignore[arg-type]
        with plate(f"{prefix}context_{index}", fn.batch_shape[-1], device), masked:
            pyro.sample(f"{prefix}f_context_{index}", fn, obs=obs)


def plate(name: str, size: int, device: Any) -> IndepMessenger:
    """`pyro.plate` at dim -1, without the subsampling and broadcasting that take a tenth of a small network's step."""
    return IndepMessenger(name, size, dim=-1, device=device)


def predicting() -> bool:
    """Whether this is a run of `Predictive`, which masks every site."""
    return poutine.get_mask() is False


def per_plate(matrix: Tensor) -> Tensor:
    """Drop the dimension that a particle plate leaves for the data plate: (..., 1, A, B) to (..., A, B)."""
    return matrix.squeeze(-3) if matrix.ndim > 2 else matrix


def observe(
    prefix: str, likelihood: Likelihood, f: Tensor, y: Any, num_data: int, scale: Tensor | float = 1.0
) -> Tensor:
    """Declare the site `y`, weighted so that the batch stands for all `num_data` examples."""
    size = f.shape[-2]
    weight: Tensor | float = num_data / size
    if y is not None:
        y = likelihood.conform(as_tensor(y), f)
        example_weights = likelihood.example_weights(y)
        weight = weight if example_weights is None else weight * example_weights
    with plate(prefix + "data", size, f.device), ScaleMessenger(weight):
        return pyro.sample(prefix + "y", likelihood.distribution(f, scale), obs=y)
