"""The range of the training images' samples, by which a model scales every later image."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from torch.utils.data import IterableDataset

from .depth import DeepImage, measure
from .folders import ImageFolder
from .forms import Data, in_memory, innermost, is_dataset
from .images import Preprocessing, is_image


def with_ranges(preprocessing: Preprocessing, train: Data) -> Preprocessing:
    """Take a folder's `ranges`, or measure those of other data that begin with an image of more than 8 bits."""
    train = innermost(train)
    if isinstance(train, ImageFolder):
        return replace(preprocessing, ranges=train.ranges)
    if in_memory(train) is None and is_dataset(train) and next(_deep_images(train), None) is not None:
        return replace(preprocessing, ranges=measure(_deep_images(train)))
    return preprocessing


def _deep_images(data: Any) -> Iterator[DeepImage | None]:
    for example in data if isinstance(data, IterableDataset) else map(data.__getitem__, range(len(data))):
        x = example[0] if isinstance(example, tuple) else example
        yield DeepImage.of(x) if is_image(x) else None
