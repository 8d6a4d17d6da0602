import re
import subprocess
import sys
from functools import partial
from html.parser import HTMLParser

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from PIL import Image
from typer.testing import CliRunner

import pyro_rfvi as rfvi
from pyro_rfvi.cli import app, demo

CLASSES = ["=1+1", "NA", "<b>$x^$</b>"]


def run(*arguments):
    result = CliRunner().invoke(app, [str(argument) for argument in arguments], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result


def refusal(*arguments):
    result = CliRunner().invoke(app, [str(argument) for argument in arguments], catch_exceptions=False)
    assert result.exit_code in (1, 2) and not result.stdout
    assert result.stderr.count("Error: ") == 1 and result.stderr.splitlines()[-1].startswith("Error: ")
    return result.stderr.splitlines()[-1]


def predicted(model, data, out, *options):
    run("predict", model, data, "--out", out, *options)
    return pd.read_csv(out, keep_default_na=False)


def metrics(result):
    return {name: float(value) for name, value in map(str.split, result.stdout.splitlines())}


def parsed(path):
    """A page's tags with their attributes, and its text."""
    parser, tags, texts = HTMLParser(), [], []
    parser.handle_starttag, parser.handle_data = lambda *tag: tags.append(tag), texts.append
    parser.feed(path.read_text("utf-8"))
    return tags, " ".join(texts)


def table(size, seed):
    rng = np.random.default_rng(seed)
    labels = rng.integers(3, size=size)
    x = (3 * labels + rng.normal(0, 0.5, size)).round(3)
    return pd.DataFrame(
        {
            "id": [f"@{seed}-{row}" for row in range(size)],
            "<i>x": x,
            "code": rng.choice(["007", "A1", "B2"], size),
            "when": pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(300, size=size), "D"),
            "kind": np.array(CLASSES)[labels],
            "amount": (1e9 + x + rng.normal(0, 0.3, size)).round(3),
        }
    )


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    """A folder with train.csv, test.csv, and the models `classes` and `amounts`."""
    work = tmp_path_factory.mktemp("tables")
    table(300, 0).to_csv(work / "train.csv", index=False)
    table(40, 1).to_csv(work / "test.csv", index=False)
    fit = partial(run, "fit", work / "train.csv", "--epochs", 8)
    result = fit("--target", "kind", "--category", "kind", "--ignore", "amount", "--out", work / "classes")
    assert "3 classes" in result.stdout and "Dates: 'when'" in result.stdout and "step" in result.stderr
    fit("--target", "amount", "--ignore", "kind", "--out", work / "amounts")
    return work


def test_predictions_are_the_librarys_in_order_and_hold_no_formulas(work, tmp_path):
    got, test = predicted(work / "classes", work / "test.csv", tmp_path / "p.csv"), table(40, 1)
    p = rfvi.load(work / "classes").predict_distribution(test)
    assert list(got) == ["id", "label", "probability", "novelty", "is_novel"]
    assert got["id"].tolist() == ("'" + test["id"]).tolist()
    assert (got["label"] == test["kind"].replace("=1+1", "'=1+1")).mean() > 0.9
    assert np.allclose(got[["probability", "novelty"]].T, [p.probs.amax(1), p.novelty])
    assert got["is_novel"].tolist() == p.is_novel(0.05).tolist()


def test_amounts_keep_their_digits(work, tmp_path):
    got, test = predicted(work / "amounts", work / "test.csv", tmp_path / "p.csv", "--level", 0.5), table(40, 1)
    low, high = rfvi.load(work / "amounts").predict_interval(test, 0.5)
    assert np.abs(got[["low", "high"]].T - np.array([low, high])).max(axis=None) < 1e-5
    assert (got["mean"] - test["amount"]).std() < 0.5 * test["amount"].std()


def test_a_messy_file_trains_the_same_model(work, tmp_path):
    messy = table(300, 0).drop(columns="kind").iloc[:, ::-1]
    messy.loc[300] = messy.loc[0].to_dict() | {"amount": None}
    text = messy.to_csv(sep=";", decimal=",", date_format="%d.%m.%Y", na_rep="?", lineterminator="\r\n")
    (tmp_path / "messy.csv").write_bytes(f"Größen, 2024\r\n\r\n{text}".encode("cp1252"))
    options = ["--encoding", "cp1252", "--decimal", ",", "--date-format", "%d.%m.%Y", "--epochs", 8]
    result = run("fit", tmp_path / "messy.csv", "--target", "amount", *options, "--out", tmp_path / "model")
    assert "Left out 1 rows" in result.stderr
    clean = predicted(work / "amounts", work / "test.csv", tmp_path / "p.csv")
    assert "--decimal" in refusal("predict", tmp_path / "model", work / "test.csv", "--out", tmp_path / "p.csv")
    assert predicted(tmp_path / "model", work / "test.csv", tmp_path / "p.csv", "--decimal", ".").equals(clean)


