"""Writes this folder's model files and their expected predictions: `python -m tests.version_1.write`.

Every release must open these very files. Once version 1 is released, give a new format a new folder instead.
"""

import json
from pathlib import Path

import pandas as pd
import torch
from torch import nn

import pyro_rfvi as rfvi

FOLDER = Path(__file__).parent


def images(size):
    """Stripes whose width is the class. No random numbers are used, since those may change with torch."""
    y = torch.arange(size) % 3
    x = (torch.arange(108) * (y[:, None] + 1)).sin() + (torch.arange(size * 108).square() % 101).view(size, -1) / 101
    return x.view(size, 3, 6, 6), y


def table(size):
    x = pd.DataFrame({"area": [float(7 * row % 23) for row in range(size)], "side": list("news" * size)[:size]})
    y = 100 + 3 * x["area"] + 10 * (x["side"] == "n")
    return x.assign(area=x["area"].mask(x.index % 9 == 4)), y


def answers(folder):
    """What the files in the folder predict, as lists."""
    return answers_of(*(rfvi.load(folder / f"{name}.safetensors") for name in ("images", "table")))


def answers_of(bnn, regressor):
    p, q = bnn.predict(images(4)[0] * torch.tensor([1, 1, 1, 5]).view(4, 1, 1, 1)), table(6)[0]
    values = {
        "probs": p.probs,
        "novelty": p.novelty,
        "is_novel": p.is_novel(0.1),
        "sets": p.sets(0.9),
        "mean": regressor.predict(q),
        "std": regressor.predict(q, return_std=True)[1],
        "table_novelty": regressor.predict_distribution(q).novelty,
    }
    return {name: value.tolist() for name, value in values.items()}


def write(folder):
    """Fit the two models, save them, and return them."""
    torch.manual_seed(0)
    network = nn.Sequential(
        *(nn.Conv2d(3, 3, 3), nn.BatchNorm2d(3), nn.ReLU(), nn.Conv2d(3, 4, 3), nn.ReLU()),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 3)),
    )
    bnn = rfvi.fit(network, images(120), epochs=5, lr=0.03, validation=0.25, device="cpu", seed=0, progress=False)
    bnn.class_names = ["wide", "middling", "narrow"]
    regressor = rfvi.RFVIRegressor(hidden=(4,), members=2, epochs=5, random_state=0).fit(*table(60))
    rfvi.save(bnn, folder / "images.safetensors")
    rfvi.save(regressor, folder / "table.safetensors")
    return bnn, regressor


if __name__ == "__main__":
    write(FOLDER)
    lines = [f'  "{name}": {json.dumps(value)}' for name, value in answers(FOLDER).items()]
    (FOLDER / "expected.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
