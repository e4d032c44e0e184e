import re

import pytest

from docs import build_api
from tests.helpers import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_api_reference_is_current():
    assert build_api.PAGE.read_text(encoding="utf-8") == build_api.render(), "run `make docs`"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere_and_no_table_is_blank(page):
    text = page.read_text(encoding="utf-8")
    targets = re.findall(r"\]\((?!http)([^)#]+)", text)
    assert [target for target in targets if not (page.parent / target).exists()] == []
    assert not re.search(r"<!-- \w+ -->\s*<!-- /", text)


def test_the_readmes_example_runs_and_learns():
    (code,) = re.findall(r"```python\n(.*?)```", PAGES[0].read_text(encoding="utf-8"), re.DOTALL)
    exec(code, names := {})
    assert names["auroc"] > 0.8 and names["result"].accuracy > 0.75


def test_the_readmes_figures_stand_in_the_docs():
    readme, *docs = (page.read_text(encoding="utf-8") for page in PAGES)
    headline = readme.split("## Figures")[1].split("\n## ")[0]
    figures = re.findall(r"\*\*([\d.,]+)", headline)
    assert figures and [figure for figure in figures if figure not in "".join(docs)] == []
