"""Ways to turn a batch of in-distribution inputs into out-of-distribution (OOD) ones.

Each maps a floating-point batch to a new one of the same shape, dtype and device. Random choices are made per
example, and nothing waits for the device.

Images are (B, C, H, W), of any size. Black and white mean each channel's own minimum and maximum, so it makes
no difference whether an image is normalised before it is corrupted or after. Tables are (B, ...).
"""

import torch
from torch import Tensor, nn


def shuffle_patches(x: Tensor) -> Tensor:
    """Shuffle each image's patches, about 4 x 4 of them. A margin too thin for a patch stays in place."""
    batch, _, height, width = x.shape
    tall, wide = max(1, height // 4), max(1, width // 4)
    rows, columns = height // tall, width // wide
    pixels = _positions(x, height * width).view(height, width)
    patches = pixels.unfold(0, tall, tall).unfold(1, wide, wide).flatten(0, 1)  # (rows·columns, tall, wide)
    order = torch.rand(batch, rows, columns, device=x.device).flatten(1).argsort().view(batch, rows, columns)
    source = pixels.repeat(batch, 1, 1)
    source[:, : rows * tall, : columns * wide] = patches[order].transpose(2, 3).flatten(3).flatten(1, 2)
    return _gather(x, source)


def transpose(x: Tensor) -> Tensor:
    """Swap rows with columns, and stretch an oblong image back to its shape."""
    return nn.functional.interpolate(x.mT, x.shape[2:], mode="nearest-exact")


def zoom(x: Tensor) -> Tensor:
    """Magnify a random part of each image 2 to 4 times, bilinearly."""
    factor = _uniform(x, 2, 4)

    def weights(size: int) -> Tensor:
        pixels = _positions(x, size)
        source = pixels[:, None] / factor + _uniform(x, 0, size - 1) * (1 - 1 / factor)
        return (1 - (source - pixels).abs()).relu()

    return _filter(x, weights(x.shape[2]), weights(x.shape[3]))


def invert(x: Tensor) -> Tensor:
    """Take each image's negative."""
    black, white = _range(x)
    return white - (x - black)


def difference(x: Tensor) -> Tensor:
    """Subtract another image of the batch, and stretch the result to the first one's range.

    A batch of one has no other image, and comes back black.
    """
    batch = len(x)
    others = (_positions(x, batch) + torch.randint(1, max(2, batch), (batch,), device=x.device)) % batch
    change = x - x[others]
    low, high = _range(change)
    black, white = _range(x)
    return black + (white - black) * ((change - low) / (high - low).clamp_min(torch.finfo(x.dtype).tiny))


def blur(x: Tensor) -> Tensor:
    """A Gaussian blur cut off at 2σ, with σ of 0.5 to 1.5 pixels, and more in proportion above 32 x 32."""
    sigma = _uniform(x, 0.5, 1.5) * max(1, min(x.shape[2:]) / 32)

    def weights(size: int) -> Tensor:
        pixels = _positions(x, size)
        distance = (pixels[:, None] - pixels).abs() / sigma
        return (-(distance**2) / 2).masked_fill(distance > 2, -torch.inf).softmax(-1)

    return _filter(x, weights(x.shape[2]), weights(x.shape[3]))


def jitter(x: Tensor) -> Tensor:
    """Scale brightness, then contrast, by 0.5 to 1.5 each, within the image's range."""
    black, white = _range(x)
    x = black + (x - black) * _uniform(x, 0.5, 1.5).to(x.dtype)
    grey = x.mean((2, 3), keepdim=True)
    return (grey + (x - grey) * _uniform(x, 0.5, 1.5).to(x.dtype)).clamp(black, white)


def crop_and_flip(x: Tensor) -> Tensor:
    """The usual augmentation: pad with black by an eighth (4 pixels of 32), crop, and mirror half the images.

    It keeps the memory format, and also takes integer images.
    """
    batch, _, height, width = x.shape

    def shifted(size: int) -> Tensor:
        return _positions(x, size) + torch.randint(-(size // 8), size // 8 + 1, (batch, 1), device=x.device)

    rows, columns = shifted(height)[:, :, None], shifted(width)[:, None, :]
    columns = torch.where(_uniform(x, 0, 1)[:, 0] < 0.5, width - 1 - columns, columns)
    inside = ((rows >= 0) & (rows < height)) & ((columns >= 0) & (columns < width))
    cropped = _gather(x, rows.clamp(0, height - 1) * width + columns.clamp(0, width - 1))
    black = x.flatten(2).contiguous().amin(2)[..., None, None]
    return torch.empty_like(x).copy_(torch.where(inside[:, None], cropped, black))


def fseb(x: Tensor) -> Tensor:
    """The FS-EB authors' chain: crop, flip, blur, invert all but black in half the images, and jitter."""
    x = blur(crop_and_flip(x))
    black, _ = _range(x)
    return jitter(torch.where((_uniform(x, 0, 1) < 0.5) & (x > black), invert(x), x))


def shuffle_columns(x: Tensor) -> Tensor:
    """Permute each column on its own, which keeps its values and breaks its ties to the others."""
    return x.gather(0, torch.rand(x.shape, device=x.device).argsort(0))


def add_noise(x: Tensor) -> Tensor:
    """Add Gaussian noise as wide as each column's standard deviation over the batch."""
    return x + x.std(0, correction=0) * torch.randn_like(x)


def extrapolate(x: Tensor) -> Tensor:
    """Move each row 2 to 4 times as far from the batch's mean."""
    mean = x.mean(0)
    return mean + (x - mean) * _uniform(x, 2, 4).to(x.dtype)


IMAGE_CORRUPTIONS = (shuffle_patches, transpose, zoom, invert, difference)
TABLE_CORRUPTIONS = (shuffle_columns, add_noise, extrapolate)


def _uniform(x: Tensor, low: float, high: float) -> Tensor:
    """One draw per example, (B, 1, ..., 1), in at least float32 so that it can address pixels."""
    dtype = torch.promote_types(x.dtype, torch.float32)
    return x.new_empty((len(x),) + (1,) * (x.dim() - 1), dtype=dtype).uniform_(low, high)


def _positions(x: Tensor, size: int) -> Tensor:
    return torch.arange(size, device=x.device)


def _range(x: Tensor) -> tuple[Tensor, Tensor]:
    """Black and white, each (B, C, 1, 1)."""
    return x.amin((2, 3), keepdim=True), x.amax((2, 3), keepdim=True)


def _gather(x: Tensor, source: Tensor) -> Tensor:
    """Fill each pixel from the one whose flat index is in `source` (B, H, W)."""
    pixels = x.flatten(2)
    return pixels.gather(2, source.flatten(1)[:, None].expand_as(pixels)).view_as(x)


def _filter(x: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """Average with weights `rows` (B, 1, H, H) and `columns` (B, 1, W, W), keeping black exactly black."""
    black, _ = _range(x)
    return black + rows.to(x.dtype) @ (x - black) @ columns.to(x.dtype).mT
