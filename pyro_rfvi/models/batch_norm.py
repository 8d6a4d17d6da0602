"""Keeping context inputs out of BatchNorm's statistics."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode


class TrainingRowsOnly(TorchFunctionMode):
    """While active, only the first `num_training` of `num_rows` inputs make BatchNorm's statistics.

    The other rows are normalised by the running statistics, as a foreign input will be at prediction.
    """

    def __init__(self, num_training: int, num_rows: int) -> None:
        super().__init__()
        self.num_training, self.num_rows = num_training, num_rows

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is not functional.batch_norm or not kwargs["training"] or args[1] is None:
            return func(*args, **kwargs)
        return self._batch_norm(*args, **kwargs)

    def _batch_norm(self, x: Tensor, mean: Tensor, variance: Tensor, **options: Any) -> Tensor:
        size = len(x) * self.num_training // self.num_rows  # a network may fold frames or tokens into the batch
        training, context = x.split([size, len(x) - size])
        training = functional.batch_norm(training, mean, variance, **options)
        context = functional.batch_norm(context, mean.clone(), variance.clone(), **{**options, "training": False})
        return torch.cat([training, context])
