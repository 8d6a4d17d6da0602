"""What a user would write without this library."""

import copy
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

from pyro_rfvi import BNN


def step(network: nn.Module, x: Tensor, y: Tensor, autocast: bool) -> Callable[[], float]:
    """A step of fused AdamW on the cross-entropy, with the loss read back."""
    optimizer = torch.optim.AdamW(network.parameters(), 1e-4, fused=True)

    def run() -> float:
        with torch.autocast(x.device.type, torch.bfloat16, enabled=autocast):
            loss = functional.cross_entropy(network(x), y)
        return _descend(loss, optimizer)

    return run


def rfvi_step(bnn: BNN, x: Tensor, y: Tensor) -> Callable[[], float]:
    """A step on a copy of a regression `bnn`'s R-FVI objective, with no Pyro and no distribution objects."""
    bnn = copy.deepcopy(bnn)
    backbone, loc, raw_scale = bnn.backbone, bnn.posterior.loc, bnn.posterior.raw_scale
    log_noise, prior = bnn.likelihood.log_noise, bnn.priors[0]
    means, slopes, offsets, origin = (
        getattr(prior.prototypes, name) for name in ("means", "slopes", "offsets", "origin")
    )
    means_1, weight_mean, weight_variance = prior.means, prior.weight_mean, prior.weight_variance
    optimizer = torch.optim.AdamW(bnn.parameters(), 1e-4, fused=True)

    def run() -> float:
        h, variance = backbone(x), functional.softplus(raw_scale).square()
        h_1 = functional.pad(h, (0, 1), value=1.0)
        f = h_1 @ loc.T + (h_1.square() @ variance.T).sqrt() * torch.randn(len(x), 1, device=x.device)
        nll = ((y - f[:, 0]) / log_noise.exp()).square().mean() / 2 + log_noise[0] + 0.9189385
        with torch.no_grad():
            nearest = ((h - origin) @ slopes.T + offsets).argmax(1)
            z = (h + prior.context.low * (h - means[nearest]).sign()).clamp(h.amin(0), h.amax(0))
            w = ((z - origin) @ slopes.T + offsets).softmax(1)
            z = functional.pad(z, (0, 1), value=1.0)
            floor = means_1[w.argmax(1)].square() @ weight_variance.T
            prior_variance = torch.maximum(2 * floor - (w @ means_1).square() @ weight_variance.T, floor)
            prior_mean = z @ weight_mean.T
        ratio = z.square() @ variance.T / prior_variance
        kl = (ratio + (z @ loc.T - prior_mean).square() / prior_variance - 1 - ratio.log()).sum(1).mean() / 2
        return _descend(bnn.num_data * (nll + prior.kl_weight * kl), optimizer)

    return run


def fit(network: nn.Module, x: Tensor, y: Tensor, epochs: int, lr: float, device: torch.device) -> nn.Module:
    """The usual float32 loop: a shuffling DataLoader, AdamW and a cosine schedule."""
    network = copy.deepcopy(network).to(device)
    loader = DataLoader(TensorDataset(x, y), batch_size=128, shuffle=True)
    optimizer = torch.optim.AdamW(network.parameters(), lr)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs * len(loader))
    for _ in range(epochs):
        for inputs, labels in loader:
            _descend(functional.cross_entropy(network(inputs.to(device)), labels.to(device)), optimizer)
            schedule.step()
    return network.eval()


@torch.no_grad()
def forward(network: nn.Module, x: Tensor, batch_size: int) -> Tensor:
    return torch.cat([network(chunk) for chunk in x.split(batch_size)])


def _descend(loss: Tensor, optimizer: torch.optim.Optimizer) -> float:
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.item()
