"""The tasks. Three are the main comparison, and the others are cases where a default could do harm."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import Dataset, TensorDataset

from pyro_rfvi import contexts, networks

from .. import data

PRETRAINED = "resnet18.a1_in1k"


@dataclass(frozen=True)
class Task:
    """A network, its data, and the arguments that every method is fitted with.

    :param with_peers: whether laplace-torch, vbll and SNGP join MAP as rivals.
    """

    build: Callable[[], nn.Module]
    train: Dataset
    test: Dataset
    ood: Mapping[str, Dataset]
    options: Mapping[str, Any] = field(default_factory=dict)
    with_peers: bool = False


def fashion(folder: Path | None) -> Task:
    """Bags and ankle boots, the last two classes, are left out."""
    train, test = (replace(data.images(folder, "fashion_mnist", split), size=28) for split in ("train", "test"))
    ood = {f"far: {name}": replace(data.images(folder, name, "test"), size=28) for name in ("mnist", "kmnist")}
    ood = {name: images.rows(0, 5000) for name, images in ood.items()}
    ood["near: 2 classes"] = _where(test, test.y >= 8)
    known = (_where(images, images.y < 8).dataset() for images in (train, test))
    return Task(partial(networks.small_cnn, 8), *known, _datasets(ood), {"epochs": 10}, with_peers=True)


def cifar10(folder: Path | None) -> Task:
    train, test = (data.images(folder, "cifar10", split).dataset() for split in ("train", "test"))
    names = {"far: svhn": "svhn", "near: cifar100": "cifar100"}
    ood = {label: data.images(folder, name, "test").rows(0, 5000) for label, name in names.items()}
    options = {"epochs": 10, "augment": contexts.corruptions.crop_and_flip}
    return Task(partial(four_convolutions, 10), train, test, _datasets(ood), options, with_peers=True)


def flowers(folder: Path | None) -> Task:
    """The last five kinds in the alphabet are left out."""
    train, test, cifar = (
        _for_pretrained(data.images(folder, *name), 224)
        for name in (("flowers17", "train"), ("flowers17", "test"), ("cifar10", "test"))
    )
    both = replace(train, x=torch.cat([train.x, test.x]), y=torch.cat([train.y, test.y]))
    ood = {"far: cifar10": cifar.rows(0, 400), "near: 5 classes": _where(both, both.y >= 12)}
    known = (_where(images, images.y < 12) for images in (train, test))
    return Task(partial(_pretrained, 12), *known, ood, {"freeze_backbone": True}, with_peers=True)


def textures(folder: Path | None) -> Task:
    """Noise in one of four bands of frequency, combed at a random angle or not: no up, no left and no sign."""
    generator = torch.Generator().manual_seed(0)
    y = torch.randint(8, (9000,), generator=generator)
    down, across = torch.fft.fftfreq(28)[:, None], torch.fft.fftfreq(28)
    band = (0.1 * 1.25 ** (y // 2) * (0.06 * torch.randn(len(y), generator=generator)).exp()).view(-1, 1, 1)
    angle = math.pi * torch.rand(len(y), 1, 1, generator=generator)
    comb = 1 + 0.5 * (y % 2).view(-1, 1, 1) * (2 * (torch.atan2(down, across) - angle)).cos()
    gain = comb * (-(((torch.hypot(down, across) - band) / 0.05) ** 2)).exp()
    x = torch.fft.ifft2(gain * torch.fft.fft2(torch.randn(len(y), 28, 28, generator=generator))).real[:, None]
    x = 0.5 + 0.2 * x / x.std((2, 3), keepdim=True)
    ood = {"far: mnist": replace(data.images(folder, "mnist", "test").rows(0, 1000), size=28).dataset()}
    train, test = TensorDataset(x[:5000], y[:5000]), TensorDataset(x[5000:], y[5000:])
    return Task(partial(four_convolutions, 8, 1), train, test, ood, {"epochs": 15})


def hundred_classes(folder: Path | None) -> Task:
    """5,000 images of CIFAR-100's test set, split 4 to 1, on a frozen backbone at 64 pixels."""
    whole, svhn, cifar = (
        _for_pretrained(data.images(folder, name, "test"), 64) for name in ("cifar100", "svhn", "cifar10")
    )
    ood = {"far: svhn": svhn.rows(0, 1000), "near: cifar10": cifar.rows(0, 1000)}
    train, test = whole.rows(0, 4000), whole.rows(4000, 5000)
    return Task(partial(_pretrained, 100), train, test, ood, {"freeze_backbone": True})


def hundred_examples(folder: Path | None) -> Task:
    task = fashion(folder)
    return Task(task.build, TensorDataset(*task.train[:100]), task.test, task.ood)


def rare_classes(folder: Path | None) -> Task:
    """Each class is half as common as the one before, so the last has about 20 training images."""
    task = fashion(folder)

    def thinned(examples: Any, size: int) -> Dataset:
        x, y = examples[:size]
        kept = torch.rand(len(y), generator=torch.Generator().manual_seed(0)) < 0.5**y
        return TensorDataset(x[kept], y[kept])

    return Task(task.build, thinned(task.train, 20_000), thinned(task.test, 10_000), task.ood)


def table(folder: Path | None) -> Task:
    """scikit-learn's digits as 64 columns, with the last three left out."""
    pixels, labels = load_digits(return_X_y=True)
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    x, y = torch.tensor(pixels).float()[order] / 16, torch.tensor(labels)[order]
    ood = {"near: 3 classes": TensorDataset(x[y >= 7], y[y >= 7])}
    x, y = x[y < 7], y[y < 7]
    train, test = TensorDataset(x[:700], y[:700]), TensorDataset(x[700:], y[700:])
    return Task(partial(networks.mlp, 64, 7, (128, 128)), train, test, ood)


TASKS = {
    task.__name__.replace("_", "-"): task
    for task in (fashion, cifar10, flowers, textures, hundred_classes, hundred_examples, rare_classes, table)
}


def four_convolutions(num_classes: int, channels: int = 3) -> nn.Sequential:
    network = nn.Sequential()
    for depth, (before, after) in enumerate(pairwise((channels, 32, 64, 128, 128))):
        network.extend([nn.Conv2d(before, after, 3, padding=1, bias=False), nn.BatchNorm2d(after), nn.ReLU()])
        network.append(nn.MaxPool2d(2) if depth < 3 else nn.AdaptiveAvgPool2d(1))
    return network.extend([nn.Flatten(), nn.Linear(128, num_classes)])


def _pretrained(num_classes: int) -> nn.Module:
    return networks.from_timm(PRETRAINED, num_classes)[0]


def _for_pretrained(images: data.Images, size: int) -> data.Images:
    preprocessing = networks.from_timm(PRETRAINED, 1, pretrained=False)[1]
    return replace(images, size=size, mean=preprocessing.mean, std=preprocessing.std)


def _where(images: data.Images, mask: Tensor) -> data.Images:
    return replace(images, x=images.x[mask], y=images.y[mask])


def _datasets(sets: Mapping[str, data.Images]) -> dict[str, Dataset]:
    return {name: images.dataset() for name, images in sets.items()}
