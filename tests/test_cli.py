import pytest
from PIL import Image
from typer.testing import CliRunner

from pyro_rfvi import demo
from pyro_rfvi.cli import app


def test_the_demo_prints_its_table_and_saves_its_picture(tmp_path):
    result = CliRunner().invoke(app, ["demo", "--epochs", "3", "--out", str(tmp_path / "digits.png")])
    assert result.exit_code == 0, result.output
    lines = result.stdout.splitlines()
    plain, calibrated, ours = (
        next(line for line in lines if line.startswith(name)).split()[-5:]
        for name in (demo.PLAIN, demo.CALIBRATED, demo.OURS)
    )
    assert plain[0] == calibrated[0] and plain[1] != calibrated[1] and plain[4] == "-"  # one network, rescaled
    assert float(plain[0]) > 0.9 and float(ours[0]) > 0.9 and float(ours[4]) > 0.8
    assert "step" in result.stderr and "step" not in result.stdout
    with Image.open(tmp_path / "digits.png") as picture:
        assert picture.width > 800


@pytest.mark.parametrize(
    "arguments", [["--out", "missing/demo.png"], ["--out", "demo.txt"], ["--out", "."], ["--epochs", "0"]]
)
def test_bad_options_are_refused_before_training(arguments, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(demo, "compare", lambda *_: pytest.fail("it trained"))
    result = CliRunner().invoke(app, ["demo", *arguments])
    assert result.exit_code == 2 and "Invalid value" in result.stderr and not result.stdout


def test_help_lists_the_demo_as_a_subcommand():
    result = CliRunner().invoke(app, ["--help"])
    assert result.exit_code == 0 and "demo" in result.stdout and "COMMAND" in result.stdout
