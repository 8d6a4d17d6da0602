"""Inputs far from unit size, from which a new network learns badly or not at all."""

import torch
from torch import Tensor, nn

from ..data import Examples, Inputs, inputs
from ..models import BNN
from ..networks.cut import Tap
from ..networks.hooks import hooked
from ..networks.standardize import Standardize
from ..runtime import evaluating, in_float64
from ..runtime.private import ConvNd, NormBase

LARGE = 8.0
"""A column with a larger standard deviation is standardised."""
FAINT = 0.2
"""So is one with a smaller standard deviation than this, unless it is one of many such."""
HUGE = 30.0
"""Values of this root mean square are refused where they cannot be standardised."""

_SENSITIVE = (nn.Linear, ConvNd, nn.RNNBase, nn.RNNCellBase, nn.MultiheadAttention, Tap)
_INDIFFERENT = (NormBase, nn.LayerNorm, nn.GroupNorm, nn.RMSNorm, nn.Embedding, nn.EmbeddingBag)


@torch.no_grad()
def standardize_inputs(bnn: BNN, x: Inputs, sample: Examples) -> None:
    """Put a `Standardize` layer before an untrained network, if its first layer would get inputs of awkward sizes.

    :param x: a batch from all over the data.
    :param sample: more of them, for the statistics of a table's columns.
    """
    few = bnn.as_inputs(inputs.take(x, slice(8)))
    layer, arrived = _first_layer(bnn.backbone, few)
    is_fixed = not all(weight.requires_grad for weight in layer.parameters())
    if is_fixed or not (isinstance(layer, _SENSITIVE) and isinstance(arrived, Tensor)):
        return
    columns = arrived.movedim(1, -1) if isinstance(layer, ConvNd) else arrived
    if not (isinstance(x, Tensor) and isinstance(few, Tensor) and _is_rearranged(few, arrived)):
        _check_size(columns)
        return
    shape = _shape_of_columns(x, columns.shape[-1], channels_first=isinstance(layer, ConvNd))
    if x.ndim == 2:
        x = inputs.collect(bnn.batches(sample.data).unlabelled())
    assert isinstance(x, Tensor)
    axes = [axis - len(shape) for axis, size in enumerate(shape) if size > 1]
    table = x.movedim(axes, list(range(-len(axes), 0))).reshape(-1, shape.numel())
    shift, unit = column_scales(table[:: len(table) // 8191 + 1].cpu().double())
    if shift.any() or (unit != 1).any():
        if x.dtype.itemsize > few.dtype.itemsize:
            _check_digits(shift, unit, few.dtype)
        first = Standardize(shape).to(few)
        first.shift.copy_(shift.view(shape))
        first.unit.copy_(unit.view(shape))
        bnn.backbone.network = nn.Sequential(first, bnn.backbone.get_submodule("network"))


def column_scales(table: Tensor) -> tuple[Tensor, Tensor]:
    """The shift and the unit, both (D,), for a table (N, D). They are 0 and 1 for columns that are fine as they are.

    A column is standardised if std > LARGE, std < min(FAINT, 0.5 / √D) or |mean| > 2 max(std, 1). If any is, so is
    each one with a value beyond ±LARGE. The outer 1% on each side is clipped, so that an outlier does not squash it.
    """
    ordered, last = table.sort(0).values, len(table) - 1
    low, lower_quartile, upper_quartile, high = (ordered[round(share * last)] for share in (0.01, 0.25, 0.75, 0.99))
    spread, mean = torch.std_mean(table.clamp(low, high), 0, correction=0)
    spread = torch.where(high > low, spread, ordered[-1] - ordered[0])
    std, varies = table.std(0, correction=0), spread > 1e-12 * mean.abs()
    # Rare one-hot columns and the borders of images are rightly small, as is each of an embedding's many columns.
    is_dense = varies & (upper_quartile > lower_quartile)
    is_faint = is_dense & (std.maximum(spread) < min(FAINT, 0.5 / table.shape[1] ** 0.5))
    is_awkward = is_faint | (std.minimum(spread) > LARGE) | (mean.abs() > 2 * spread.clamp_min(1))
    changed = is_awkward | (is_awkward.any() & (table.abs().amax(0) > LARGE))
    unit = torch.where(is_dense, spread, spread.clamp_min(1))
    fine = spread[is_dense & ~changed]
    if len(fine) and fine.median() < FAINT:  # at a size of 1, an embedding's dead columns would drown out the others
        unit = torch.where(is_faint, unit / fine.median(), unit)
    return mean * changed, torch.where(changed, unit, 1.0)


def check_normalized(x: Inputs, name: str) -> None:
    """Raise if images for the pretrained network `name` are plainly not as its preprocessing gives them."""
    size = max(tensor.abs().max().item() for tensor in inputs.tensors(x))
    if size > HUGE:
        raise ValueError(
            f"The images hold values up to {size:g}, and {name} was trained on normalised ones: pass PIL images or an "
            "ImageFolder, or apply the preprocessing that networks.from_timm gives."
        )


def _first_layer(backbone: nn.Module, x: Inputs) -> tuple[nn.Module, object]:
    """The first layer with weights or statistics that runs, and what it is given."""
    calls: list[tuple[nn.Module, object]] = []

    def note(layer: nn.Module, args: tuple[object, ...], _: object) -> None:
        if not calls:
            calls.append((layer, args[0] if args else None))

    with hooked(backbone, _SENSITIVE + _INDIFFERENT, note), evaluating(backbone):
        inputs.call(backbone, x)
    return calls[0]


def _is_rearranged(x: Tensor, arrived: Tensor) -> bool:
    """Whether the network has only moved the values about, and has not scaled, chosen or encoded them."""
    if (x.dtype, x.numel()) != (arrived.dtype, arrived.numel()):
        return False
    x, arrived = x.flatten(), arrived.flatten()
    return torch.equal(x, arrived) or torch.equal(x.sort().values, arrived.sort().values)


def _shape_of_columns(x: Tensor, width: int, channels_first: bool) -> torch.Size:
    """The part of an example that becomes a layer's `width` columns or channels: all of it, one axis, or none."""
    shape = x.shape[1:]
    if shape.numel() == width:
        return shape
    axes = [axis for axis, size in enumerate(shape) if size == width]
    return torch.Size([width, *[1] * (len(shape) - 1 - axes[0 if channels_first else -1])] if axes else [1])


def _check_size(columns: Tensor) -> None:
    size = in_float64(columns.reshape(-1, columns.shape[-1])).square().mean(0).max().sqrt().item()
    if size > HUGE:
        raise ValueError(
            f"The network's first layer with weights gets unscaled values of size {size:.3g}, and would learn badly: "
            "bring each column or channel to about mean 0 and standard deviation 1, or pass standardize=False."
        )


def _check_digits(shift: Tensor, unit: Tensor, dtype: torch.dtype) -> None:
    lost = (unit != 1) & (shift.abs() * torch.finfo(dtype).eps > 0.1 * unit)
    if lost.any():
        column = int(lost.nonzero()[0])
        raise ValueError(
            f"Input column {column} is {shift[column]:.6g} ± {unit[column]:.3g}, and the network's {dtype} would round "
            "its differences away: subtract its mean first, or pass network.double()."
        )
