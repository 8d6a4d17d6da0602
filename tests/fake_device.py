"""A stand-in for CUDA and for Apple's MPS that runs on the CPU, with real values.

Inside `with FakeDevice("cuda"):` a tensor that is sent to the GPU stays in memory, but its storage is marked, it says
that it is on that GPU, and every operation on it has to keep the GPU's rules:

- Operands share one device, except for scalars and indices from the CPU.
- A generator is of its tensors' device, and only tensors on the CPU convert to NumPy.
- MPS holds no float64, and cannot copy into a float64 tensor on the CPU either (pytorch/pytorch#197715).

It knows nothing of kernels, memory or NCCL, and does not see inside the backward pass.
"""

import sys
from contextlib import ExitStack
from unittest import mock

import torch
import torch._dynamo  # optimisers import it on first use, and it would then keep the stand-ins for good
from torch import Tensor
from torch.overrides import TorchFunctionMode

CPU = torch.device("cpu")
NO_FLOAT64 = "Cannot convert a MPS Tensor to float64 dtype as the MPS framework doesn't support float64."

FOLLOW_THE_FIRST = {"view_as", "expand_as", "reshape_as", "__deepcopy__"}
"""Operations that take operands from anywhere, and answer on the first one's device."""
UNCHECKED = {"__set__", "_has_compatible_shallow_copy_type", "backward", "broadcast_tensors", "untyped_storage"}


class Generator(torch.Generator):
    """A generator on the CPU that remembers which kind of device it was made for."""

    def __new__(cls, device="cpu"):
        generator = super().__new__(cls, "cpu")
        generator.kind = torch.device(device).type
        return generator


