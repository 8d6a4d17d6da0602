"""All of a module's tensors, which is more than its `state_dict`."""

from collections.abc import Collection
from typing import Any

from torch import Tensor, nn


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


def restore(
    model: nn.Module, tensors: dict[str, Tensor], frozen: Collection[str], loose: Collection[str], assign: bool
) -> None:
    """Undo `collect`, or raise `RuntimeError` if the tensors do not fit.

    :param assign: make them the model's own, with their dtypes, layouts and ties, rather than copy their values.
    """
    state: dict[str, Any] = {name: tensor for name, tensor in tensors.items() if name not in loose}
    parameters: dict[Tensor, nn.Parameter] = {}
    for name, _ in model.named_parameters(remove_duplicate=False):
        if name in state:
            state[name] = parameters.setdefault(state[name], nn.Parameter(state[name], requires_grad=False))
    model.load_state_dict(state, assign=assign)
    for name, weight in model.named_parameters():
        weight.requires_grad_(name not in frozen)
    parts = dict(model.named_modules(remove_duplicate=False))
    for name in loose:
        prefix, _, key = name.rpartition(".")
        if prefix not in parts or not isinstance(old := getattr(parts[prefix], key, None), Tensor | None):
            raise RuntimeError(f"There is no place for the tensor {name!r}")
        like = next(model.parameters()) if assign or old is None else old
        setattr(parts[prefix], key, tensors[name].to(like.device))
    if assign and (blank := [name for name, tensor in collect(model)[0].items() if tensor.is_meta]):
        raise RuntimeError(f"There are no values for the tensor {blank[0]!r}")
