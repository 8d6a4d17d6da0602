"""`save` and `load`, for models and for the estimators around them."""

from typing import Any

from torch import nn

from .novelty import Score
from .saving import Networks, PathLike, name_among, read_model, write_model


def save(model: Any, path: PathLike) -> None:
    """Write a `BNN`, an `Ensemble` or a fitted estimator to one safetensors file, replacing any that is there.

    The file keeps all that prediction needs, with `recipe`, `history` and, if the model has one, the dict
    `metadata`. It keeps no priors and no optimiser: to resume training, use `fit(checkpoint=)`.
    """
    if isinstance(model, nn.Module):
        write_model(path, model)
        return
    if not hasattr(model, "describe"):
        raise TypeError(f"Expected save(model, path) with a BNN, an Ensemble or an estimator, got {model!r}.")
    name = name_among(_estimators(), model)
    if not hasattr(model, "model_"):
        raise ValueError(f"This {name} has nothing to save yet: call fit first.")
    estimator = {"type": name, "description": model.describe(), "metadata": getattr(model, "metadata", {})}
    write_model(path, model.model_, estimator)


def load(path: PathLike, network: Networks = None, novelty: Score | None = None) -> Any:
    """What `save` wrote, on the CPU and in eval mode. Loading runs no code from the file, and fetches nothing.

    :param network: one like the network given to `fit` or `from_network`, or like the backbone given to `BNN`; a list
        for an ensemble of different ones. It is copied, and its weights do not matter. Networks from timm or
        `networks`, and `Sequential`s of stock layers, need none.
    :param novelty: if the model was calibrated with a score of your own, a new one of its class.
    """
    return read_model(path, network, novelty, _restore_estimator)


def _restore_estimator(saved: dict[str, Any], model: nn.Module) -> Any:
    estimator = _estimators()[saved["type"]].restore(saved["description"], model)
    estimator.metadata = saved["metadata"]
    return estimator


def _estimators() -> dict[str, Any]:
    from .estimators import RFVIClassifier, RFVIRegressor  # only now, since they load scikit-learn and pandas

    return {"RFVIClassifier": RFVIClassifier, "RFVIRegressor": RFVIRegressor}
