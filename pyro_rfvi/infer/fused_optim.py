"""An optimiser for `SVI` that is as fast as a plain PyTorch loop's."""

import copy
from collections.abc import Iterable
from typing import Any

import pyro
import torch
from pyro.optim import PyroOptim
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau


class FusedOptim(PyroOptim):
    """One torch optimiser for all the parameters, where Pyro's own build one for each tensor.

    :param optimizer: any torch optimiser, with any parameter groups; pass it `fused=True` for speed. Parameters
        that it lacks, such as an autoguide's, join its last group when `SVI` first meets them.
    :param scheduler: stepped after every step. Step a schedule in epochs yourself instead.
    :param clip_norm: a bound on the norm of all the gradients together.

    Example::

        adam = torch.optim.AdamW(bnn.parameters(), lr=1e-3, weight_decay=0, fused=True)
        svi = SVI(bnn.model, bnn.guide, FusedOptim(adam, CosineAnnealingLR(adam, steps)), TraceMeanField_ELBO())
    """

    def __init__(
        self, optimizer: Optimizer, scheduler: LRScheduler | None = None, clip_norm: float | None = None
    ) -> None:
        if not isinstance(optimizer, Optimizer):
            raise TypeError(
                f"Expected a torch optimiser, such as torch.optim.Adam(bnn.parameters()), got {optimizer!r}."
            )
        if isinstance(scheduler, ReduceLROnPlateau):
            raise TypeError("ReduceLROnPlateau needs a metric: leave it out here, and call its `step` yourself.")
        if clip_norm is not None and not clip_norm > 0:
            raise ValueError(f"clip_norm must be positive, got {clip_norm}.")
        super().__init__(type(optimizer), {})
        self.optimizer, self.scheduler, self.clip_norm = optimizer, scheduler, clip_norm
        self._saved: dict[str, Any] | None = None  # a loaded state that waits for parameters to join

    def __call__(self, params: Iterable[Tensor], *args: Any, **kwargs: Any) -> None:
        groups = self.optimizer.param_groups
        known = [parameter for group in groups for parameter in group["params"]]
        new = sorted(set(params).difference(known), key=lambda p: pyro.get_param_store().param_name(p) or "")
        groups[-1]["params"] += new
        if self._saved is not None:
            self.optimizer.load_state_dict(self._saved)
            self._saved = None
        if self.clip_norm is not None:
            torch.nn.utils.clip_grad_norm_(known + new, self.clip_norm)
        self.optimizer.step(*args, **kwargs)
        for parameter in known + new:
            parameter.grad = None  # or SVI would fill a new tensor with zeros
        if self.scheduler is not None:
            self.scheduler.step()

    def get_state(self) -> dict[str, Any]:
        return {
            "optimizer": self._saved or self.optimizer.state_dict(),
            "scheduler": self.scheduler and self.scheduler.state_dict(),
        }

    def set_state(self, state_dict: dict[str, Any]) -> None:
        saved = copy.deepcopy(state_dict["optimizer"])  # or two optimisers would share their moments
        waits = len(saved["param_groups"][-1]["params"]) > len(self.optimizer.param_groups[-1]["params"])
        self._saved = saved if waits else None
        if not waits:
            self.optimizer.load_state_dict(saved)
        if self.scheduler is not None:
            self.scheduler.load_state_dict(state_dict["scheduler"])
