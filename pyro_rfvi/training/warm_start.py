"""Where training starts: whether the network is trained already, and new weights for an ensemble's members."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from ..data import Examples, Inputs, Stream
from ..distributions import Head
from ..likelihoods import Likelihood
from ..models import BNN
from . import untouched
from .info import FitInfo
from .splits import balanced_sample

SEEN = (
    "This network predicts these data well already, so it may have been trained on them, and calibrating on a part of "
    "them would make it overconfident: pass rows that it has never seen as validation=. If it has seen none of these, "
    "say so with a share, such as validation=0.1. Neither goes with folds=True."
)


@torch.no_grad()
def examine(bnn: BNN, linear: nn.Linear, train: Examples, pretrained: bool | None, info: FitInfo) -> FitInfo:
    """Adapt the model to the targets, and add what the network knows to `info`. `linear` was its last layer."""
    x, y = _balanced_batch(train, bnn.likelihood)
    h, likelihood, loc = bnn.features(x), bnn.likelihood, bnn.posterior.loc

    def misfit(layer: Tensor) -> float:
        return likelihood.misfit(Head(layer).mean(h), y).item()

    given = loc.clone()
    converted = likelihood.adapt(train.weighted_targets, given)
    if converted.isfinite().all():
        loc.copy_(min(given, converted, key=misfit))  # it may have been trained in either units
    fits = pretrained is not False and _fits(bnn, h, y) and not _is_luck(bnn, linear, h, y)
    if not fits:
        loc.copy_(given)
        if (bias := likelihood.initial_bias(train.weighted_targets)) is not None:
            constant = torch.zeros_like(loc)
            constant[:, -1] = bias.to(loc.dtype)
            if not misfit(given) < misfit(constant):
                loc[:, -1] = constant[:, -1]
    if pretrained is None and (fits or _is_from_hugging_face(bnn.backbone)):
        pretrained = True
    if pretrained is not None:
        return replace(info, head_fits=fits, pretrained=bool(pretrained), is_new=not pretrained)
    is_new = untouched.is_untouched(bnn.backbone if list(bnn.backbone.parameters()) else linear)
    return replace(info, pretrained=not is_new and untouched.looks_trained(bnn.backbone), is_new=is_new)


@torch.no_grad()
def reinitialize(bnn: BNN) -> None:
    """Draw an untrained network anew, by shuffling each layer's weights. That keeps whichever scheme made them.

    Embeddings stay, since they are often pretrained when nothing else is, and so do the biases of gates.
    """
    for layer in bnn.backbone.modules():
        for parameter in layer.parameters(recurse=False):
            is_drawn = isinstance(layer, untouched.DRAWN_LAYERS) and (parameter.ndim > 1 or hasattr(layer, "weight"))
            if is_drawn and parameter.requires_grad:
                parameter.copy_(_shuffled(parameter))
    weight = bnn.posterior.loc[:, :-1]
    weight.copy_(_shuffled(weight))


def _shuffled(values: Tensor) -> Tensor:
    return values.reshape(-1)[torch.randperm(values.numel(), device="cpu")].reshape(values.shape)


def _balanced_batch(train: Examples, likelihood: Likelihood) -> tuple[Inputs, Tensor]:
    """A batch in which rare classes count as much as common ones."""
    if likelihood.is_discrete and not isinstance(train, Stream):
        train = train.subset(balanced_sample(likelihood.strata(train.targets), 64, torch.Generator().manual_seed(0)))
    return train.first_batch()


def _fits(bnn: BNN, h: Tensor, y: Tensor) -> bool:
    """A permutation test at features h: whether NLL(shuffled y) - NLL(y) > max(0.3 · NLL(y), 0.35).

    An overconfident network passes it, and one that only favours the common class does not.
    """
    f, generator = bnn.head().mean(h), torch.Generator().manual_seed(0)
    others = torch.cat([torch.randperm(len(y), generator=generator, device="cpu") for _ in range(8)])
    own, mixed = bnn.likelihood.misfit(f, y), bnn.likelihood.misfit(f.repeat(8, 1), y[others])
    return bool(mixed - own > (0.3 * own).clamp_min(0.35))


def _is_luck(bnn: BNN, linear: nn.Linear, h: Tensor, y: Tensor) -> bool:
    """Whether a last layer that fits is untrained all the same, which happens with few features.

    Trained weights may resemble a classic initialiser's, so those count only if one of 1,000 such draws fits as well.
    """
    if untouched.has_default_matrices(linear):
        return True
    if not untouched.has_stock_matrices(linear):
        return False
    loc, misfit, generator = bnn.posterior.loc, bnn.likelihood.misfit, torch.Generator().manual_seed(0)
    weight, bias, own = loc[:, :-1], loc[:, -1], misfit(bnn.head().mean(h), y)
    scale = weight.square().mean(1, keepdim=True).sqrt()
    draws = (torch.randn(weight.shape, generator=generator, device="cpu").to(weight) for _ in range(1000))
    return any(misfit(nn.functional.linear(h, scale * draw, bias), y) <= own for draw in draws)


def _is_from_hugging_face(network: nn.Module) -> bool:
    """Whether some part names a checkpoint, as `from_pretrained` leaves it. One built from a bare config does not."""
    return any(getattr(part, "name_or_path", None) for part in network.modules())
