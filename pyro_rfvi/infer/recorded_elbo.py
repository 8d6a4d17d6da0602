"""Pyro's ELBO without Pyro's cost at each step, which for a small network is most of the step."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import pyro
import torch
from pyro.infer import TraceMeanField_ELBO
from pyro.poutine.runtime import _inspect
from pyro.util import warn_if_nan
from torch import Tensor, nn

from ..data import Inputs, inputs
from ..models.parameters import register_parameters
from ..models.pyro_network import PyroNetwork
from ..runtime import declares
from ..runtime.private import BatchNorm, has_hooks

_Result = tuple[Tensor, list[Tensor | None]]  # the loss and its gradients

_SETTINGS = frozenset((bool, int, float, str, tuple, torch.dtype, Tensor, *np.sctypeDict.values()))
_READS = (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.nonzero.default, torch.ops.aten.equal.default)
_UNUSED_IN_STEPS = ("calibration", "channel_stats")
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

    def __init__(self, bnn: PyroNetwork) -> None:
        super().__init__(max_plate_nesting=1)
        self.bnn = bnn
        self._state: list[object] = []
        self._recordings: dict[Hashable, tuple[Callable[..., Any], list[Tensor], dict[Tensor, str]]] = {}

    def loss_and_grads(self, model: Callable[..., Any], guide: Callable[..., Any], x: Inputs, y: Tensor) -> float:
        x, y = inputs.apply(inputs.as_tensor, x), inputs.as_tensor(y).detach()  # y may be x itself
        state = [model, guide, *_state_of(self.bnn)]
        if state != self._state:
            self._state, self._recordings = state, {}
        layouts = [(tensor.shape, tensor.stride(), tensor.dtype, tensor.device) for tensor in (*inputs.tensors(x), y)]
        key = (_inspect()["scale"], () if isinstance(x, Tensor) else tuple(x), *layouts)
        if key in self._recordings:
            register_parameters(self.bnn, self._recordings[key][2])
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

    def _record(
        self, key: Hashable, model: Callable[..., Any], guide: Callable[..., Any], x: Inputs, y: Tensor
    ) -> _Result:
        from torch.fx.experimental.proxy_tensor import make_fx

        for prior in self.bnn.priors:
            if not getattr(prior.context, "recordable", False):
                raise ValueError(f"{type(prior.context).__name__} cannot be recorded: use TraceMeanField_ELBO.")
        parameters: list[Tensor] = [parameter for parameter in self.bnn.parameters() if parameter.requires_grad]
        results: list[_Result] = []
        declared: dict[Tensor, str] = {}

        def step(x: Inputs, y: Tensor) -> _Result:
            model_trace, guide_trace = self._get_trace(model, guide, (x, y), {})
            for trace in (model_trace, guide_trace):
                declared.update((trace.nodes[name]["value"].unconstrained(), name) for name in trace.param_nodes)
            if not set(declared) <= set(parameters):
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


def _state_of(bnn: PyroNetwork) -> list[object]:
    """All that a recording takes for granted about the parts that a step runs."""
    modules: list[nn.Module] = [bnn, *bnn.priors]
    calibration = bnn.calibration
    skipped: tuple[str, ...] = _UNUSED_IN_STEPS  # among the network's own children, which come first
    state: list[object] = [id(calibration.fresh), len(calibration.dependents)]  # a step only marks these as stale
    for module in modules:  # the list grows as it is read
        attributes = module.__dict__
        modules += [
            child for name, child in attributes["_modules"].items() if child is not None and name not in skipped
        ]
        skipped = ()
        state += [
            id(value) if type(value) is Tensor else value
            for name, value in attributes.items()
            if type(value) in _SETTINGS and name[0] != "_"  # private ones may be caches
        ]
        state += [(id(p), p.requires_grad, p.dtype) for p in attributes["_parameters"].values() if p is not None]
        state += map(id, attributes["_buffers"].values())
    return [*state, *modules]


def is_safe_to_record(bnn: PyroNetwork) -> bool:
    """Whether every part is a stock layer or declares itself `recordable`, so that no unknown code would be skipped."""
    skipped = set(map(bnn.get_submodule, _UNUSED_IN_STEPS))
    return all(_is_recordable(part) for root in (bnn, *bnn.priors) for _, part in root.named_modules(skipped))


def _is_recordable(part: nn.Module) -> bool:
    counts_batches = isinstance(part, BatchNorm) and part.momentum is None
    is_known = type(part) in _STOCK or (declares(part, "recordable") and bool(part.recordable))  # it may be a property
    return is_known and not has_hooks(part) and not counts_batches
