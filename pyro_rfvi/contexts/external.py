from typing import Any

import torch
from torch import Tensor
from torch.utils.data import IterableDataset

from ..data import Batches, Data, Inputs, forms, inputs
from .base import InputContext, random_rows


class External(InputContext):
    """Examples of an outside data set, mixed with training inputs: (1 - α) x_train + α x_outside.

    Never score novelty on a set that was a context.

    :param data: inputs prepared as the training inputs are; targets are ignored. A Dataset is read as it is
        needed, and a DataLoader once, into memory.
    :param mixing: the paper's α.
    """

    def __init__(self, data: Data, mixing: float = 1.0, *, size: int = 32, with_batch: bool = False) -> None:
        super().__init__(size, with_batch)
        if not 0 < mixing <= 1:
            raise ValueError(f"mixing must be above 0 and at most 1, got {mixing}.")
        self.mixing = mixing
        batches = Batches(data)
        self.indexed = batches.whole is None and forms.is_dataset(data) and not isinstance(data, IterableDataset)
        self.data: Any = data if self.indexed else inputs.concatenate(list(batches.unlabelled()))

    def new_inputs(self, x: Inputs) -> Inputs:
        inside, outside = random_rows(x, self.size), self._draw()
        if isinstance(inside, Tensor) or isinstance(outside, Tensor):
            return self._mix(inside, outside)
        return {key: self._mix(value, outside.get(key)) for key, value in inside.items()}

    def _draw(self) -> Inputs:
        if not self.indexed:
            return random_rows(self.data, self.size)
        rows = torch.randint(len(self.data), (self.size,), device="cpu").tolist()
        return forms.unpack(forms.collate([self.data[row] for row in rows], None))[0]

    def _mix(self, inside: Any, outside: Any) -> Tensor:
        shapes = [tuple(x.shape[1:]) if isinstance(x, Tensor) else type(x).__name__ for x in (inside, outside)]
        if shapes[0] != shapes[1] or inside.is_floating_point() != outside.is_floating_point():
            raise ValueError(
                f"The outside examples are {shapes[1]} and the training ones {shapes[0]}: prepare both alike, "
                "to one shape and one kind of number."
            )
        if self.mixing == 1:
            return outside.to(inside)
        if not inside.is_floating_point():
            raise TypeError(f"Integer inputs cannot be mixed: use mixing=1, not {self.mixing}.")
        return inside.lerp(outside.to(inside), self.mixing)
