from typing import Any, Self

import numpy as np
import torch
from sklearn.base import ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets

from ..likelihoods import Categorical, Likelihood
from ..likelihoods.categorical import warn_of_rare_classes
from ..models import Ensemble
from .base import Table, TableEstimator


class RFVIClassifier(ClassifierMixin, TableEstimator):
    """Multi R-FVI for classes, labelled by numbers or text. `TableEstimator` lists the parameters.

    Example::

        model = RFVIClassifier(random_state=0).fit(X, y)
        probabilities = model.predict_proba(X_new)
    """

    def predict(self, X: Table) -> np.ndarray:
        """The most probable of `classes_` for each row, (N,)."""
        best = self.predict_proba(X).argmax(1)
        return self.classes_[best]

    def predict_proba(self, X: Table) -> np.ndarray:
        """Calibrated probabilities (N, K), in the order of `classes_`."""
        return self.predict_distribution(X).probs.numpy()

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"classes": self.classes_.tolist(), "class_dtype": self.classes_.dtype.str}

    @classmethod
    def restore(cls, description: dict[str, Any], model: Ensemble) -> Self:
        estimator = super().restore(description, model)
        dtype = np.dtype(description["class_dtype"])  # the width of text follows from the text, whatever the file says
        estimator.classes_ = np.array(description["classes"], dtype.type if dtype.kind in "SUV" else dtype)
        return estimator

    def _read_targets(self, y: np.ndarray) -> tuple[np.ndarray, Likelihood]:
        check_classification_targets(y)
        self.classes_, labels = np.unique(y, return_inverse=True)
        if len(self.classes_) < 2:
            raise ValueError(f"y has one class, {self.classes_.tolist()[0]!r}: a classifier needs at least 2.")
        warn_of_rare_classes(torch.from_numpy(labels), self.classes_.tolist())
        return labels, Categorical(len(self.classes_))
