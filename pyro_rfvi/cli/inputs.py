"""A table or an image folder, read for a model that has been fitted."""

import hashlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ..data import ImageFolder
from ..estimators.base import TableEstimator
from ..estimators.encoding import Column
from ..files import load
from ..models import Predictor
from .cells import Spelling
from .console import listed, note
from .tables import read_table


@dataclass(frozen=True)
class ModelInputs:
    """N inputs in the file's order.

    :param model: what predicts from `x`.
    :param ids: the columns that tell a reader which input is which.
    :param classes: the model's class names; None for a regression.
    :param truth: (N,) class names or numbers, with gaps where they are unknown.
    :param metadata: what `fit` noted, such as the training data's `fingerprint`, if the command line fitted the model.
    :param cells: a table's inputs as they were written; no columns for images.
    """

    model: Predictor
    x: np.ndarray | ImageFolder
    ids: pd.DataFrame
    classes: list[str] | None
    truth: pd.Series
    metadata: dict[str, Any]
    cells: pd.DataFrame


def read_inputs(model: Path, path: Path, spelling: Spelling, labelled: bool, target: str | None = None) -> ModelInputs:
    """The inputs at `path` for a saved model; also their targets, if `labelled` is set and they have any."""
    fitted = load(model)
    if isinstance(fitted, Predictor) and fitted.preprocessing is not None and fitted.class_names is not None:
        if not path.is_dir():
            raise ValueError(f"The model is for images, and {path} is a file: pass the folder that holds them.")
        return _images(fitted, path, labelled)
    if not hasattr(fitted, "feature_names_in_"):
        raise ValueError("The model names neither its columns nor its images' classes: use it from Python.")
    if path.is_dir():
        raise ValueError(f"The model is for tables, and {path} is a folder: pass a CSV, TSV or Parquet file.")
    return _rows(fitted, path, spelling, (target or fitted.metadata.get("target")) if labelled else None, bool(target))


def open_folder(path: Path, labelled: bool) -> ImageFolder:
    folder = ImageFolder(path, labelled=labelled)
    if folder.skipped:
        note(f"Left out, since they are not images: {listed((file.relative_to(path) for file in folder.skipped), 3)}.")
    return folder


def fingerprint(x: ImageFolder | np.ndarray) -> str:
    """Recognises the training data when they come again, in any order."""
    if isinstance(x, ImageFolder):
        rows = [ascii((path.name, path.stat().st_size)).encode() for path in x.paths]
    else:
        rows = [row.tobytes() for row in x.astype(np.float32)]
    return hashlib.sha256(b"".join(sorted(rows))).hexdigest()


def _images(model: Predictor, path: Path, labelled: bool) -> ModelInputs:
    folder = open_folder(path, labelled)
    ids = pd.DataFrame({"file": [file.relative_to(path).as_posix() for file in folder.paths]}, dtype=object)
    names = [folder.classes[number] for number in folder.targets] if folder.classes else None
    truth = pd.Series(names, ids.index, object)
    return ModelInputs(model, folder, ids, model.class_names, truth, model.metadata, ids[[]])


def _rows(estimator: TableEstimator, path: Path, spelling: Spelling, target: str | None, needed: bool) -> ModelInputs:
    saved, names = estimator.metadata, list(estimator.feature_names_in_)
    missing = [*spelling.missing, *saved.get("missing", ())]
    spelling = replace(spelling, missing=missing, expects_commas=saved.get("decimal") == ",")
    ids, targets = saved.get("ids", []), [target] if target else []
    cells = read_table(path, names + targets if needed else names, ids + targets, spelling.encoding)
    columns = zip(names, estimator.columns_, strict=True)
    x = estimator.encode(pd.DataFrame({name: _read_column(cells[name], how, spelling) for name, how in columns}))
    classes = [str(name) for name in estimator.classes_] if hasattr(estimator, "classes_") else None
    truth = cells[target] if target in cells else pd.Series("", cells.index, object)
    truth = spelling.numbers(truth) if classes is None else spelling.categories(truth, classes)
    present = [name for name in ids if name in cells]
    shown = cells[present] if present else pd.DataFrame({"row": cells.index})
    return ModelInputs(estimator.model_, x, shown, classes, truth, saved, cells[names])


def _read_column(cells: pd.Series, how: Column, spelling: Spelling) -> pd.Series:
    """A column as the kind that it was in training, whatever it looks like in this file."""
    if how["kind"] != "text":
        return spelling.dates(cells) if how["kind"] == "date" else spelling.numbers(cells)
    values = spelling.categories(cells, how["categories"])
    unseen = values[values.notna() & ~values.isin(how["categories"])]
    if how["categories"] and len(unseen):
        note(f"Warning: {cells.name!r} has values that were rare or absent in training: {listed(unseen.unique())}.")
    return values
