"""The predictions as a table, with one row for each input."""

import copy
import re
from typing import Any

import numpy as np
import pandas as pd
from tqdm import tqdm

from ..folders import ImageFolder
from .examples import Examples
from .messages import note

RATE = 0.05

_FORMULA = re.compile(r"\s*[=+\-@＝＋－＠]")
_NUMBER = re.compile(r"[+-]?\d+(\.\d+)?")


def predict(examples: Examples) -> Any:
    """The model's `Prediction`, with a progress bar for images."""
    if not isinstance(examples.x, ImageFolder):
        return examples.model.predict(examples.x)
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
    return table.assign(is_novel=novel_flags(p, rate))


def novel_flags(p: Any, rate: float) -> np.ndarray | None:
    """`is_novel`, or None and a warning if the model's held-out data cannot support it."""
    try:
        return p.is_novel(rate).cpu().numpy()
    except (ValueError, RuntimeError) as error:
        note(f"Warning: is_novel stays empty, unless you train on more data or predict with a higher --rate. {error}")
        return None


def as_csv(ids: pd.DataFrame, answers: pd.DataFrame) -> str:
    """CSV in which text that a spreadsheet would run as a formula has an apostrophe before it."""
    ids = ids.reset_index(drop=True).rename(columns={name: f"input {name}" for name in answers})
    table = pd.concat([ids, answers], axis=1).map(_inert).rename(columns=_inert)
    return table.to_csv(index=False, lineterminator="\n")


def _inert(cell: Any) -> Any:
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) and not _NUMBER.fullmatch(cell) else cell
