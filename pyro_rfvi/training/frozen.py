"""Training only the last layer, on features that are computed once."""

import torch
from torch import nn

from ..data import Batches
from ..models import BNN
from .examples import Examples, Tensors


def last_layer_of(bnn: BNN) -> BNN:
    """A model whose inputs are `bnn`'s features, and which shares everything else with it."""
    twin = BNN(nn.Identity(), bnn.num_features, bnn.likelihood, bnn.num_data, weight_noise=bnn.weight_noise)
    twin.posterior, twin.calibration, twin.bayesian = bnn.posterior, bnn.calibration, bnn.bayesian
    return twin


def features_of(bnn: BNN, examples: Examples) -> Tensors:
    """The examples with their features as inputs."""
    x, y = zip(*((bnn.features(x), y) for x, y in Batches(examples.data)), strict=True)
    return Tensors(torch.cat(y).cpu(), examples.batch_size, torch.cat(x))
