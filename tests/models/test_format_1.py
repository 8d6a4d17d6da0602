"""What release 0.1.0 saved loads whole, and predicts as it did then."""

import json

import numpy as np
import pytest
import torch
from torch import nn

import pyro_rfvi as rfvi
from pyro_rfvi.saving.model_file import FORMAT
from tests.version_1 import write as version_1

IMAGES, TABLE = (version_1.FOLDER / f"{name}.safetensors" for name in ("images", "table"))


def assert_as_released(answers):
    expected = json.loads((version_1.FOLDER / "expected.json").read_text())
    probs = np.array(expected["probs"])
    expected["sets"] = (probs == probs.max(1, keepdims=True)) | expected["sets"]  # a set now holds the likeliest class
    for name, value in answers.items():
        np.testing.assert_allclose(value, expected[name], rtol=1e-3, atol=1e-5, err_msg=name)


def test_files_open_and_can_be_saved_again(tmp_path):
    for path in (IMAGES, TABLE):
        rfvi.save(rfvi.load(path), tmp_path / path.name)
    for folder in (version_1.FOLDER, tmp_path):
        assert_as_released(version_1.answers(folder))
        bnn = rfvi.load(folder / IMAGES.name)
        assert bnn.class_names == ["wide", "middling", "narrow"]
        assert bnn.recipe == FORMAT.read(IMAGES)[0]["model"]["recipe"]
        assert bnn.calibrate(version_1.images(30)).calibration.has_discriminant
        with pytest.raises(ValueError, match="trained on inputs of shape"):
            bnn.predict(torch.zeros(2, 3, 7, 7))


def state_dict_in(path):
    """A file holds that release's `state_dict()`, and the `loose` tensors besides."""
    description, tensors = FORMAT.read(path)
    return {name: tensor for name, tensor in tensors.items() if name not in description["tensors"]["loose"]}


@pytest.mark.parametrize("score", [rfvi.novelty.Joint(far_weight=1.0), rfvi.novelty.KNN()])
def test_state_dicts_load_with_the_constants_of_their_time(score):
    bnn, regressor = rfvi.load(IMAGES), rfvi.load(TABLE)
    bnn.channel_stats.max_channels = 1
    bnn.calibrate(version_1.images(30), novelty=score)
    regressor.model_.calibration.choose(score)
    parent, state = nn.ModuleDict({"inner": bnn}), state_dict_in(IMAGES)
    parent.load_state_dict({f"inner.{name}": tensor for name, tensor in state.items()})
    regressor.model_.load_state_dict(table := state_dict_in(TABLE))
    assert_as_released(version_1.answers_of(bnn, regressor))
    assert table.keys() == state_dict_in(TABLE).keys()


def test_a_files_inner_layers_are_the_ones_that_it_names(tmp_path):
    description, tensors = FORMAT.read(IMAGES)
    del description["model"]["profiled"][0]
    FORMAT.write(tmp_path / "model", description, tensors)
    assert rfvi.load(tmp_path / "model").channel_stats.positions == [1]
