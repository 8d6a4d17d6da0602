from __future__ import annotations

from collections.abc import Iterable, Mapping
from itertools import starmap

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from ..data import Batches, Data, inputs
from ..models import Predictor
from ..novelty import Entropy
from ..predictions import Classification, Prediction
from . import metrics

Scores = dict[str, Tensor]

_ENTROPY = Entropy()


def evaluate(
    model: Predictor, test: Data, ood: Mapping[str, Data] | None = None, **options: int | None
) -> dict[str, float]:
    """Score a model on labelled `test` data, and on telling each out-of-distribution set in `ood` from them.

    Classes get `accuracy`, `nll`, `ece`, `classwise_ece`, `brier` and `selective_auc`. Values get `rmse`, `nll`,
    `crps` and `coverage` (of the 95% interval), in the targets' units. With several labels or values for an input,
    `nll` is of all together and the rest are averages over them.

    An OOD set `name` gets `auroc_<name>` and `fpr95_<name>` by `novelty`, and `auroc_entropy_<name>` by
    entropy, as in the papers; for values, by the predictive standard deviation.

    :param options: passed to `model.predict`, such as `samples=10`.
    """
    if ood is not None and not isinstance(ood, Mapping):
        raise TypeError(f'ood must map names to inputs, as in {{"svhn": x}}, got {type(ood).__name__}.')
    batches, gaps = model.batches(test, options.get("batch_size")).complete(), torch.zeros((), device="cpu")

    def score(x: inputs.Inputs, y: Tensor) -> Scores:
        nonlocal gaps
        p = model.predict(x, **options)
        gaps = gaps + classwise_gaps(p, y)
        return example_scores(p, y) | (_ood_scores(p) if ood else {})

    inside = _collected(batches, starmap(score, batches))
    results = summarise(inside, torch.stack(batches.gather(gaps)).sum(0))
    for name, data in (ood or {}).items():
        batches = model.batches(data, options.get("batch_size"))
        outside = _collected(batches, (_ood_scores(model.predict(x, **options)) for x in batches.unlabelled()))
        results[f"auroc_{name}"] = metrics.auroc(inside["novelty"], outside["novelty"])
        results[f"fpr95_{name}"] = metrics.fpr95(inside["novelty"], outside["novelty"])
        results[f"auroc_entropy_{name}"] = metrics.auroc(inside["entropy"], outside["entropy"])
    return results


def example_scores(p: Prediction, y: Tensor | ArrayLike) -> Scores:
    """What the metrics need to know of each answer. Each of an input's several labels or values is one answer."""
    if isinstance(p, Classification):
        probs, truth = p.outcome_probs, p.outcomes(y).unsqueeze(-1)
        confidence, answer = probs.max(-1, keepdim=True)
        scores = {
            "correct": answer == truth,
            "confidence": confidence,
            "uncertainty": torch.special.entr(probs).sum(-1),
            "brier": probs.scatter_add(-1, truth, probs.new_full(truth.shape, -1)).square().sum(-1),
        }
    else:
        truth = p.targets(y).reshape(p.mean.shape)
        low, high = p.interval(0.95)
        scores = {"error": p.mean - truth, "crps": p.crps(y), "covered": (low <= truth) & (truth <= high)}
    return _flat(**scores, nll=-p.log_prob(y))


def classwise_gaps(p: Prediction, y: Tensor) -> Tensor:
    """`metrics.classwise_gaps`, which add up over batches; 0 for values."""
    if isinstance(p, Classification):
        return metrics.classwise_gaps(p.outcome_probs, p.outcomes(y))
    return torch.zeros((), device="cpu")


def summarise(scores: Scores, gaps: Tensor) -> dict[str, float]:
    """The metrics, from `example_scores` and `classwise_gaps`."""
    if "correct" in scores:
        return {
            "accuracy": scores["correct"].mean().item(),
            "nll": scores["nll"].mean().item(),
            "ece": metrics.ece(scores["confidence"], scores["correct"]),
            "brier": scores["brier"].mean().item(),
            "selective_auc": metrics.selective_auc(scores["correct"], scores["uncertainty"]),
            "classwise_ece": metrics.classwise_ece(gaps, len(scores["nll"])),
        }
    return {
        "rmse": scores["error"].square().mean().sqrt().item(),
        "nll": scores["nll"].mean().item(),
        "crps": scores["crps"].mean().item(),
        "coverage": scores["covered"].mean().item(),
    }


def _ood_scores(p: Prediction) -> Scores:
    return _flat(novelty=p.novelty, entropy=_ENTROPY(p))


def _flat(**scores: Tensor) -> Scores:
    return {name: values.flatten().cpu().double() for name, values in scores.items()}


def _collected(batches: Batches, chunks: Iterable[Scores]) -> Scores:
    """Each score for all the examples, also those that other processes hold."""
    return inputs.collect(batches.gather(inputs.collect(chunks)))
