"""Training only the last layer, on features that are computed once."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from ..data import Examples, Tensors, copies
from ..likelihoods import Gaussian
from ..models import BNN, Predictor
from ..runtime import distributed, seeded
from ..runtime.private import DropoutNd, NormBase
from .splits import Splits


def is_frozen(bnn: BNN, was_asked: bool) -> bool:
    """Whether training leaves the backbone alone. One without weights may still have dropout or statistics."""
    weights = list(bnn.backbone.parameters())
    if weights or was_asked:
        return not any(weight.requires_grad for weight in weights)
    return not any(isinstance(layer, NormBase | DropoutNd) for layer in bnn.backbone.modules())


def hold_frozen_statistics(network: nn.Module) -> None:
    """Put each BatchNorm layer whose weights are frozen in eval mode, so that all of it stays as it is."""
    for layer in network.modules():
        if isinstance(layer, NormBase) and layer.affine and not any(p.requires_grad for p in layer.parameters()):
            layer.eval()


def cache_features(bnn: BNN, splits: Splits, channel_stats: bool = False) -> tuple[BNN, Splits]:
    """A model that shares all but the backbone with `bnn`, and the splits with that backbone's features as inputs.

    :param channel_stats: whether to keep those of the rows that calibration reads.
    """
    # The real likelihood joins afterwards, since the constructor would move it to the default device.
    with seeded(0, torch.device("cpu")):
        last = BNN(nn.Identity(), bnn.num_features, Gaussian(), bnn.num_data, weight_noise=bnn.weight_noise)
    last.likelihood, last.posterior, last.calibration = bnn.likelihood, bnn.posterior, bnn.calibration
    last.bayesian, last.has_outside_likelihood = bnn.bayesian, bnn.has_outside_likelihood
    train, sample_stats = _read(bnn, splits.train, splits.sample_rows, channel_stats)
    validation, stats = None, None
    if splits.validation is not None:
        rows = torch.arange(len(splits.validation), device="cpu")
        validation, stats = _read(bnn, splits.validation, rows, channel_stats)
    return last, _CachedSplits(train, validation, splits.sample_rows, stats, sample_stats, objection=splits.objection)


@dataclass(frozen=True)
class _CachedSplits(Splits):
    """Splits whose inputs are a frozen backbone's features. They keep any channel statistics for calibration."""

    validation_stats: Tensor | None
    sample_stats: Tensor | None

    def _fit_calibration(self, model: Predictor, held_out: Examples, widen: float) -> None:
        (raw, y), (sample, sample_y) = model.read(held_out.data), model.read(self.sample.data)
        raw = replace(raw, channel_stats=self.validation_stats)
        sample = replace(sample, channel_stats=self.sample_stats)
        groups = copies.blocks(held_out) if held_out.groups is None else held_out.groups
        discriminant = model.calibration.with_discriminant
        model.calibrate_on(raw, y, (sample, sample_y), None, discriminant, held_out.weights, groups, widen)


def _read(bnn: BNN, examples: Examples, chosen: Tensor, channel_stats: bool) -> tuple[Tensors, Tensor | None]:
    """The examples with their features as inputs, and if asked the `chosen` rows' channel statistics, in order."""
    batches = bnn.batches(examples.shard)
    rows = torch.arange(len(examples), device="cpu")
    rows = rows[distributed.rank() :: distributed.world_size()] if batches.is_shard else rows
    wanted = torch.isin(rows, chosen)
    features, targets, all_stats, start = [], [], [], 0
    for x, y in batches:
        h, stats = bnn.features_and_stats(x, channel_stats)
        features.append(h.cpu())
        targets.append(y.cpu())
        if stats is not None:
            all_stats.append(stats.cpu()[wanted[start : start + len(y)]])
        start += len(y)

    def in_order(chunks: list[Tensor], their_rows: Tensor) -> Tensor:
        """All the processes' chunks together."""
        values, places = (torch.cat(batches.gather(part)) for part in (torch.cat(chunks), their_rows))
        return values[places.argsort()] if batches.is_shard else values

    y, h = in_order(targets, rows), in_order(features, rows)
    cached = Tensors(y, examples.batch_size, h, weights=examples.weights, groups=examples.groups).to(bnn.posterior.loc)
    return cached, in_order(all_stats, rows[wanted]).to(bnn.posterior.loc) if all_stats else None
