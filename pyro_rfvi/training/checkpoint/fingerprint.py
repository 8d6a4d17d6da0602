"""What makes two runs the same run, as JSON."""

import hashlib
import json
import re
from collections.abc import Iterable
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor, nn

from ...data import Examples, Stream, inputs
from ...models import BNN
from ...runtime import attributes_of, distributed, seeded
from ...saving import state
from ...saving.container import to_json
from ..info import FitInfo
from ..recipes import Recipe
from ..settings import Settings
from ..splits import Splits


def of_run(
    bnn: BNN, recipe: Recipe, settings: Settings, splits: Splits, info: FitInfo, stops_by: int | None, is_cached: bool
) -> dict[str, Any]:
    """It leaves out the device and its precision, and an untrained network's weights, which a script may draw anew.

    :param stops_by: the most epochs that the run may take, if it stops early.
    :param is_cached: whether it trains on cached features, so that the checkpoint lacks the backbone.
    """
    data = [examples and _of_examples(examples) for examples in (splits.train, splits.validation)]
    weights = splits.train.weights
    fingerprint = {
        "seed": info.seed,
        "method": [recipe.name, recipe.switch, recipe.snapshots, recipe.weight_noise],
        **{name: value for name, value in asdict(settings).items() if name != "open_ended"},
        "early stopping": stops_by and f"within {stops_by} epochs",
        "calibrate": stops_by and info.calibrate,
        "processes": distributed.world_size(),
        "augment": getattr(info.augment, "__name__", type(info.augment).__name__) if info.augment else None,
        "data": _digest([], [data, bnn.class_names]),
        "sample_weight": None if weights is None else _digest([weights]),
        "likelihood": _digest(bnn.likelihood.buffers(), _structure(bnn.likelihood)),
        "network": _digest([], [_structure(bnn.backbone), _structure(bnn.posterior)]),
        "frozen weights": _digest(state.collect(bnn.backbone)[0].values()) if is_cached else None,
        "pretrained weights": [_digest([w]) for w in bnn.backbone.parameters() if info.pretrained and w.ndim > 1],
    }
    return json.loads(to_json(fingerprint))


def of_priors(priors: Iterable[nn.Module]) -> str:
    return _digest([], [_structure(prior, shapes=False) for prior in priors])


def differences(saved: dict[str, Any], found: dict[str, Any]) -> list[str]:
    """Such as "epochs (20, not 30)". Pretrained weights need only overlap, since some layers may be new."""
    shared = set(saved["pretrained weights"]) & set(found["pretrained weights"])
    names = [name for name in found if saved.get(name) != found[name] and not (name == "pretrained weights" and shared)]
    digests = ("data", "sample_weight", "likelihood", "network", "frozen weights", "pretrained weights")
    return [name if name in digests else f"{name} ({saved.get(name)}, not {found[name]})" for name in names]


def _of_examples(examples: Examples) -> str:
    """Inputs that change from one reading to the next, as randomly cropped images do, are left out."""
    if _of_batches([examples.first_batch()]) == _of_batches([examples.first_batch()]):
        return _of_batches(examples.data)
    if not isinstance(examples, Stream):
        return _digest([examples.targets])
    firsts = set()
    for _ in range(2):  # a sampler's order repeats only if torch's generator is what draws it
        with seeded(0, torch.device("cpu")):
            firsts.add(_digest([examples.first_batch()[1]]))
    return _digest([examples.targets] if len(firsts) == 1 else [], len(examples))


def _of_batches(batches: Iterable[tuple[inputs.Inputs, Tensor]]) -> str:
    return _digest(tensor for x, y in batches for tensor in (*inputs.tensors(x), y))


def _structure(module: nn.Module, shapes: bool = True) -> list[Any]:
    """Each part's class and plain settings, and the shapes of its weights."""
    return [
        [
            type(part).__name__,
            {
                name: f"{value:.3g}" if isinstance(value, float) else re.sub("0x[0-9a-f]+", "", str(value))
                for name, value in attributes_of(part).items()
                if isinstance(value, int | float | str | tuple)
            },
            [(w.shape, str(w.dtype), w.requires_grad) for w in part.parameters(recurse=False) if shapes],
        ]
        for part in module.modules()
    ]


def _digest(tensors: Iterable[Tensor], values: object = None) -> str:
    digest = hashlib.sha256(to_json(values).encode())
    for tensor in tensors:
        digest.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()[:16]
