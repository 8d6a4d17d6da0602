import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Self

import pyro
import pyro.distributions as dist
import torch
from numpy.typing import ArrayLike
from pyro import poutine
from pyro.contrib import gp
from pyro.params.param_store import ParamStoreDict
from torch import Tensor

from ..contexts import Box, Context, Points
from ..contexts.base import random_rows
from ..data import Inputs, as_tensor, check_positive
from ..distributions import joint_normal
from ..runtime import in_float64, moved_to
from .base import KLWeight, Prior


class GPPrior(Prior):
    """A Gaussian process on the flattened inputs, for each output: f_k ~ N(0, K + jitter · I).

    The posterior's covariance gets the same jitter. `GPPrior.fit` chooses the kernel's hyperparameters.

    :param kernel: one of `pyro.contrib.gp.kernels`. It is copied and frozen.
    :param context: of inputs; by default a `Box` with the training batch.
    """

    needs_inputs = True

    def __init__(
        self,
        kernel: gp.kernels.Kernel,
        context: Context | None = None,
        kl_weight: KLWeight = "elbo",
        *,
        jitter: float = 1e-2,
        relative: bool = False,
    ) -> None:
        check_positive(jitter=jitter)
        if not isinstance(kernel, gp.kernels.Kernel):
            raise TypeError(f"kernel must be one of pyro.contrib.gp.kernels, got {type(kernel).__name__}.")
        super().__init__(context or Box(with_batch=True), kl_weight, relative=relative)
        self.kernel, self.jitter = copy.deepcopy(kernel).requires_grad_(False), jitter
        self.kernel.set_mode("guide")  # a hyperparameter with a prior would otherwise be drawn anew at each step

    @classmethod
    def fit(
        cls,
        x: ArrayLike | Inputs,
        f: ArrayLike,
        kernel: gp.kernels.Kernel | None = None,
        *,
        max_rows: int = 500,
        steps: int = 100,
        **options: Any,
    ) -> Self:
        """The prior whose kernel maximises the marginal likelihood of a GP regression from x to f.

        :param f: (N,) or (N, Q) values in the units of the network's outputs, such as standardised targets.
        :param kernel: where the search starts; by default an RBF with a length scale for each input.
        :param max_rows: a random sample of at most this many rows is used.
        :param options: passed to the constructor.
        """
        check_positive(max_rows=max_rows, steps=steps)
        x, f = as_tensor(x), as_tensor(f)
        if len(x) != len(f) or not (x.isfinite().all() and f.isfinite().all()):
            raise ValueError(
                f"x and f must be finite and of one length, got shapes {tuple(x.shape)} and {tuple(f.shape)}."
            )
        rows: Any = random_rows({"x": x.cpu(), "f": f.cpu()}, min(max_rows, len(x)))
        x, f = (values.reshape(len(values), -1).double() for values in rows.values())
        size = f.square().mean().clamp_min(1e-12)
        if kernel is None:
            spread = x.std(0, correction=0)
            kernel = gp.kernels.RBF(x.shape[1], size, torch.where(spread > 0, spread, 1.0) * x.shape[1] ** 0.5)
        with _apart_from_pyro(), torch.enable_grad():
            regression = gp.models.GPRegression(
                x, f.T, copy.deepcopy(kernel).to(x), noise=0.1 * size, jitter=1e-6 * size.item()
            )
            gp.util.train(regression, torch.optim.Adam(regression.parameters(), lr=0.1), num_steps=steps)
        return cls(regression.kernel, **options)

    @torch.no_grad()
    def distribution(self, points: Points) -> dist.MultivariateNormal:
        if not isinstance(points.inputs, Tensor):
            raise TypeError("GPPrior needs inputs that are one tensor, not a mapping.")
        x = in_float64(points.inputs.reshape(len(points), -1))
        with _apart_from_pyro():
            covariance = self.kernel.to(x)(x)
        mean = moved_to(x.new_zeros(points.num_outputs, len(points)), points.features.device)
        return joint_normal(mean, covariance, self.jitter)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Leave the kernel alone: it works in float64, and `distribution` puts it where that is to be had."""
        for part in self.children():
            if recurse and part is not self.kernel:
                part._apply(fn)
        return super()._apply(fn, recurse=False)


@contextmanager
def _apart_from_pyro() -> Iterator[None]:
    """Pyro's kernels keep their parameters in the global store, where all kernels' names are the same."""
    # The store's own `scope` strips the weak references by which SVI finds parameters declared earlier in the step.
    store = vars(pyro.get_param_store())
    saved = store.copy()
    store.update(vars(ParamStoreDict()))
    try:
        with poutine.block():
            yield
    finally:
        store.update(saved)
