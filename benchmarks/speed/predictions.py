"""`predict`, and the other entry points that read a data set."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import pyro_rfvi as rfvi

from . import plain, subjects
from .timing import Row, Stage, medians

OUTPUTS = ("probs", "label", "entropy", "epistemic", "aleatoric", "novelty")


def whole_network(stage: Stage) -> Iterator[Row]:
    for name, network, x, y in subjects.image_classifiers(stage):
        bnn = subjects.in_phase_two(network, x, y).calibrate((x, y)).eval()
        for batch in (x, x[:1]):
            contenders = partial(_all_outputs, bnn, batch), partial(plain.forward, network.eval(), batch, len(x))
            times = medians(*contenders, seconds=stage.seconds(8))
            yield Row(f"`predict`, all outputs, {name}, batch {len(batch)}", "forward pass", *times, "≤ 1.05")


def cached_features(stage: Stage) -> Iterator[Row]:
    for classes in (10, 100, 1000)[: 1 if stage.quick else 3]:
        x, y = torch.randn(256, 512, device=stage.device), torch.arange(256, device=stage.device) % classes
        head = nn.Linear(512, classes, device=stage.device)
        bnn = subjects.in_phase_two(head, x, y).calibrate((x, y)).eval()
        for batch in (x, x[:1]):
            peers = _peers(head, batch, y[: len(batch)])
            contenders = [partial(run, batch) for run in (partial(_probabilities, bnn), *peers.values())]
            ours, *theirs = medians(*contenders, seconds=stage.seconds(2), calls=5)
            best, name = min(zip(theirs, peers, strict=True))
            yield Row(f"`predict`, cached features, Q = {classes:,}, batch {len(batch)}", name, ours, best, "≤ 0.5")


def entry_points(stage: Stage) -> Iterator[Row]:
    """Each reads the data once, so a plain forward pass over them is the least that it could take."""
    for size in (100, 5000)[: 1 if stage.quick else 2]:
        x, y = torch.randn(size, 1, 28, 28, device=stage.device), torch.arange(size, device=stage.device) % 10
        network = rfvi.networks.small_cnn(10).to(stage.device, memory_format=torch.channels_last)
        bnn = subjects.in_phase_two(network, x[:128], y[:128]).eval()
        calls = {
            "record": partial(rfvi.Trajectory(bnn).record, (x, y)),
            "calibrate": partial(bnn.calibrate, (x, y)),
            "predict": partial(_all_outputs, bnn, x),
            "evaluate": partial(rfvi.evaluate, bnn, (x, y)),
            "to_arviz": partial(rfvi.to_arviz, bnn, x, y),
        }
        forward = partial(plain.forward, network.eval(), x, 128)
        theirs, *times = medians(forward, *calls.values(), seconds=stage.seconds(3))
        for name, ours in zip(calls, times, strict=True):
            yield Row(f"`{name}`, small CNN, {size:,} images", "forward pass", ours, theirs)


def _all_outputs(bnn: rfvi.BNN, x: Tensor) -> list[Tensor]:
    p = bnn.predict(x)
    return [*(getattr(p, name) for name in OUTPUTS), p.sets(0.5), p.is_novel(0.5)]


def _probabilities(bnn: rfvi.BNN, x: Tensor) -> Tensor:
    return bnn.predict(x).probs


def _peers(head: nn.Linear, x: Tensor, y: Tensor) -> dict[str, Callable[[Tensor], Any]]:
    """Each peer's quickest way to class probabilities, with its default approximation."""
    import vbll
    from laplace import Laplace

    layer = vbll.DiscClassification(head.in_features, head.out_features, 1e-4, parameterization="diagonal")
    peers = {"vbll, diagonal": torch.no_grad()(layer.to(x.device).predictive)}
    jacobian_size = len(x) * head.out_features * head.weight.nbytes  # which laplace-torch builds for every batch
    for structure in ("diag", "kron") if jacobian_size < 2**28 else ():
        laplace = Laplace(nn.Sequential(nn.Identity(), head), "classification", "last_layer", structure)
        laplace.fit(DataLoader(TensorDataset(x[:8], y[:8]), batch_size=8))
        peers[f"laplace-torch, {structure}"] = torch.no_grad()(laplace)
    return peers
