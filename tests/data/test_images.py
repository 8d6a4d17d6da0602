import json
import pickle
from dataclasses import asdict, replace

import numpy as np
import pytest
import timm
import torch
from PIL import ExifTags, Image
from torch.testing import assert_close

from pyro_rfvi import ImageFolder
from pyro_rfvi.data.images import Preprocessing, is_image
from pyro_rfvi.networks import from_timm

PIXELS = np.random.default_rng(0).integers(256, size=(12, 20, 3), dtype=np.uint8)
PHOTO = Image.fromarray(PIXELS)
UNCHANGED = Preprocessing((3, 12, 20), "bilinear", (0, 0, 0), (1, 1, 1), crop_pct=1.0, crop_mode="squash")


def tensor(pixels):
    return torch.tensor(np.atleast_3d(pixels)).permute(2, 0, 1) / 255


def through_file(image, path, **options):
    image.save(path, **options)
    with Image.open(path) as opened:
        return UNCHANGED(opened)


@pytest.mark.parametrize("name", ["test_resnet.r160_in1k", "test_vit.r160_in1k"])
def test_equals_timms_own_transform(name):
    network, preprocessing = from_timm(name, 3, pretrained=False)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network), is_training=False)
    assert torch.equal(preprocessing(PHOTO), transform(PHOTO))


def test_normalises_on_the_cpu_whatever_the_default_device():
    with torch.device("meta"):
        x = replace(UNCHANGED, mean=(0.5,) * 3, std=(0.25,) * 3)(PHOTO)
    assert_close(x, (tensor(PIXELS) - 0.5) / 0.25)


def test_survives_json_and_pickle():
    assert Preprocessing(**json.loads(json.dumps(asdict(UNCHANGED)))) == UNCHANGED
    assert pickle.loads(pickle.dumps(UNCHANGED)) == UNCHANGED