class FakeDevice(TorchFunctionMode):
    """A machine with `count` GPUs of a `kind`, "cuda" or "mps".

    :param has_kernels: False for a GPU that is too old for this build of torch.
    """

    def __init__(self, kind, count=1, has_kernels=True):
        super().__init__()
        self.kind, self.count, self.has_kernels, self.current = kind, count, has_kernels, 0

    def __enter__(self):
        self.patches = ExitStack()
        for owner, names in self._stand_ins().items():
            self.patches.enter_context(mock.patch.multiple(owner, **names))
        return super().__enter__()

    def __exit__(self, *error):
        self.patches.close()
        return super().__exit__(*error)

    def _stand_ins(self):
        def is_available(kind):  # torch itself must not believe it, or it would call the driver
            return lambda: kind == self.kind and sys._getframe(1).f_globals["__name__"].startswith("pyro_rfvi")

        autocast = torch.autocast
        streams = {"get_rng_state": lambda *_: torch.get_rng_state(), "set_rng_state": lambda *_: None}
        return {
            torch: {"Generator": Generator, "autocast": lambda _, *args, **kwargs: autocast("cpu", *args, **kwargs)},
            torch.backends.mps: {"is_available": is_available("mps")},
            torch.mps: streams,
            torch.cuda: {
                "is_available": is_available("cuda"),
                "device_count": lambda: self.count,
                "current_device": lambda: self.current,
                "set_device": lambda index: setattr(self, "current", index),
                "get_device_capability": lambda *_: (9, 0),
                "get_device_name": lambda *_: "a fake GPU",
                "mem_get_info": lambda *_: (2**36, 2**36),
                **streams,
            },
        }

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = func.__name__, kwargs or {}
        if name == "__get__":
            return self._attribute(func, args[0])
        if name in UNCHECKED:
            return func(*args, **kwargs)
        if name == "_parse_to":  # how a module reads the arguments of its `to`
            return self._parse(*args, **kwargs)
        if name in ("to", "type_as"):
            return self._to(*args, **kwargs)
        if name in ("cpu", "cuda"):
            return self._to(args[0], torch.device(name, *args[1:]))
        if name == "as_tensor" and isinstance(args[0], Tensor):
            return self._to(*args, **kwargs)

        device = self._place(name, args, kwargs)
        if kwargs.get("device") is not None:
            device = self._resolve(kwargs["device"])
            kwargs = kwargs | {"device": CPU if device.type == self.kind else device}
        if (generator := kwargs.get("generator")) and getattr(generator, "kind", "cpu") != device.type:
            raise RuntimeError(f"Expected a '{device.type}' device type for generator")
        if device.type != self.kind:
            return func(*args, **kwargs)
        if name in ("numpy", "__array__"):
            raise TypeError(f"can't convert {device} device type tensor to numpy. Use Tensor.cpu() first.")
        if not self.has_kernels:
            raise RuntimeError("CUDA error: no kernel image is available for execution on the device")
        return _marked(func(*args, **kwargs), device)

    def _attribute(self, getter, tensor):
        name, device = getter.__self__.__name__, _device_of(tensor)
        if name == "device":
            return device
        if name in ("is_cpu", "is_cuda", "is_mps"):
            return name == f"is_{device.type}"
        return _marked(getter(tensor), device) if name == "grad" else getter(tensor)

    def _place(self, name, args, kwargs):
        """The device on which an operation runs, if its operands allow it to."""
        if name in FOLLOW_THE_FIRST:
            return _device_of(args[0])
        if name == "copy_":
            _check_copy(_device_of(args[1]), _device_of(args[0]), args[0].dtype)
            return _device_of(args[0])
        if name in ("__getitem__", "__setitem__"):
            device, indices = _device_of(args[0]), [index for index in _tensors(args[1]) if index.ndim]
            if any(_device_of(index) not in (CPU, device) for index in indices):
                raise RuntimeError(f"indices should be either on cpu or on the same device as the tensor ({device})")
            if not indices:  # an assignment to a slice is a copy
                for value in _tensors(args[2:]):
                    _check_copy(_device_of(value), device, args[0].dtype)
                return device
            args = (args[0], *args[2:])
        operands = _tensors((*args, *kwargs.values()))
        devices = {device for tensor in operands if (device := _device_of(tensor)) != CPU or tensor.ndim}
        if name.endswith("_") and not name.endswith("__") and args and isinstance(args[0], Tensor):
            devices.add(_device_of(args[0]))  # even a scalar cannot be written from another device
        if len(devices) > 1:
            raise RuntimeError(f"Expected all tensors to be on the same device, but {name} found {devices}")
        return devices.pop() if devices else CPU

    def _resolve(self, device):
        device = torch.device(device)
        if device.type != self.kind:
            return CPU if device.type == "cpu" else device
        if device.index is not None and device.index >= self.count:
            raise RuntimeError("CUDA error: invalid device ordinal")
        return torch.device(self.kind, self.current if device.index is None else device.index)

    def _parse(self, *args, **kwargs):
        device, *others = torch._C._nn._parse_to(*args, **kwargs)
        return _device_of(args[0]) if args and isinstance(args[0], Tensor) else device, *others

    def _to(self, tensor, *args, copy=False, **kwargs):
        device, dtype, _, layout = self._parse(*args, **kwargs)
        source, dtype = _device_of(tensor), dtype or tensor.dtype
        target = source if device is None else self._resolve(device)
        _check_copy(source, target, dtype)
        if tensor.requires_grad and torch.is_grad_enabled():  # the gradient will make the same trip back
            _check_copy(target, source, tensor.dtype)
        place = CPU if target.type == self.kind else target
        moved = tensor.to(place, dtype, copy=copy or source != target, memory_format=layout or torch.preserve_format)
        return _marked(moved, target)


def _check_copy(source, target, dtype):
    if dtype == torch.float64 and "mps" in (source.type, target.type):
        raise TypeError(NO_FLOAT64)


def _device_of(tensor):
    return getattr(tensor.untyped_storage(), "fake_device", None) or tensor.device


def _marked(result, device):
    """The result of an operation, with its tensors put on the device."""
    for tensor in _tensors(result) if device.type in ("cuda", "mps") else ():
        _check_copy(device, device, tensor.dtype)
        tensor.untyped_storage().fake_device = device
    return result


def _tensors(value):
    if isinstance(value, Tensor):
        return [value]
    return [tensor for part in value for tensor in _tensors(part)] if isinstance(value, tuple | list) else []
