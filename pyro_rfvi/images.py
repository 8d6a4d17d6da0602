"""From a PIL image to the tensor that a pretrained network expects."""

from __future__ import annotations

import sys
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

if TYPE_CHECKING:
    from PIL.Image import Image

_MODES = {1: "L", 3: "RGB"}


def is_image(value: object) -> bool:
    """Whether `value` is a PIL image. It cannot be one unless PIL is loaded already."""
    module = sys.modules.get("PIL.Image")
    return module is not None and isinstance(value, module.Image)


@dataclass(frozen=True)
class Preprocessing:
    """timm's evaluation transform, as plain values that a saved model can carry.

    The fields are those of timm's data config, and `Preprocessing(**values)` reads back the JSON of
    `dataclasses.asdict(preprocessing)`.
    """

    input_size: tuple[int, int, int]
    interpolation: str
    mean: tuple[float, ...]
    std: tuple[float, ...]
    crop_pct: float
    crop_mode: str

    def __post_init__(self) -> None:
        for name in ("input_size", "mean", "std"):  # JSON turns tuples into lists
            object.__setattr__(self, name, tuple(getattr(self, name)))
        if len(self.input_size) != 3 or self.input_size[0] not in _MODES:
            raise ValueError(f"input_size must be (1 or 3 channels, height, width); got {self.input_size}.")

    def __call__(self, image: Image) -> Tensor:
        """Turn one image upright, then convert, resize, crop and normalise it: (C, H, W), on the CPU."""
        from PIL import ImageOps
        from timm.data import create_transform

        if not is_image(image):
            raise TypeError(f"Expected a PIL image, got {type(image).__name__}; open files with PIL.Image.open.")
        image = _convert(ImageOps.exif_transpose(image), _MODES[self.input_size[0]])
        with torch.device("cpu"):
            return create_transform(**asdict(self))(image)


def _convert(image: Image, mode: str) -> Image:
    """Convert to an 8-bit mode, dropping transparency as timm's and torchvision's loaders do."""
    if image.mode in ("I", "F"):
        raise ValueError(f"An image of mode {image.mode!r} has no fixed range; scale it to 8 bits first.")
    if image.mode.startswith("I;16"):  # PIL would clip at 255, and turn most of the picture white
        image = image.convert("I").point(lambda value: value / 257)
    elif "transparency" in image.info:  # PIL warns if a palette with alpha skips this step
        image = image.convert("RGBA")
    return image.convert(mode)
