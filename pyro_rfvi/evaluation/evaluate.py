from collections.abc import Iterable, Mapping
from itertools import starmap
from typing import Any

import torch
from torch import Tensor

from ..data import inputs
from ..data.batches import Batches, Data
from ..models import Predictor
from ..novelty import Entropy
from ..predictions import Classification, ValuePrediction
from . import metrics

_ENTROPY = Entropy()


def evaluate(model: Predictor, test: Data, ood: Mapping[str, Data] | None = None, **options: Any) -> dict[str, float]:
    """Score a model on labelled `test` data, and on telling each foreign set in `ood` from them.

    Classes get `accuracy`, `nll`, `ece`, `classwise_ece`, `brier` and `selective_auc`. Values get `rmse`, `nll`,
    `crps` and `coverage` (of the 95% interval), in the targets' units. With several labels or values for an input,
    `nll` is of all together and the rest are averages over them.

    A foreign set `name` gets `auroc_<name>` and `fpr95_<name>` by `novelty`, and `auroc_entropy_<name>` by
    entropy, as in the papers; for values, by the predictive standard deviation.

    :param options: passed to `model.predict`, such as `samples=10`.
    """
    if ood is not None and not isinstance(ood, Mapping):
        raise TypeError(f'ood must map names to inputs, as in {{"svhn": x}}, got {type(ood).__name__}.')
    batches, gaps = model.batches(test, options.get("batch_size")).complete(), torch.zeros((), device="cpu")

    def score(x: inputs.Inputs, y: Tensor) -> dict[str, Tensor]:
        nonlocal gaps
        p = model.predict(x, **options)
        if isinstance(p, Classification):
            gaps = gaps + metrics.classwise_gaps(p.outcome_probs, p.outcomes(y))
        return example_scores(p, y, bool(ood))

    ordinary = _columns(batches, starmap(score, batches))
    results = summarise(ordinary)
    if "ece" in results:
        results["classwise_ece"] = metrics.classwise_ece(torch.stack(batches.gather(gaps)).sum(0), len(ordinary["nll"]))
    for name, data in (ood or {}).items():
        batches = model.batches(data, options.get("batch_size"))
        foreign = _columns(batches, (_strangeness(model.predict(x, **options)) for x in batches.unlabelled()))
        novelty, entropy = foreign["novelty"], foreign["entropy"]
        results[f"auroc_{name}"] = metrics.auroc(ordinary["novelty"], novelty)
        results[f"fpr95_{name}"] = metrics.fpr95(ordinary["novelty"], novelty)
        results[f"auroc_entropy_{name}"] = metrics.auroc(ordinary["entropy"], entropy)
    return results


def _columns(batches: Batches, chunks: Iterable[dict[str, Tensor]]) -> dict[str, Tensor]:
    """Each score for all the examples, also those that other processes hold."""
    own = inputs.collect(inputs.apply(lambda values: values.flatten().cpu().double(), chunk) for chunk in chunks)
    return inputs.collect(batches.gather(own))


def example_scores(p: Any, y: Tensor, with_strangeness: bool) -> dict[str, Tensor]:
    """What the metrics need to know of each example."""
    scores = _class_scores(p, y) if isinstance(p, Classification) else _value_scores(p, y)
    return {**scores, "nll": -p.log_prob(y), **(_strangeness(p) if with_strangeness else {})}


def _class_scores(p: Classification, y: Tensor) -> dict[str, Tensor]:
    probs, truth = p.outcome_probs, p.outcomes(y)
    confidence, answer = probs.max(-1)
    return {
        "correct": answer == truth,
        "confidence": confidence,
        "uncertainty": torch.special.entr(probs).sum(-1),
        "brier": probs.scatter_add(-1, truth.unsqueeze(-1), probs.new_full((*truth.shape, 1), -1)).square().sum(-1),
    }


def _value_scores(p: ValuePrediction, y: Tensor) -> dict[str, Tensor]:
    y = p.targets(y).reshape(p.mean.shape)
    low, high = p.interval(0.95)
    return {"error": p.mean - y, "crps": p.crps(y), "covered": (low <= y) & (y <= high)}


def _strangeness(p: Any) -> dict[str, Tensor]:
    return {"novelty": p.novelty, "entropy": _ENTROPY(p)}


def summarise(column: dict[str, Tensor]) -> dict[str, float]:
    """The metrics, from `example_scores`."""
    if "correct" in column:
        return {
            "accuracy": column["correct"].mean().item(),
            "nll": column["nll"].mean().item(),
            "ece": metrics.ece(column["confidence"], column["correct"]),
            "brier": column["brier"].mean().item(),
            "selective_auc": metrics.selective_auc(column["correct"], column["uncertainty"]),
        }
    return {
        "rmse": column["error"].square().mean().sqrt().item(),
        "nll": column["nll"].mean().item(),
        "crps": column["crps"].mean().item(),
        "coverage": column["covered"].mean().item(),
    }
