"""Which corruptions turn this task's inputs into ones that have no answer."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...calibration import Calibration
from ...contexts.corrupted import Corruption
from ...data import Examples, inputs
from ...models import BNN
from ...novelty import InDistribution, Joint
from ...predictions import Prediction
from ...runtime import distributed

NUM_CLEAN, NUM_CORRUPTED = 512, 128
MAX_KEPT_SKILL, MIN_AUROC = 0.5, 0.6


@torch.no_grad()
def destructive(corruptions: Sequence[Corruption], bnn: BNN, examples: Examples) -> list[Corruption]:
    """The corruptions that a half-trained classifier can safely be told it knows nothing about.

    One is left out if the label survives it, as when a texture is transposed, or if its results look
    in-distribution, as when upright stripes turn into level ones and both are classes.
    """
    rows = torch.randperm(len(examples), device="cpu")[:NUM_CLEAN]
    clean, labels = bnn.read(examples.sample(rows).data, channel_stats=True)
    if len(labels) < 2:
        return []
    calibration = Calibration().to(clean.loc)
    calibration.fit(InDistribution(clean, labels.long().flatten(), len(labels)), labels, Joint())
    batches = list(bnn.batches(examples.sample(rows[:NUM_CORRUPTED]).data))
    y = torch.cat([y for _, y in batches])

    def is_destructive(corrupt: Corruption) -> bool:
        p = Prediction.concatenate(
            [bnn.raw_prediction(inputs.apply(corrupt, bnn.as_inputs(x)), True) for x, _ in batches]
        )
        auroc = torch.searchsorted(calibration.conformal.novelty, calibration(p).novelty).float().mean() / len(labels)
        return _skill(p, y) < MAX_KEPT_SKILL * _skill(clean, labels) and auroc.item() > MIN_AUROC

    verdicts = distributed.gather([is_destructive(corrupt) for corrupt in corruptions])[0]
    return [corrupt for corrupt, verdict in zip(corruptions, verdicts, strict=True) if verdict]


def _skill(p: Prediction, y: Tensor) -> float:
    """The accuracy, less that of the same answers in a random order."""
    matches = p.loc.mean(0).argmax(-1).cpu().unsqueeze(1) == y.cpu().flatten()
    return (matches.diagonal().float().mean() - matches.float().mean()).item()
