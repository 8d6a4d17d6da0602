"""The optimiser and its schedule, which run unbroken through both phases, and their defaults."""

import math
import numbers
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch.optim.lr_scheduler import LambdaLR

from ..infer import FusedOptim
from ..models import BNN

TRANSFORMER_RATE, TRANSFORMER_WIDTH = 5e-5, 768
"""AdamW's rate for a pretrained transformer of BERT's width, as in Hugging Face's own trainer.

At another width it is multiplied by 768 / width, between 0.5 and 2.
"""


@dataclass(frozen=True)
class Settings:
    """How a run optimises. The learning rate warms up over the first 5% of the steps, then falls on a cosine.

    :param batch_size: examples for each optimiser step.
    :param accumulate: the number of parts in which a batch goes through the network, to save memory.
    :param lr: for the backbone; `head_lr` is for the last layer's mean.
    :param optimizer: "sgd" has momentum 0.9, as in the papers.
    :param damping: multiplies `head_lr` for the mean alone, and not for the scales.
    :param open_ended: whether `epochs` is only a first guess, which a recipe that stops early may shorten or extend.
    """

    epochs: int
    batch_size: int
    lr: float
    head_lr: float
    weight_decay: float
    optimizer: Literal["adamw", "sgd"] = "adamw"
    clip_norm: float | None = None
    accumulate: int = 1
    damping: float = 1.0
    open_ended: bool = False

    def __post_init__(self) -> None:
        for name in ("epochs", "batch_size", "accumulate"):
            if not isinstance(getattr(self, name), numbers.Integral) or getattr(self, name) < 1:
                raise ValueError(f"{name} must be a whole number from 1 up, got {getattr(self, name)!r}.")
            object.__setattr__(self, name, int(getattr(self, name)))
        if not (self.lr > 0 and self.weight_decay >= 0):
            raise ValueError(
                f"lr must be positive and weight_decay not negative, got {self.lr} and {self.weight_decay}."
            )
        if self.optimizer not in ("adamw", "sgd"):
            raise ValueError(f'optimizer must be "adamw" or "sgd", got {self.optimizer!r}.')

    def build_optimizer(self, bnn: BNN, num_steps: int) -> FusedOptim:
        weights = list(bnn.backbone.parameters())  # the frozen ones too, in case a callback thaws them
        known = {*weights, bnn.posterior.loc}
        scales = [parameter for parameter in bnn.parameters() if parameter.requires_grad and parameter not in known]
        is_adam = self.optimizer == "adamw"
        groups: list[dict[str, Any]] = [
            {"params": weights},
            {"params": [bnn.posterior.loc], "lr": self.head_lr * self.damping},
            # Logarithms of scales must move further than weights, and should not decay towards 0.
            {"params": scales, "lr": self.head_lr * (10 if is_adam else 1), "weight_decay": 0.0},
        ]
        if is_adam:
            optimizer: torch.optim.Optimizer = torch.optim.AdamW(
                groups, self.lr, weight_decay=self.weight_decay, fused=True
            )
        else:
            optimizer = torch.optim.SGD(groups, self.lr, momentum=0.9, weight_decay=self.weight_decay)
        return FusedOptim(optimizer, LambdaLR(optimizer, WarmCosine(num_steps)), self.clip_norm)


@dataclass
class WarmCosine:
    """The learning rate's factor at each step."""

    num_steps: int

    def __call__(self, step: int) -> float:
        step = min(step, self.num_steps)
        warmup = self.num_steps // 20
        if step < warmup:
            return (step + 1) / (warmup + 1)
        return (1 + math.cos(math.pi * (step - warmup) / (self.num_steps - warmup))) / 2


def default_epochs(size: int, batch_size: int, fine_tuning: bool) -> int:
    """20 epochs, or enough for 1,500 steps. Fine-tuning takes 10, or 300 steps."""
    epochs, steps = (10, 300) if fine_tuning else (20, 1500)
    return max(epochs, math.ceil(steps / math.ceil(size / max(batch_size, 1))))


def default_rates(bnn: BNN, optimizer: str, pretrained: bool, head_fits: bool) -> tuple[float, float]:
    """The backbone's and the last layer's learning rates. Each is a tenth if that part is trained already.

    AdamW's rate is 1.5 / √(number of weights), between 0.001 and 0.01. SGD's is 0.1, or 0.01 for regression.
    """
    size = sum(parameter.numel() for parameter in bnn.parameters() if parameter.requires_grad)
    rate = min(max(1.5 / math.sqrt(size), 1e-3), 1e-2)
    narrowness = min(max(TRANSFORMER_WIDTH / bnn.num_features, 0.5), 2)
    has_attention = any("Attention" in type(layer).__name__ for layer in bnn.backbone.modules())
    gentle = TRANSFORMER_RATE * narrowness if has_attention else rate / 10
    if optimizer == "sgd":
        rate = 0.1 if bnn.likelihood.is_discrete else 0.01
        gentle = rate / 10
    return gentle if pretrained else rate, rate / 10 if head_fits else rate


def default_damping(bnn: BNN, head_lr: float) -> float:
    """The factor on a trained last layer's rate: min(0.005 · rms(W) / lr, 1) · N / (N + 10 · size(Ψ)).

    An Adam step then moves a weight by at most 0.5% of the weights' size, and by less on a small data set. The
    second term is the N new examples' share, if the layer was trained on ten examples for each parameter.
    """
    loc = bnn.posterior.loc.detach()
    typical = loc[:, :-1].square().mean().sqrt().item()
    return min(0.005 * typical / head_lr, 1.0) * bnn.num_data / (bnn.num_data + 10 * loc.numel())
