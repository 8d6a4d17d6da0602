"""The predictions as a table, with one row for each input."""

import copy
import re

import numpy as np
import pandas as pd
from PIL.Image import Image
from torch import Tensor
from tqdm import tqdm

from ..data import ImageFolder
from ..predictions.base import Prediction, conformal_quantile
from .console import announce_device, note
from .inputs import ModelInputs

RATES = (0.05, 0.1, 0.2, 0.5)
"""The default --rate is the first of these that the model's held-out data can resolve."""

_FORMULA = re.compile(r"\s*[=+\-@＝＋－＠]")
_NUMBER = re.compile(r"[+-]?\d+(\.\d+)?")


def answer(
    inputs: ModelInputs, level: float, rate: float | None, device: str | None
) -> tuple[Prediction, float, pd.DataFrame]:
    """The prediction, the rate in force, and a table: label and probability, or mean and interval; then novelty."""
    p = _predict(inputs, device)
    rate = choose_rate(p, rate)
    if inputs.classes is None:
        low, high = p.interval(level)
        columns = {"mean": p.mean, "std": p.std, "low": low, "high": high}
    else:
        columns = {"label": np.array(inputs.classes, object)[p.label.numpy()], "probability": p.probs.amax(-1)}
    columns |= {"novelty": p.novelty, "is_novel": p.is_novel(rate)}
    return p, rate, pd.DataFrame({name: np.asarray(values) for name, values in columns.items()})


def _predict(inputs: ModelInputs, device: str | None) -> Prediction:
    """The prediction on the CPU, with a progress bar for images."""
    model, x = inputs.model, inputs.x
    if not isinstance(x, ImageFolder):
        announce_device(device, for_images=False)
        return model.predict(x)
    model.to(announce_device(device, for_images=True, weight=next(model.parameters())))
    with tqdm(desc="predict", total=len(x), unit="image") as bar:

        def counted(image: Image) -> Tensor:
            bar.update()
            return model.preprocessing(image)  # type: ignore[misc]

        folder = copy.copy(x)
        folder.transform = counted
        return model.predict(folder).to("cpu")


def choose_rate(p: Prediction, rate: float | None) -> float:
    """The share of in-distribution inputs to flag: the user's, or the least of `RATES` that the data resolve."""
    if p.held_out is None:
        raise ValueError(
            "The model is not calibrated, so it cannot flag novel inputs: calibrate it, and save it again."
        )
    if rate is not None:
        return rate
    least = next((each for each in RATES if conformal_quantile(p.held_out.novelty, 1 - each) is not None), RATES[-1])
    if least != RATES[0]:
        note(f"Warning: with few data, is_novel flags about {least:.0%} of in-distribution inputs, not {RATES[0]:.0%}.")
    return least


def as_csv(ids: pd.DataFrame, answers: pd.DataFrame) -> str:
    """CSV in which text that a spreadsheet would run as a formula has an apostrophe before it."""
    ids = ids.reset_index(drop=True).rename(columns={name: f"input {name}" for name in answers})
    table = pd.concat([ids, answers], axis=1).map(_inert).rename(columns=_inert)
    return table.to_csv(index=False, lineterminator="\n")


def _inert(cell: object) -> object:
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) and not _NUMBER.fullmatch(cell) else cell
