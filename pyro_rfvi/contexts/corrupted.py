from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..data import Inputs, inputs
from .base import InputContext, random_rows
from .corruptions import IMAGE_CORRUPTIONS, TABLE_CORRUPTIONS, shuffle_columns

Corruption = Callable[[Tensor], Tensor]


class Corrupted(InputContext):
    """Corrupted copies of training inputs, which need no outside data.

    :param corruptions: functions from a batch to a batch of the same shape, which share the points equally.
        By default, images (B, C, H, W) get `corruptions.IMAGE_CORRUPTIONS` and other floats `TABLE_CORRUPTIONS`.
        In a mapping every floating-point entry is corrupted; if it has none, the first entry's tokens are shuffled
        between examples.
    """

    def __init__(
        self, corruptions: Sequence[Corruption] | None = None, *, size: int = 32, with_batch: bool = False
    ) -> None:
        super().__init__(size, with_batch)
        if callable(corruptions):
            raise TypeError(f"corruptions must be a list of functions, got {corruptions!r}: put it in brackets.")
        if corruptions is not None and not corruptions:
            raise ValueError("corruptions is empty: pass at least one function, or None for the defaults.")
        self.corruptions = None if corruptions is None else tuple(corruptions)

    def new_inputs(self, x: Inputs) -> Inputs:
        source = random_rows(x, self.size)
        entries = inputs.tensors(source)
        chosen = [tensor for tensor in entries if tensor.is_floating_point()] or entries[:1]
        return inputs.apply(
            lambda tensor: self._corrupt(tensor) if any(tensor is c for c in chosen) else tensor, source
        )

    def _corrupt(self, x: Tensor) -> Tensor:
        corruptions = self.corruptions or _defaults(x)
        order = torch.randperm(len(corruptions), device="cpu").tolist()
        # Some corruptions mix examples, so each gets at least two.
        shares = x.tensor_split(min(len(order), max(len(x) // 2, 1)))
        return torch.cat([corruptions[index](share) for index, share in zip(order, shares, strict=False)])


def _defaults(x: Tensor) -> Sequence[Corruption]:
    if not x.is_floating_point():
        return (shuffle_columns,)
    if x.ndim == 4:
        return IMAGE_CORRUPTIONS
    # Shuffling a table's only column would give the training inputs back.
    return [corrupt for corrupt in TABLE_CORRUPTIONS if corrupt is not shuffle_columns or x.shape[1:].numel() > 1]
