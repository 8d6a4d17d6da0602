"""From a file or a PIL image to the tensor that a pretrained network expects."""

from __future__ import annotations

import sys
from dataclasses import asdict, dataclass
from pathlib import Path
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
        from timm.data import create_transform

        if not is_image(image):
            raise TypeError(f"Expected a PIL image, got {type(image).__name__}; open files with PIL.Image.open.")
        image = _as_shown(image, _MODES[self.input_size[0]])
        with torch.device("cpu"):
            return create_transform(**asdict(self))(image)


def open_image(path: Path) -> Image:
    """The picture in a file as a viewer shows it: upright, and in RGB."""
    from PIL import Image

    try:
        with Image.open(path) as image:
            is_16_bit = image.mode == "I" and image.format in ("PNG", "PPM")
            return _as_shown(image.convert("I;16") if is_16_bit else image, "RGB")
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise ValueError(f"Cannot read the image {path} ({error}): save it again, or remove it.") from error


def _as_shown(image: Image, mode: str) -> Image:
    """Turn an image upright, and convert it to an 8-bit mode with white behind what is transparent."""
    from PIL import Image, ImageOps

    image = ImageOps.exif_transpose(image)
    if image.mode in ("I", "F"):
        raise ValueError(f"An image of mode {image.mode!r} has no fixed range; scale it to 8 bits first.")
    if image.mode.startswith("I;16"):  # PIL would clip at 255, and turn most of the picture white
        image = image.convert("I").point(lambda value: value / 257)
    elif image.has_transparency_data:  # without its alpha, a black drawing on nothing is all black
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert(mode)
