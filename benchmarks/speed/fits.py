"""Whole runs of `fit`."""

import statistics
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch
import torchvision

import pyro_rfvi as rfvi

from .. import data
from ..auto.tasks import TASKS
from . import plain
from .timing import Row, Stage, medians


def cnn(stage: Stage) -> Iterator[Row]:
    """Both sides train three networks on the same rows. Ours also holds out rows, to validate and calibrate on."""
    (x, y), (x_test, y_test) = (
        replace(data.images(stage.data, "fashion_mnist", split), size=28).dataset().tensors
        for split in ("train", "test")
    )
    size, epochs = len(y) * 11 // 12, 2 if stage.quick else 6
    networks = [rfvi.networks.small_cnn(10) for _ in range(3)]
    ours, theirs = [], []

    def fit() -> None:
        options = {"validation": (x[size:], y[size:]), "device": stage.device, "progress": False}
        ours.append(rfvi.fit(networks[len(ours)], (x[:size], y[:size]), method="rfvi", epochs=epochs, **options))

    def loop() -> None:
        lr = ours[0].recipe["lr"]
        theirs.append(plain.fit(networks[len(theirs)], x[:size], y[:size], epochs, lr, stage.device))

    times = medians(fit, loop, seconds=0, warm_up=0)
    answers = [
        [bnn.predict(x_test).probs for bnn in ours],
        [plain.forward(n, x_test.to(stage.device), 128) for n in theirs],
    ]
    accuracy = [statistics.mean((f.argmax(1).cpu() == y_test).float().mean().item() for f in side) for side in answers]
    what = (
        f"`fit`, small CNN, Fashion-MNIST, {epochs} epochs, {ours[0].recipe['precision']} (accuracy {accuracy[0]:.4f})"
    )
    yield Row(what, f"float32 loop (accuracy {accuracy[1]:.4f})", *times, "≤ 0.5")


def auto(stage: Stage) -> Iterator[Row]:
    """The default against `method="map"`, both calibrated, on the first rows of the benchmark's own tasks."""
    for name, size in (("fashion", 20_000), ("cifar10", 10_000), ("table", 700))[: 1 if stage.quick else 3]:
        task = TASKS[name](stage.data)
        options = {**task.options, "device": stage.device, "progress": False} | ({"epochs": 2} if stage.quick else {})
        fit = partial(rfvi.fit, task.build(), task.train[:size], **options)
        times = medians(fit, partial(fit, method="map"), seconds=0, warm_up=0)
        yield Row(f'`fit`, "auto", {name}, {size:,} rows', '"map"', *times, "≤ 1.2")


def frozen(stage: Stage) -> Iterator[Row]:
    size, pixels = (40, 32) if stage.quick else (1000, 224) if stage.device.type == "cpu" else (20_000, 224)
    x, y = torch.randn(size, 3, pixels, pixels, device=stage.device), torch.arange(size) % 10
    network = torchvision.models.resnet18(num_classes=10).to(stage.device, memory_format=torch.channels_last).eval()
    fit = partial(rfvi.fit, network, (x, y), epochs=20, freeze_backbone=True, device=stage.device, progress=False)
    times = medians(
        fit, partial(plain.forward, network, x, 32 if stage.device.type == "cpu" else 256), seconds=0, warm_up=0
    )
    yield Row(
        f"`fit`, frozen ResNet-18, {size:,} images of {pixels} px, 20 epochs", "one forward pass", *times, "≤ 1.2"
    )


def ensemble(stage: Stage) -> Iterator[Row]:
    for size, hidden, epochs in [(1000, (50,), 90), (20_000, (64, 64), 20)][: 1 if stage.quick else 2]:
        x = torch.randn(size, 8)
        table = (x, x[:, 0].sin() * x[:, 1] + 0.1 * torch.randn(size))
        options = {"device": stage.device, "progress": False, "epochs": 2 if stage.quick else epochs}
        fit = partial(rfvi.fit_ensemble, rfvi.networks.mlp(8, 1, hidden), table, **options)
        times = medians(partial(fit, members=5), partial(fit, members=1), seconds=0)
        what = f"`fit_ensemble`, 5 members, {len(hidden)} x {hidden[0]} MLP, {size:,} rows"
        yield Row(what, "1 member", *times, "≤ 1.5")
