"""The precision that `fit` chooses on a CPU."""

import pytest
import timm
import torch
from torch import nn

import pyro_rfvi as rfvi
from pyro_rfvi.training import hardware, prepare

LABELS = torch.arange(60) % 3


@pytest.fixture(autouse=True)
def with_bfloat16(monkeypatch):
    monkeypatch.setattr(hardware, "has_bfloat16", lambda device: True)


@pytest.mark.parametrize(("side", "precision"), [(16, "float32"), (32, "bfloat16")])
def test_bfloat16_unless_a_map_is_smaller_than_its_stride(side, precision):
    data = torch.randn(60, 3, side, side), LABELS
    bnn = rfvi.fit(timm.create_model("test_resnet", num_classes=3), data, epochs=3, device="cpu", progress=False)
    assert bnn.recipe["precision"] == precision and bnn.predict(data[0]).probs.isfinite().all()


@pytest.mark.parametrize(
    ("kind", "stride", "sides"), [(nn.Conv1d, 4, (3,)), (nn.Conv2d, 2, (8, 1)), (nn.Conv3d, 1, (2, 6, 6))]
)
def test_asking_for_bfloat16_there_is_an_error(kind, stride, sides):
    x, layer = torch.randn(60, 2, *sides), kind(2, 4, 3, stride, 1)
    network = nn.Sequential(layer, nn.Flatten(), nn.Linear(layer(x)[0].numel(), 3))
    with pytest.raises(ValueError, match='pass precision="float32"'):
        prepare(network, (x, LABELS), precision="bfloat16", device="cpu")
