"""Small problems and models that many tests share."""

import pyro
import torch
from pyro.infer import SVI, TraceMeanField_ELBO
from torch import nn

from pyro_rfvi import BNN, Trajectory, likelihoods, networks


def blobs(size=96, classes=3, width=4, seed=0):
    """Well separated classes. Every seed draws from the same distribution."""
    y = torch.arange(size) % classes
    centres = 3 * torch.randn(classes, width, generator=torch.Generator().manual_seed(100))
    return centres[y] + torch.randn(size, width, generator=torch.Generator().manual_seed(seed)), y


def curve(size=96, width=4, seed=0):
    """A smooth function of the inputs, with noise of standard deviation 0.1."""
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(size, width, generator=generator)
    return x, x[:, 0].sin() + 0.5 * x[:, -1] + 0.1 * torch.randn(size, generator=generator)


def grains(size, seed=0):
    """Noise whose strength is the class."""
    generator = torch.Generator().manual_seed(seed)
    y = torch.arange(size) % 3
    return torch.randn(size, 1, 8, 8, generator=generator) * (1 + 0.5 * y.view(-1, 1, 1, 1)), y


def untrained_cnn(discriminant=True, **options):
    """A calibrated model of `grains` whose last layer knows nothing, so any skill comes from the inner layers."""
    bnn = BNN.from_network(networks.small_cnn(3, image_size=8), grains(4)[0], likelihoods.Categorical(3), 100)
    return bnn.calibrate(grains(300, 1), familiar=grains(600, 2), discriminant=discriminant, **options)


def small_bnn(likelihood=None, width=4, features=8, num_data=96, batch_norm=False, **options):
    backbone = nn.Sequential(nn.Linear(width, features), *[nn.BatchNorm1d(features)] * batch_norm, nn.Tanh())
    return BNN(backbone, features, likelihood or likelihoods.Categorical(3), num_data, **options)


def train(bnn, x, y, steps=10, lr=0.03):
    """Full-batch steps of stock SVI; returns the losses. Unfused, torch 2.11 counts steps on the default device."""
    svi = SVI(bnn.model, bnn.guide, pyro.optim.Adam({"lr": lr, "fused": True}), TraceMeanField_ELBO())
    return [svi.step(x, y) for _ in range(steps)]


def phase_one(bnn, x, y, steps=5):
    """Train a little, and return a trajectory of three snapshots."""
    trajectory = Trajectory(bnn)
    for _ in range(3):
        train(bnn, x, y, steps)
        trajectory.record((x, y))
    return trajectory
