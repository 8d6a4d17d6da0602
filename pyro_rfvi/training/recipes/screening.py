"""Which corruptions turn this task's inputs into ones that have no answer."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ...calibration import Calibration
from ...contexts.corrupted import Corruption
from ...data import inputs
from ...data.examples import Examples
from ...models import BNN
from ...predictions import Prediction
from ...runtime import distributed

NUM_ORDINARY, NUM_CORRUPTED = 512, 128
MAX_KEPT_SKILL, MIN_STRANGENESS = 0.5, 0.6


@torch.no_grad()
def destructive(corruptions: Sequence[Corruption], bnn: BNN, examples: Examples) -> list[Corruption]:
    """The corruptions that a half-trained classifier can safely be told it knows nothing about.

    One is left out if the label survives it, as when a texture is transposed, or if its results look like ordinary
    inputs, as when upright stripes turn into level ones and both are classes.
    """
    rows = torch.randperm(len(examples), device="cpu")[:NUM_ORDINARY]
    ordinary, labels = bnn.read(examples.sample(rows).data)
    if len(labels) < 2:
        return []
    yardstick = Calibration().to(ordinary.loc)
    yardstick.fit([ordinary], labels, labels.long().flatten())
    reference = yardstick.reference()
    assert reference is not None
    batches = list(bnn.batches(examples.sample(rows[:NUM_CORRUPTED]).data))
    y = torch.cat([y for _, y in batches])

    def is_destructive(corrupt: Corruption) -> bool:
        p = Prediction.concatenate([bnn.raw_prediction(inputs.apply(corrupt, bnn.as_inputs(x))) for x, _ in batches])
        novelty = replace(p.rescaled(*yardstick.factors()), reference=reference).novelty
        strangeness = torch.searchsorted(reference.novelties, novelty).float().mean() / len(labels)  # an AUROC
        return _skill(p, y) < MAX_KEPT_SKILL * _skill(ordinary, labels) and strangeness.item() > MIN_STRANGENESS

    verdicts = distributed.gather([is_destructive(corrupt) for corrupt in corruptions])[0]
    return [corrupt for corrupt, verdict in zip(corruptions, verdicts, strict=True) if verdict]


def _skill(p: Prediction, y: Tensor) -> float:
    """The accuracy, less that of the same answers in a random order."""
    matches = p.loc.mean(0).argmax(-1).cpu().unsqueeze(1) == y.cpu().flatten()
    return (matches.diagonal().float().mean() - matches.float().mean()).item()
