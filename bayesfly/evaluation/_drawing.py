"""What all plots share: axes, legends, a colour for each name, and names drawn as plain text."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from bayesfly.evaluation._arrays import mean_and_error

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_PALETTE = [f"C{index}" for index in range(10)]
_REMEMBERED_NAMES = 100
_colours: dict[str, str] = {}  # by name, the one that was drawn longest ago first


def axes(ax: "Axes | None", size: tuple[float, float] = (5.5, 3.8)) -> "Axes":
    if ax is not None:
        return ax
    from matplotlib import pyplot

    return pyplot.subplots(figsize=size, layout="constrained")[1]


def finish(ax: "Axes", entries: Mapping[str, Any], **settings: Any) -> "Axes":
    """Label the artists, add a legend if any has a name, and apply the settings."""
    for name, artist in entries.items():
        if name:
            # matplotlib hides a label that starts with an underscore.
            artist.set_label((" " if name.startswith("_") else "") + text(name, 40))
    if any(entries):
        ax.legend(frameon=False)
    ax.set(**settings)
    return ax


def bands(ax: "Axes", curves: Mapping[str, tuple[Any, Any]], **style: Any) -> dict[str, Any]:
    """For each name's x and its runs' values: their mean, in a band of one standard error."""
    colour, lines = colours(curves), {}
    for name, (x, runs) in curves.items():
        mean, error = mean_and_error(runs)
        lines[name] = ax.plot(x, mean, color=colour[name], **style)[0]
        if len(runs) > 1:
            shade = lines[name].get_color()
            ax.fill_between(x, mean - error, mean + error, color=shade, alpha=0.2, linewidth=0)
    return lines


def bars(ax: "Axes", sizes: Mapping[str, float], most: int = 12) -> "Axes":
    """The largest, from the top down. Negative ones get a colour of their own."""
    names = sorted(sizes, key=lambda name: -abs(sizes[name]))[:most]
    places, lengths = range(0, -len(names), -1), [sizes[name] for name in names]
    ax.barh(places, lengths, color=["C3" if length < 0 else "C0" for length in lengths])
    ax.set_yticks(places, [text(name, 24) for name in names])
    return ax


def colours(names: Iterable[str]) -> dict[str, str | None]:
    """Each name keeps its colour from plot to plot, unless another in this plot has it too."""
    names = list(names)
    found: dict[str, str | None] = {"": None}  # what has no name follows the axes' own cycle
    for name in names:
        if name in _colours and _colours[name] not in found.values():
            found[name] = _colours[name]
    for name in filter(None, names):
        if name not in found:
            last_use = {colour: age for age, colour in enumerate(_colours.values())}
            free = [colour for colour in _PALETTE if colour not in found.values()] or _PALETTE
            found[name] = min(free, key=lambda colour: last_use.get(colour, -1))
        _colours.pop(name, None)
        _colours[name] = str(found[name])
    for name in list(_colours)[:-_REMEMBERED_NAMES]:
        del _colours[name]
    return found


def shortened(name: Any, longest: int) -> str:
    """On one line, and without its middle if it is long."""
    line = " ".join(str(name).split())
    return line if len(line) <= longest else f"{line[: longest // 2]}…{line[1 - longest // 2 :]}"


def text(name: Any, longest: int = 20) -> str:
    """Short, and never read as a formula."""
    return shortened(name, longest).replace("$", r"\$")


def named(things: Any) -> dict[str, Any]:
    return {str(k): v for k, v in things.items()} if isinstance(things, Mapping) else {"": things}
