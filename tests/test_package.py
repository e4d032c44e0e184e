import os
import re

from bayesfly import __main__ as demo
from tests.helpers import python

LEARN = """
import numba.core.event as event, numpy as np, bayesfly
with event.install_recorder("numba:compile") as compiled:
    result = bayesfly.fit_stream(bayesfly.models.BayesianMLP([2, 3, 2]), (np.eye(2), [0, 1]))
print(result.engine, len(compiled.buffer))
"""


def test_importing_loads_no_heavy_dependency():
    loaded = set(python("-c", "import sys, bayesfly; print(*sys.modules)").split())
    assert "bayesfly" in loaded
    assert not loaded & {"pyro", "torchvision", "matplotlib", "sklearn", "numba"}


def test_compiled_code_is_kept_between_runs():
    python("-c", LEARN)
    assert python("-c", LEARN).split() == ["fused", "0"]


def test_it_runs_with_nowhere_to_write():
    # numba then tries only the cache folder, and that lies beneath a file.
    settings = {
        "NUMBA_CACHE_DIR": f"{__file__}/cache",
        "NUMBA_CACHE_LOCATOR_CLASSES": "UserProvidedCacheLocator",
    }
    engine, compilations = python("-c", LEARN, env=os.environ | settings).split()
    assert engine == "fused" and int(compilations) > 0


def test_the_demo_prints_its_figures_and_saves_its_plot(tmp_path, capsys):
    demo.main(["--tasks", "2", "--output", str(tmp_path / "demo.png")])
    lines = capsys.readouterr().out.splitlines()
    accuracy, auroc = (float(line.split()[-1].rstrip("%")) for line in lines[-4:-2])
    flagged, alarms = map(int, re.findall(r"(\d+)%", lines[-2]))
    assert accuracy > 80 and auroc > 0.9 and flagged > 85 and alarms < 10
    assert (tmp_path / "demo.png").read_bytes().startswith(b"\x89PNG")
