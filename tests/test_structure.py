"""The shape of the package, read from its source. Lazy and typing-only imports count too."""

import ast
import graphlib
import sys
from functools import partial

import grimp
import pytest

import bayesfly
from bayesfly.likelihoods.registry import LIKELIHOODS
from bayesfly.models.heads import registry
from tests.helpers import ROOT, blobs

PACKAGE = {path: ast.parse(path.read_text("utf-8")) for path in ROOT.glob("bayesfly/**/*.py")}
SCRIPTS = {
    path: ast.parse(path.read_text("utf-8"))
    for folder in ("examples", "evaluation", "inference", "models")
    for path in (ROOT / folder).rglob("*.py")
}
PUBLIC = {"models", "data", "evaluation", "inference", "inference.rules"}


def nodes(files, *kinds):
    for path, tree in files.items():
        yield from ((path, node) for node in ast.walk(tree) if isinstance(node, kinds))


def test_no_module_imports_itself_by_any_path():
    graph = grimp.build_graph("bayesfly", exclude_type_checking_imports=False, cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(PACKAGE)


def test_scripts_and_examples_import_public_modules_alone():
    used = {node.module for _, node in nodes(SCRIPTS, ast.ImportFrom)}
    inner = {name.removeprefix("bayesfly.") for name in used if name.startswith("bayesfly.")}
    assert inner and inner <= PUBLIC


@pytest.mark.parametrize(
    ("folder", "kinds", "names"),
    [
        ("heads", [*registry.HEADS.values(), registry.FullHead.__base__], registry.HEADS),
        ("likelihoods", LIKELIHOODS.values(), LIKELIHOODS),
    ],
    ids=["heads", "likelihoods"],
)
def test_no_code_outside_a_parts_folder_asks_which_one_it_has(folder, kinds, names):
    words = {kind.__name__ for kind in kinds} | set(map(repr, names))
    # A head is written for certain targets, and says which.
    outside = {
        path: tree for path, tree in PACKAGE.items() if not {folder, "heads"} & {*path.parts}
    }
    asking = [
        f"{path.name}:{node.lineno}"
        for path, node in nodes(outside, ast.Compare, ast.Call)
        if "migrations" not in path.parts  # which reads what older files said
        if isinstance(node, ast.Compare) or ast.unparse(node.func) in ("isinstance", "issubclass")
        for part in ast.walk(node)
        if isinstance(part, ast.Name | ast.Attribute | ast.Constant)
        if ast.unparse(part).rpartition(".")[2] in words
    ]
    assert asking == []


def files_that_run(work):
    """Those of the package, on the second call: the first may import and compile."""
    found, package = set(), str(ROOT / "bayesfly")
    work()()
    again = work()
    sys.setprofile(lambda frame, event, _: event == "call" and found.add(frame.f_code.co_filename))
    try:
        again()
    finally:
        sys.setprofile(None)
    return {name for name in found if name.startswith(package)}


def test_a_row_passes_through_few_files(mnist):
    def main_job():
        model = bayesfly.models.BayesianMLP([784, 50, 10])
        return lambda: bayesfly.fit_stream(model, mnist.train, rule="mesu", N=300000)

    (x, y), estimator = blobs(600), bayesfly.FlyClassifier()
    estimator.fit(x, y).learn_one(dict(enumerate(x[0].tolist())), int(y[0]))
    event = partial(estimator.learn_one, dict(enumerate(x[1].tolist())), int(y[1]))
    assert 10 < len(files_that_run(main_job)) <= 25
    assert 10 < len(files_that_run(lambda: event)) <= 20
