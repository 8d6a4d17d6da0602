"""Parts that are fitted to data rather than trained, and whose `state_dict` holds all that they found."""

import json
from typing import Any

import torch
from torch import Tensor, nn

from .parts import apply_settings, settings_of
from .precision import FullPrecision


class Fitted(FullPrecision):
    """Each tensor that is assigned to it becomes a buffer, which takes its shape from any state that is loaded."""

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, Tensor) and not isinstance(value, nn.Parameter):
            vars(self).pop(name, None)
            self.register_buffer(name, value)
        else:
            super().__setattr__(name, value)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        for key, value in state_dict.items():
            name = key.removeprefix(prefix)
            if key.startswith(prefix) and "." not in name and name not in ("_extra_state", *self._parameters):
                own = self._buffers.get(name)
                setattr(self, name, (value if own is None else own).new_empty(value.shape))
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


class Configured(Fitted):
    """Its settings are saved too, so that a change to a default cannot upset what was fitted under the old one."""

    def get_extra_state(self) -> Tensor:
        return encode(settings_of(self))

    def set_extra_state(self, state: Tensor) -> None:
        apply_settings(self, decode(state))


def encode(settings: dict[str, Any]) -> Tensor:
    """JSON as a tensor of bytes, since a model file holds only tensors."""
    return torch.tensor(list(json.dumps(settings).encode()), dtype=torch.uint8, device="cpu")


def decode(state: Tensor) -> dict[str, Any]:
    return json.loads(bytes(state.tolist()))
