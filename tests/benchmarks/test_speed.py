"""The speed benchmark runs, and compares like with like. How fast anything is, is not a test's business."""

import numpy as np
import pytest
import torch

from benchmarks.speed import plain, subjects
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


def test_a_rehearsal_prints_a_ratio_in_every_row(tmp_path, capsys):
    (tmp_path / "images").mkdir()
    for split in ("train", "test"):
        x = np.random.default_rng(0).integers(256, size=(240, 28, 28), dtype=np.uint8)
        for name in ("fashion_mnist", "mnist", "kmnist"):
            np.savez(tmp_path / "images" / f"{name}_{split}", x=x, y=np.arange(240) % 10)
    main(["step", "small-step", "predict", "fit", "auto", "ensemble"], "cpu", tmp_path, quick=True)
    rows = capsys.readouterr().out.splitlines()[4:]
    assert len(rows) >= 8
    assert all(float(row.split("|")[5]) > 0 for row in rows)
