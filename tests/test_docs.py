import re

import huggingface_hub.errors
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


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.S | re.M)


@pytest.mark.parametrize("page", list(filter(blocks, PAGES[1:])), ids=lambda page: page.name)
def test_a_pages_code_runs_as_written(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "__main__"}
    for number, code in enumerate(blocks(page)):
        exec(compile(code, f"{page.name}, block {number + 1}", "exec"), names)


def test_the_readmes_first_program_learns_and_finds_clothes():
    exec(blocks(PAGES[0])[0], names := {})
    assert names["flagged"] > 0.85 and 0.02 < names["alarms"] < 0.1
    assert names["result"].accuracy > 0.75


def test_the_readmes_second_program_keeps_its_classes():
    try:
        exec(blocks(PAGES[0])[1], names := {})
    except huggingface_hub.errors.LocalEntryNotFoundError:
        pytest.skip("the pretrained backbone cannot be downloaded")
    assert names["accuracy"] > 0.72


def test_the_readmes_third_program_learns_a_live_table():
    exec(blocks(PAGES[0])[2], names := {})
    assert names["hits"] / names["events"] > 0.8


def test_the_readmes_figures_stand_in_the_docs():
    readme, *docs = (page.read_text(encoding="utf-8") for page in PAGES)
    headline = readme.split("## Figures")[1].split("\n## ")[0]
    figures = re.findall(r"\*\*([\d.,]+)", headline)
    assert figures and [figure for figure in figures if figure not in "".join(docs)] == []
