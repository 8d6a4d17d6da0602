"""The networks that are timed, and a quick way into phase II."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import pyro
import torch
import torchvision
from pyro.infer import SVI, TraceMeanField_ELBO
from torch import Tensor, nn

from pyro_rfvi import BNN, FusedOptim, Trajectory, likelihoods, networks, priors

from .timing import Stage


class Subject(NamedTuple):
    name: str
    network: nn.Module
    x: Tensor
    y: Tensor


def image_classifiers(stage: Stage) -> Iterator[Subject]:
    """The paper's CIFAR ResNet-18, and on a GPU also ImageNet's networks, with a batch of noise for each."""
    device, batch_size, width = stage.device, *((8, 4) if stage.quick else (128, 64))
    builders = {"ResNet-18, 32 px": (partial(networks.resnet18, 10, width=width), 32, 10)}
    if device.type == "cuda":
        for name, builder in {"ResNet-18": "resnet18", "ResNet-50": "resnet50", "ViT-B/16": "vit_b_16"}.items():
            builders[f"{name}, 224 px"] = (getattr(torchvision.models, builder), 224, 1000)
    for name, (build, size, classes) in builders.items():
        x, y = torch.randn(batch_size, 3, size, size, device=device), torch.arange(batch_size, device=device) % classes
        yield Subject(name, build().to(device, memory_format=torch.channels_last), x, y)


def fused_svi(bnn: BNN, elbo: TraceMeanField_ELBO | None = None) -> SVI:
    optim = FusedOptim(torch.optim.AdamW(bnn.parameters(), 1e-4, fused=True))
    return SVI(bnn.model, bnn.guide, optim, elbo or TraceMeanField_ELBO())


def stock_svi(bnn: BNN) -> SVI:
    return SVI(bnn.model, bnn.guide, pyro.optim.AdamW({"lr": 1e-4}), TraceMeanField_ELBO())


def in_phase_two(network: nn.Module, x: Tensor, y: Tensor) -> BNN:
    """The network under a trajectory prior, after two steps and two snapshots."""
    num_outputs = [layer for layer in network.modules() if isinstance(layer, nn.Linear)][-1].out_features
    likelihood = likelihoods.Gaussian() if y.is_floating_point() else likelihoods.Categorical(num_outputs)
    bnn = BNN.from_network(network, x, likelihood, num_data=50_000)
    svi, trajectory = fused_svi(bnn), Trajectory(bnn)
    for _ in range(2):
        svi.step(x, y)
        trajectory.record((x, y))
    bnn.set_priors(priors.TrajectoryPrior(trajectory))
    return bnn
