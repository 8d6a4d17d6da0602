"""Penalised logistic regression on fixed features. Adam's iterates never quite match it, wherever they are stopped."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from .. import inputs
from ..data import Batches
from ..likelihoods import Likelihood
from .examples import Examples
from .held_out import weighted_nll

INVERSE_PENALTIES = [4.0**power for power in range(9)]
"""C in Σ NLL + ‖W‖² / 2C, for centred features whose variances add up to 1."""

ITERATIONS = 30
"""L-BFGS's, for each penalty."""

MAX_WORK = 2e10
"""The most rows x features x outputs for which a few hundred passes are worth their time."""


@torch.enable_grad()
def regularization_path(likelihood: Likelihood, train: Examples, like: Tensor) -> Iterator[Tensor]:
    """Last layers `like` this one, (Q, H + 1), under ever weaker penalties. Each starts from the one before."""
    if len(train) * like.numel() > MAX_WORK:
        return
    features: Tensor = inputs.collect(Batches(train.data, batch_size=len(train)).unlabelled())
    weights = torch.ones(len(train), device="cpu") if train.weights is None else train.weights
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
