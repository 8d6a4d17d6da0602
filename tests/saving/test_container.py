"""Damaged files are refused, a description cannot make `load` allocate, and a killed write leaves nothing for long."""

import json
import subprocess
import sys
from dataclasses import replace
from functools import reduce
from operator import getitem
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.torch import load, save_file
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import pyro_rfvi as rfvi
from pyro_rfvi import BNN, Ensemble, guides, likelihoods
from pyro_rfvi.saving.atomic import write_atomically
from pyro_rfvi.saving.container import Format
from pyro_rfvi.saving.model_file import FORMAT
from tests.toys import blobs, small_bnn


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model [1].safetensors"


def edit_header(path, **changes):
    """Set some of the header's strings, and remove those that are None."""
    with safe_open(path, "pt") as file:
        header = file.metadata() | changes
    save_file(load(path.read_bytes()), path, {key: value for key, value in header.items() if value is not None})


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "model.safetensors"
    rfvi.save(small_bnn().calibrate(blobs()), path)
    return path, path.read_bytes()


@settings(max_examples=200)
@given(data=st.data(), harm=st.sampled_from(["flip", "zero", "cut"]))
def test_harm_anywhere_is_called_damage(saved, data, harm):
    path, whole = saved
    content, start = bytearray(whole), data.draw(st.sampled_from(range(len(whole))))
    if harm == "flip":
        content[start] ^= 1 << data.draw(st.integers(0, 7))
    elif harm == "zero":
        stop = data.draw(st.integers(start + 1, len(whole)))
        content[start:stop] = bytes(stop - start)
    else:
        del content[start:]
    if content != whole:
        path.write_bytes(content)
        with pytest.raises(ValueError, match="damaged"):
            rfvi.load(path)


@pytest.mark.parametrize(
    ("old", "new"),
    [(b'"weight"', b'"weighs"'), (b"F32", b"I32"), (b"[2,3]", b"[3,2]"), (b"0.25", b"0.75"), (b"[1,2]", b"[3,1]")],
    ids=["name", "dtype", "shape", "description", "layout"],
)
def test_the_checksum_covers_more_than_the_values(old, new, path):
    kind = Format("any", version=1)
    kind.write(path, {"rate": 0.25}, {"weight": torch.randn(3, 2).T})
    path.write_bytes(path.read_bytes().replace(old, new, 1))
    with pytest.raises(ValueError, match=r"damaged.*checksum"):
        kind.read(path)


@pytest.mark.parametrize("changes", [{"checksum": None}, {"version": "1"}])
def test_losing_the_checksum_is_damage(changes, path):
    rfvi.save(small_bnn(), path)
    edit_header(path, **changes)
    with pytest.raises(ValueError, match=r"damaged.*checksum"):
        rfvi.load(path)


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64, torch.float16, torch.bfloat16, torch.float64])
def test_tensors_of_every_dtype_and_layout_come_back(dtype, path):
    block = (3 * torch.rand(2, 1, 4, 3)).to(dtype)
    tensors = {
        "number": block[0, 0, 0, 0],
        "none": block[:0],
        "turned": block.permute(3, 1, 0, 2),
        "gaps": block[..., 0],
    }
    FORMAT.write(path, None, tensors)
    torch.testing.assert_close(FORMAT.read(path)[1], tensors, rtol=0, atol=0)


