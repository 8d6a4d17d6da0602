"""All of a module's tensors, which is more than its `state_dict`."""

from collections.abc import Collection
from typing import Any

from torch import Tensor, nn

from .backbones import mismatch


def collect(model: nn.Module) -> tuple[dict[str, Tensor], dict[str, list[str]]]:
    """The tensors by name, and the names of those that are `frozen`, or `loose`: outside the `state_dict`.

    A loose tensor, such as a random projection kept as a plain attribute, would differ in a new network.
    """
    state = model.state_dict(keep_vars=True)
    if others := [name for name, value in state.items() if not isinstance(value, Tensor)]:
        raise TypeError(f"Cannot save {others[0]}, which is not a tensor: make get_extra_state return one.")
    loose = {
        name: value
        for prefix, part in model.named_modules(remove_duplicate=False)
        for key, value in (vars(part) | part._buffers).items()
        if isinstance(value, Tensor) and (name := f"{prefix}.{key}".lstrip(".")) not in state
    }
    frozen = [name for name, weight in model.named_parameters(remove_duplicate=False) if not weight.requires_grad]
    return state | loose, {"frozen": frozen, "loose": list(loose)}


def restore(model: nn.Module, tensors: dict[str, Tensor], frozen: Collection[str], loose: Collection[str]) -> None:
    """Make these the model's own tensors, with their dtypes, layouts and ties."""
    state: dict[str, Any] = {name: tensor for name, tensor in tensors.items() if name not in loose}
    parameters: dict[Tensor, nn.Parameter] = {}
    for name, _ in model.named_parameters(remove_duplicate=False):
        if name in state:
            state[name] = parameters.setdefault(state[name], nn.Parameter(state[name], requires_grad=False))
    try:
        model.load_state_dict(state, assign=True)
    except RuntimeError as error:
        raise mismatch(str(error).splitlines()[1].strip(" \t.")[:300]) from error
    for name, weight in model.named_parameters():
        weight.requires_grad_(name not in frozen)
    parts = dict(model.named_modules(remove_duplicate=False))
    for name in loose:
        prefix, _, key = name.rpartition(".")
        if prefix not in parts or not isinstance(getattr(parts[prefix], key, None), Tensor | None):
            raise mismatch(f"it has no place for the tensor {name!r}")
        setattr(parts[prefix], key, tensors[name])
