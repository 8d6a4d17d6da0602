"""What makes a network a `PyroModule` with a `model` and a `guide`."""

import weakref
from collections.abc import Callable
from typing import Any, Literal

import torch
from pyro import poutine
from pyro.nn import PyroModule
from torch import Tensor, nn

from ..data import Inputs, inputs
from ..distributions import Head
from ..priors import Prior
from .last_layer import LastLayerNetwork
from .names import scoped
from .parameters import register_parameters

Role = Literal["model", "guide"]


class Program(nn.Module):
    """A network's model or guide as a module, so that `elbo(model, guide).parameters()` finds the parameters."""

    def __init__(self, owner: "PyroNetwork", role: Role) -> None:
        super().__init__()
        self.owner, self.role = owner, role
        self.__doc__ = (owner.training_model if role == "model" else owner.training_guide).__doc__  # for `help`

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.owner.form(self.role)(*args, **kwargs)


# Kept here rather than on the owner, where a cycle would keep a deleted model's memory until the next collection.
_programs: weakref.WeakValueDictionary[tuple[int, str], Program] = weakref.WeakValueDictionary()


class PyroNetwork(LastLayerNetwork, PyroModule):
    """A subclass writes its model and guide in two forms: one for training, and one for `Predictive`."""

    training_model: Callable[..., Any]
    training_guide: Callable[..., None]
    predictive_model: Callable[..., Any]
    predictive_guide: Callable[..., None]

    name: str | None = None
    priors: tuple[Prior, ...] = ()  # settings of training, as the optimiser is: a tuple stays out of the state_dict
    autocast: torch.dtype | None = None  # a lower precision for the backbone in training steps
    compiler: str | None = None  # a `torch.compile` backend for the backbone in training steps
    _parent_context: Any = None

    @property
    def model(self) -> Program:
        """`model(x, y=None)`, which `training_model` describes. Run it with `guide`, or alone."""
        return self._program("model")

    @property
    def guide(self) -> Program:
        """`guide(x, y=None)`, which `training_guide` describes."""
        return self._program("guide")

    @property
    def prefix(self) -> str:
        """What the names of its sites begin with."""
        return f"{self.name}." if self.name else ""

    def acting_priors(self) -> dict[int, Prior]:
        """The priors that are not turned off, by position."""
        return {i: prior for i, prior in enumerate(self.priors) if prior.kl_weight != 0}

    def form(self, role: Role) -> Callable[..., Any]:
        """The method that `model` or `guide` runs now. `Predictive` masks every site, and is known by that."""
        if poutine.get_mask() is False:
            return self.predictive_model if role == "model" else self.predictive_guide
        return self.training_model if role == "model" else self.training_guide

    def forward(self, x: Inputs) -> Tensor:
        """The mean outputs (B, Q), as a plain network gives them: logits, log rates, or values in the targets' units.

        They are differentiable and uncalibrated, and dropout and BatchNorm follow the module's mode.
        """
        if self._parent_context is not None and self._parent_context.active:
            self._register_parameters()  # as a PyroModule does for its plain layers
        x = self.as_inputs(x)
        f = Head(self.posterior.loc).mean(self.as_features(inputs.call(self.backbone, x), x))
        if self.training and f.requires_grad:
            f.register_hook(lambda _: self.calibration.expire())
        return self.likelihood.in_user_units(f)

    def _configure(self, num_data: int, name: str | None) -> None:
        if num_data < 1:
            raise ValueError(f"Expected num_data >= 1, got {num_data}.")
        if name is not None and not (isinstance(name, str) and name):
            raise ValueError(f'name must be a string such as "a", or None, got {name!r}.')
        self.num_data, self.name = num_data, name

    def _program(self, role: Role) -> Program:
        """The same object for as long as anybody holds it."""
        return _programs.get((id(self), role)) or _programs.setdefault((id(self), role), Program(self, role))

    def _register_parameters(self) -> None:
        scope, names = scoped(""), dict[Tensor, str]()
        for path, part in self.named_modules({self.calibration}, self.name or self._pyro_name):  # all but calibration
            for key, parameter in part._parameters.items():
                if parameter is not None:
                    names.setdefault(parameter, f"{scope}{path}.{key}" if path else scope + key)
        register_parameters(self, names)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """As any module's, outside the PyroModule context that would put the weights in the global store's hands."""
        return nn.Module.__call__(self, *args, **kwargs)

    def _pyro_set_supermodule(self, name: str, context: Any) -> None:
        """A parent's name prefixes the parameters, and its context stays its own."""
        self._pyro_name, self._parent_context = name, context
