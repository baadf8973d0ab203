"""The examples in the README and the docs."""

import re
import shutil
from pathlib import Path

import pytest

import keras_bookopt as bookopt

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


def pages_with(language):
    found = [page for page in PAGES if blocks(page, language)]
    return pytest.mark.parametrize("page", found, ids=lambda page: page.name)


@pages_with("python")
@pytest.mark.internals
def test_python_examples_run(page, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "recipes", tmp_path / "recipes")
    monkeypatch.chdir(tmp_path)
    names = {}
    for code in blocks(page, "python"):
        exec(compile(code, str(page), "exec"), names)
    assert names["bookopt"] is bookopt


@pages_with("yaml")
def test_recipe_examples_pass_the_check(page, tmp_path):
    shutil.copytree(ROOT / "recipes", tmp_path, dirs_exist_ok=True)
    for text in blocks(page, "yaml"):
        (tmp_path / "example.yaml").write_text(text)
        assert "Phase 1" in bookopt.check(tmp_path / "example.yaml", allow_code=True)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
