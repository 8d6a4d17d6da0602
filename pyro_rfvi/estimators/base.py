"""What the two estimators share: reading a table, fitting the ensemble, and describing themselves."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Sequence
from numbers import Integral
from typing import Any, ClassVar, Self, TypeAlias

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike
from scipy.sparse import issparse
from sklearn.base import BaseEstimator
from sklearn.utils import Tags, check_array, check_consistent_length, check_random_state, column_or_1d
from sklearn.utils.validation import check_is_fitted, validate_data

from ..data import as_groups, as_weights
from ..likelihoods import Likelihood
from ..likelihoods.categorical import RareClassWarning
from ..models import Ensemble
from ..predictions import Prediction
from ..runtime import exclusive
from ..training import Recipe
from . import encoding
from .plans import train

Table: TypeAlias = pd.DataFrame | ArrayLike

MIN_ROWS = 10
MAX_REPEATED = 2000
"""Whole weights become repeated rows if they add up to at most this, up to which more rows take no more steps."""


class TableEstimator(BaseEstimator, ABC):
    """An ensemble of perceptrons on a table of numbers, text, dates and missing cells.

    :param members: how many networks.
    :param hidden: the widths of each network's hidden layers.
    :param method: as in `fit`; "map" gives a deep ensemble with no function-space prior.
    :param epochs: by default a weakly and a strongly regularised ensemble are trained, and held-out rows choose.
    :param ordered: the rows are in order of time, so the last ones are held out.
    :param progress: show a progress bar on stderr.
    """

    metadata: dict[str, Any]  # the user's own notes, which `save` keeps

    # Under metadata routing, the groups that keep a search's folds apart keep the members' folds apart too.
    __metadata_request__fit: ClassVar = {"groups": True}

    def __init__(
        self,
        *,
        members: int = 5,
        hidden: Sequence[int] = (64, 64),
        method: str | Recipe = "auto",
        epochs: int | None = None,
        ordered: bool = False,
        random_state: int | np.random.RandomState | None = None,
        progress: bool = False,
    ) -> None:
        self.members, self.hidden, self.method, self.epochs = members, hidden, method, epochs
        self.ordered, self.random_state, self.progress = ordered, random_state, progress

    @abstractmethod
    def _read_targets(self, y: np.ndarray) -> tuple[np.ndarray, Likelihood]:
        """The targets as the ensemble takes them, and their likelihood."""

    def fit(
        self, X: Table, y: ArrayLike, sample_weight: ArrayLike | None = None, *, groups: ArrayLike | None = None
    ) -> Self:
        """Train and calibrate on a DataFrame or an array X (N, D), and targets y (N,).

        :param sample_weight: how much each row counts, (N,). A row of weight 0 is left out.
        :param groups: an id for each row, such as a patient's, (N,). A group's rows are held out together.
        """
        for name in [name for name in vars(self) if name.endswith("_")]:
            delattr(self, name)
        if np.ndim(self.hidden) != 1 or not all(isinstance(width, Integral) and width > 0 for width in self.hidden):
            raise ValueError(f"hidden must be a sequence of widths, such as (64, 64), got {self.hidden!r}.")
        table = _as_table(X)
        validate_data(self, table, y, skip_check_array=True)  # sets n_features_in_ and feature_names_in_
        y = _as_targets(y, table)
        weights = np.ones(len(y)) if sample_weight is None else as_weights(sample_weight, len(y)).numpy()
        taken, weights = _as_repeats(weights)
        groups = None if groups is None else as_groups(groups, len(y)).numpy()[taken]
        targets, likelihood = self._read_targets(y[taken])
        if len(taken) < MIN_ROWS:
            raise ValueError(f"Got {len(taken)} sample(s): training and calibration need at least {MIN_ROWS} rows.")
        x = self._learn_columns(table, y, taken)
        seed = int(check_random_state(self.random_state).randint(2**31 - 1))
        # The shuffle starts from the rows sorted by their contents, so the order in which they came changes nothing.
        by_contents = np.lexsort([weights, targets, *x.T])
        order = slice(None) if self.ordered else np.random.default_rng(seed).permutation(by_contents)
        data = torch.tensor(x[order], device="cpu"), torch.tensor(targets[order], device="cpu")
        options: dict[str, Any] = {
            "members": self.members,
            "method": self.method,
            "progress": self.progress,
            "ordered": self.ordered,
            "groups": None if groups is None else groups[order],
            "sample_weight": None if sample_weight is None else weights[order],
        }
        with exclusive(), warnings.catch_warnings(action="ignore", category=RareClassWarning):  # said already, by name
            model = train(*data, likelihood, self.hidden, self.epochs, seed, **options)
        self.model_ = model.double()  # float32 would round a row's answer differently in different batches
        return self

    def encode(self, X: Table) -> np.ndarray:
        """The array that `model_` takes. Named columns may come in any order, and others are ignored."""
        check_is_fitted(self)
        table = _as_table(X)
        if hasattr(self, "feature_names_in_") and all(isinstance(name, str) for name in table.columns):
            if absent := [name for name in self.feature_names_in_ if name not in table]:
                raise ValueError(f"X lacks the columns {absent}, which the model was fitted on: add them.")
            table = table[self.feature_names_in_]
        if table.shape[1] != self.n_features_in_:
            raise ValueError(
                f"X has {table.shape[1]} features, but {type(self).__name__} is expecting {self.n_features_in_} "
                "features as input."
            )
        return self._encoded(table)

    def predict_distribution(self, X: Table) -> Prediction:
        """The whole `Prediction`, with `log_prob`, `epistemic`, `novelty`, `is_novel` and the rest."""
        x = self.encode(X)
        return self.model_.predict(x)

    def describe(self) -> dict[str, Any]:
        """Everything but `model_`, as a dict that JSON can hold. A `Recipe` is kept as its name."""
        check_is_fitted(self)
        params = self.get_params() | {"method": getattr(self.method, "name", self.method)}
        if isinstance(self.random_state, np.random.RandomState):
            params["random_state"] = None
        return {
            "params": {name: np.asarray(value).tolist() for name, value in params.items()},
            "columns": self.columns_,
            "feature_names": self.feature_names_in_.tolist() if hasattr(self, "feature_names_in_") else None,
        }

    @classmethod
    def restore(cls, description: dict[str, Any], model: Ensemble) -> Self:
        """The fitted estimator that gave this `describe()`, and had this `model_`."""
        estimator = cls(**description["params"] | {"hidden": tuple(description["params"]["hidden"])})
        estimator.model_, estimator.columns_ = model, description["columns"]
        estimator.n_features_in_ = len(estimator.columns_)
        if description["feature_names"] is not None:
            estimator.feature_names_in_ = np.array(description["feature_names"], object)
        return estimator

    def _learn_columns(self, table: pd.DataFrame, y: np.ndarray, taken: np.ndarray) -> np.ndarray:
        """Learn the encoding from the `taken` rows, among which some may repeat, and return their inputs."""
        kept, repeats = np.unique(taken, return_counts=True)
        is_copy = encoding.are_copies(table.iloc[kept], y[kept])
        self.columns_ = [encoding.learn(values, repeats, is_copy) for _, values in table.iloc[kept].items()]
        x = self._encoded(table.iloc[taken])
        if not x.shape[1]:
            raise ValueError("Every column of X is constant, empty or an identifier: there is nothing to learn from.")
        return x.astype(np.float32)

    def _encoded(self, table: pd.DataFrame) -> np.ndarray:
        parts = [encoding.encode(values, how) for (_, values), how in zip(table.items(), self.columns_, strict=True)]
        return np.hstack(parts, dtype=np.float64)

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "model_")

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = True
        return tags


def _as_repeats(weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The numbers of the rows to train on, and their weights.

    In scikit-learn a weight of 0 is a dropped row, and a weight of 2 a repeated one. That holds exactly up to
    `MAX_REPEATED` rows. Beyond it the weights go to `fit_ensemble`, which draws each epoch's rows by them.
    """
    if (weights % 1).any() or weights.sum() > MAX_REPEATED:
        rows = weights.nonzero()[0]
        return rows, weights[rows]
    rows = np.arange(len(weights)).repeat(weights.astype(int))
    return rows, np.ones(len(rows))


