"""The speed benchmark runs, and compares like with like. How fast anything is, is not a test's business."""

import numpy as np
import pytest
import torch

from benchmarks.speed import plain, subjects, timing
from benchmarks.speed.__main__ import main
from pyro_rfvi import networks
from tests.toys import curve


def test_the_plain_step_has_the_same_objective():
    x, y = curve(32)
    bnn = subjects.in_phase_two(networks.mlp(4, 1), x, y)
    losses = []
    for step in (plain.rfvi_step(bnn, x, y), lambda: subjects.fused_svi(bnn).step(x, y)):
        torch.manual_seed(0)
        losses.append(step())
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)


def test_each_contender_gets_the_median_of_its_own_calls(monkeypatch):
    clock, costs = [0.0], {"a": iter([99, 1, 3, 50, 50, 3, 3]), "b": iter([99, 4, 4, 6, 6, 1, 1])}
    monkeypatch.setattr(timing, "_now", lambda: sum(clock))
    a, b = (lambda name=name: clock.append(next(costs[name])) for name in "ab")
    assert timing.medians(a, b, seconds=0, rounds=3, warm_up=1, calls=2) == [3, 4]


def test_a_rehearsal_prints_each_part_with_our_time_over_theirs(tmp_path, capsys):
    (tmp_path / "images").mkdir()
    for split in ("train", "test"):
        x = np.random.default_rng(0).integers(256, size=(240, 28, 28), dtype=np.uint8)
        for name in ("fashion_mnist", "mnist", "kmnist"):
            np.savez(tmp_path / "images" / f"{name}_{split}", x=x, y=np.arange(240) % 10)
    main(["step", "small-step", "predict", "fit", "auto", "ensemble"], "cpu", tmp_path, quick=True)
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in capsys.readouterr().out.splitlines()[4:]]
    assert {"plain step", "forward pass", '"map"', "1 member"} <= {row[1] for row in rows}
    for _, _, *times, ratio, _ in rows:
        ours, theirs = (float(number) * {"s": 1, "ms": 1e-3}[unit] for number, unit in map(str.split, times))
        assert float(ratio) == pytest.approx(ours / theirs, rel=0.02, abs=0.01)
