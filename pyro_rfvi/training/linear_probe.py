"""Linear probes: logistic and ridge regression on fixed features, which early-stopped Adam does not match."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from ..data import Examples, inputs
from ..likelihoods import Likelihood
from ..models import BNN
from ..runtime import distributed
from .held_out import weighted_nll

INVERSE_PENALTIES = [4.0**power for power in range(9)]
"""C in Σ NLL + ‖W‖² / 2C, for centred features whose variances add up to 1."""

ITERATIONS = 30
"""L-BFGS's, for each penalty."""

MAX_WORK = 2e10
"""The most multiplications in a pass of L-BFGS, or in ridge regression's SVD, for which a probe is worth its time."""


@torch.no_grad()
def offer_probes(bnn: BNN, train: Examples, offer: Callable[[], float]) -> None:
    """Put each probe into the model in turn, for as long as the loss that `offer` gives falls. Then undo that."""
    own, previous = [(weight, weight.clone()) for weight in bnn.parameters()], torch.inf
    for probe in _probes(bnn, train):
        distributed.copy_from_first([weight.copy_(value) for weight, value in probe])
        if (loss := offer()) > previous:
            break
        previous = loss
    for weight, value in own:
        weight.copy_(value)


def _probes(bnn: BNN, train: Examples) -> Iterator[Sequence[tuple[Tensor, Tensor]]]:
    """Parameters with their values, for a model whose inputs are its features, from the most regularised on."""
    likelihood, loc = bnn.likelihood, bnn.posterior.loc
    if likelihood.is_discrete and len(train) * loc.numel() <= MAX_WORK:
        yield from ([(loc, layer)] for layer in logistic_path(likelihood, train, loc))
    elif likelihood.has_additive_noise and len(train) * loc.shape[1] * min(len(train), loc.shape[1]) <= MAX_WORK:
        means, noise = (part.to(loc.dtype) for part in ridge(train, likelihood.ideal_outputs(train.targets)))
        noise_rows = torch.nn.functional.pad(noise.log().unsqueeze(1), (bnn.num_features, 0))
        learned = [] if likelihood.log_noise is None else [(likelihood.log_noise, noise.log())]
        yield [(loc, torch.cat([means, noise_rows])[: len(loc)]), *learned]


def ridge(train: Examples, y: Tensor) -> tuple[Tensor, Tensor]:
    """The layer (D, H + 1) for targets y (N, D) with the least leave-one-out error, and that error's size, (D,)."""
    h, w = (part.cpu().double() for part in _features_and_weights(train))
    y, share = y.cpu().double(), w / w.sum()
    mean_h, mean_y, root = share @ h, share @ y, w.sqrt().unsqueeze(1)
    u, s, vh = torch.linalg.svd(root * (h - mean_h), full_matrices=False)
    centred = root * (y - mean_y)
    projected, leverages = u.T @ centred, u.square()

    def left_out_error(penalty: Tensor) -> Tensor:
        kept = s.square() / (s.square() + penalty)
        residuals = (centred - u @ (kept.unsqueeze(1) * projected)) / (1 - share - leverages @ kept).unsqueeze(1)
        return residuals.square().sum(0) / w.sum()

    penalties = s.square().mean().clamp_min(1e-30) * torch.logspace(-6, 4, 41, dtype=s.dtype, device="cpu")
    penalty = min(penalties, key=lambda penalty: left_out_error(penalty).log().sum())
    weight = ((s / (s.square() + penalty)).unsqueeze(1) * projected).T @ vh
    layer = torch.cat([weight, (mean_y - weight @ mean_h).unsqueeze(1)], dim=1)
    return layer, left_out_error(penalty).sqrt().clamp_min(1e-4)


@torch.enable_grad()
def logistic_path(likelihood: Likelihood, train: Examples, like: Tensor) -> Iterator[Tensor]:
    """Last layers `like` this one, (Q, H + 1), under ever weaker penalties. Each starts from the one before."""
    features, weights = _features_and_weights(train)
    size = max(2**22 // max(like.shape), 1)
    chunks = list(zip(*(values.split(size) for values in (features, train.targets, weights)), strict=True))
    variance, mean = (moment.to(like) for moment in torch.var_mean(features, 0, correction=0))
    unit = variance.sum().sqrt().clamp_min(1e-12)
    scaled = torch.zeros_like(like, requires_grad=True)

    def layer() -> Tensor:
        weight = scaled[:, :-1] / unit
        return torch.cat([weight, (scaled[:, -1] - weight @ mean).unsqueeze(1)], dim=1)

    def loss(inverse_penalty: float) -> Tensor:
        total = scaled[:, :-1].square().sum() / (2 * inverse_penalty * len(train))
        (scaled.grad,) = torch.autograd.grad(total, scaled)
        for h, y, row_weights in chunks:
            loc = layer()
            f = torch.nn.functional.linear(h.to(like), loc[:, :-1], loc[:, -1])
            part = weighted_nll(likelihood, f, y, row_weights)[0] / len(train)
            part.backward()
            total = total + part
        return total.detach()

    for inverse_penalty in INVERSE_PENALTIES:
        lbfgs = torch.optim.LBFGS([scaled], max_iter=ITERATIONS, history_size=10, line_search_fn="strong_wolfe")
        lbfgs.step(partial(loss, inverse_penalty))
        yield layer().detach()


def _features_and_weights(train: Examples) -> tuple[Tensor, Tensor]:
    features = inputs.collect(train.data.unlabelled())
    return features, torch.ones(len(train), device="cpu") if train.weights is None else train.weights