def test_groups_time_and_weights_train_the_librarys_model_and_are_not_needed_later(tmp_path):
    rows = table(90, 0)[["<i>x", "amount"]].assign(day=range(90), store_id=np.arange(90) // 3, w=[0.5, 1, 2] * 30)
    rows.sample(frac=1, random_state=0).to_csv(data := tmp_path / "all.csv", index=False)
    rows[["<i>x"]].to_csv(bare := tmp_path / "bare.csv", index=False)
    options = ["--group", "store_id", "--time", "day", "--weight", "w", "--epochs", 5, "--device", "cpu"]
    result = run("fit", data, "--target", "amount", *options, "--out", model := tmp_path / "model")
    assert "Device: cpu" in result.stderr and "Weights: 'w'" in result.stdout
    expected = rfvi.RFVIRegressor(epochs=5, ordered=True, random_state=0)
    expected.fit(rows[["<i>x"]], rows["amount"], sample_weight=rows["w"], groups=rows["store_id"])
    got = predicted(model, bare, tmp_path / "p.csv")
    assert np.allclose(got["std"], expected.predict(rows, return_std=True)[1])
    assert np.allclose(sorted(predicted(model, data, tmp_path / "p.csv")["std"]), sorted(got["std"]))
    assert "count each row once" in run("report", model, data, "--out", tmp_path / "r.html").stderr


def test_columns_keep_their_kinds_from_training(work, tmp_path):
    (tmp_path / "new.csv").write_text("extra,WHEN,code,<i>x\n1,,007,3\n2,,7,3\n3,NA,7.0,3\n4,,8,3\n5,,007,3000\n")
    got = predicted(work / "classes", tmp_path / "new.csv", tmp_path / "p.csv")
    assert got["row"].tolist() == [1, 2, 3, 4, 5] and got["is_novel"][4]
    assert got["novelty"][:3].tolist() == pytest.approx([got["novelty"][0]] * 3) and np.ptp(got["novelty"][:4]) > 0


@pytest.mark.filterwarnings("always::pyro_rfvi.likelihoods.categorical.RareClassWarning")
def test_a_small_table_is_flagged_at_the_rate_that_it_supports(tmp_path):
    table(16, 0).drop(columns="kind").assign(y=["z", *"ab" * 7, "a"]).to_csv(data := tmp_path / "small.csv")
    said = run("fit", data, "--target", "y", "--epochs", 3, "--out", model := tmp_path / "model").stderr
    rate = int(re.search(r"is_novel flags about (\d+)%", said)[1]) / 100
    assert rate > 0.05 and said.count("one example each") == 1 and "Warning: Classes ['z']" in said
    expected = rfvi.load(model).predict_distribution(table(16, 0)).is_novel(rate)
    assert predicted(model, data, tmp_path / "p.csv")["is_novel"].tolist() == expected.tolist()


def test_the_report_scores_as_evaluate_does_and_keeps_text_as_text(work, tmp_path):
    test = table(40, 1)
    test.loc[[3, 7], "kind"] = ["", "<script>"]
    test.to_csv(tmp_path / "<u>.csv", index=False)
    result = run("report", work / "classes", tmp_path / "<u>.csv", "--out", tmp_path / "r.html")
    estimator, known = rfvi.load(work / "classes"), test.drop([3, 7])
    y = np.searchsorted(estimator.classes_, known["kind"])
    expected = rfvi.evaluate(estimator.model_, (estimator.encode(known), y))
    assert metrics(result) == pytest.approx({"examples": 40, **expected}, rel=1e-4)
    tags, text = parsed(tmp_path / "r.html")
    assert all(name in text for name in [*CLASSES, "<script>", "<i>x", "<u>.csv", "Least certain", "Most novel"])
    assert not {"script", "i", "u", "link", "a"} & {tag for tag, _ in tags} and "training data, so" not in text
    assert [dict(fields)["src"][:5] for tag, fields in tags if tag == "img"] == ["data:"] * 3


@pytest.mark.parametrize("model", ["classes", "amounts"])
def test_a_report_without_true_answers_shows_only_novelty(model, work, tmp_path):
    table(5, 1).drop(columns=["kind", "amount"]).to_csv(tmp_path / "new.csv", index=False)
    assert metrics(run("report", work / model, tmp_path / "new.csv", "--out", tmp_path / "r.html")) == {"examples": 5}
    tags, text = parsed(tmp_path / "r.html")
    assert "no true answers" in text and sum(tag == "img" for tag, _ in tags) == 1


def test_a_report_on_the_training_data_says_so(work, tmp_path):
    result = run("report", work / "amounts", work / "train.csv", "--out", tmp_path / "r.html")
    assert metrics(result)["coverage"] > 0.8 and "These are the training data" in parsed(tmp_path / "r.html")[1]


def test_the_plot_of_errors_shows_each_interval(work):
    test = table(40, 1)
    p = rfvi.load(work / "amounts").predict_distribution(test)
    ax = rfvi.plots.errors(p, test["amount"], level=0.5, ax=Figure().subplots())
    assert np.array_equal(ax.lines[1].get_xydata().T, [test["amount"], p.mean])
    assert np.array_equal(np.array(ax.collections[0].get_segments())[..., 1].T, p.interval(0.5))


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("fit train.csv --target amount --out amounts", "exists.*--force"),
        ("fit train.csv --target amount --out train.csv --force", "also an input"),
        ("fit train.csv --target amount --out nowhere/model", "folder nowhere does not exist"),
        ("fit train.csv --out new", "--target"),
        ("fit train.csv --target amount --fine-tune --out new", "for images"),
        ("fit train.csv --target amount --weight amount --out new", "is the target.*--weight"),
        ("fit . --group code --out new", "has no columns"),
        ("fit train.csv --target amount --device abacus --out new", "abacus"),
        ("predict classes test.csv --out new --device cuda:99", "cuda:99"),
        ("report classes test.csv --out new --device abacus", "abacus"),
        ("fit absent.csv --target amount --out new", "absent.csv"),
        ("predict classes test.csv --out classes --force", "also an input"),
        ("predict classes test.csv --out train.csv", "exists.*--force"),
        ("predict classes test.csv --out new --rate 5", "--rate"),
        ("predict classes test.csv --out new --rate 0.0001", "raise the rate"),
        ("predict classes test.csv --out new --bogus", "No such option"),
        ("predict train.csv test.csv --out new", "not a pyro-rfvi model"),
        ("predict classes . --out new", "for tables"),
        ("report classes test.csv --out new --target truth", "no column 'truth'"),
    ],
)
def test_a_mistake_is_one_line_and_costs_nothing(command, message, work, monkeypatch):
    monkeypatch.chdir(work)
    monkeypatch.setattr("pyro_rfvi.cli.fit.fit_table", lambda *_: pytest.fail("it trained"))
    before = {path: path.read_bytes() for path in work.iterdir()}
    assert re.search(message, refusal(*command.split()))
    assert {path: path.read_bytes() for path in work.iterdir()} == before


