from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode


class TrainingRowsOnly(TorchFunctionMode):
    """While active, only the first `num_training` of `num_rows` inputs make BatchNorm's statistics.

    The other rows are normalised by the training rows' statistics, as an OOD input will be at prediction, and
    their gradients pass through those statistics. With the running ones as constants instead, a prior would push
    on the scale of the weights, which BatchNorm takes out again, and a strong one makes training diverge.
    """

    def __init__(self, num_training: int, num_rows: int) -> None:
        super().__init__()
        self.num_training, self.num_rows = num_training, num_rows

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is not functional.batch_norm or not kwargs["training"] or args[1] is None:
            return func(*args, **kwargs)
        return self._batch_norm(*args, **kwargs)

    def _batch_norm(
        self,
        x: Tensor,
        running_mean: Tensor,
        running_variance: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        training: bool,
        momentum: float,
        eps: float,
    ) -> Tensor:
        size = len(x) * self.num_training // self.num_rows  # a network may fold frames or tokens into the batch
        count = size * x.shape[2:].numel()
        if count < 2:
            raise ValueError(f"BatchNorm needs at least 2 values for each channel, got {count}: use larger batches.")
        mean, variance = _Moments.apply(x, size, running_mean.dtype)
        # Through `data`, as BatchNorm's own kernel does it: an earlier pass's graph may hold these tensors.
        running_mean.data.lerp_(mean.detach(), momentum)
        running_variance.data.lerp_(variance.detach() * (count / (count - 1)), momentum)

        # The fused kernel takes its statistics as constants, so their gradients go through its weight and bias.
        slope = (variance + eps).rsqrt() * (1 if weight is None else weight)
        scale = slope * (variance.detach() + eps).sqrt()
        shift = slope * (mean.detach() - mean) + (0 if bias is None else bias)
        return functional.batch_norm(x, mean.detach(), variance.detach(), scale, shift, training=False, eps=eps)


class _Moments(torch.autograd.Function):
    """Each channel's mean and variance over x[:size], with a backward pass that reads x once."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, size: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        if x.is_cpu:  # where `var_mean` is several times slower than BatchNorm's own kernel
            unused = x.new_zeros(2, x.shape[1], dtype=dtype)  # running statistics, which set the precision
            mean, variance = torch.batch_norm_update_stats(x[:size], unused[0], unused[1], 0.0)
        else:
            variance, mean = torch.var_mean(x[:size].to(dtype), [0, *range(2, x.ndim)], correction=0)
        ctx.size, ctx.count = size, size * x.shape[2:].numel()
        ctx.save_for_backward(x, mean)
        return mean, variance

    @staticmethod
    def backward(ctx: Any, of_mean: Tensor, of_variance: Tensor) -> tuple[Tensor, None, None]:
        x, mean = ctx.saved_tensors
        slope, offset = 2 * of_variance / ctx.count, of_mean / ctx.count
        # slope · (x - mean) + offset, as a normalisation whose variance and eps add up to 1
        gradient = functional.batch_norm(x, mean, torch.full_like(mean, 0.5), slope, offset, eps=0.5)
        gradient[ctx.size :] = 0
        return gradient, None, None
