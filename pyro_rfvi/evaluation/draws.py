"""Draws from the posterior and from a prior at given inputs, in the user's units. The posterior's are calibrated."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from itertools import repeat
from typing import TypeAlias

import torch
from torch import Tensor
from torch.distributions import Distribution, Independent, MultivariateNormal

from ..contexts import Points
from ..data import Data, check_limit, check_positive
from ..data.limits import MAX_DRAWN
from ..distributions import Head
from ..models import BNN
from ..priors import Prior
from ..runtime import seeded

BLOCK = 2**22
"""Draws are made a few at a time, in tensors of about this many numbers."""

Draws: TypeAlias = dict[str, Tensor]
"""S draws at B inputs, on the CPU, for K chosen outputs and targets of D columns.

- "f", (S, B, K): logits, log rates, or a regression's mean in the targets' units.
- "y", (S, B, D): targets simulated from all the outputs.
- "log_likelihood", (S, B, D): of each observed value, if any were given.
- "psi", (S, R, H + 1): R chosen rows of the last layer's weights behind the posterior's f.
"""


def function_draws(
    bnn: BNN,
    x: Data,
    prior: Prior | None = None,
    *,
    draws: int = 1000,
    outputs: Iterable[int | str] | None = None,
    batch_size: int | None = None,
    seed: int = 0,
) -> Tensor:
    """Draws of f (draws, B, K) at the inputs x, on the CPU, from the posterior or else from `prior`.

    f holds logits, log rates, or a regression's mean in the targets' units. Calibration applies to the posterior's.

    :param outputs: the numbers or class names of the K outputs to keep; by default all.
    """
    query = Query(bnn, x, prior, batch_size)
    kept = output_indices(bnn, range(bnn.likelihood.num_functions) if outputs is None else outputs)
    found = posterior_draws(query, draws, kept, seed) if prior is None else prior_draws(query, prior, draws, kept, seed)
    return found["f"]


class Query:
    """The `size` inputs after one backbone pass, with their `targets` if `labelled`. They are kept if `prior` needs it.

    Each of `batches` has its rows among them, its points, and the shift that calibration adds to the posterior's f.
    """

    def __init__(
        self, bnn: BNN, data: Data, prior: Prior | None, batch_size: int | None, labelled: bool = False
    ) -> None:
        if not isinstance(bnn, BNN):
            raise TypeError(
                f"Draws of f = Ψh need a BNN, whose only random weights are Ψ, got {type(bnn).__name__}: call its "
                "predict instead, or of an ensemble pass one of its members."
            )
        if not isinstance(prior, Prior | None):
            raise TypeError(f"prior must be one prior, such as bnn.priors[0], got {prior!r}.")
        self.bnn, self.size, self.batches, self.targets = bnn, 0, [], []
        batches, keep = bnn.batches(data, batch_size), prior is not None and prior.context.has_inputs
        for x, y in batches if labelled else zip(batches.unlabelled(), repeat(None)):
            h, shift = bnn.features_and_shift(x)
            points = Points(h, bnn.as_inputs(x) if keep else None, bnn.likelihood.num_functions)
            self.batches.append((slice(self.size, self.size + len(h)), points, shift))
            self.targets += [] if y is None else [y]
            self.size += len(h)


def output_names(bnn: BNN) -> list[str] | list[int]:
    """The class names if they are known, and otherwise the outputs' numbers."""
    names, width = bnn.class_names, bnn.likelihood.num_functions
    return list(names) if names is not None and len(names) == width else list(range(width))


def output_indices(bnn: BNN, outputs: Iterable[int | str]) -> list[int]:
    """The positions of outputs that are given by number or by class name."""
    names = output_names(bnn)
    positions = {key: index for index, name in enumerate(names) for key in (name, index)}
    chosen = [outputs] if isinstance(outputs, str | int) else list(outputs)
    if not chosen or any(output not in positions for output in chosen):
        raise ValueError(f"Outputs must be class names or numbers from 0 to {len(names) - 1}, got {chosen}.")
    return [positions[output] for output in chosen]


@torch.no_grad()
def posterior_draws(
    query: Query, number: int, outputs: list[int], seed: int, y: Tensor | None = None, psi_rows: Sequence[int] = ()
) -> Draws:
    """`number` whole functions f = Ψh, as `Predictive` draws them, and the log likelihood of y (B, D) under each."""
    bnn, head = query.bnn, query.bnn.calibrated_head()
    if y is not None:
        bnn.check_likelihood()
        bnn.likelihood.check(y)
    table = _Table(query, number, outputs, y, len(psi_rows) * head.loc.shape[1])
    psi = head.loc.new_empty(number, len(psi_rows), head.loc.shape[1], device="cpu")
    scale, longest = bnn.calibration.factors()[0], max(len(points) for _, points, _ in query.batches)
    with seeded(seed, head.loc.device):
        for draws in _slices(number, max(head.loc.numel(), len(head.loc) * longest)):
            weights = head.weights().sample(torch.Size([draws.stop - draws.start]))
            psi[draws] = weights[:, list(psi_rows)]
            for rows, points, shift in query.batches:
                table.fill(draws, rows, Head(weights).mean(points.features) + shift, scale)
    return table.draws | {"psi": psi}


