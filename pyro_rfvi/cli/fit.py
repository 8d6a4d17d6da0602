"""What `fit` does: train on a table or an image folder, and say how the data were understood."""

import warnings
from pathlib import Path
from typing import Any

import torch

from ..estimators import RFVIClassifier, RFVIRegressor
from ..estimators.base import TableEstimator
from ..likelihoods.categorical import RareClassWarning, warn_of_rare_classes
from ..models import BNN
from ..training import fit
from .cells import Spelling
from .console import listed, note
from .inputs import fingerprint, open_folder
from .predictions import RATES, choose_rate
from .training_table import TrainingTable

_HEADINGS = {
    "number": "Numbers",
    "date": "Dates",
    "text": "Categories",
    "category": "Categories, as written",
    "id": "Copied to the predictions, and not learned from",
    "ignore": "Ignored",
    "empty": "Empty",
    "group": "Groups that are held out together",
    "time": "Times, of which the latest are held out",
    "weight": "Weights",
}


def fit_table(
    table: TrainingTable, spelling: Spelling, seed: int, epochs: int | None
) -> tuple[TableEstimator, list[str]]:
    """An estimator and the lines of a summary."""
    y, roles, regresses = table.y, table.roles, table.y.dtype == float
    kind = RFVIRegressor if regresses else RFVIClassifier
    estimator = kind(epochs=epochs, ordered=table.row_columns.time is not None, random_state=seed, progress=True)
    estimator.fit(table.x.loc[y.index], y, sample_weight=table.weights, groups=table.groups)
    encoded = estimator.encode(table.x)
    estimator.metadata = {
        "target": y.name,
        "ids": [name for name in roles if roles[name] == "id"],
        "missing": list(spelling.missing),
        "decimal": spelling.decimal,
        "fingerprint": fingerprint(encoded),
        **table.row_columns._asdict(),
    }
    choose_rate(estimator.model_.predict(encoded[:1]), None)  # says now if the data were too few
    what = f"amounts from {y.min():g} to {y.max():g}" if regresses else _classes(list(estimator.classes_))
    by_role = {role: [name for name in roles if roles[name] == role] for role in _HEADINGS}
    by_role |= {option: [name] for option, name in table.row_columns._asdict().items() if name is not None}
    summary = [f"{_HEADINGS[role]}: {listed(names, 30)}" for role, names in by_role.items() if names]
    return estimator, [f"Learned {y.name!r} from {len(y)} rows: {what}", *summary]


def fit_images(path: Path, network: str, fine_tune: bool, **options: Any) -> tuple[BNN, list[str]]:
    """A model on a pretrained network, and the lines of a summary. `options` go to `fit`."""
    import timm

    if network in timm.list_models() and not timm.is_model_pretrained(network):
        raise ValueError(f"timm has no pretrained weights for {network!r}: pass another --network.")
    folder = open_folder(path, labelled=True)
    if folder.classes is None or len(folder.classes) < 2:
        raise ValueError(f"{path} needs a subfolder of images for each class, and at least 2 classes.")
    warn_of_rare_classes(torch.tensor(folder.targets), folder.classes)
    note(f"Loading {network}, and reading {len(folder)} images.")
    needed = 1 / RATES[0]  # held-out images, for is_novel
    validation = min(needed / len(folder), 0.25) if len(folder) < 10 * needed else None
    with warnings.catch_warnings(action="ignore", category=RareClassWarning):  # said already, by name
        model = fit(network, folder, freeze_backbone=not fine_tune, validation=validation, **options)
    model.metadata = {"fingerprint": fingerprint(folder)}
    choose_rate(model.predict([folder[0]]), None)  # says now if the data were too few
    how = "fine-tuned" if fine_tune else "frozen"
    return model, [f"Learned from {len(folder)} images: {_classes(folder.classes)}", f"Network: {network}, {how}"]


def _classes(names: list[str]) -> str:
    return f"{len(names)} classes, {listed(names, 30)}"
