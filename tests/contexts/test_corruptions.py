from itertools import product

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from pyro_rfvi.contexts import corruptions as c

FOR_IMAGES = (*c.IMAGE_CORRUPTIONS, c.blur, c.jitter, c.crop_and_flip, c.fseb)
ALL = (*FOR_IMAGES, *c.TABLE_CORRUPTIONS)
DTYPES = st.sampled_from([torch.float32, torch.float64, torch.bfloat16, torch.float16])
quick = settings(derandomize=True, deadline=None, database=None, max_examples=20)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def check_contract(corrupt, shape, dtype, spread):
    torch.manual_seed(0)
    x = (spread * torch.randn(shape) - 3).to(dtype)
    before = x.clone()
    with torch.device("meta"):
        y = corrupt(x)
    assert (y.shape, y.dtype, y.device) == (x.shape, x.dtype, x.device)
    assert y.isfinite().all()
    assert torch.equal(x, before)
    if not spread:
        assert_close(y, x)


@pytest.mark.parametrize("corrupt", FOR_IMAGES)
@quick
@given(
    shape=st.tuples(st.integers(1, 3), st.integers(1, 5), st.integers(1, 19), st.integers(1, 19)),
    dtype=DTYPES,
    spread=st.sampled_from([1, 0, 100]),
)
def test_image_contract(corrupt, shape, dtype, spread):
    check_contract(corrupt, shape, dtype, spread)


@pytest.mark.parametrize("corrupt", c.TABLE_CORRUPTIONS)
@quick
@given(shape=st.lists(st.integers(1, 5), min_size=1, max_size=4), dtype=DTYPES, spread=st.sampled_from([1, 0]))
def test_table_contract(corrupt, shape, dtype, spread):
    check_contract(corrupt, shape, dtype, spread)


@pytest.mark.parametrize("corrupt", ALL)
def test_never_reads_a_value(corrupt):
    """A meta tensor has no values, so anything that would wait for a GPU raises."""
    assert corrupt(torch.empty(4, 3, 9, 12, device="meta")).is_meta


@pytest.mark.parametrize("corrupt", ALL)
def test_normalisation_and_memory_format_make_no_difference(corrupt):
    x = torch.rand(6, 3, 9, 12, dtype=torch.float64)
    mean, std = torch.tensor([[0.5, -2, 30], [0.2, 1, 7]], dtype=torch.float64)[..., None, None]
    normalised = (x - mean) / std
    if corrupt in FOR_IMAGES:
        normalised = normalised.contiguous(memory_format=torch.channels_last)
    torch.manual_seed(1)
    y = corrupt(x)
    torch.manual_seed(1)
    assert_close(corrupt(normalised), (y - mean) / std)
    assert not torch.allclose(y, x)


@pytest.mark.parametrize("corrupt", FOR_IMAGES)
def test_images_stay_in_their_own_range(corrupt):
    x = torch.randn(8, 3, 9, 12) + 10 * torch.randn(8, 3, 1, 1)
    y = corrupt(x)
    assert (y.amin((2, 3)) >= x.amin((2, 3)) - 1e-4).all()
    assert (y.amax((2, 3)) <= x.amax((2, 3)) + 1e-4).all()


@pytest.mark.parametrize("corrupt", [c.shuffle_patches, c.zoom, c.blur, c.jitter, c.crop_and_flip, c.fseb])
def test_each_image_gets_its_own_randomness(corrupt):
    y = corrupt(torch.randn(1, 2, 32, 32).expand(16, -1, -1, -1))
    assert len(y.flatten(1).unique(dim=0)) > 12


def test_shuffle_patches_moves_whole_patches_and_leaves_the_margin():
    def patches(image):
        return sorted(image[:, i : i + 2, j : j + 3].tolist() for i, j in product((0, 2, 4, 6), (0, 3, 6, 9)))

    x = torch.randn(3, 2, 9, 13)
    y = c.shuffle_patches(x)
    assert [patches(image) for image in y] == [patches(image) for image in x]
    assert torch.equal(y[:, :, 8], x[:, :, 8])
    assert torch.equal(y[..., 12], x[..., 12])


def test_transpose():
    x = torch.randn(2, 3, 5, 5)
    assert torch.equal(c.transpose(x), x.permute(0, 1, 3, 2))
    bands = torch.tensor([[[[0.0, 0, 0, 0], [1, 1, 1, 1]]]])
    assert c.transpose(bands)[0, 0].tolist() == [[0, 0, 1, 1], [0, 0, 1, 1]]


