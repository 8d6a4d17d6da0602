"""The predictions as a table, with one row for each input."""

import copy
import re
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd
from tqdm import tqdm

from ..data.folders import ImageFolder
from . import devices
from .console import note
from .inputs import Examples

RATES = (0.05, 0.1, 0.2, 0.5)
"""The default --rate is the first of these that the model's held-out data can resolve."""

_FORMULA = re.compile(r"\s*[=+\-@＝＋－＠]")
_NUMBER = re.compile(r"[+-]?\d+(\.\d+)?")


def predict(examples: Examples, device: str | None) -> Any:
    """The model's `Prediction` on the CPU, with a progress bar for images."""
    if not isinstance(examples.x, ImageFolder):
        devices.for_tables(device)
        return examples.model.predict(examples.x)
    examples.model.to(devices.for_images(device, next(examples.model.parameters())))
    with tqdm(desc="predict", total=len(examples.x), unit="image") as bar:

        def counted(image: Any) -> Any:
            bar.update()
            return examples.model.preprocessing(image)  # type: ignore[misc]

        folder = copy.copy(examples.x)
        folder.transform = counted
        return examples.model.predict(folder).to("cpu")


def tabulate(p: Any, classes: list[str] | None, level: float, rate: float) -> pd.DataFrame:
    """The label and its probability, or the mean and its interval; then novelty and its flag."""
    if classes is None:
        low, high = p.interval(level)
        answers = {"mean": p.mean, "std": p.std, "low": low, "high": high}
    else:
        answers = {"label": np.array(classes, object)[p.label.numpy()], "probability": p.probs.amax(-1)}
    table = pd.DataFrame({name: np.asarray(values) for name, values in {**answers, "novelty": p.novelty}.items()})
    return table.assign(is_novel=p.is_novel(rate).numpy())


def choose_rate(p: Any, rate: float | None) -> float:
    """The share of ordinary inputs to flag: the user's, or the least of `RATES` that there were enough data for."""
    if p.held_out is None:
        raise ValueError(
            "The model is not calibrated, so it cannot flag novel inputs: calibrate it, and save it again."
        )
    if rate is not None:
        return rate
    for least in RATES:
        with suppress(ValueError):
            p.is_novel(least)
            break
    if least != RATES[0]:
        note(f"Warning: with so few data, is_novel flags about {least:.0%} of ordinary inputs, not {RATES[0]:.0%}.")
    return least


def as_csv(ids: pd.DataFrame, answers: pd.DataFrame) -> str:
    """CSV in which text that a spreadsheet would run as a formula has an apostrophe before it."""
    ids = ids.reset_index(drop=True).rename(columns={name: f"input {name}" for name in answers})
    table = pd.concat([ids, answers], axis=1).map(_inert).rename(columns=_inert)
    return table.to_csv(index=False, lineterminator="\n")


def _inert(cell: Any) -> Any:
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) and not _NUMBER.fullmatch(cell) else cell
