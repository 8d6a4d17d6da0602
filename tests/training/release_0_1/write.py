"""Wrote this folder's checkpoints, with version 0.1.0 on the path: `python tests/training/release_0_1/write.py`.

Every release must resume them, or refuse them and leave them intact. Never write them again.
"""

import json
from contextlib import suppress
from pathlib import Path

import torch
from torch import nn

import pyro_rfvi as rfvi

FOLDER = Path(__file__).parent
STOPPED_AFTER = 9
"""Of 10 epochs. The priors of "rfvi" begin after 8."""


def fit(method, **options):
    """The inputs are exact in binary, so that their fingerprint is the same on every machine."""
    y = torch.arange(48) % 3
    x = (torch.arange(48 * 4).view(48, 4) * 7 % 17 - 8) / 8 + torch.eye(3, 4)[y]
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(4, 6), nn.ReLU(), nn.Linear(6, 3))
    settings = {"epochs": 10, "batch_size": 12, "lr": 0.02, "validation": 0.25, "seed": 0, "device": "cpu"}
    return rfvi.fit(network, (x, y), method=method, progress=False, **settings, **options)


def stop(_, row):
    if row["epoch"] == STOPPED_AFTER:
        raise KeyboardInterrupt


if __name__ == "__main__":
    for method in ("rfvi", "auto"):
        with suppress(KeyboardInterrupt):
            fit(method, checkpoint=FOLDER / method, callback=stop)
    unbroken = fit("rfvi")
    expected = {"losses": [row["loss"] for row in unbroken.history], "last layer": unbroken.posterior.loc.tolist()}
    (FOLDER / "expected.json").write_text(json.dumps(expected) + "\n")