def test_zoom_flattens_a_ramp_equally_along_both_axes():
    ramp = torch.arange(10.0)[:, None] + torch.arange(15.0)
    y = c.zoom(ramp.double().expand(200, 1, -1, -1))
    slopes = torch.cat([y.diff(dim=2).flatten(1), y.diff(dim=3).flatten(1)], 1)
    assert_close(slopes.amin(1), slopes.amax(1))
    assert 1 / 4 <= slopes.min() < 0.27
    assert 0.45 < slopes.max() <= 1 / 2


def test_invert():
    assert c.invert(torch.tensor([[[[-1.0, 0, 3]]]])).flatten().tolist() == [3, 2, -1]


def test_difference_is_with_another_image():
    x = torch.tensor([[0.0, 4, 8], [1, 3, 2]]).view(2, 1, 1, 3)
    expected = torch.tensor([[0, 8 * 2 / 7, 8], [3, 1 + 2 * 5 / 7, 1]])  # ±(-1, 1, 6), stretched
    for _ in range(10):
        assert_close(c.difference(x).view(2, 3), expected)


def test_blur_spreads_a_point_into_a_gaussian():
    x = torch.zeros(20, 1, 15, 15, dtype=torch.float64)
    x[..., 7, 7] = 1
    offsets = np.arange(15) - 7
    for image in c.blur(x)[:, 0].numpy():
        sigma = (2 * np.log(image[7, 7] / image[7, 8])) ** -0.5
        kernel = np.exp(-((offsets / sigma) ** 2) / 2) * (abs(offsets) <= 2 * sigma)
        assert 0.5 <= sigma <= 1.5
        np.testing.assert_allclose(image, np.outer(kernel, kernel) / kernel.sum() ** 2)


def test_jitter_varies_brightness_and_contrast_but_keeps_order():
    y = c.jitter(torch.linspace(0, 1, 11).expand(500, 1, 1, -1)).flatten(1)
    brightness = y[:, 5] / 0.5
    contrast = (y[:, 5] - y[:, 4]) / 0.1 / brightness
    assert (y.diff() >= 0).all()
    for factor in (brightness, contrast):
        assert (factor.min().item(), factor.max().item()) == pytest.approx((0.5, 1.5), abs=0.02)


@pytest.mark.parametrize("dtype", [torch.float32, torch.uint8])
def test_crop_and_flip_gives_every_padded_crop_and_nothing_else(dtype):
    image = torch.arange(5, 5 + 8 * 16).view(8, 16).to(dtype)
    padded = np.pad(image.numpy(), ((1, 1), (2, 2)), constant_values=5)
    crops = product(range(3), range(5), (1, -1))
    expected = {padded[i : i + 8, j : j + 16][:, ::step].tobytes() for i, j, step in crops}
    assert {y.numpy().tobytes() for y in c.crop_and_flip(image.expand(600, 1, -1, -1))} == expected


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_crop_and_flip_keeps_the_memory_format(memory_format):
    x = torch.randn(4, 3, 8, 8).contiguous(memory_format=memory_format)
    assert c.crop_and_flip(x).stride() == x.stride()


def test_fseb_inverts_half_the_images_but_not_their_background():
    x = torch.full((400, 1, 32, 32), -0.4242)
    x[..., 10:22, 10:22] = 2.8
    y = c.fseb(x).flatten(1)
    inverted = y[:, 16 * 32 + 16] < (y.amin(1) + y.amax(1)) / 2
    assert 0.4 < inverted.float().mean() < 0.6
    assert_close(y[:, 0], y.amin(1))


def test_shuffle_columns_keeps_values_and_breaks_correlation():
    x = torch.randn(2000, 1).expand(-1, 2)
    y = c.shuffle_columns(x)
    assert torch.equal(y.sort(0).values, x.sort(0).values)
    assert abs(np.corrcoef(y.numpy().T)[0, 1]) < 0.1


def test_add_noise_follows_each_columns_spread():
    spread = torch.tensor([0.01, 100, 0])
    x = torch.randn(5000, 3) * spread + 7
    assert_close((c.add_noise(x) - x).std(0), spread, rtol=0.05, atol=1e-6)


def test_extrapolate_moves_rows_straight_away_from_the_mean():
    x = torch.randn(300, 3, dtype=torch.float64) + 5
    factor = (c.extrapolate(x) - x.mean(0)) / (x - x.mean(0))
    assert_close(factor.amin(1), factor.amax(1))
    assert (factor.min().item(), factor.max().item()) == pytest.approx((2, 4), abs=0.05)
