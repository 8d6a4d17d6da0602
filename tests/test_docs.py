"""Every Python block of the manual runs, in its page's order."""

import re
from pathlib import Path

import matplotlib.pyplot as plt
import pytest
import timm

import pyro_rfvi as rfvi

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
    assert "rfvi" in namespace


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", BLOCK.sub("", page.read_text("utf-8")))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_api_page_names_everything_public():
    modules = (rfvi, rfvi.priors, rfvi.contexts, rfvi.likelihoods, rfvi.guides)
    words = set(re.findall(r"\w+", (ROOT / "docs/api.md").read_text("utf-8")))
    assert {name for module in modules for name in module.__all__} <= words
