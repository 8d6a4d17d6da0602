"""Images of more than 8 bits get one scale for a data set, and a model keeps that of its training data."""

import struct
import zlib
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, Subset

import pyro_rfvi as rfvi
from pyro_rfvi import ImageFolder
from pyro_rfvi.data.pixels import with_ranges
from pyro_rfvi.saving.model_file import FORMAT

from .test_images import PIXELS, UNCHANGED, tensor

GREY = PIXELS[..., 0].astype(np.uint16)
GREY[0, :2] = 0, 255
TWELVE_BITS = replace(UNCHANGED, ranges={"uint16": (0, 4095)})


def save(path, samples, **options):
    path.parent.mkdir(exist_ok=True)
    Image.fromarray(samples).save(path, **options)
    return path


def save_colour_png(path, samples):
    """Pillow cannot write 16-bit colour."""
    height, width, channels = samples.shape
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in samples)
    header = struct.pack(">2I5B", width, height, 16, 2 if channels == 3 else 6, 0, 0, 0)
    chunks = [b"IHDR" + header, b"IDAT" + zlib.compress(rows), b"IEND"]
    framed = [struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks]
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(framed))


def save_tiff(path, content, bits, channels=1, order="<", deflate=False):
    """One strip of the shape of `PIXELS`."""
    content = zlib.compress(content) if deflate else content
    tags = {256: 20, 257: 12, 258: bits, 259: 8 if deflate else 1, 262: 1 if channels == 1 else 2, 273: 8}
    tags |= {277: channels, 278: 12, 279: len(content)}
    entries = b"".join(struct.pack(f"{order}2HI2H", tag, 3, 1, value, 0) for tag, value in tags.items())
    start = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HI", 42, 8 + len(content))
    path.write_bytes(start + content + struct.pack(f"{order}H", len(tags)) + entries + bytes(4))


def grey(image):
    return np.asarray(image)[..., 0]


def seen(preprocessing, path):
    with Image.open(path) as image:
        first = preprocessing(image)
        assert torch.equal(preprocessing(image), first)
    return first