@pytest.mark.filterwarnings("always::pyro_rfvi.likelihoods.categorical.RareClassWarning")
def test_images_from_folder_to_report(tmp_path, monkeypatch):
    import timm

    create = timm.create_model
    monkeypatch.setattr(timm, "create_model", lambda *args, **options: create(*args, **options | {"pretrained": False}))
    monkeypatch.chdir(tmp_path)
    rng, colours = np.random.default_rng(0), {"=red": (200, 0, 0), "blue": (0, 0, 200), "green": (0, 200, 0)}
    for split, names, count in (("train", colours, 8), ("test", ["blue", "green"], 2)):
        for name in names:
            (tmp_path / split / name).mkdir(parents=True)
            for number in range(count):
                pixels = rng.integers(50, size=(20 + number, 30, 3)) + colours[name]
                Image.fromarray(pixels.astype(np.uint8)).save(f"{split}/{name}/<i>{number}.PNG")
    fit = ["fit", "train", "--network", "test_vit.r160_in1k", "--epochs", 30, "--out", "model"]
    assert "is_novel flags about 20%" in run(*fit).stderr
    got = predicted("model", "test", "p.csv")
    assert got["file"].tolist() == [f"{name}/<i>{number}.PNG" for name in ("blue", "green") for number in (0, 1)]
    assert got["label"].tolist() == ["blue", "blue", "green", "green"]
    expected = rfvi.evaluate(rfvi.load("model"), rfvi.ImageFolder("test"))
    assert metrics(run("report", "model", "test", "--out", "r.html")) == pytest.approx(
        {"examples": 4, **expected}, rel=1e-4, abs=1e-6
    )
    assert expected["accuracy"] == 1 and "blue/<i>0.PNG" in parsed(tmp_path / "r.html")[1]
    for path in sorted((tmp_path / "train/green").iterdir())[1:]:
        path.unlink()
    said = run(*fit, "--force").stderr
    assert said.count("one example each") == 1 and "Warning: Classes ['green']" in said
    (tmp_path / "train/blue/broken.jpg").write_text("<html>")
    assert "broken.jpg" in refusal(*fit, "--force")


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


def test_help_lists_the_subcommands_and_loads_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-c", "from pyro_rfvi.cli import app; app(['--help'])"]
    result = subprocess.run(command, capture_output=True, text=True, encoding="utf-8", check=True)
    assert all(name in result.stdout for name in ("fit", "predict", "report", "demo"))
    loaded = {line.split()[-1] for line in result.stderr.splitlines()}
    assert "typer" in loaded and not {"pandas", "sklearn", "duckdb", "matplotlib"} & loaded
