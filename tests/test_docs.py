"""Every Python block of the manual runs, in its page's order."""

import re
from pathlib import Path

import matplotlib.pyplot as plt
import pytest
import timm

import pyro_rfvi as rfvi
from pyro_rfvi.models import Predictor
from pyro_rfvi.predictions import Prediction

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)


@pytest.mark.filterwarnings("ignore::Warning:arviz.*", "ignore::Warning:matplotlib.*")
@pytest.mark.parametrize(
    "page", [page for page in PAGES if BLOCK.search(page.read_text("utf-8"))], ids=lambda p: p.name
)
def test_code_blocks_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    create = timm.create_model  # the tests download no weights
    monkeypatch.setattr(timm, "create_model", lambda name, **kw: create("test_resnet", **kw | {"pretrained": False}))
    namespace = {}
    for block in BLOCK.findall(page.read_text("utf-8")):
        exec(compile(block, page.name, "exec"), namespace)
    plt.close("all")
    predictions = [value for value in namespace.values() if isinstance(value, Prediction)]
    models = [value for value in namespace.values() if isinstance(value, Predictor)]
    models += [value.model_ for value in namespace.values() if hasattr(type(value), "predict_distribution")]
    assert all(weight.isfinite().all() for model in models for weight in model.parameters())
    assert all(p.novelty.isfinite().all() for p in predictions)


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.DOTALL | re.MULTILINE)


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_file_and_its_heading(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / name if name else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{name}#{anchor}"


def test_the_api_page_has_everything_public_in_its_tables():
    rows = [line for line in prose(ROOT / "docs/api.md").splitlines() if line.startswith("|")]
    entries = {name for row in rows for name in re.findall(r"`(\w+)[`(.]", row.split("|")[1])}
    assert {*rfvi.__all__, "RFVIClassifier", "RFVIRegressor"} <= entries
    for package in ("priors", "contexts", "likelihoods", "guides", "novelty"):
        (row,) = (row for row in rows if row.startswith(f"| `{package}` |"))
        assert set(getattr(rfvi, package).__all__) <= set(re.findall(r"`(\w+)`", row))