def _as_targets(y: ArrayLike, table: pd.DataFrame) -> np.ndarray:
    values = column_or_1d(np.asarray(encoding.without_arrow(y)), warn=True)
    check_consistent_length(table, values)
    if (missing := pd.isna(values)).any():
        raise ValueError(f"y is NaN or missing in {missing.sum()} rows, the first at {missing.argmax()}: drop them.")
    return values


def _as_table(X: Any) -> pd.DataFrame:
    if issparse(X):
        raise TypeError("X is sparse, and a dense table is needed: pass X.toarray().")
    if hasattr(X, "column_names"):  # an Arrow table, whose `columns` are its data
        X = X.to_pandas()
    if not isinstance(X, pd.DataFrame):
        names = getattr(X, "columns", None)  # another library's data frame
        X = pd.DataFrame(check_array(X, dtype=object if isinstance(X, list) else None, ensure_all_finite=False))
        X.columns = X.columns if names is None else list(names)
    if X.empty:
        raise ValueError(f"X needs at least one row and one column, got shape {X.shape}.")
    is_numbered = set(X.columns) == set(range(X.shape[1]))
    X = X.sort_index(axis=1) if is_numbered else X.set_axis([str(name) for name in X.columns], axis=1)
    if X.columns.has_duplicates:
        raise ValueError(f"X has several columns named {X.columns[X.columns.duplicated()][0]!r}: rename them.")
    return X
