"""Penalised logistic regression on fixed features. Adam's iterates never quite match it, wherever they are stopped."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from ..likelihoods import Likelihood
from .examples import Tensors

INVERSE_PENALTIES = [4.0**power for power in range(9)]
"""C in Σ NLL + ‖W‖² / 2C, for centred features whose variances add up to 1."""

ITERATIONS, MAX_WORK = 30, 2e10
"""L-BFGS's iterations for each penalty, and the most rows x features x outputs for which a few hundred passes pay."""


@torch.enable_grad()
def regularization_path(likelihood: Likelihood, train: Tensors, like: Tensor) -> Iterator[Tensor]:
    """Last layers `like` this one, (Q, H + 1), under ever weaker penalties. Each starts from the one before."""
    if len(train) * like.numel() > MAX_WORK:
        return
    h = train.x if train.rows is None else train.x[train.rows]  # type: ignore[index]
    assert isinstance(h, Tensor)
    variance, mean = (moment.to(like) for moment in torch.var_mean(h, 0))
    unit = variance.sum().sqrt().clamp_min(1e-12)
    weights = torch.ones(len(h), device="cpu") if train.weights is None else train.weights / train.weights.mean()
    size = max(2**22 // len(like), 1)
    chunks = list(zip(h.split(size), train.targets.split(size), weights.to(like).split(size), strict=True))
    scaled = torch.zeros_like(like, requires_grad=True)

    def layer() -> Tensor:
        weight = scaled[:, :-1] / unit
        return torch.cat([weight, (scaled[:, -1] / BIAS_UNIT - weight @ mean).unsqueeze(1)], dim=1)

    def loss(inverse_penalty: float) -> Tensor:
        total = scaled[:, :-1].square().sum() / (2 * inverse_penalty * len(h))
        (scaled.grad,) = torch.autograd.grad(total, scaled)
        for features, targets, row_weights in chunks:
            loc = layer()
            f = torch.nn.functional.linear(features.to(like), loc[:, :-1], loc[:, -1])
            y = likelihood.conform(targets, f)
            class_weights = likelihood.example_weights(y)
            log_probs = row_weights * likelihood.distribution(f).log_prob(y)
            part = -(log_probs if class_weights is None else class_weights * log_probs).sum() / len(h)
            part.backward()
            total = total + part
        return total.detach()

    for inverse_penalty in INVERSE_PENALTIES:
        lbfgs = torch.optim.LBFGS([scaled], max_iter=ITERATIONS, history_size=10, line_search_fn="strong_wolfe")
        lbfgs.step(partial(loss, inverse_penalty))
        yield layer().detach()


BIAS_UNIT = 4.0
