"""`save` and `load`. docs/serving.md describes the format."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from ..runtime.modes import seeded
from . import backbones, models, state
from .container import MALFORMED, Format, PathLike

FORMAT = Format("pyro-rfvi model", version=2)


def save(model: Any, path: PathLike) -> None:
    """Write a `BNN`, an `Ensemble` or a fitted estimator to one safetensors file, replacing any that is there.

    The file keeps all that prediction needs, with `recipe`, `history` and, if the model has one, the dict
    `metadata`. It keeps no priors and no optimiser: to resume training, use `fit(checkpoint=)`.
    """
    estimator = None
    if not isinstance(model, nn.Module):
        estimator, model = _describe_estimator(model), model.model_
    with _building():
        description = models.describe(model)
    tensors, kinds = state.collect(model)
    FORMAT.write(path, {"model": description, "tensors": kinds, "estimator": estimator}, tensors)


def load(path: PathLike, network: models.Networks = None) -> Any:
    """What `save` wrote, on the CPU and in eval mode. Loading runs no code from the file, and fetches nothing.

    :param network: one like the network given to `fit` or `from_network`, or like the backbone given to `BNN`; a list
        for an ensemble of different ones. It is copied, and its weights do not matter. Networks from timm or
        `networks`, and `Sequential`s of stock layers, need none.
    """
    models.check_networks(network)
    description, tensors = FORMAT.read(path)
    try:
        with _building():
            model = models.build(description["model"], network).eval()
        try:
            with torch.device("cpu"), torch.inference_mode(False):
                state.restore(model, tensors, **description["tensors"], assign=True)
        except RuntimeError as error:
            raise backbones.Mismatch(str(error).splitlines()[-1].strip(" \t.")[:300]) from error
        if (saved := description["estimator"]) is None:
            return model
        estimator = _estimators()[saved["type"]].restore(saved["description"], model)
        estimator.metadata = saved["metadata"]
    except KeyError as error:
        raise ValueError(f"{path} is damaged, or from a later release: {error} is missing or unknown.") from error
    except MALFORMED as error:
        if network is None or not isinstance(error, backbones.Mismatch):
            raise ValueError(
                f"{path} is damaged, or from other releases of torch or timm: the model that it describes does not "
                f"fit ({error}). Copy it again, or call load(path, network)."
            ) from error
        raise ValueError(
            f"The network does not match the saved one: {error}. Pass one that is built like the network given to "
            "fit or from_network, or like the backbone given to BNN."
        ) from error
    return estimator


def _describe_estimator(estimator: Any) -> dict[str, Any]:
    if not hasattr(estimator, "describe"):
        raise TypeError(f"Expected save(model, path) with a BNN, an Ensemble or an estimator, got {estimator!r}.")
    name = models.name_among(_estimators(), estimator)
    if not hasattr(estimator, "model_"):
        raise ValueError(f"This {name} has nothing to save yet: call fit first.")
    return {"type": name, "description": estimator.describe(), "metadata": getattr(estimator, "metadata", {})}


def _estimators() -> dict[str, Any]:
    from ..estimators import RFVIClassifier, RFVIRegressor

    return {"RFVIClassifier": RFVIClassifier, "RFVIRegressor": RFVIRegressor}


@contextmanager
def _building() -> Iterator[None]:
    """Make new layers on the meta device, where no size costs memory, and leave the caller's random numbers alone.

    A loaded model's only tensors are then the file's own, which must have the shapes that were described.
    """
    with seeded(0, torch.device("cpu")), torch.device("meta"), torch.inference_mode(False):
        yield
