"""Training only the last layer, on features that are computed once."""

import torch
from torch import Tensor, nn

from ..models import BNN
from .examples import Examples, Tensors


def last_layer_of(bnn: BNN) -> BNN:
    """A model whose inputs are `bnn`'s features, and which shares everything else with it."""
    twin = BNN(nn.Identity(), bnn.num_features, bnn.likelihood, bnn.num_data, weight_noise=bnn.weight_noise)
    twin.posterior, twin.calibration, twin.bayesian = bnn.posterior, bnn.calibration, bnn.bayesian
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
