"""Each example's `main` takes its sizes as arguments, and returns what it found."""

import runpy
from pathlib import Path

import numpy as np
import pytest
import timm
from matplotlib import pyplot as plt
from PIL import Image

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def main(request, tmp_path, monkeypatch):
    """The `main` of the example that the test is named after, run in an empty folder."""
    monkeypatch.chdir(tmp_path)
    yield runpy.run_path(str(EXAMPLES / f"{request.node.name.removeprefix('test_')}.py"))["main"]
    plt.close("all")


def test_every_example_has_a_test():
    assert {f"test_{path.stem}" for path in EXAMPLES.glob("*.py")} <= set(globals())


def test_own_svi_loop(main):
    scores = main(epochs=7)
    assert scores["accuracy"] > 0.88 and scores["auroc_noise"] > 0.9


def test_two_moons(main):
    for mean, variance in main(epochs=10, resolution=30).values():
        assert mean.min() < 0.1 and mean.max() > 0.9
        assert 0.1 < mean.flatten()[variance.argmax()] < 0.9  # the uncertainty is at the boundary
    assert Path("two_moons.png").exists()


def test_regression_gap(main):
    grid, predictions = main(epochs=30, methods=["tfvi-gp"])
    p, distance = predictions["tfvi-gp"], grid[:, 0].abs()
    assert p.epistemic[distance > 4].mean() > p.epistemic[(distance > 1) & (distance < 3)].mean()
    assert p.is_novel(0.1)[distance > 4].all() and Path("regression_gap.png").exists()


def test_six_priors(main):
    results = main(epochs=5, resolution=10)
    assert len({scores["nll"] for scores in results.values()}) == 6
    assert all(scores["accuracy"] > 0.75 for scores in results.values()) and Path("six_priors.png").exists()


def test_own_prior(main):
    errors = main(epochs=40)
    assert errors["NearLaw"] < errors["no prior"] / 3


def test_own_novelty(main):
    results = main(epochs=10)
    auroc, false_alarms, caught = results["Angle"]
    assert auroc > 0.85 and false_alarms < 0.1 and caught > 0.2  # a blind score would catch 5%
    assert len({auroc for auroc, *_ in results.values()}) == 6


def test_random_effects(main):
    truth, draws = main(steps=150)
    assert (draws.mean(0) - truth).abs().max() < 0.2


@pytest.mark.filterwarnings(  # what ArviZ's own code announces, or draws from its dependencies
    r"ignore:\s*ArviZ is undergoing:FutureWarning",
    "ignore:DataTree.ds is deprecated:FutureWarning",
    "ignore:The inplace keyword in DataFrame",
)
def test_arviz_compare(main):
    table = main(epochs=25, lengthscales=(1.0, 10.0))
    assert list(table.index) == ["length scale 1.0", "length scale 10.0"]
    assert table["test_log_prob"].is_monotonic_decreasing and Path("arviz_compare.png").exists()


def test_transfer(main, monkeypatch, capsys):
    create_model, generator = timm.create_model, np.random.default_rng(0)

    def untrained(name, pretrained, **options):
        return create_model(name, pretrained=False, pretrained_cfg_overlay={"input_size": (3, 32, 32)}, **options)

    monkeypatch.setattr(timm, "create_model", untrained)
    for name, colour in {"blue": (0, 0, 200), "red": (200, 0, 0)}.items():
        Path("images", name).mkdir(parents=True)
        for index in range(25):
            pixels = generator.integers(50, size=(20, 24, 3)) + colour
            Image.fromarray(pixels.astype(np.uint8)).save(f"images/{name}/{index}.png")
    bnn, accuracy = main(["images", "--network", "test_resnet.r160_in1k", "--epochs", "40"])
    assert bnn.class_names == ["blue", "red"] and accuracy == 1
    assert ".png: " in capsys.readouterr().out and Path("transfer.png").exists()
