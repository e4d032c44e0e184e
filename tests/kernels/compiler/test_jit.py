import os
import shutil

import pytest

from bayesfly.kernels.compiler import sources
from tests.helpers import ROOT, python

KERNEL = """
from bayesfly.kernels.compiler.jit import kernel
from bayesfly.kernels.compiler.helper import STEP

@kernel
def advance(x):
    return x + STEP
"""
# It prints the result, and how often the kernel was compiled.
CALL = """
from bayesfly.kernels.compiler.example import advance
print(advance(1), sum(advance.stats.cache_misses.values()))
"""


@pytest.fixture
def package(tmp_path):
    """The real cache under a package of one kernel, which starts without loading torch."""
    folder = tmp_path / "bayesfly" / "kernels" / "compiler"
    folder.mkdir(parents=True)
    for name in ("jit.py", "sources.py"):
        shutil.copy(ROOT / "bayesfly" / "kernels" / "compiler" / name, folder)
    files = dict.fromkeys(["../../__init__", "../__init__", "__init__"], "")
    files |= {"example": KERNEL, "helper": "STEP = 1"}
    for name, text in files.items():
        (folder / f"{name}.py").write_text(text)
    return folder


def call(package, program=CALL):
    root = package.parents[2]
    settings = {"NUMBA_CACHE_DIR": str(root / "cache"), "PYTHONPATH": str(root)}
    return python("-B", "-c", program, cwd=root, env=os.environ | settings).split()


def test_a_kernel_follows_what_it_imports_and_nothing_else(package):
    assert call(package) == ["2", "1"]
    (package / "other.py").write_text("STEP = 7")
    assert call(package) == ["2", "0"]
    (package / "helper.py").write_text("from bayesfly.kernels.compiler.other import STEP")
    assert call(package) == ["8", "1"]


def test_a_damaged_file_is_compiled_again_and_replaced(package):
    call(package)
    (file,) = package.parents[2].glob("cache/kernels/*")
    whole = file.read_bytes()
    for damaged in (b"", whole[:1000] + bytes(50) + whole[1050:][::-1]):
        file.write_bytes(damaged)
        assert call(package) == ["2", "1"]
    assert call(package) == ["2", "0"]


def test_long_compiling_is_announced_once(monkeypatch, caplog):
    from bayesfly.kernels.compiler import jit

    clock = iter([0, 1, 50, 50.5, 60, 61, 70, 79])
    monkeypatch.setattr(jit, "time", type("Clock", (), {"monotonic": lambda: next(clock)}))
    notice, counts = jit._Notice(), []
    for _ in range(4):
        notice.compiling_starts()
        notice.compiling_ends()
        counts.append(len(caplog.records))
    assert counts == [0, 0, 1, 1] and "python -m bayesfly --compile" in caplog.text


def test_the_families_of_kernels_share_no_sources():
    fused, heads = "bayesfly.kernels.network", "bayesfly.kernels.heads.products"
    assert not [name for name in sources.reach(heads) if name.startswith(fused)]
    steps = sources.reach(f"{fused}.steps")
    assert {"bayesfly.kernels.compiler.simd", f"{fused}.maths"} <= steps
    assert not steps & {heads, "bayesfly.kernels.expansion.screening", f"{fused}.prediction"}
