"""A safetensors file that holds named tensors and a JSON description, with a format name and a version."""

import json
import os
import shutil
import uuid
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class Format:
    """One kind of file. Tensors come back on the CPU with their dtypes, strides and ties."""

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
        write_atomically(path, save(stored, {**header, "description": to_json(description)}))

    def read(self, path: PathLike) -> tuple[Any, dict[str, Tensor]]:
        from safetensors import SafetensorError, safe_open

        path = Path(path).expanduser()
        path.open("rb").close()  # for Python's own errors about a missing file or a folder
        try:
            with safe_open(path, "pt") as file:
                header = file.metadata() or {}
                self._check(path, header)
                description, layout = json.loads(header["description"]), json.loads(header["layout"])
                names = file.keys()
                tensors = {name: _laid_out(file.get_tensor(name), layout["strides"].get(name)) for name in names}
            return description, tensors | {name: tensors[other] for name, other in layout["ties"].items()}
        except (SafetensorError, json.JSONDecodeError, KeyError) as error:
            raise ValueError(
                f"{path} is cut short, damaged or not a {self.name} file ({error}): check the path, or copy it again."
            ) from error

    def _check(self, path: Path, header: dict[str, str]) -> None:
        if header.get("format") != self.name:
            raise ValueError(
                f"{path} is a safetensors file of the format {header.get('format')!r}, not a {self.name} file: "
                "check the path."
            )
        if header["version"] not in map(str, range(1, self.version + 1)):
            raise ValueError(
                f"{path} has format version {header['version']}, and this release reads up to {self.version}: "
                "upgrade pyro-rfvi."
            )


def _laid_out(tensor: Tensor, strides: list[int] | None) -> Tensor:
    """A copy that no longer depends on the file, aligned in memory as any new tensor is."""
    return tensor.new_empty_strided(tensor.shape, strides or tensor.stride()).copy_(tensor)


def to_json(value: Any) -> str:
    """JSON, in which arrays and NumPy's numbers become lists and plain numbers."""

    def plain(item: Any) -> Any:
        if not hasattr(item, "tolist"):
            raise TypeError(f"Cannot store {item!r} as JSON: use numbers, strings, lists and dicts.")
        return item.tolist()

    return json.dumps(value, default=plain, separators=(",", ":"))


def write_atomically(path: PathLike, content: bytes) -> None:
    """Replace the file in one step, so that a crash or a full disk leaves the old one whole."""
    path = Path(path).expanduser().resolve()
    if path.exists() and not path.is_file():
        raise ValueError(f"{path} is a folder or a device: pass the name of a file.")
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name[:50]}.{uuid.uuid4().hex}.partial")
    try:
        with partial.open("xb") as file:
            if path.exists():
                shutil.copymode(path, partial)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