def test_turns_a_rotated_photo_upright(tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6  # to be shown a quarter turn clockwise
    on_its_side = Image.fromarray(np.rot90(PIXELS))
    assert_close(through_file(on_its_side, tmp_path / "photo.png", exif=exif), tensor(PIXELS))


@pytest.mark.parametrize(("mode", "suffix"), [("RGBA", "png"), ("CMYK", "tiff")])
def test_colour_files_keep_their_colours(mode, suffix, tmp_path):
    assert_close(through_file(PHOTO.convert(mode), tmp_path / f"photo.{suffix}"), tensor(PIXELS))


@pytest.mark.parametrize("scale", [np.uint8(1), np.uint16(257)], ids=["8 bits", "16 bits"])
def test_grey_files_fill_three_channels(scale, tmp_path):
    grey = PIXELS[..., 0]
    x = through_file(Image.fromarray(grey * scale), tmp_path / "grey.png")
    assert_close(x, tensor(grey).expand(3, -1, -1))


@pytest.mark.parametrize("options", [{}, {"transparency": 0}, {"transparency": bytes([0, 255, 255])}])
def test_palette_files_give_colours_not_indices(options, tmp_path):
    image = PHOTO.quantize(8)
    colours = np.array(image.getpalette(), dtype=np.uint8).reshape(-1, 3)[np.array(image)]
    if options:
        colours[np.array(image) == 0] = 255
    assert_close(through_file(image, tmp_path / "palette.png", **options), tensor(colours))


def test_a_black_drawing_on_nothing_is_seen_on_white(tmp_path):
    ink = PIXELS[..., 0]
    drawing = Image.fromarray(np.dstack([np.zeros_like(PIXELS), ink]))
    assert_close(through_file(drawing, tmp_path / "drawing.png"), tensor(255 - ink).expand(3, -1, -1))


def test_one_channel_networks_get_luminance():
    x = replace(UNCHANGED, input_size=(1, 12, 20), mean=(0,), std=(1,))(PHOTO)
    assert_close(x, tensor(PIXELS @ [0.299, 0.587, 0.114]).float(), rtol=0, atol=1 / 255)


def test_refusals():
    with pytest.raises(TypeError, match="PIL image, got str"):
        UNCHANGED("photo.png")
    with pytest.raises(ValueError, match="mode 'F' has no fixed range"):
        UNCHANGED(PHOTO.convert("F"))
    with pytest.raises(ValueError, match=r"1 or 3 channels.*\(4, 8, 8\)"):
        replace(UNCHANGED, input_size=(4, 8, 8))


def test_is_image():
    assert is_image(PHOTO)
    assert not any(is_image(value) for value in (PIXELS, tensor(PIXELS), [PHOTO], "photo.png", None))


def put(root, *names, image=PHOTO):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        image.save(root / name, "png")


def test_a_folder_lists_its_images_by_class_and_passes_over_litter(tmp_path):
    put(tmp_path, "b/2.PNG", "b/deep/1.Jpeg", "cafe\u0301/[1].png", "b/._2.PNG", "__MACOSX/b/2.png", ".cache/1.png")
    put(tmp_path, ".DS_Store", "b/Thumbs.db", "notes.txt")
    (tmp_path / "empty").mkdir()
    (tmp_path / "b/loop").symlink_to(tmp_path)
    (tmp_path / "linked").symlink_to(tmp_path / "b/deep")
    folder = ImageFolder(tmp_path, UNCHANGED)
    assert folder.classes == ["b", "café", "linked"] and folder.targets == [0, 0, 1, 2]
    assert [path.name for path in folder.paths] == ["2.PNG", "1.Jpeg", "[1].png", "1.Jpeg"]
    assert folder.skipped == [tmp_path / "notes.txt"]
    assert_close(folder[2], (tensor(PIXELS), 1))


def test_a_folder_without_classes_gives_images_alone(tmp_path):
    put(tmp_path, "1.png")
    assert ImageFolder(tmp_path).classes is None and is_image(ImageFolder(tmp_path)[0])
    put(tmp_path, "a/2.png")
    assert [is_image(item) for item in ImageFolder(tmp_path, labelled=False)] == [True, True]
    with pytest.raises(ValueError, match=r"1\.png lies beside the class folders"):
        ImageFolder(tmp_path)


@pytest.mark.parametrize("suffix", ["png", "pgm", "tif"])
def test_a_folder_scales_16_bit_files(suffix, tmp_path):
    Image.fromarray(PIXELS[..., 0] * np.uint16(257)).save(tmp_path / f"scan.{suffix}")
    assert np.array_equal(ImageFolder(tmp_path)[0], PIXELS[..., [0, 0, 0]])


def test_a_folder_turns_a_photo_only_once(tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(np.rot90(PIXELS)).save(tmp_path / "photo.png", exif=exif)
    assert_close(ImageFolder(tmp_path, UNCHANGED)[0], tensor(PIXELS))


def test_a_folder_names_what_is_wrong(tmp_path):
    with pytest.raises(ValueError, match="Found no images"):
        ImageFolder(tmp_path)
    put(tmp_path, "train/a/1.png", "test/a/1.png")
    with pytest.raises(ValueError, match=r"holds the splits.*such as .*train"):
        ImageFolder(tmp_path)
    whole = (tmp_path / "test/a/1.png").read_bytes()
    for content in (b"", b"<html>", whole[:200]):
        (tmp_path / "test/a/1.png").write_bytes(content)
        with pytest.raises(ValueError, match=r"Cannot read the image .*1\.png"):
            ImageFolder(tmp_path / "test")[0]


@pytest.mark.parametrize("suffix", ["heic", "HEIF", "hif", "jxl"])
def test_a_format_without_a_decoder_is_named_and_not_skipped(suffix, tmp_path, monkeypatch):
    Image.init()
    monkeypatch.delitem(Image.EXTENSION, f".{suffix.lower()}", raising=False)
    (tmp_path / f"photo.{suffix}").write_bytes(b"no decoder knows this")
    with pytest.raises(ValueError, match=rf"photo\.{suffix}.*no decoder for \.{suffix.lower()} files.*pillow-heif"):
        ImageFolder(tmp_path)[0]


@pytest.mark.parametrize("change", [{"input_size": (3, 10**5, 10)}, {"crop_pct": 1e-4}, {"crop_pct": 0}])
def test_sizes_that_would_exhaust_the_memory_are_refused(change):
    with pytest.raises(ValueError, match="crop_pct"):
        replace(UNCHANGED, **change)
