"""Telling from a network's weights whether it is still as its initialiser drew it."""

import math
from collections.abc import Iterator
from itertools import chain
from typing import Any

from torch import Tensor, nn

from ..runtime.private import ConvNd

DRAWN_LAYERS = (nn.Linear, ConvNd, nn.RNNBase, nn.RNNCellBase, nn.MultiheadAttention)

SIGMAS, CHANCE = 5.0, 1e-6
"""How far a statistic of a true draw may be off, in standard errors and as a probability."""
ROUNDING = 1 + 2**-8
"""The most by which a draw has changed, if it has been through bfloat16."""
ROUND_SCALES = (0.001, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1.0)
MIN_WEIGHTS = 128
"""With fewer weights, even trained ones match some classic initialiser, so only torch's default is tried."""


def is_untouched(network: nn.Module) -> bool:
    """Whether its biases, gains and weight matrices are all as a stock initialiser leaves them."""
    vectors, matrices = list(_vectors(network)), list(_matrices(network))
    if any(_has_moved(*vector) for vector in vectors):
        return False
    if any(len(values) > 1 and (values == values[0]).all() for values, _ in vectors):
        return all(_is_noise(weight) for weight, _ in matrices)  # one step of training would have moved that constant
    if sum(weight.numel() for weight, _ in matrices) < MIN_WEIGHTS:
        return has_default_matrices(network)
    return has_stock_matrices(network)


def has_default_matrices(network: nn.Module) -> bool:
    """Whether each weight matrix is drawn as torch's default draws it."""
    return all(_is_uniform(_sample(weight), bound) for weight, bound in _matrices(network))


def has_stock_matrices(network: nn.Module) -> bool:
    """Whether each weight matrix is drawn as torch's default or a classic initialiser draws it."""
    return all(_is_uniform(_sample(weight), bound) or _is_classic(weight) for weight, bound in _matrices(network))


def looks_trained(network: nn.Module) -> bool:
    """Whether most of its biases and gains have moved or, if it has none, its matrices have."""
    if _is_one_draw([values for values, _ in _drawn(network)]):
        return False
    votes = [_has_moved(*vector) for vector in _vectors(network)]
    return 2 * sum(votes) >= len(votes) if votes else not is_untouched(network)


def _is_one_draw(parts: list[Tensor]) -> bool:
    """Whether all weights and biases have one round scale, such as a loop over `nn.init.normal_(p, 0, 0.1)` gives."""
    sizes = [(values.square().mean().sqrt(), len(values)) for values in map(_sample, parts)]
    return sum(part.ndim > 1 for part in parts) > 1 and any(
        all((size / std).log().abs() < SIGMAS / math.sqrt(4 * count) for size, count in sizes) for std in ROUND_SCALES
    )


def _has_moved(values: Tensor, bound: float) -> bool:
    """Whether a vector is neither a constant, nor torch's default draw, nor such a draw partly set to a constant."""
    is_filled = values == values.mode().values
    if is_filled.all():
        return False
    return not _is_uniform(values[~is_filled] if is_filled.sum() >= max(len(values) / 4, 2) else values, bound)


def _is_uniform(values: Tensor, bound: float) -> bool:
    """Whether the values' maximum, mean and variance are those of a draw from U(-bound, bound)."""
    largest, error = values.abs().max().item(), SIGMAS / math.sqrt(len(values))
    if not bound * CHANCE ** (1 / len(values)) / ROUNDING < largest <= bound * ROUNDING:
        return False
    scaled = values * math.sqrt(3) / bound
    return bool(scaled.mean().abs() < error and (scaled.square().mean() - 1).abs() < error)


def _is_classic(weight: Tensor) -> bool:
    """Whether it is Glorot's, LeCun's or He's draw, orthogonal, or normal with a customary deviation."""
    values, fan_in, fan_out = _sample(weight), weight[0].numel(), weight[:, 0].numel()
    glorot = 2 / (fan_in + fan_out)
    stds = [math.sqrt(variance) for variance in (glorot, 2 * glorot, 1 / fan_in, 2 / fan_in, 2 / fan_out)]
    if not values.any() or any(_is_uniform(values, math.sqrt(3) * std) for std in stds):
        return True
    stds += [max(len(weight), fan_in) ** -0.5, 0.01, 0.02]
    error = SIGMAS / math.sqrt(2 * len(values))
    has_scale = any((values.square().mean().sqrt() / std).log().abs() < error for std in stds)
    return has_scale and _is_noise(weight) and _excess_kurtosis(values) > -4 * error


def _is_noise(weight: Tensor) -> bool:
    """Whether it is all zeros, or of any scale but centred and with no heavier tails than a normal draw."""
    values = _sample(weight)
    error = SIGMAS / math.sqrt(len(values))
    is_centred = bool(values.mean().abs() < error * values.square().mean().sqrt())
    return not values.any() or (is_centred and _excess_kurtosis(values) < 10 * error)


def _excess_kurtosis(values: Tensor) -> float:
    """0 for a normal draw and -1.2 for a uniform one. Its error is about 5 / √n, and skewed to the right."""
    return (values.pow(4).mean() / values.square().mean().square()).item() - 3


def _sample(weight: Tensor) -> Tensor:
    """Some of the values, without the rarest: `trunc_normal_` puts one in millions far out, at its limit."""
    values = weight.flatten()[:: weight.numel() // 100_000 + 1].cpu().double()
    limit = values.abs().topk(len(values) // 10_000 + 1).values[-1]
    return values.clamp(-limit, limit)


def _vectors(network: nn.Module) -> Iterator[tuple[Tensor, float]]:
    """The biases, and the gains of normalisation layers, with the bound within which torch draws each."""
    norms = (layer for layer in network.modules() if "Norm" in type(layer).__name__)
    gains = ((values.detach(), 0.0) for layer in norms for values in layer.parameters(recurse=False))
    biases = ((values, bound) for values, bound in _drawn(network) if values.ndim == 1)
    return ((values.flatten().cpu(), bound) for values, bound in chain(gains, biases))


def _matrices(network: nn.Module) -> Iterator[tuple[Tensor, float]]:
    return ((values, bound) for values, bound in _drawn(network) if values.ndim > 1)


def _drawn(network: nn.Module) -> Iterator[tuple[Tensor, float]]:
    for layer in network.modules():
        if isinstance(layer, DRAWN_LAYERS):
            drawn: Any = layer
            fan_in = getattr(drawn, "hidden_size", 0) or getattr(drawn, "embed_dim", 0) or drawn.weight[0].numel()
            for name, values in layer.named_parameters(recurse=False):
                if name != "weight_g":  # the lengths that `weight_norm` keeps
                    yield values.detach(), fan_in**-0.5
