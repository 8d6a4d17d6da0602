"""Images with more than 8 bits to a sample, and the values that count as black and white in them.

A camera with 12 bits writes 0 to 4095 into a 16-bit file, and seldom says so. One such file cannot be told from a dark
16-bit one, so the range is measured over a whole data set, and a model keeps that of its training data.
"""

from __future__ import annotations

import io
import math
import re
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

if TYPE_CHECKING:
    from PIL.Image import Image

Ranges: TypeAlias = dict[str, tuple[float, float]]
"""Black and white for each type of sample, such as {"uint16": (0, 4095)}."""

FULL_16_BITS: Ranges = {"uint16": (0, 65535)}

_TYPES = ("uint16", "int32", "uint32", "float32")
_BITS_PER_SAMPLE, _MAX_SAMPLE_VALUE, _SAMPLE_FORMAT = 258, 281, 339  # TIFF's tags
_OTHER_BYTE = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}


@dataclass(frozen=True)
class DeepImage:
    """An upright image's samples, (H, W) or (H, W, 3 or 4), and the value of white if its file states a depth."""

    samples: np.ndarray
    stated_white: int | None

    @classmethod
    def of(cls, image: Image) -> DeepImage | None:
        """None for an 8-bit image. One that was made from deeper samples gives those, unless it has been edited."""
        deep, digest = getattr(image, "_deep_image", (None, None))
        if deep is not None and digest == hash(image.tobytes()):
            return deep
        if _colour_layout(image):
            samples = _colour_samples(image)
        elif image.mode in ("I", "F") or image.mode.startswith("I;16"):
            samples = _upright(image).astype(_grey_type(image))
        else:
            return None
        if not np.isfinite(samples).all():
            raise ValueError("The image has pixels that are NaN or infinite: fill them in.")
        deep = cls(samples, _stated_white(image, samples))
        return deep if samples.ndim == 2 else deep.kept_with(image)  # Pillow has now dropped its low bytes

    @property
    def type(self) -> str:
        return self.samples.dtype.name

    @property
    def colours(self) -> np.ndarray:
        return np.atleast_3d(self.samples)[..., :3]

    def in_8_bits(self, ranges: Ranges) -> Image:
        """Scaled by the depth that the file states, or else by `ranges`, or else by the image's own range."""
        from PIL import Image

        black, white = (
            (0, self.stated_white) if self.stated_white else ranges.get(self.type) or measure([self])[self.type]
        )
        if ((self.colours < black) | (self.colours > white)).mean() > 0.5:
            raise ValueError(
                f"Most of the image lies outside {black:g} to {white:g}, the range of the data that set the scale: "
                "scale it like those, or fit on data that include such images."
            )
        if self.samples.ndim == 2 and (black, white) == FULL_16_BITS.get(self.type):
            levels = self.samples // 257  # the rounding that saved models were trained with
        else:
            levels = (self.samples.astype(np.float64) - black) * 256 / (white - black)
        return Image.fromarray(levels.clip(0, 255).astype(np.uint8))

    def kept_with(self, image: Any) -> DeepImage:
        """Let `of(image)` find these samples again, so that a model can scale them as it did in training."""
        image._deep_image = self, hash(image.tobytes())
        return self


def as_ranges(ranges: Any) -> Ranges:
    """A checked copy, with tuples where JSON gives lists."""
    if not isinstance(ranges, dict) or not all(
        kind in _TYPES and np.shape(ends) == (2,) and -math.inf < ends[0] < ends[1] < math.inf
        for kind, ends in ranges.items()
    ):
        raise ValueError(
            f'ranges must be like {{"uint16": (0, 4095)}}, with black below white and types among {_TYPES}; '
            f"got {ranges!r:.200}."
        )
    return {kind: (black, white) for kind, (black, white) in ranges.items()}


def measure(images: Iterable[DeepImage | None]) -> Ranges:
    """The ranges that hold all these images."""
    extremes: Ranges = {}
    for image in images:
        if image is not None:
            low, high = extremes.get(image.type, (0, 0))
            brightest = image.stated_white or image.colours.max().item()
            extremes[image.type] = min(low, image.colours.min().item()), max(high, brightest)
    return {kind: (low, _white(high, kind == "float32")) for kind, (low, high) in extremes.items()}


def _white(high: float, is_float: bool) -> float:
    """The top of the least depth of 8, 10, 12, ... bits that holds `high`.

    Floats may also end at 1. Those that would be nearly black either way have units of their own, and end at `high`.
    """
    bits = max(math.ceil(high).bit_length(), 8)
    white = 1 if is_float and high <= 1 else 2 ** (bits + bits % 2) - 1
    return high if is_float and 0 < high < white / 8 else white


def _stated_white(image: Image, samples: np.ndarray) -> int | None:
    """What a TIFF's tags give, if that is a depth of 9 to 15 bits and the samples keep to it.

    Many writers put the container's limit or the picture's brightest value in MaxSampleValue, which say nothing.
    """
    tags = getattr(image, "tag_v2", {})
    depths = [2**bits - 1 for bits in range(9, 16)]
    stated = [2**bits - 1 for bits in tags.get(_BITS_PER_SAMPLE, ())] + list(tags.get(_MAX_SAMPLE_VALUE, ()))
    return next((white for white in stated if white in depths and 0 <= samples.min() <= samples.max() <= white), None)


def _grey_type(image: Image) -> str:
    """Pillow's mode "I" also holds some formats' 16 bits, and a TIFF's unsigned 32."""
    if image.mode.startswith("I;16") or (image.mode == "I" and image.format in ("PNG", "PPM")):
        return "uint16"
    if image.mode == "F":
        return "float32"
    is_unsigned = image.format == "TIFF" and getattr(image, "tag_v2", {}).get(_SAMPLE_FORMAT, (1,))[0] == 1
    return "uint32" if is_unsigned else "int32"


def _colour_layout(image: Any) -> str | None:
    """Pillow's name for 16-bit colour, such as "RGB;16B", if the image has that and is still to be decoded."""
    for *_, arguments in getattr(image, "tile", None) or ():
        layout = arguments[0] if isinstance(arguments, tuple) and arguments else arguments
        return layout if isinstance(layout, str) and re.fullmatch("RGB[AX]?;16[BLN]", layout) else None
    return None


def _colour_samples(image: Any) -> np.ndarray:
    """Pillow keeps only each sample's high byte. Decoding again in the other byte order gives the low one."""
    from PIL import Image

    layout = str(_colour_layout(image))
    swapped = layout[:-1] + _OTHER_BYTE[layout[-1]]
    image.fp.seek(0)
    again: Any = Image.open(io.BytesIO(image.fp.read()))
    again.seek(image.tell())
    again.tile = [
        getattr(tile, "_make", tuple)([*tile[:3], swapped if tile[3] == layout else (swapped, *tile[3][1:])])
        for tile in again.tile
    ]
    return _upright(image).astype(np.uint16) << 8 | _upright(again)


def _upright(image: Image) -> np.ndarray:
    from PIL import ImageOps

    return np.asarray(ImageOps.exif_transpose(image))
