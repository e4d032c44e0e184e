import dataclasses
import importlib
import inspect
import re

import huggingface_hub.errors
import pytest

from docs import build_api
from tests.helpers import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


@pytest.fixture(scope="module")
def reference():
    return build_api.render()


@pytest.fixture(scope="module")
def exported():
    modules = map(importlib.import_module, build_api.MODULES)
    things = (getattr(module, name) for module in modules for name in module.__all__)
    return set(filter(inspect.isclass, things))


def with_bases(kinds):
    return {
        base for kind in kinds for base in kind.__mro__ if base.__module__.startswith("bayesfly")
    }


def public(names):
    return {name for name in names if not name.startswith("_")}


def test_the_api_reference_is_current(reference):
    assert build_api.PAGE.read_text(encoding="utf-8") == reference, "run `make docs`"


def test_the_exported_classes_define_few_public_names(exported):
    members = [item for kind in with_bases(exported) for item in vars(kind).items()]
    # torch copies `step` into an optimizer's class when it is first used, and marks it as hooked.
    ours = [name for name, member in members if not getattr(member, "hooked", False)]
    assert sum(not name.startswith("_") for name in ours) <= 265


def test_each_public_name_of_a_class_is_in_the_api_reference(exported, reference):
    sections = dict(part.split("\n", 1) for part in reference.split("\n### ")[1:])
    listed = {
        kind: set(re.findall(r"(?:\*\*`\.|^- `)(\w+)", sections[kind.__name__], re.MULTILINE))
        for kind in exported
    }
    missing = []
    for kind in with_bases(exported):
        # An override may stand under an exported base, and a hidden base's name under any heir.
        heirs = {other for other in exported if issubclass(other, kind) and kind not in exported}
        places = heirs | (exported & set(kind.__mro__))
        names = public(vars(kind))
        if dataclasses.is_dataclass(kind):
            names |= public(inspect.get_annotations(kind))
        shown = set().union(*(listed[place] for place in places))
        missing += [f"{kind.__name__}.{name}" for name in names - shown]
    assert not missing, " ".join(sorted(missing))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere_and_each_figure_names_its_commit(page):
    text = page.read_text(encoding="utf-8")
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        assert (path := page.parent / (target or page.name)).exists(), target
        assert not anchor or anchor in anchors(path), f"{target}#{anchor}"
    for name, figures in re.findall(r"<!-- ([\w-]+) -->(.*?)<!-- /", text, re.S):
        assert (
            re.search(r"`python -m .*; commit \w{7}", figures) and page.parent.name == "figures"
        ), name


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.S | re.M)


@pytest.mark.parametrize("page", list(filter(blocks, PAGES[1:])), ids=lambda page: page.name)
def test_a_pages_code_runs_as_written(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "__main__"}
    for number, code in enumerate(blocks(page)):
        try:
            exec(compile(code, f"{page.name}, block {number + 1}", "exec"), names)
        except huggingface_hub.errors.LocalEntryNotFoundError:
            pytest.skip("the pretrained backbone cannot be downloaded")
    assert page.name != "backbones.md" or names["accuracy"] > 0.72


def test_the_readmes_network_learns_and_finds_clothes():
    exec(blocks(PAGES[0])[1], names := {})
    assert names["flagged"] > 0.85 and 0.02 < names["alarms"] < 0.1
    assert names["result"].accuracy > 0.75


def test_the_readmes_table_is_learned():
    exec(blocks(PAGES[0])[0], names := {})
    assert names["hits"] > 4500


def test_the_readmes_figures_stand_in_the_docs():
    readme, *docs = (page.read_text(encoding="utf-8") for page in PAGES)
    headline = readme.split("## Figures")[1].split("\n## ")[0]
    figures = re.findall(r"\*\*([\d.,]+)", headline)
    assert figures and [figure for figure in figures if figure not in "".join(docs)] == []
