"""The same script in one process, and in two gloo processes on the loopback interface."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from . import two_processes


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launch = ["torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    run = subprocess.run(
        [sys.executable, "-m", *launch, "-m", two_processes.__name__, folder],
        cwd=Path(__file__).parents[2],
        env={**os.environ, "CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert run.returncode == 0, run.stderr[-4000:]
    two_processes.main(folder)
    return [torch.load(folder / f"{name}.pt") for name in ("1-0", "2-0", "2-1")]


def test_the_ranks_end_identical(results):
    _, first, second = results
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@pytest.mark.parametrize("run", ["classes", "values", "frozen", "accumulated", "own loop"])
def test_two_processes_match_one_when_the_noise_is_fixed(results, run):
    alone, first, _ = results
    torch.testing.assert_close(first[run], alone[run], rtol=1e-5, atol=1e-7)
