"""Where training starts: the targets' units, and what the network knows already."""

import torch
from torch import Tensor, nn

from ..likelihoods import Gaussian, Poisson
from ..models import BNN

_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
_SEQUENCE_LAYERS = (nn.RNNBase, nn.RNNCellBase, nn.MultiheadAttention)


@torch.no_grad()
def adopt_targets(bnn: BNN, targets: Tensor, h: Tensor, y: Tensor) -> bool:
    """Standardise a regression's targets, and say whether the network predicts y from features h well already.

    If it does, its last layer is converted to the new units, so that it goes on doing so.
    """
    likelihood, loc = bnn.likelihood, bnn.posterior.loc
    f = bnn.head().mean(h)
    if not isinstance(likelihood, Gaussian):
        fits = bool(likelihood.misfit(f, y) < 0.7 * likelihood.misfit(torch.zeros_like(f), y))
        if isinstance(likelihood, Poisson):
            log_mean = targets.reshape(len(targets), -1).double().mean(0).clamp_min(1e-3).log().to(f)
            if not likelihood.misfit(f, y) < likelihood.misfit(log_mean.expand_as(f), y):
                loc[:, -1] = log_mean  # from a rate of 1, large counts would throw the first steps far off
                return False
        return fits
    likelihood.standardize(targets)
    width, shift, unit = likelihood.width, likelihood.shift, likelihood.unit
    errors = (f[:, :width] - y.reshape(-1, width).to(unit)) / unit
    if errors.square().mean() > 0.5:
        return False
    loc[:width, -1] -= shift.to(loc)
    loc[:width] /= unit.to(loc).unsqueeze(1)
    loc[width:, -1] -= unit.to(loc).log()[: len(loc) - width]
    return True


@torch.no_grad()
def is_trained(linear: nn.Linear, bnn: BNN, h: Tensor, y: Tensor) -> bool:
    """Whether the last layer's outputs at features h suit their own targets far better than other rows' targets.

    An overconfident network's do. With few features a new layer's may by chance, so its weights must also have
    left the range that `nn.Linear` draws them from.
    """
    if linear.weight.abs().max() <= linear.in_features**-0.5:
        return False
    f, generator = bnn.head().mean(h), torch.Generator().manual_seed(0)
    others = torch.cat([torch.randperm(len(y), generator=generator, device="cpu") for _ in range(8)])
    own, mixed = bnn.likelihood.misfit(f, y), bnn.likelihood.misfit(f.repeat(8, 1), y[others])
    return bool(mixed - own > (0.3 * own).clamp_min(0.35))


@torch.no_grad()
def looks_pretrained(network: nn.Module) -> bool:
    """Whether most weight matrices have structure. A random one keeps its spectrum when shuffled."""
    generator = torch.Generator().manual_seed(0)
    matrices = [layer.weight.flatten(1)[:128, :512] for layer in network.modules() if isinstance(layer, _LAYERS)]
    votes = []
    for matrix in matrices:
        if min(matrix.shape) >= 16 and matrix.numel() >= 1024:
            matrix = matrix.cpu().float()
            shuffled = _shuffled(matrix, generator)
            votes.append(bool((matrix @ matrix.T).square().sum() > 1.25 * (shuffled @ shuffled.T).square().sum()))
    return 2 * sum(votes) > len(votes)


@torch.no_grad()
def reinitialize(bnn: BNN) -> None:
    """Draw an untrained network anew, by shuffling each layer's weights. That keeps whichever scheme made them.

    Embeddings stay, since they are often pretrained when nothing else is, and so do the biases of gates.
    """
    for layer in bnn.backbone.modules():
        for parameter in layer.parameters(recurse=False):
            is_drawn = isinstance(layer, _LAYERS) or (isinstance(layer, _SEQUENCE_LAYERS) and parameter.ndim > 1)
            if is_drawn and parameter.requires_grad:
                parameter.copy_(_shuffled(parameter))
    weight = bnn.posterior.loc[:, :-1]
    weight.copy_(_shuffled(weight))


def _shuffled(values: Tensor, generator: torch.Generator | None = None) -> Tensor:
    order = torch.randperm(values.numel(), generator=generator, device="cpu")
    return values.reshape(-1)[order].reshape(values.shape)
