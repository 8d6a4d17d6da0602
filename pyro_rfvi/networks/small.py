"""The papers' small networks, for MNIST-sized images and for tables."""

from collections.abc import Callable, Sequence
from itertools import pairwise

from torch import nn


def small_cnn(num_classes: int, in_channels: int = 1, image_size: int = 28) -> nn.Sequential:
    """FS-EB's CNN: (B, in_channels, image_size, image_size) → 128 features → (B, num_classes)."""
    if image_size < 4:
        raise ValueError(f"small_cnn halves the image twice, so image_size must be 4 or more; got {image_size}.")
    network = nn.Sequential()
    for before, after in pairwise((in_channels, 32, 64)):
        convolution = nn.Conv2d(before, after, 3, padding=1, bias=False)
        network.extend([convolution, nn.BatchNorm2d(after), nn.ReLU(), nn.MaxPool2d(2)])
    return network.extend([nn.Flatten(), *mlp(64 * (image_size // 4) ** 2, num_classes, hidden=(128,))])


def mlp(
    num_inputs: int,
    num_outputs: int,
    hidden: Sequence[int] = (50,),
    activation: Callable[[], nn.Module] = nn.ReLU,
) -> nn.Sequential:
    """A perceptron, by default the UCI benchmarks': (B, num_inputs) → (B, num_outputs)."""
    widths = (num_inputs, *hidden)
    network = nn.Sequential()
    for before, after in pairwise(widths):
        network.extend([nn.Linear(before, after), activation()])
    return network.append(nn.Linear(widths[-1], num_outputs))
