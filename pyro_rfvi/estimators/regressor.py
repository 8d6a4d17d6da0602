import numpy as np
from sklearn.base import RegressorMixin
from sklearn.utils import check_array

from ..likelihoods import Likelihood, StudentT
from .base import Table, TableEstimator

MAX_SPREAD_RATIO = 1000
"""The largest standard deviation of the targets, in units of their interquartile range."""


class RFVIRegressor(RegressorMixin, TableEstimator):
    """Multi R-FVI for one real target, with heavy-tailed noise that depends on the input.

    `TableEstimator` lists the parameters.

    Example::

        model = RFVIRegressor(random_state=0).fit(X, y)
        low, high = model.predict_interval(X_new, 0.95)
    """

    def predict(self, X: Table, return_std: bool = False) -> np.ndarray | tuple[np.ndarray, np.ndarray]:
        """The predictive mean (N,); with `return_std`, also the standard deviation, which includes the noise."""
        prediction = self.predict_distribution(X)
        return (prediction.mean.numpy(), prediction.std.numpy()) if return_std else prediction.mean.numpy()

    def predict_interval(self, X: Table, level: float = 0.95) -> tuple[np.ndarray, np.ndarray]:
        """The central interval (low, high), each (N,), that should hold the share `level` of the targets."""
        low, high = self.predict_distribution(X).interval(level)
        return low.numpy(), high.numpy()

    def _read_targets(self, y: np.ndarray) -> tuple[np.ndarray, Likelihood]:
        try:
            y = check_array(y, dtype=np.float64, ensure_2d=False, copy=True, input_name="y")
        except ValueError as error:
            raise ValueError(f"y must hold finite numbers; for classes use RFVIClassifier. {error}") from None
        if (y == y[0]).all():
            raise ValueError(f"Every target is {y[0]}, in {len(y)} sample(s): a regression needs targets that differ.")
        values = np.unique(y)
        usual = np.ptp(np.quantile(values, [0.25, 0.75]))
        if (y / usual).std() > MAX_SPREAD_RATIO:
            raise ValueError(
                f"y runs from {values[0]:g} to {values[-1]:g}, but half its values lie within {usual:g}, and would be "
                "lost beside the rest: drop the outliers, or predict a logarithm."
            )
        # A t density peaks at 0.38 / σ, so it cannot give one step between rounded targets a probability above 1.
        return y, StudentT(noise="input", df=5.0, min_noise=0.4 * np.diff(values).min(), max_noise=np.ptp(values))
