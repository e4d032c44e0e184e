"""Progress bars that suit terminals and notebooks, and stay out of logs."""

import importlib.util
import sys
from typing import Any


def progress_bar(wanted: bool | None, total: int | None, unit: str) -> Any:
    """A tqdm bar, or None. By default one appears after a second, if someone is watching."""
    notebook = "ipykernel" in sys.modules
    if wanted is False or (wanted is None and not notebook and not sys.stderr.isatty()):
        return None
    if notebook and importlib.util.find_spec("ipywidgets"):
        from tqdm.auto import tqdm
    else:
        from tqdm import tqdm  # type: ignore[assignment]
    options: dict[str, Any] = {
        "delay": 0 if wanted else 1,
        "leave": bool(wanted),
        "unit_scale": unit == "sample",
    }
    return tqdm(total=total, unit=unit, dynamic_ncols=True, **options)
