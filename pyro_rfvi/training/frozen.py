"""Training only the last layer, on features that are computed once."""

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.modules.dropout import _DropoutNd

from ..likelihoods import Gaussian
from ..models import BNN
from .examples import Examples, Tensors


def is_frozen(bnn: BNN) -> bool:
    """Whether training leaves the backbone alone. One without weights may still have dropout or statistics."""
    weights = list(bnn.backbone.parameters())
    if weights or bnn.recipe.get("freeze_backbone"):
        return not any(weight.requires_grad for weight in weights)
    return not any(isinstance(layer, _NormBase | _DropoutNd) for layer in bnn.backbone.modules())


def hold_frozen_statistics(network: nn.Module) -> None:
    """Put each BatchNorm layer whose weights are frozen in eval mode, so that all of it stays as it is."""
    for layer in network.modules():
        if isinstance(layer, _NormBase) and layer.affine and not any(p.requires_grad for p in layer.parameters()):
            layer.eval()


def last_layer_of(bnn: BNN) -> BNN:
    """A model whose inputs are `bnn`'s features, and which shares everything else with it."""
    # The real likelihood joins afterwards, since the constructor would move it to the default device.
    twin = BNN(nn.Identity(), bnn.num_features, Gaussian(), bnn.num_data, weight_noise=bnn.weight_noise)
    for name in ("likelihood", "posterior", "calibration", "bayesian"):
        setattr(twin, name, getattr(bnn, name))
    return twin


def features_of(bnn: BNN, examples: Examples) -> Tensors:
    """The examples with their features as inputs."""
    batches = bnn.batches(examples.shard)
    x, y = zip(*((bnn.features(x).cpu(), y.cpu()) for x, y in batches), strict=True)
    features, targets = (_interleave(batches.gather(torch.cat(chunks))) for chunks in (x, y))
    return Tensors(targets, examples.batch_size, features).to(bnn.posterior.loc)


def _interleave(shards: list[Tensor]) -> Tensor:
    """The rows that were dealt out to the processes, back in their order."""
    if len(shards) == 1:
        return shards[0]
    return nn.utils.rnn.pad_sequence(shards).flatten(0, 1)[: sum(map(len, shards))]
