"""Print tables and save plots, and under ``--publish`` put them into the docs."""

import argparse
import os
import platform
import re
import subprocess
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

_ROOT = Path(__file__).parents[2]


def table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def spread(values: Iterable[float], digits: int = 1, scale: float = 100) -> str:
    """The mean, and over several runs the standard deviation."""
    array = np.array(list(values)) * scale
    deviation = f" ± {array.std(ddof=1):.{digits}f}" if len(array) > 1 else ""
    return f"{array.mean():.{digits}f}{deviation}"


def seeds(count: int) -> str:
    return "one seed" if count == 1 else f"{count} seeds"


def flags(args: argparse.Namespace, *names: str) -> str:
    """Those of the named switches that are on, as they would be typed."""
    return "".join(f" --{name}" for name in names if getattr(args, name))


def hardware() -> str:
    info = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return f"{name[1] if name else platform.machine()}, {os.cpu_count()} cores"


def _commit() -> str:
    """The code that is being measured, if this is a checkout."""
    if not (_ROOT / ".git").exists():
        return ""
    found = subprocess.check_output(["git", "rev-parse", "--short", "HEAD"], cwd=_ROOT, text=True)
    return f"; commit {found.strip()}"


def figure(rows: int, columns: int, height: float = 3.4, width: float = 4.2) -> tuple[Figure, Any]:
    made = Figure(figsize=(width * columns, height * rows), layout="constrained")
    return made, made.subplots(rows, columns)


def finish(
    args: argparse.Namespace, name: str, text: str, command: str, plot: Figure | None = None
) -> None:
    """Show one result. In the docs it replaces what stands between ``<!-- name -->`` marks."""
    scale = "Tiny run, not a result. " if args.tiny else ""
    block = f"{text}\n\n{scale}`python -m {command}`; {hardware()}{_commit()}."
    print(f"\n{block}\n", flush=True)
    args.out.mkdir(parents=True, exist_ok=True)
    (args.out / f"{name}.md").write_text(f"{block}\n", encoding="utf-8")
    if plot is not None:
        plot.savefig(args.out / f"{name}.png", dpi=90)
    if not args.publish:
        return
    if args.tiny:
        raise SystemExit("a --tiny run is not published")
    if plot is not None:
        plot.savefig(_ROOT / "evaluation" / "results" / f"{name}.png", dpi=90)
        block = f"![{name.replace('_', ' ')}](../../evaluation/results/{name}.png)\n\n{block}"
    opening, closing = f"<!-- {name} -->", f"<!-- /{name} -->"
    for page in (_ROOT / "docs" / "figures").glob("*.md"):
        before, found, rest = page.read_text(encoding="utf-8").partition(opening)
        if found:
            after = rest.partition(closing)[2]
            page.write_text(f"{before}{opening}\n{block}\n{closing}{after}", encoding="utf-8")
