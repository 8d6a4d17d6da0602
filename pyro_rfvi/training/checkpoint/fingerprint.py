"""What makes two runs the same run, as JSON."""

import hashlib
import json
import re
from collections.abc import Iterable
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from ...data import inputs
from ...data.batches import Batches
from ...data.examples import Examples, Stream
from ...runtime import distributed
from ...runtime.modes import seeded
from ...runtime.parts import public_attributes
from ...saving import state
from ...saving.container import to_json

if TYPE_CHECKING:
    from ..trainer import Trainer


def of_run(run: "Trainer") -> dict[str, Any]:
    """It leaves out the device and its precision, and an untrained network's weights, which a script may draw anew."""
    bnn, recipe, weights = run.whole, run.recipe, run.splits.train.weights
    with run._seeded():
        data = [examples and _of_examples(examples) for examples in (run.splits.train, run.splits.validation)]
    fingerprint = {
        "seed": run.seed,
        "method": [recipe.name, recipe.switch, recipe.snapshots, recipe.weight_noise],
        **{name: value for name, value in asdict(run.settings).items() if name != "open_ended"},
        "early stopping": f"within {run.max_epochs} epochs" if run.keeps_best else None,
        "calibrate": run.info.calibrate if run.keeps_best else None,
        "processes": distributed.world_size(),
        "augment": getattr(run.augment, "__name__", type(run.augment).__name__) if run.augment else None,
        "data": _digest([], [data, bnn.class_names]),
        "sample_weight": None if weights is None else _digest([weights]),
        "likelihood": _digest(bnn.likelihood.buffers(), _structure(bnn.likelihood)),
        "network": _digest([], [_structure(bnn.backbone), _structure(bnn.posterior)]),
        # Features that were computed once are not in the checkpoint, and nor is the backbone that gave them.
        "frozen weights": None if run.bnn is bnn else _digest(state.collect(bnn.backbone)[0].values()),
        "pretrained weights": [_digest([w]) for w in bnn.backbone.parameters() if run.info.pretrained and w.ndim > 1],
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
        return _of_batches(Batches(examples.data))
    if not isinstance(examples, Stream):
        return _digest([examples.targets])
    firsts = set()
    for _ in range(2):  # a sampler's order repeats only if torch's generator is what draws it
        with seeded(0, torch.device("cpu")):
            firsts.add(_digest([examples.first_batch()[1]]))
    return _digest([examples.targets] if len(firsts) == 1 else [], len(examples))


def _of_batches(batches: Iterable[Any]) -> str:
    return _digest(tensor for x, y in batches for tensor in (*inputs.tensors(x), y))


def _structure(module: nn.Module, shapes: bool = True) -> list[Any]:
    """Each part's class and plain settings, and the shapes of its weights."""
    return [
        [
            type(part).__name__,
            {
                name: f"{value:.3g}" if isinstance(value, float) else re.sub("0x[0-9a-f]+", "", str(value))
                for name, value in public_attributes(part).items()
                if isinstance(value, int | float | str | tuple)
            },
            [(w.shape, str(w.dtype), w.requires_grad) for w in part.parameters(recurse=False) if shapes],
        ]
        for part in module.modules()
    ]


def _digest(tensors: Iterable[Tensor], values: Any = None) -> str:
    digest = hashlib.sha256(to_json(values).encode())
    for tensor in tensors:
        digest.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()[:16]
