"""The model file. docs/serving.md describes its format."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from ..novelty import Score
from ..runtime import seeded
from . import backbones, models, state
from .container import MALFORMED, Format, PathLike

FORMAT = Format("pyro-rfvi model", version=2)


def write_model(path: PathLike, model: nn.Module, estimator: dict[str, Any] | None = None) -> None:
    """Write a model, with the description of the `estimator` around it, if any."""
    with _building():
        description = models.describe(model)
    tensors, kinds = state.collect(model)
    FORMAT.write(path, {"model": description, "tensors": kinds, "estimator": estimator}, tensors)


def read_model(path: PathLike, network: models.Networks, novelty: Score | None, wrap: Callable[..., Any]) -> Any:
    """The model, or `wrap(estimator, model)` if it was written with an estimator."""
    models.check_networks(network)
    description, tensors = FORMAT.read(path)
    try:
        with _building():
            model = models.build(description["model"], network, novelty).eval()
        try:
            with torch.device("cpu"), torch.inference_mode(False):
                state.restore(model, tensors, **description["tensors"], assign=True)
        except RuntimeError as error:
            raise backbones.Mismatch(str(error).splitlines()[-1].strip(" \t.")[:300]) from error
        return model if description["estimator"] is None else wrap(description["estimator"], model)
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


@contextmanager
def _building() -> Iterator[None]:
    """Make new layers on the meta device, where no size costs memory, and leave the caller's random numbers alone.

    A loaded model's only tensors are then the file's own, which must have the shapes that were described.
    """
    with seeded(0, torch.device("cpu")), torch.device("meta"), torch.inference_mode(False):
        yield