@torch.no_grad()
def prior_draws(query: Query, prior: Prior, number: int, outputs: list[int], seed: int) -> Draws:
    """`number` draws from p(f): independent at each point for a pointwise prior, and joint within a batch otherwise.

    Priors do not act on the noise, so simulated targets have the fitted noise, uncalibrated.
    """
    head, width = Head(query.bnn.posterior.loc), query.bnn.likelihood.num_functions
    prior.check(head.first(width))
    prior.to(head.loc)
    table = _Table(query, number, outputs)
    with seeded(seed, head.loc.device):
        for rows, points, _ in query.batches:
            p = prior.distribution(points)
            is_joint = prior.is_joint(p, points)
            if is_joint and rows.start == 0 and rows.stop < query.size:
                warnings.warn(
                    f"{type(prior).__name__} is joint across points, and is drawn for {len(points)} inputs at a time, "
                    "so each point's draws are right but do not join up between batches: raise batch_size for that.",
                    stacklevel=4,
                )
            noise = Head(head.loc[width:]).mean(points.features)
            for draws in _slices(number, len(points) * len(head.loc)):
                f = _sample(p, draws.stop - draws.start).to(noise)
                f = torch.cat([f.mT if is_joint else f, noise.expand(len(f), -1, -1)], dim=-1)
                table.fill(draws, rows, f)
    return table.draws


class _Table:
    """Keeps what `Draws` needs of the network's outputs, block by block. Nothing else is of the full size."""

    def __init__(
        self, query: Query, number: int, outputs: list[int], y: Tensor | None = None, weights: int = 0
    ) -> None:
        check_positive(draws=number)
        self.likelihood = query.bnn.likelihood
        per_draw = weights + query.size * (len(outputs) + self.likelihood.width * (1 if y is None else 3))
        check_limit(number * per_draw, MAX_DRAWN, "numbers to draw", "ask for fewer draws, inputs or outputs")
        self.shape, self.outputs, self.observed = (number, query.size), outputs, y
        self.draws: Draws = {}

    def fill(self, draws: slice, rows: slice, f: Tensor, scale: Tensor | float = 1.0) -> None:
        p: Distribution = self.likelihood.distribution(f, scale)
        p = p.base_dist if isinstance(p, Independent) else p
        block = {"f": self.likelihood.in_user_units(f, scale)[..., self.outputs], "y": _simulate(p)}
        if self.observed is not None:
            y = self.observed[rows].to(block["y"])
            block["log_likelihood"] = _log_prob(p, y.reshape(block["y"].shape[1:]))
        for name, values in block.items():
            values = values.reshape(*f.shape[:2], -1)
            if name not in self.draws:
                self.draws[name] = values.new_empty(*self.shape, values.shape[-1], device="cpu")
            self.draws[name][draws, rows] = values


def _log_prob(p: Distribution, y: Tensor) -> Tensor:
    """log p(y) in float64, with a sure answer's probability kept from rounding to 1.

    ArviZ's LOO raises, or gives NaN, if an example's draws are all equal. So log odds beyond 14 grow only
    logarithmically, which keeps them apart and moves log p(y) by less than 1e-6.
    """
    if isinstance(p, torch.distributions.Categorical):
        index = y.expand(p.batch_shape).unsqueeze(-1)
        log_odds = p.logits.gather(-1, index).squeeze(-1) - p.logits.scatter(-1, index, -torch.inf).logsumexp(-1)
    elif isinstance(p, torch.distributions.Bernoulli):
        log_odds = p.logits * (2 * y - 1)
    else:
        return p.log_prob(y).cpu().double()
    log_odds = log_odds.cpu().double()
    return torch.nn.functional.logsigmoid(log_odds.clamp_max(14) + (log_odds - 14).relu().log1p())


def _simulate(p: Distribution) -> Tensor:
    if isinstance(p, torch.distributions.Categorical):  # torch's own sampler spends a random number on every class
        bounds = p.probs.cumsum(-1)
        return torch.searchsorted(bounds, torch.rand_like(bounds[..., -1:]) * bounds[..., -1:]).squeeze(-1)
    if isinstance(p, torch.distributions.Poisson):  # a broad prior's rates overflow torch's sampler
        return torch.where(p.rate < 1e15, torch.poisson(p.rate.clamp_max(1e15)), p.rate)
    return p.sample()


def _sample(p: Distribution, number: int) -> Tensor:
    if isinstance(p, MultivariateNormal) and p.scale_tril.ndim == 3 and p.scale_tril.stride(0) == 0:
        # The outputs share one covariance, so one matrix product does what torch does a vector at a time.
        return p.loc + p.loc.new_empty(number, *p.loc.shape).normal_() @ p.scale_tril[0].T
    return p.sample((number,))


def _slices(number: int, cost: int) -> Iterator[slice]:
    step = max(BLOCK // cost, 1)
    return (slice(start, min(start + step, number)) for start in range(0, number, step))
