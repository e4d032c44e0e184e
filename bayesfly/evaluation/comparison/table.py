"""What `compare` returns, and its table in each format."""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from bayesfly.evaluation._arrays import mean_and_error
from bayesfly.evaluation.comparison.run import Run
from bayesfly.evaluation.plots import plot_average_accuracy
from bayesfly.inference.training.result import as_html

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_PERCENT = ("accuracy", "forgetting", "flagged", "false alarms")
_LATEX = {sign: "\\" + sign for sign in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # either could be taken for an option of the line break before it
    "*": "{*}",
    "±": r"$\pm$",
    "²": "$^2$",
}


class Comparison(Mapping[str, list[Run]]):
    """Each method's runs by its name. Printed, it is the table of means and standard errors.

    Attributes:
        chosen: For each method with a ``search``, the arguments that did best in validation.
        failures: For each method with a run that failed, the first traceback.
    """

    def __init__(
        self,
        runs: dict[str, list[Run]],
        chosen: dict[str, dict[str, Any]],
        failures: dict[str, str],
    ) -> None:
        self._runs, self.chosen, self.failures = runs, chosen, failures

    def __getitem__(self, name: str) -> list[Run]:
        return self._runs[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._runs)

    def __len__(self) -> int:
        return len(self._runs)

    def records(self) -> list[dict[str, Any]]:
        """One dict for each run, for ``pandas.DataFrame(comparison.records())``."""
        return [{"method": n, "seed": r.seed} | r.figures for n, runs in self.items() for r in runs]

    def to_markdown(self) -> str:
        """The table, in which names are text and never markup."""
        header, *rows = self._cells(lambda text: re.sub(r"[\\`*_\[\]<>|$~&]", r"\\\g<0>", text))
        lines = [header, ["---"] * len(header), *rows]
        return "\n".join(f"| {' | '.join(line)} |" for line in lines)

    def to_latex(self) -> str:
        """The same as a ``tabular``, which needs no package."""
        cells = self._cells(
            lambda text: re.sub("-(?=-)", "-{}", text.translate(str.maketrans(_LATEX)))
        )
        header, *rows = (" & ".join(line) + r" \\" for line in cells)
        opening = rf"\begin{{tabular}}{{l{'r' * (len(cells[0]) - 1)}}}"
        return "\n".join(
            [opening, r"\hline", header, r"\hline", *rows, r"\hline", r"\end{tabular}"]
        )

    def plot(self, *, ax: "Axes | None" = None) -> "Axes":
        """`plot_average_accuracy` of all methods."""
        return plot_average_accuracy(self, ax=ax)

    def _cells(self, escape: Callable[[str], str]) -> list[list[str]]:
        columns = list(dict.fromkeys(n for runs in self.values() for r in runs for n in r.figures))
        scales = {n: 100 if n in _PERCENT and "R²" not in columns else 1 for n in columns}
        lines = [["method", "seeds", *(f"{n}, %" if scales[n] > 1 else n for n in columns)]]
        for method, runs in self.items():
            failed = ", others failed" if method in self.failures else ""
            lines.append([method, f"{len(runs)}{failed}" if runs else "failed"])
            for name, scale in scales.items():
                values = [scale * run.figures[name] for run in runs if name in run.figures]
                lines[-1].append(
                    _summary(values, 1 if scale > 1 else 2 if name == "seconds" else 3)
                )
            if self.chosen:
                chosen = self.chosen.get(method, {})
                lines[-1].append(", ".join(f"{key}={value!r}" for key, value in chosen.items()))
        lines[0] += ["chosen"] if self.chosen else []
        return [[escape(" ".join(cell.split())) for cell in line] for line in lines]

    def __repr__(self) -> str:
        cells = self._cells(str)
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in cells)

    def _repr_html_(self) -> str:
        header, *rows = self._cells(as_html)
        lines = [f"<th>{'</th><th>'.join(header)}</th>"]
        lines += [f"<td>{'</td><td>'.join(row)}</td>" for row in rows]
        return f"<table><tr>{'</tr><tr>'.join(lines)}</tr></table>"


def _summary(values: list[float], digits: int) -> str:
    if not values:
        return ""
    mean, error = mean_and_error(values)
    return f"{mean:z.{digits}f}" + (f" ± {error:.{digits}f}" if len(values) > 1 else "")
