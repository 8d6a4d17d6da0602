"""What `fit` does: train on a table or an image folder, and say how the data were understood."""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from ..models import BNN
from ..training import fit
from . import columns
from .answers import RATES, choose_rate
from .cells import Spelling
from .examples import fingerprint, open_folder
from .messages import listed, note
from .tables import read_table

_HEADINGS = {
    "number": "Numbers",
    "date": "Dates",
    "text": "Categories",
    "category": "Categories, as written",
    "id": "Copied to the predictions, and not learned from",
    "ignore": "Ignored",
    "empty": "Empty",
}


def fit_table(
    path: Path,
    target: str,
    task: str | None,
    given: Mapping[str, str],
    spelling: Spelling,
    seed: int,
    epochs: int | None,
) -> tuple[Any, list[str]]:
    """An estimator and the lines of a summary. `given` holds the roles that the user chose for some columns."""
    from ..estimators import RFVIClassifier, RFVIRegressor

    if given.get(target, "category") != "category":
        raise ValueError(f"{target!r} is the target, so it cannot also be passed to --{given[target]}.")
    cells = read_table(path, [target, *given], encoding=spelling.encoding)
    y = columns.read_target(cells.pop(target), spelling, task, as_written=target in given)
    roles = {name: given.get(name) or columns.guess_role(column, spelling) for name, column in cells.items()}
    # In order of name, so that the order of the file's columns does not change the model.
    names = sorted((name for name in roles if roles[name] not in ("id", "ignore", "empty")), key=str.casefold)
    if not names:
        raise ValueError(
            f"{path} has no column to learn {target!r} from: all others are empty, ignored or identifiers."
        )
    x = pd.DataFrame({name: columns.read_input(cells[name], roles[name], spelling) for name in names})
    if y.isna().any():
        note(f"Left out {y.isna().sum()} rows that have no {target!r}, the first being row {y.isna().idxmax()}.")
    known, regresses = y.dropna(), y.dtype == float
    estimator = (RFVIRegressor if regresses else RFVIClassifier)(epochs=epochs, random_state=seed, progress=True)
    estimator.fit(x.loc[known.index], known)
    encoded = estimator.encode(x)
    estimator.metadata = {
        "target": target,
        "ids": [name for name in roles if roles[name] == "id"],
        "missing": list(spelling.missing),
        "decimal": spelling.decimal,
        "fingerprint": fingerprint(encoded),
    }
    choose_rate(estimator.model_.predict(encoded[:1]), None)  # says now if the data were too few
    what = f"amounts from {known.min():g} to {known.max():g}" if regresses else _classes(list(estimator.classes_))
    groups = {heading: [name for name in roles if roles[name] == role] for role, heading in _HEADINGS.items()}
    summary = [f"{heading}: {listed(group, 30)}" for heading, group in groups.items() if group]
    return estimator, [f"Learned {target!r} from {len(known)} rows: {what}", *summary]


def fit_images(
    path: Path, network: str, fine_tune: bool, seed: int, epochs: int | None, **options: Any
) -> tuple[BNN, list[str]]:
    """A model on a pretrained network, and the lines of a summary."""
    import timm

    if network in timm.list_models() and not timm.is_model_pretrained(network):
        raise ValueError(f"timm has no pretrained weights for {network!r}: pass another --network.")
    folder = open_folder(path, labelled=True)
    if folder.classes is None or len(folder.classes) < 2:
        raise ValueError(f"{path} needs a subfolder of images for each class, and at least 2 classes.")
    if lone := [folder.classes[label] for label, count in Counter(folder.targets).items() if count == 1]:
        note(f"Warning: the classes {listed(lone)} have one image each, too few to learn.")
    note(f"Loading {network}, and reading {len(folder)} images.")
    needed = 1 / RATES[0]  # held-out images, for is_novel
    validation = min(needed / len(folder), 0.25) if len(folder) < 10 * needed else None
    model = fit(
        network, folder, freeze_backbone=not fine_tune, validation=validation, epochs=epochs, seed=seed, **options
    )
    model.metadata = {"fingerprint": fingerprint(folder)}
    choose_rate(model.predict([folder[0]]), None)  # says now if the data were too few
    how = "fine-tuned" if fine_tune else "frozen"
    return model, [f"Learned from {len(folder)} images: {_classes(folder.classes)}", f"Network: {network}, {how}"]


def _classes(names: list[str]) -> str:
    return f"{len(names)} classes, {listed(names, 30)}"
