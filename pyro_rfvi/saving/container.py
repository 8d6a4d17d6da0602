"""A safetensors file that holds named tensors and a JSON description, with a format, version and checksum."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .atomic import PathLike, write_atomically

MALFORMED = (ArithmeticError, AssertionError, AttributeError, LookupError, RuntimeError, TypeError)
"""What code raises when it follows a description that `write` was never given."""


@dataclass(frozen=True)
class Format:
    """One kind of file. Tensors come back on the CPU with their dtypes, strides and ties.

    Every file is written with a checksum. Only one of version 1 may lack it.
    """

    name: str
    version: int

    def write(self, path: PathLike, description: Any, tensors: Mapping[str, Tensor]) -> None:
        from safetensors.torch import save

        stored: dict[str, Tensor] = {}
        first: dict[int, str] = {}
        layout: dict[str, Any] = {"ties": {}, "strides": {}}
        for name, tensor in tensors.items():
            if first.setdefault(id(tensor), name) != name:
                layout["ties"][name] = first[id(tensor)]
                continue
            stored[name] = tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
            if (strides := torch.empty_like(tensor, device="meta").stride()) != stored[name].stride():
                layout["strides"][name] = strides  # channels_last weights round differently
        header = {"format": self.name, "version": str(self.version), "layout": to_json(layout)}
        header["description"] = to_json(description)
        write_atomically(path, save(stored, header | {"checksum": _checksum(header, stored)}))

    def read(self, path: PathLike) -> tuple[Any, dict[str, Tensor]]:
        from safetensors import SafetensorError, safe_open

        path = Path(path).expanduser()
        path.open("rb").close()  # for Python's own errors about a missing file or a folder
        try:
            with safe_open(path, "pt") as file:
                header = file.metadata() or {}
                self._check(path, header)
                names = file.keys()
                stored = {name: file.get_tensor(name) for name in names}
                is_unchecked = header["version"] == "1" and "checksum" not in header
                if not is_unchecked and header.get("checksum") != _checksum(header, stored):
                    raise ValueError(f"{path} is damaged: it does not match its checksum. Copy or save it again.")
                description, layout = json.loads(header["description"]), json.loads(header["layout"])
                tensors = {name: _laid_out(tensor, layout["strides"].get(name)) for name, tensor in stored.items()}
            return description, tensors | {name: tensors[other] for name, other in layout["ties"].items()}
        except (SafetensorError, json.JSONDecodeError, *MALFORMED) as error:
            raise ValueError(
                f"{path} is cut short, damaged or not a {self.name} file ({error}): check the path, or copy it again."
            ) from error

    def _check(self, path: Path, header: dict[str, str]) -> None:
        if header.get("format") != self.name:
            raise ValueError(
                f"{path} is damaged, or not a {self.name} file: its format is {header.get('format')!r}. Check the path."
            )
        if header["version"] not in map(str, range(1, self.version + 1)):
            raise ValueError(
                f"{path} has format version {header['version']}, and this release reads up to {self.version}: "
                "upgrade pyro-rfvi. If no later release wrote it, it is damaged."
            )


def _checksum(header: Mapping[str, str], tensors: Mapping[str, Tensor]) -> str:
    """The SHA-256 of the header's strings, and of each tensor's name, dtype, shape and bytes."""
    names = sorted(tensors)
    strings = [header[key] for key in ("format", "version", "layout", "description")]
    outline = [[name, str(tensors[name].dtype), tensors[name].shape] for name in names]
    digest = hashlib.sha256(to_json([*strings, outline]).encode())
    for name in names:
        digest.update(tensors[name].as_strided([tensors[name].numel()], [1]).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _laid_out(tensor: Tensor, strides: list[int] | None) -> Tensor:
    """A copy that no longer depends on the file, aligned in memory as any new tensor is."""
    layout = torch.empty_strided(tensor.shape, strides or tensor.stride(), device="meta")
    if layout.untyped_storage().nbytes() != tensor.numel() * layout.element_size():
        raise RuntimeError(f"the strides {strides} do not fit the shape {list(tensor.shape)}")
    return tensor.new_empty_strided(tensor.shape, layout.stride()).copy_(tensor)


def to_json(value: Any) -> str:
    """JSON, in which arrays and NumPy's numbers become lists and plain numbers."""

    def plain(item: Any) -> Any:
        if not hasattr(item, "tolist"):
            raise TypeError(f"Cannot store {item!r} as JSON: use numbers, strings, lists and dicts.")
        return item.tolist()

    return json.dumps(value, default=plain, separators=(",", ":"))
