"""Pyro's ELBO without Pyro's cost at each step, which for a small network is most of the step."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyro
import torch
from pyro.infer import TraceMeanField_ELBO
from pyro.poutine.runtime import _inspect
from pyro.util import warn_if_nan
from torch import Tensor, nn

from ..data import inputs
from ..models import BNN
from ..models.parameters import register_parameters
from ..runtime.parts import declares
from ..runtime.private import BatchNorm, has_hooks

_SETTINGS = frozenset((bool, int, float, str, tuple, torch.dtype, Tensor, *np.sctypeDict.values()))
_READS = (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.nonzero.default, torch.ops.aten.equal.default)
_KINDS = ("linear", "activation", "batchnorm", "normalization", "dropout", "container", "flatten", "conv", "pooling")
_STOCK = {getattr(nn, name, None) for kind in _KINDS for name in getattr(nn.modules, kind).__all__}


class RecordedELBO(TraceMeanField_ELBO):
    """`TraceMeanField_ELBO` that records the tensor operations of one step, and then repeats only those.

    The losses and gradients are the same, with fresh noise at each step. A new shape of batch, a new prior, or a
    change to any module's weights, mode or public attributes makes a new recording, which takes about 0.2 s.

    Python code runs only while recording. So the network and the priors must not branch on data, which raises,
    nor on Python's own random numbers or other outside state, which cannot be seen. `fit` uses this ELBO for
    small networks of stock layers.

    Example::

        svi = SVI(bnn.model, bnn.guide, FusedOptim(adam), RecordedELBO(bnn))
    """

    def __init__(self, bnn: BNN) -> None:
        super().__init__(max_plate_nesting=1)
        self.bnn = bnn
        self._state: list[Any] = []
        self._recordings: dict[Any, tuple[Callable[..., Any], list[Tensor], dict[str, Tensor]]] = {}

    def loss_and_grads(self, model: Callable[..., Any], guide: Callable[..., Any], x: Any, y: Any) -> float:
        x, y = inputs.apply(inputs.as_tensor, x), inputs.as_tensor(y).detach()  # y may be x itself
        state = [model, guide, *_state_of([self.bnn, *self.bnn.priors])]
        if state != self._state:
            self._state, self._recordings = state, {}
        layouts = [(tensor.shape, tensor.stride(), tensor.dtype, tensor.device) for tensor in (*inputs.tensors(x), y)]
        key = (_inspect()["scale"], () if isinstance(x, Tensor) else tuple(x), *layouts)
        if key in self._recordings:
            register_parameters(self.bnn, self._recordings[key][2].items())
            with torch.no_grad():
                loss, gradients = self._recordings[key][0](x, y)
        else:
            loss, gradients = self._record(key, model, guide, x, y)
        for parameter, gradient in zip(self._recordings[key][1], gradients, strict=True):
            if gradient is not None:
                parameter.grad = gradient if parameter.grad is None else parameter.grad + gradient
        value = loss.item()
        warn_if_nan(value, "loss")
        return value

    def _record(self, key: Any, model: Callable[..., Any], guide: Callable[..., Any], x: Any, y: Tensor) -> Any:
        from torch.fx.experimental.proxy_tensor import make_fx

        for prior in self.bnn.priors:
            if not getattr(prior.context, "recordable", False):
                raise ValueError(f"{type(prior.context).__name__} cannot be recorded: use TraceMeanField_ELBO.")
        parameters: list[Tensor] = [parameter for parameter in self.bnn.parameters() if parameter.requires_grad]
        results: list[Any] = []
        declared: dict[str, Tensor] = {}

        def step(x: Any, y: Tensor) -> Any:
            model_trace, guide_trace = self._get_trace(model, guide, (x, y), {})
            for trace in (model_trace, guide_trace):
                declared.update((name, trace.nodes[name]["value"].unconstrained()) for name in trace.param_nodes)
            if not set(declared.values()) <= set(parameters):
                raise ValueError("RecordedELBO trains one BNN's own parameters only: use TraceMeanField_ELBO.")
            _, loss = self._differentiable_loss_particle(model_trace, guide_trace)
            gradients = torch.autograd.grad(loss, parameters, allow_unused=True)
            results.append((loss.detach(), _as_backward_leaves_them(gradients, parameters)))
            return results[0]

        with pyro.validation_enabled(False):
            recording = make_fx(step, _error_on_data_dependent_ops=False)(x, y)
        reads = [node for node in recording.graph.nodes if node.target in _READS]
        if len(reads) > 1:  # Pyro reads the loss
            raise ValueError("The network or a prior branches on a tensor's value: use TraceMeanField_ELBO.")
        recording.graph.eliminate_dead_code()
        recording.recompile()
        self._recordings[key] = recording.forward, parameters, declared
        return results[0]


def _as_backward_leaves_them(gradients: Sequence[Tensor | None], parameters: list[Tensor]) -> list[Tensor | None]:
    """Each gradient in memory of its own, laid out as its parameter is: fused optimisers and clipping need both."""
    results: list[Tensor | None] = []
    for gradient, parameter in zip(gradients, parameters, strict=True):
        if gradient is not None and (gradient.stride() != parameter.stride() or any(gradient is g for g in results)):
            gradient = torch.empty_like(parameter).copy_(gradient)
        results.append(gradient)
    return results


def _state_of(modules: list[Any]) -> list[Any]:
    """All that a recording takes for granted about the modules and their descendants."""
    state: list[Any] = []
    for module in modules:  # the list grows as it is read
        attributes = module.__dict__
        modules += [child for child in attributes["_modules"].values() if child is not None]
        state += [
            id(value) if type(value) is Tensor else value
            for name, value in attributes.items()
            if type(value) in _SETTINGS and name[0] != "_"  # private ones may be caches
        ]
        state += [(id(p), p.requires_grad, p.dtype) for p in attributes["_parameters"].values() if p is not None]
        state += map(id, attributes["_buffers"].values())
    return state + modules


def is_safe_to_record(bnn: BNN) -> bool:
    """Whether every part is a stock layer or declares itself `recordable`, so that no unknown code would be skipped."""
    unused = {*bnn.calibration.modules(), bnn.channel_stats}
    return all(_is_recordable(part) for root in (bnn, *bnn.priors) for part in root.modules() if part not in unused)


def _is_recordable(part: nn.Module) -> bool:
    counts_batches = isinstance(part, BatchNorm) and part.momentum is None
    return (type(part) in _STOCK or declares(part, "recordable")) and not has_hooks(part) and not counts_batches
