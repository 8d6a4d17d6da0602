"""From a file or a PIL image to the tensor that a pretrained network expects."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from .depth import DeepImage, Ranges, as_ranges
from .limits import check_limit

if TYPE_CHECKING:
    from PIL.Image import Image

_MODES = {1: "L", 3: "RGB"}

MAX_PIXELS = 4096**2
"""Of an image as it is resized for a network."""


def is_image(value: object) -> bool:
    """Whether `value` is a PIL image. It cannot be one unless PIL is loaded already."""
    module = sys.modules.get("PIL.Image")
    return module is not None and isinstance(value, module.Image)


@dataclass(frozen=True)
class Preprocessing:
    """timm's evaluation transform, as plain values that a saved model can carry.

    The fields are those of timm's data config, and `Preprocessing(**values)` reads back the JSON of
    `dataclasses.asdict(preprocessing)`.

    :param ranges: black and white in images of more than 8 bits. `fit` measures them on its training data.
    """

    input_size: tuple[int, int, int]
    interpolation: str
    mean: tuple[float, ...]
    std: tuple[float, ...]
    crop_pct: float
    crop_mode: str
    ranges: Ranges = field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        for name in ("input_size", "mean", "std"):  # JSON turns tuples into lists
            object.__setattr__(self, name, tuple(getattr(self, name)))
        if len(self.input_size) != 3 or self.input_size[0] not in _MODES:
            raise ValueError(f"input_size must be (1 or 3 channels, height, width); got {self.input_size}.")
        if not (min(self.input_size) > 0 and self.crop_pct > 0):
            raise ValueError(f"input_size and crop_pct must be positive; got {self.input_size} and {self.crop_pct}.")
        side = math.ceil(max(self.input_size) / min(self.crop_pct, 1))
        check_limit(side**2, MAX_PIXELS, "pixels in a resized image", "lower input_size, or raise crop_pct")
        object.__setattr__(self, "ranges", as_ranges(self.ranges))

    def __call__(self, image: Image) -> Tensor:
        """Turn one image upright, then convert, resize, crop and normalise it: (C, H, W), on the CPU."""
        from timm.data import create_transform

        if not is_image(image):
            raise TypeError(f"Expected a PIL image, got {type(image).__name__}; open files with PIL.Image.open.")
        settings = asdict(self)
        del settings["ranges"]
        image = _as_shown(self._in_8_bits(image), _MODES[self.input_size[0]])
        with torch.device("cpu"):
            return create_transform(**settings)(image)

    def _in_8_bits(self, image: Image) -> Image:
        is_scaled = image.mode == "RGB" and image.format is None  # by a folder, if it was ever deeper
        deep = DeepImage.of(image)
        if deep is None or (is_scaled and deep.type not in self.ranges):
            return image
        if deep.type not in (*self.ranges, "uint16") and not deep.stated_white:
            raise ValueError(
                f"An image of mode {image.mode!r} has no fixed range, and the model was fitted on none like it: "
                "read such images with ImageFolder, or scale them to 8 bits first."
            )
        return deep.in_8_bits(self.ranges)


def open_image(path: Path, ranges: Callable[[], Ranges] = dict) -> Image:
    """The picture in a file as a viewer shows it: upright, and in RGB.

    :param ranges: gives those of its data set. It is called only for an image of more than 8 bits.
    """
    with reading(path) as image:
        if (deep := DeepImage.of(image)) is None:
            return _as_shown(image, "RGB")
        shown = _as_shown(deep.in_8_bits(ranges()), "RGB")
    deep.kept_with(shown)
    return shown


@contextmanager
def reading(path: Path) -> Iterator[Image]:
    """The file as Pillow opens it. An error in the block becomes one that names the file."""
    from PIL import Image

    try:
        with Image.open(path) as image:
            yield image
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        suffix = Path(path).suffix.lower()
        if isinstance(error, Image.UnidentifiedImageError) and suffix not in Image.registered_extensions():
            raise ValueError(
                f"Cannot read the image {path}, since Pillow has no decoder for {suffix} files: convert them to JPEG "
                "or PNG, or in Python register a plugin first, such as pillow-heif for HEIC."
            ) from error
        raise ValueError(f"Cannot read the image {path} ({error}): save it again, or remove it.") from error


def _as_shown(image: Image, mode: str) -> Image:
    """Turn an 8-bit image upright, and convert it to a mode, with white behind what is transparent."""
    from PIL import Image, ImageOps

    image = ImageOps.exif_transpose(image)
    if image.has_transparency_data:  # without its alpha, a black drawing on nothing is all black
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert(mode)
