"""The tasks: a network, some rows of a data set, what is wrong with them, and the length of the run."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from pyro_rfvi import networks
from pyro_rfvi.contexts.corruptions import crop_and_flip

from .sources import Folders, Pair, Source, bundled, image_features, pixels, table, text_features, uci

MAX_TEST_ROWS = 3000


def mlp(x: Tensor, outputs: int, hidden: tuple[int, ...] = (128, 128)) -> nn.Module:
    return networks.mlp(x.shape[1], outputs, hidden)


def linear(x: Tensor, outputs: int) -> nn.Module:
    return nn.Linear(x.shape[1], outputs)


def cnn(x: Tensor, outputs: int) -> nn.Module:
    network = nn.Sequential()
    for before, after in ((x.shape[1], 16), (16, 32)):
        network.extend([nn.Conv2d(before, after, 3, padding=1, bias=False), nn.BatchNorm2d(after)])
        network.extend([nn.ReLU(), nn.MaxPool2d(2)])
    return network.extend([nn.Flatten(), *networks.mlp(32 * (x.shape[2] // 4) ** 2, outputs, (96,))])


narrow_mlp = partial(mlp, hidden=(50,))


@dataclass(frozen=True)
class Task:
    """`rows` includes those that are held out, and `epochs=None` leaves the length of the run to `fit`.

    :param wrong: the share of the labels, in the test rows too, that are replaced by another class.
    :param rarity: the last class keeps 1 / rarity of its rows, and the others a share that falls evenly in between.
    """

    source: Source
    build: Callable[[Tensor, int], nn.Module]
    rows: int
    wrong: float = 0.0
    rarity: float = 1.0
    epochs: int | None = None
    augment: Callable[[Any], Any] | None = None

    def draw(self, folders: Folders, seed: int, development: bool) -> tuple[Pair, Pair, Tensor]:
        """The seed's training rows, the test rows, and their true targets.

        :param development: set the test rows aside unseen, and score on others. Settings are chosen on those.
        """
        x, truth = self.source(folders)
        generator = torch.Generator().manual_seed(0)
        order, y = torch.randperm(len(x), generator=generator), truth
        if not truth.is_floating_point():
            classes = int(truth.max()) + 1
            order = order[torch.rand(len(x), generator=generator) < self.rarity ** (-truth[order] / (classes - 1))]
            others = (truth + torch.randint(1, classes, truth.shape, generator=generator)) % classes
            y = torch.where(torch.rand(len(x), generator=generator) < self.wrong, others, truth)
        for _ in range(1 + development):
            size = min(len(order) // 3, MAX_TEST_ROWS)
            test, order = order[:size], order[size:]
        train = order[torch.randperm(len(order), generator=generator.manual_seed(seed))[: self.rows]]
        return (x[train], y[train]), (x[test], y[test]), truth[test]


FASHION, CIFAR10 = pixels("fashion_mnist"), pixels("cifar10")
CLINC, BANKING = text_features("clinc150"), text_features("banking77_oos")
CIFAR10_FEATURES, CIFAR100_FEATURES = image_features("cifar10", "train", 64), image_features("cifar100", "test", 64)

TASKS = {
    "fashion-100": Task(FASHION, cnn, 100, epochs=40),
    "fashion": Task(FASHION, cnn, 2000),
    "fashion-wrong-50": Task(FASHION, cnn, 4000, wrong=0.5, epochs=6),
    "fashion-rare": Task(FASHION, cnn, 2000, rarity=50, epochs=10),
    "fashion-short": Task(FASHION, cnn, 10_000, epochs=2),
    "cifar10-crops-wrong-20": Task(CIFAR10, cnn, 4000, wrong=0.2, epochs=12, augment=crop_and_flip),
    "cifar100": Task(pixels("cifar100", "test"), cnn, 3000, epochs=8),
    "pneumonia": Task(pixels("pneumoniamnist"), cnn, 1000, epochs=10),
    "telco": Task(table("telco"), mlp, 4000),
    "telco-short": Task(table("telco"), narrow_mlp, 4000, epochs=3),
    "bank": Task(table("bank"), mlp, 3000),
    "credit": Task(table("german_credit"), narrow_mlp, 600),
    "titanic": Task(table("titanic", drop=("name", "ticket", "cabin")), mlp, 500),
    "letter": Task(table("letter"), mlp, 10_000),
    "letter-wrong-20": Task(table("letter"), mlp, 4000, wrong=0.2),
    "letter-rare": Task(table("letter"), narrow_mlp, 2000, rarity=30),
    "cancer-100": Task(bundled("breast_cancer"), narrow_mlp, 100),
    "digits": Task(bundled("digits"), mlp, 1000),
    "digits-wrong-50": Task(bundled("digits"), mlp, 1000, wrong=0.5),
    "diabetes": Task(bundled("diabetes"), narrow_mlp, 290),
    "boston-100": Task(uci("boston"), mlp, 100),
    "concrete": Task(uci("concrete"), mlp, 680),
    "concrete-short": Task(uci("concrete"), narrow_mlp, 680, epochs=30),
    "energy": Task(uci("energy"), narrow_mlp, 500),
    "wine": Task(uci("wine-quality-red"), mlp, 1000),
    "insurance": Task(table("insurance", amounts=True), narrow_mlp, 800),
    "california": Task(table("california", amounts=True), mlp, 10_000),
    "bike-short": Task(table("bike", drop=("dteday",), amounts=True), mlp, 5000, epochs=5),
    "ames-linear": Task(table("ames", amounts=True), linear, 500),
    "frozen-clinc150": Task(CLINC, linear, 10_000),
    "frozen-clinc150-1500": Task(CLINC, linear, 1500),
    "frozen-banking": Task(BANKING, linear, 3000),
    "frozen-banking-wrong-20": Task(BANKING, linear, 3000, wrong=0.2),
    "frozen-banking-rare": Task(BANKING, linear, 1000, rarity=10),
    "frozen-cifar10-100": Task(CIFAR10_FEATURES, linear, 100),
    "frozen-cifar10-wrong-50": Task(CIFAR10_FEATURES, linear, 3000, wrong=0.5),
    "frozen-cifar100": Task(CIFAR100_FEATURES, linear, 3000),
    "frozen-flowers": Task(image_features("flowers17", "train", 128), linear, 700),
}
