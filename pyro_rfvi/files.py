"""`save` and `load`, for models and for the estimators around them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from .novelty import Score
from .runtime import seeded
from .saving import PathLike, model_file, state
from .saving.backbones import Mismatch
from .saving.container import MALFORMED
from .saving.model_file import FORMAT, Networks


def save(model: Any, path: PathLike) -> None:
    """Write a `BNN`, an `Ensemble` or a fitted estimator to one safetensors file, replacing any that is there.

    The file keeps all that prediction needs, with `recipe`, `history` and, if the model has one, the dict
    `metadata`. It keeps no priors and no optimiser: to resume training, use `fit(checkpoint=)`.
    """
    estimator = None
    if not isinstance(model, nn.Module):
        if not hasattr(model, "describe"):
            raise TypeError(f"Expected save(model, path) with a BNN, an Ensemble or an estimator, got {model!r}.")
        name = model_file.name_among(_estimators(), model)
        if not hasattr(model, "model_"):
            raise ValueError(f"This {name} has nothing to save yet: call fit first.")
        estimator = {"type": name, "description": model.describe(), "metadata": getattr(model, "metadata", {})}
        model = model.model_
    with _building():
        description = model_file.describe(model)
    tensors, kinds = state.collect(model)
    FORMAT.write(path, {"model": description, "tensors": kinds, "estimator": estimator}, tensors)


def load(path: PathLike, network: Networks = None, novelty: Score | None = None) -> Any:
    """What `save` wrote, on the CPU and in eval mode. Loading runs no code from the file, and fetches nothing.

    :param network: one like the network given to `fit` or `from_network`, or like the backbone given to `BNN`; a list
        for an ensemble of different ones. It is copied, and its weights do not matter. Networks from timm or
        `networks`, and `Sequential`s of stock layers, need none.
    :param novelty: if the model was calibrated with a score of your own, a new one of its class.
    """
    model_file.check_networks(network)
    if not isinstance(novelty, Score | None):
        raise TypeError(f"novelty must be an instance of the score's class, got {novelty!r:.50}.")
    description, tensors = FORMAT.read(path)
    try:
        with _building():
            model = model_file.build(description["model"], network, novelty).eval()
        try:
            with torch.device("cpu"), torch.inference_mode(False):
                state.restore(model, tensors, **description["tensors"], assign=True)
        except RuntimeError as error:
            raise Mismatch(str(error).splitlines()[-1].strip(" \t.")[:300]) from error
        return model if description["estimator"] is None else _restore_estimator(description["estimator"], model)
    except KeyError as error:
        raise ValueError(f"{path} is damaged, or from a later release: {error} is missing or unknown.") from error
    except MALFORMED as error:
        if isinstance(error, Mismatch) and "conformal.score." in str(error):
            raise ValueError(f"The novelty score does not fit ({error}): build its layers in __init__.") from error
        if network is None or not isinstance(error, Mismatch):
            raise ValueError(
                f"{path} is damaged, or from other releases of torch or timm: the model that it describes does not "
                f"fit ({error}). Copy it again, or call load(path, network)."
            ) from error
        raise ValueError(
            f"The network does not match the saved one: {error}. Pass one that is built like the network given to "
            "fit or from_network, or like the backbone given to BNN."
        ) from error


@contextmanager
def _building() -> Iterator[None]:
    """Make new layers on the meta device, where no size costs memory, and leave the caller's random numbers alone.

    A loaded model's only tensors are then the file's own, which must have the shapes that were described.
    """
    with seeded(0, torch.device("cpu")), torch.device("meta"), torch.inference_mode(False):
        yield


def _restore_estimator(saved: dict[str, Any], model: nn.Module) -> Any:
    estimator = _estimators()[saved["type"]].restore(saved["description"], model)
    estimator.metadata = saved["metadata"]
    return estimator


def _estimators() -> dict[str, Any]:
    from .estimators import RFVIClassifier, RFVIRegressor  # only now, since they load scikit-learn and pandas

    return {"RFVIClassifier": RFVIClassifier, "RFVIRegressor": RFVIRegressor}
