"""Gradient checkpointing runs layers again during the backward pass, and they must run as they did the first time."""

import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..runtime.private import BatchNorm
from .batch_norm import TrainingRowsOnly


def recomputable(
    run: Callable[[], Tensor],
    backbone: nn.Module,
    rows_only: TrainingRowsOnly | None,
    weights: Mapping[str, Tensor] | None,
    like: Tensor,
) -> Tensor:
    """`run()` the backbone under `rows_only` and with `weights` in place of its own, now and in its backward pass.

    Autograd takes the latest operations first. So this pass's turn begins at the gradient of its result, and ends
    at that of a marker made just before it, whatever other passes the same graph holds.
    """
    norms = [layer for layer in backbone.modules() if isinstance(layer, BatchNorm)] if rows_only else []
    swaps = _swaps(backbone, weights) if weights else []
    turn, marker = _Turn(norms, rows_only, swaps), None
    if norms or swaps:
        marker = _Marker.apply(turn, like.new_zeros((), requires_grad=True), *(swap.stand_in for swap in swaps))
    with rows_only or nullcontext(), _swapped(swaps):
        h = run()
    if marker is not None and h.requires_grad:
        h = h + marker
        h.register_hook(turn.begin)
    return h


class _Swap(NamedTuple):
    table: dict[str, Any]  # a layer's parameters
    name: str
    own: Tensor | None
    stand_in: Tensor


class _Turn:
    """One pass's conditions, put back for its part of a backward pass."""

    def __init__(self, norms: list[BatchNorm], rows_only: TrainingRowsOnly | None, swaps: list[_Swap]) -> None:
        self.norms, self.rows_only, self.swaps = norms, rows_only, swaps
        # Only autograd holds a stack, so a backward pass that raises drops it, and that unwinds its generators.
        self.stacks: weakref.WeakSet[ExitStack] = weakref.WeakSet()

    def begin(self, gradient: Tensor) -> None:
        # Each reentrant checkpoint runs a backward pass of its own, which must stop at the stand-ins.
        self.swaps = [swap._replace(stand_in=swap.stand_in.detach().requires_grad_()) for swap in self.swaps]
        stack = ExitStack()
        self.stacks.add(stack)
        stack.enter_context(_swapped(self.swaps))
        stack.enter_context(_around(self.norms, self.rows_only))
        torch.autograd.Variable._execution_engine.queue_callback(stack.close)  # `autograd.grad` may skip the marker

    def end(self) -> list[Tensor | None]:
        """Return the gradients that reentrant checkpoints left on the stand-ins."""
        for stack in self.stacks:
            stack.close()
        return [swap.stand_in.grad for swap in self.swaps]


class _Marker(torch.autograd.Function):
    """A zero whose backward pass ends the turn."""

    @staticmethod
    def forward(ctx: Any, turn: _Turn, zero: Tensor, *stand_ins: Tensor) -> Tensor:
        ctx.turn = turn
        return zero.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.turn.end()


def _swaps(backbone: nn.Module, weights: Mapping[str, Tensor]) -> list[_Swap]:
    """Where each of the `weights` goes. A tied parameter has several places."""
    stand_ins = {own: weights[name] for name, own in backbone.named_parameters() if name in weights}
    return [
        _Swap(layer._parameters, name, own, stand_ins[own])
        for layer in backbone.modules()
        for name, own in layer._parameters.items()
        if own in stand_ins
    ]


@contextmanager
def _swapped(swaps: list[_Swap]) -> Iterator[None]:
    """As `functional_call`, which does not give a layer its weights back if the network holds it twice."""
    try:
        for swap in swaps:
            swap.table[swap.name] = swap.stand_in
        yield
    finally:
        for swap in swaps:
            swap.table[swap.name] = swap.own


@contextmanager
def _around(layers: list[BatchNorm], mode: Any) -> Iterator[None]:
    """Enter the mode whenever one of the layers runs. Autograd would drop one that a gradient's hook had entered."""

    def enter(*_: object) -> None:
        mode.__enter__()

    def leave(*_: object) -> None:
        mode.__exit__(None, None, None)

    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(enter))
            hooks.enter_context(layer.register_forward_hook(leave, always_call=True))
        yield
