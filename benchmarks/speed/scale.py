"""Many classes, and many rows. Peak memory is measured in a new process each time."""

from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

import pyro_rfvi as rfvi

from . import subjects
from .timing import Memory, Row, Stage, medians


class Generated(Dataset):
    """Rows that are made as they are read, so that none need be in memory."""

    def __init__(self, size: int) -> None:
        self.size, self.pool = size, torch.randn(997, 1024, generator=torch.Generator().manual_seed(0))

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, row: int) -> tuple[Tensor, int]:
        return self.pool[row % 997].clone(), row % 997 % 10


def many_classes(stage: Stage) -> Iterator[Memory]:
    classes = 100 if stage.quick else 10_000
    what = f"Q = {classes:,}, H = 2,048, batch 128: steps, snapshots and a prediction"
    yield Memory(what, _peak(partial(_use_a_wide_head, classes, stage.device)), "< 3 GB")


def many_rows(stage: Stage) -> Iterator[Row | Memory]:
    size = 300 if stage.quick else 50_000
    runs = [partial(_fit_and_evaluate, rows, stage.device) for rows in (10 * size, size)]
    what = "`fit` for 1 epoch and `evaluate`, streamed"
    yield Row(f"{what}, {10 * size:,} rows", f"{size:,} rows", *medians(*runs, seconds=0, warm_up=0), "≤ 11")
    for rows, run in zip((10 * size, size), runs, strict=True):
        yield Memory(f"{what}, {rows:,} rows of 4 kB", _peak(run), "flat")


def _use_a_wide_head(classes: int, device: torch.device) -> None:
    x, y = torch.randn(classes, 2048, device=device), torch.arange(classes, device=device)
    bnn = rfvi.BNN(nn.Identity(), 2048, rfvi.likelihoods.Categorical(classes), classes).to(device)
    svi, trajectory = subjects.fused_svi(bnn), rfvi.Trajectory(bnn)
    for _ in range(2):
        svi.step(x[:128], y[:128])
        trajectory.record((x, y))
    bnn.set_priors(rfvi.priors.TrajectoryPrior(trajectory))
    svi.step(x[:128], y[:128])
    assert bnn.predict(x[:128]).epistemic.isfinite().all()


def _fit_and_evaluate(rows: int, device: torch.device) -> None:
    network = rfvi.networks.mlp(1024, 10, (128,))
    rfvi.evaluate(rfvi.fit(network, Generated(rows), epochs=1, device=device, progress=False), Generated(rows))


def _peak(work: Callable[[], Any]) -> float:
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(_growth, work).result()


def _growth(work: Callable[[], Any]) -> float:
    """The bytes by which `work` raises this process's peak, on the host and the GPU together."""
    before = _host_peak()
    work()
    return _host_peak() - before + (torch.cuda.max_memory_allocated() if torch.cuda.is_initialized() else 0)


def _host_peak() -> int:
    """Linux's own counter; `getrusage` would start from the parent's peak."""
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return 1024 * int(status["VmHWM"].split()[0])
