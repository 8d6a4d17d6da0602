"""The model file's description: a model's structure and notes as JSON, and back. docs/serving.md has the format."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any, TypeAlias

from torch import nn

from .. import guides, likelihoods
from ..data import InputSpec
from ..data.images import Preprocessing
from ..models import BNN, Ensemble, Predictor, format_1
from ..novelty.base import Score, checked_score
from ..runtime import settings_of
from . import backbones
from .container import Format

Networks: TypeAlias = nn.Module | Sequence[nn.Module] | None

FORMAT = Format("pyro-rfvi model", version=2)

_NOTES = ("class_names", "history", "metadata")
_POSTERIORS = {name: getattr(guides, name) for name in ("Point", "MeanField", "Correlated", "Laplace")}


def describe(model: nn.Module) -> dict[str, Any]:
    description = {"type": name_among({"BNN": BNN, "Ensemble": Ensemble}, model)}
    assert isinstance(model, BNN | Ensemble)
    if not isinstance(model.preprocessing, Preprocessing | None):
        raise TypeError(
            f"The model's preprocessing is {model.preprocessing!r}, and a file holds no code: "
            "set it to None before saving, and set it again after loading."
        )
    if unsaved := sorted(model.calibration.novelty.pickled()):
        raise TypeError(f"A file cannot hold the novelty score's {unsaved[0]!r}: use tensors or numbers instead.")
    notes = {name: getattr(model, name) for name in (*_NOTES, "recipe")} | {"inputs": asdict(model.input_spec)}
    notes["preprocessing"] = model.preprocessing and asdict(model.preprocessing)
    if isinstance(model, Ensemble):
        return {**description, **notes, "members": [describe(member) for member in model.members]}
    return {
        **description,
        **notes,
        "arguments": {name: getattr(model, name) for name in ("num_features", "num_data", "weight_noise", "name")},
        "posterior": name_among(_POSTERIORS, model.posterior),
        "likelihood": _describe_likelihood(model.likelihood),
        "backbone": backbones.describe(model.backbone),
    }


def check_networks(network: object) -> None:
    if isinstance(network, list | tuple):
        for member in network:
            check_networks(member)
    elif isinstance(network, Predictor) or not isinstance(network, nn.Module | None):
        raise TypeError(f"network must be a plain torch.nn.Module, got a {type(network).__name__}.")


def build(description: dict[str, Any], network: Networks, novelty: Score | None) -> Predictor:
    """Undo `describe`, without values for the tensors."""
    model: Predictor
    if description["type"] == "Ensemble":
        members = description["members"]
        networks = network if isinstance(network, list | tuple) else [network] * len(members)
        if len(networks) != len(members):
            raise ValueError(f"Pass one network, or one for each of the {len(members)} members; got {len(networks)}.")
        model = Ensemble(build(member, own, novelty) for member, own in zip(members, networks, strict=True))
    elif isinstance(network, Sequence):
        raise ValueError("The file holds one model, and not an ensemble: pass one network.")
    else:
        likelihood = description["likelihood"]
        model = BNN(
            backbones.build(description["backbone"], network),
            likelihood=_likelihoods()[likelihood["type"]](likelihood["size"], **likelihood["arguments"]),
            posterior=_POSTERIORS[description["posterior"]],
            **description["arguments"],
        )
    for name in _NOTES:
        setattr(model, name, description[name])
    model.add_to_recipe(description["recipe"])
    model.preprocessing = description["preprocessing"] and Preprocessing(**description["preprocessing"])
    if novelty is not None:
        model.calibration.choose(checked_score(novelty, model.likelihood))
    if "inputs" in description:
        model.input_spec = InputSpec(**description["inputs"])
    else:
        format_1.read_description(model, description)
    return model


def name_among(classes: dict[str, type], part: object) -> str:
    """The name of the part's class. A subclass will not do, since it would come back without its code."""
    name = type(part).__name__
    if classes.get(name) is not type(part):
        raise TypeError(
            f"Cannot save a {type(part)}: a file holds no code, and here it can name only "
            f"pyro_rfvi's {', '.join(classes)}. Keep the model's state_dict(), and load that into one that you build."
        )
    return name


def _describe_likelihood(likelihood: likelihoods.Likelihood) -> dict[str, Any]:
    name, size, arguments = name_among(_likelihoods(), likelihood), likelihood.num_functions, likelihood.config()
    rebuilt = settings_of(_likelihoods()[name](size, **arguments)) | {"flat": likelihood.flat}
    if lost := [key for key, value in settings_of(likelihood).items() if rebuilt.get(key, value) != value]:
        raise TypeError(f"The file would lose the {name}'s {lost[0]!r}: return that argument from its config().")
    return {"type": name, "size": size, "arguments": arguments}


def _likelihoods() -> dict[str, type]:
    """A file can name each one that the package exports."""
    return {name: getattr(likelihoods, name) for name in likelihoods.__all__ if name != "Likelihood"}
