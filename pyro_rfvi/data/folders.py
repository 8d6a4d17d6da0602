"""A folder of image files as a Dataset."""

from __future__ import annotations

import unicodedata
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch.utils.data import Dataset

from .depth import DeepImage, Ranges, as_ranges, measure
from .images import open_image, reading

if TYPE_CHECKING:
    from PIL.Image import Image

SUFFIXES = "avif bmp gif heic heif hif jfif jp2 jpe jpeg jpg jxl pbm pgm png ppm tga tif tiff webp"
"""What counts as an image. One that Pillow cannot open is an error, rather than an example left out."""

_SPLITS = {"train", "training", "val", "valid", "validation", "dev", "test", "testing"}
_LITTER = {"__MACOSX", "@eaDir", "Thumbs.db", "desktop.ini"}


class ImageFolder(Dataset[Any]):
    """The images under `root`, in the order of their `paths`, upright and in RGB. Each is opened when it is used.

    With a subfolder for each class, the items are (image, label), and a model matches `classes` to its own by name.
    With no subfolders, or if `labelled` is False, they are the images alone. Hidden files are passed over, and
    other files that are not images are listed in `skipped`.

    :param transform: applied to each PIL image. A model fitted from a timm name needs none.
    :param ranges: black and white in images of more than 8 bits; by default they are measured over the folder. With a
        `transform` of your own, give a test folder the training folder's `ranges`.

    Example::

        bnn = fit("resnet18.a1_in1k", ImageFolder("flowers/train"), freeze_backbone=True)
        evaluate(bnn, ImageFolder("flowers/test"))
    """

    def __init__(
        self,
        root: str | Path,
        transform: Callable[[Image], Any] | None = None,
        *,
        labelled: bool = True,
        ranges: Ranges | None = None,
    ) -> None:
        self.root, self.transform = Path(root).expanduser(), transform
        self.paths: list[Path] = []
        self.skipped: list[Path] = []
        for path in _files(self.root):
            (self.paths if path.suffix[1:].lower() in SUFFIXES.split() else self.skipped).append(path)
        if not self.paths:
            raise ValueError(f"Found no images under {self.root}: their names should end in .jpg, .png or the like.")
        labels = self._labels() if labelled else []
        self.classes = sorted(set(labels)) or None
        numbers = {name: number for number, name in enumerate(self.classes or ())}
        self.targets = [numbers[label] for label in labels]
        if ranges is not None or _deep_image(self.paths[0]):  # measured now, or each DataLoader worker would do it
            self.ranges = as_ranges(self.ranges if ranges is None else ranges)

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> Any:
        image = open_image(self.paths[index], lambda: self.ranges)
        x = image if self.transform is None else self.transform(image)
        return (x, self.targets[index]) if self.targets else x

    @cached_property
    def ranges(self) -> Ranges:
        """The one scale of the folder's images of more than 8 bits, which are all read to find it."""
        return measure(map(_deep_image, self.paths))

    def _labels(self) -> list[str]:
        loose = [path for path in self.paths if path.parent == self.root]
        if len(loose) == len(self):
            return []
        if loose:
            raise ValueError(f"{loose[0]} lies beside the class folders: move it into one, or out of {self.root}.")
        labels = [_name(path.relative_to(self.root).parts[0]) for path in self.paths]
        if {label.lower() for label in labels} <= _SPLITS:
            raise ValueError(
                f"{self.root} holds the splits {sorted(set(labels))}, and not a folder for each class: "
                f"pass one of them, such as {self.root / labels[-1]}."
            )
        return labels


def _deep_image(path: Path) -> DeepImage | None:
    with suppress(ValueError), reading(path) as image:  # an unreadable file is reported in its own turn
        return DeepImage.of(image)
    return None


def _files(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Every visible file below a folder, by name. Links are followed, except those that lead back up."""
    above = (*above, folder.resolve())
    for path in sorted(folder.iterdir(), key=lambda path: _name(path.name)):
        if path.name.startswith(".") or path.name in _LITTER:
            continue
        if not path.is_dir():
            yield path
        elif path.resolve() not in above:
            yield from _files(path, above)


def _name(text: str) -> str:
    return unicodedata.normalize("NFC", text)  # macOS stores an accent as a character of its own