@given(bits=st.sampled_from([8, 10, 12, 14]), suffix=st.sampled_from(["png", "tif", "pgm"]), dimming=st.integers(1, 99))
def test_a_folder_has_one_scale_whatever_its_depth(bits, suffix, dimming, tmp_path_factory):
    root = tmp_path_factory.mktemp("folder")
    save(root / f"dim.{suffix}", GREY // dimming << bits - 8)
    bright = save(root / f"well lit.{suffix}", GREY << bits - 8)
    assert np.array_equal([grey(image) for image in ImageFolder(root)], [GREY // dimming, GREY])
    assert_close(seen(UNCHANGED, bright)[:1], tensor(GREY.astype(np.uint8)))


@pytest.mark.parametrize(
    ("samples", "expected"),
    [
        (GREY.astype(np.float32) / 255, {"float32": (0, 1)}),
        (GREY.astype(np.float32), {"float32": (0, 255)}),
        (GREY.astype(np.float32) * 16, {"float32": (0, 4095)}),
        (GREY.astype(np.float32) / 2**20, {"float32": (0, 255 / 2**20)}),
        (GREY.astype(np.float32) / 127.5 - 1, {"float32": (-1, 1)}),
        (GREY.astype(np.int32) << 12, {"int32": (0, 2**20 - 1)}),
        (GREY.astype(np.int32) * 8 - 1024, {"int32": (-1024, 1023)}),
    ],
)
def test_floats_and_32_bit_and_signed_integers(samples, expected, tmp_path):
    save(tmp_path / "scan.tif", samples)
    folder = ImageFolder(tmp_path)
    assert folder.ranges == expected and np.array_equal(grey(folder[0]), GREY)
    assert_close(UNCHANGED(folder[0])[:1], tensor(GREY.astype(np.uint8)))


def test_unsigned_32_bits_do_not_wrap(tmp_path):
    save_tiff(tmp_path / "scan.tif", (GREY.astype("<u4") << 24).tobytes(), 32)
    assert np.array_equal(grey(ImageFolder(tmp_path)[0]), GREY)


@pytest.mark.parametrize("bits", [12, 16])
@pytest.mark.parametrize("kind", ["png", "png with alpha", "<", ">", "< deflated", "> deflated"])
def test_16_bit_colour_keeps_its_low_bytes(kind, bits, tmp_path):
    path, samples = tmp_path / ("photo.png" if "png" in kind else "photo.tif"), PIXELS.astype(np.uint16) << bits - 8
    if "png" in kind:
        save_colour_png(path, np.dstack([samples, np.full_like(GREY, 65535)]) if "alpha" in kind else samples)
    else:
        save_tiff(path, samples.astype(f"{kind[0]}u2").tobytes(), 16, 3, kind[0], "deflated" in kind)
    assert np.array_equal(ImageFolder(tmp_path)[0], PIXELS)
    assert_close(seen(UNCHANGED, path), tensor(PIXELS))


def test_a_stated_depth_counts_and_a_stated_brightest_value_does_not(tmp_path):
    dim = GREY // 8
    bits = np.unpackbits((dim << 4).astype(">u2").view(np.uint8)).reshape(-1, 16)[:, 4:]
    save_tiff(tmp_path / "packed.tif", np.packbits(bits).tobytes(), 12)
    save(tmp_path / "tagged.tif", dim << 2, tiffinfo={281: 1023})
    save(tmp_path / "with its maximum.tif", dim << 8, tiffinfo={281: int(dim.max()) << 8})
    save(tmp_path / "wrongly tagged.tif", GREY * 257, tiffinfo={281: 4095})
    expected = [dim, dim, dim.astype(int) * 256 // 257, GREY]
    assert np.array_equal([grey(image) for image in ImageFolder(tmp_path)], expected)
    assert_close(seen(UNCHANGED, tmp_path / "packed.tif")[:1], tensor(dim.astype(np.uint8)))


def test_a_deep_image_is_turned_once(tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    save(tmp_path / "scan.png", np.rot90(GREY << 4).copy(), exif=exif)
    assert_close(ImageFolder(tmp_path, TWELVE_BITS)[0][:1], tensor(GREY.astype(np.uint8)))


def test_a_model_scales_later_images_as_it_did_in_training(tmp_path):
    save(tmp_path / "train/bright.png", GREY << 4)
    path = save(tmp_path / "test/dim.png", GREY // 16 << 4)
    train, test = ImageFolder(tmp_path / "train"), ImageFolder(tmp_path / "test")
    pairs = [(Image.fromarray(GREY), 0), (Image.fromarray(GREY << 4), 1)]
    for data in (train, DataLoader(Subset(train, [0])), pairs):
        assert with_ranges(UNCHANGED, data) == TWELVE_BITS
    assert with_ranges(UNCHANGED, (torch.ones(2, 3), torch.ones(2))) == UNCHANGED
    expected = tensor((GREY // 16).astype(np.uint8)).expand(3, -1, -1)
    for x in (seen(TWELVE_BITS, path), TWELVE_BITS(test[0]), UNCHANGED(ImageFolder(test.root, ranges=train.ranges)[0])):
        assert_close(x, expected)
    edited = test[0]
    edited.paste("white", (0, 0, 20, 12))
    assert TWELVE_BITS(edited).min() == 1


def test_a_few_brighter_pixels_saturate_and_another_depth_is_an_error():
    hot = GREY << 4
    hot[0, 0] = 65535
    assert TWELVE_BITS(Image.fromarray(hot))[0, 0, 0] == 1
    with pytest.raises(ValueError, match="outside 0 to 4095"):
        TWELVE_BITS(Image.fromarray(GREY * 257))


def test_a_file_keeps_the_ranges_and_one_of_version_1_divides_by_257(tmp_path):
    path, bnn = tmp_path / "model", rfvi.BNN(nn.Flatten(), 720, rfvi.likelihoods.Categorical(2), 8)
    bnn.preprocessing = TWELVE_BITS
    rfvi.save(bnn, path)
    assert rfvi.load(path).preprocessing == TWELVE_BITS
    description, tensors = FORMAT.read(path)
    del description["model"]["preprocessing"]["ranges"], description["model"]["inputs"]
    replace(FORMAT, version=1).write(path, description, tensors)
    preprocessing = replace(rfvi.load(path).preprocessing, input_size=(3, 128, 128))
    for start in range(0, 2**16, 2**14):
        image = Image.fromarray(np.arange(start, start + 2**14, dtype=np.uint16).reshape(128, 128))
        image.save(tmp_path / "scan.png")
        expected = preprocessing(image.convert("I").point(lambda value: value / 257).convert("L"))
        assert torch.equal(preprocessing(image), expected)
        assert torch.equal(preprocessing(ImageFolder(tmp_path)[0]), expected)


def test_bad_pixels_and_settings_are_refused(tmp_path):
    save(tmp_path / "gaps.tif", np.full((2, 2), np.nan, np.float32))
    save(tmp_path / "whole.tif", np.ones((2, 2), np.float32))
    assert grey(ImageFolder(tmp_path)[1]).min() == 255
    with pytest.raises(ValueError, match=r"gaps\.tif.*NaN"):
        ImageFolder(tmp_path)[0]
    with pytest.raises(ValueError, match="black below white"):
        replace(UNCHANGED, ranges={"uint16": (5, 5)})


def test_fit_keeps_the_range_of_its_training_images():
    pairs = [(Image.fromarray(np.roll(GREY, row) << 4 * (row % 2)), row % 2) for row in range(20)]
    run = rfvi.training.prepare("test_resnet", pairs, pretrained=False)
    assert run.bnn.preprocessing.ranges == TWELVE_BITS.ranges