class NoLargeTensors(TorchDispatchMode):
    """Fails at the first tensor of over 1 MB that has memory."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and not tensor.is_meta and tensor.untyped_storage().nbytes() > 2**20:
                pytest.fail(f"{func} made a tensor of shape {tensor.shape}")
        return result


LAYERS = ("backbone", "plan", "layers")
LARGE = {"type": "Linear", "in_features": 2000, "out_features": 2000}
DOUBLING = {"1": {"type": "Sequential"}} | {
    name: layer
    for level in range(1, 60)
    for name, layer in [
        ("1" + ".a" * level, {"type": "Sequential"}),
        ("1" + ".a" * (level - 1) + ".b", {"same_as": "1" + ".a" * level}),
    ]
}
CHANGES = {
    "layer": [(LAYERS, {"0": LARGE})],
    "layer and outline": [
        (LAYERS, {"0": LARGE}),
        (("backbone", "outline"), {"0": "Linear(in_features=2000, out_features=2000)"}),
    ],
    "layer on a device": [(LAYERS, {"0": LARGE | {"device": "cpu"}})],
    "buffers": [(LAYERS, {"1": {"type": "Standardize", "shape": [2000, 2000]}})],
    "layers that double": [(LAYERS, DOUBLING)],
    "layer inside itself": [(LAYERS, {"1": {"same_as": ""}})],
    "overflow": [(LAYERS, {"0": LARGE | {"in_features": 10**30}})],
    "features": [(("arguments",), {"num_features": 2000})],
    "classes": [(("likelihood",), {"size": 100_000})],
    "timm": [(("backbone",), {"plan": {"timm": "resnet18", "outputs": 10_000}})],
}


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("case", CHANGES)
def test_sizes_that_the_tensors_do_not_have_are_refused_unallocated(case, version, path):
    backbone = nn.Sequential(nn.Linear(4, 8), nn.Tanh())
    rfvi.save(Ensemble([BNN(backbone, 8, likelihoods.Categorical(3), 8, posterior=guides.Correlated)]), path)
    description, tensors = FORMAT.read(path)
    for keys, values in CHANGES[case]:
        reduce(getitem, keys, description["model"]["members"][0]).update(values)
    replace(FORMAT, version=version).write(path, description, tensors)
    if version == 1:
        edit_header(path, checksum=None)
    with NoLargeTensors(), pytest.raises(ValueError, match="damaged"):
        rfvi.load(path)


def test_a_network_that_is_passed_in_does_not_let_the_head_grow(path):
    rfvi.save(BNN(nn.Linear(4, 8), 8, likelihoods.Categorical(3), 8, posterior=guides.Correlated), path)
    description, tensors = FORMAT.read(path)
    description["model"]["arguments"]["num_features"] = 2000
    FORMAT.write(path, description, tensors)
    with NoLargeTensors(), pytest.raises(ValueError, match=r"does not match.*posterior"):
        rfvi.load(path, nn.Linear(4, 8))


@pytest.mark.parametrize("strides", [[10**6, 1], [0, 0], [-1, 1], [1], "text"])
def test_strides_must_fit_their_tensor(strides, path):
    replace(FORMAT, version=1).write(path, None, {"weight": torch.ones(2, 3)})
    edit_header(path, checksum=None, layout=json.dumps({"ties": {}, "strides": {"weight": strides}}))
    with NoLargeTensors(), pytest.raises(ValueError, match="damaged"):
        FORMAT.read(path)


def test_a_buffer_that_the_file_lacks_is_not_left_blank(path):
    rfvi.save(BNN(nn.Linear(4, 8), 8, likelihoods.Categorical(3), 8), path)
    network = nn.Linear(4, 8)
    network.register_buffer("offset", torch.ones(8), persistent=False)
    assert rfvi.load(path, network).backbone.offset.tolist() == [1] * 8
    with pytest.raises(ValueError, match=r"no values for the tensor 'backbone\.offset'"):
        rfvi.load(path, network.to("meta"))


PAUSED_WRITER = """
import os, runpy, sys
os.fsync = lambda _: (print(flush=True), sys.stdin.readline())
runpy.run_path(sys.argv[1])["write_atomically"](sys.argv[2], b"theirs")
"""


def paused_writer(path):
    command = [sys.executable, "-c", PAUSED_WRITER, write_atomically.__code__.co_filename, path]
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    process.stdout.readline()
    return process


def test_a_write_removes_what_a_killed_one_left_and_spares_a_live_one(path):
    with paused_writer(path) as live:
        (in_use,) = path.parent.iterdir()
        with paused_writer(path) as killed:
            killed.kill()
        assert len(list(path.parent.iterdir())) == 2
        write_atomically(path, b"ours")
        assert set(path.parent.iterdir()) == {path, in_use} and path.read_bytes() == b"ours"
        live.communicate(b"\n")
    assert list(path.parent.iterdir()) == [path] and path.read_bytes() == b"theirs"


def test_a_write_survives_another_one_just_before_its_rename(path, monkeypatch):
    def interrupted(partial, target):
        monkeypatch.undo()
        write_atomically(path, b"other")
        return partial.replace(target)

    monkeypatch.setattr(Path, "replace", interrupted)
    write_atomically(path, b"last")
    assert list(path.parent.iterdir()) == [path] and path.read_bytes() == b"last"
