"""Interleaved timing, so that a machine's drift falls on all contenders alike."""

import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch


class Stage(NamedTuple):
    """Where the benchmark runs, and whether it is only a rehearsal."""

    device: torch.device
    data: Path | None
    quick: bool

    def seconds(self, budget: float) -> float:
        return 0 if self.quick else budget


class Memory(NamedTuple):
    """One line of the table: peak bytes beyond the imports."""

    what: str
    size: float
    target: str

    def __str__(self) -> str:
        return f"| {self.what} | | {self.size / 1e9:.2f} GB | | | {self.target} |"


class Row(NamedTuple):
    """One line of the table: our seconds over theirs."""

    what: str
    against: str
    ours: float
    theirs: float
    target: str = ""

    def __str__(self) -> str:
        times = " | ".join(f"{s:.2f} s" if s >= 1 else f"{1e3 * s:.3g} ms" for s in (self.ours, self.theirs))
        return f"| {self.what} | {self.against} | {times} | {self.ours / self.theirs:.2f} | {self.target} |"


def medians(
    *contenders: Callable[[], Any], seconds: float, rounds: int = 3, warm_up: int = 1, calls: int = 1
) -> list[float]:
    """Each contender's median time, taking turns for at least `rounds` rounds and about `seconds` in all.

    A turn is `calls` calls in a row, as in a real loop: a short call alone would find the caches cold.
    """
    for contender in contenders * warm_up:
        contender()
    times: list[list[float]] = [[] for _ in contenders]
    start = _now()
    while len(times[0]) < rounds or _now() - start < seconds:
        turns = list(zip(contenders, times, strict=True))
        for contender, record in turns[::-1] if len(times[0]) % 2 else turns:
            before = _now()
            for _ in range(calls):
                contender()
            record.append((_now() - before) / calls)
    return [statistics.median(record) for record in times]


def _now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()
