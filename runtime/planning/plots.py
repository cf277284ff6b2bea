"""Draws the rows of a plan or a benchmark. A mode has the same colour in every panel and every plot."""

import math
import textwrap
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

_COLOURS = {
    "tab:blue": ("outrider", "one process", "replicas"),
    "tab:orange": ("replicas with a draft",),
    "tab:green": ("TP",),
    "tab:red": ("TP with a draft",),
    "tab:purple": ("SP",),
    "tab:brown": ("pooled", "a pool"),
    "black": ("a pool drafting ahead",),
    "tab:pink": ("selective SP",),
    "tab:olive": ("PP",),
}
_TITLE_WIDTH = 42
_PICTURES = ".png", ".svg", ".pdf", ".jpg"
_FOR_OTHERS = ("tab:gray", "tab:cyan", "goldenrod", "navy", "darkgreen", "maroon", "teal")


class Panel(NamedTuple):
    title: str
    rows: list[dict[str, Any]]
    x: str  # the column on the x axis
    y: str  # the column on the y axis
    line: str  # the column whose value says which line a row is on


def check_outputs(results: Path | None, picture: Path | None) -> None:
    """Raises ValueError if a file for the results, or a picture of them, could not be written."""
    for path in filter(None, (results, picture)):
        if not path.parent.is_dir():
            raise ValueError(f"cannot write {path}: its folder does not exist")
    if picture and picture.suffix.lower() not in _PICTURES:
        raise ValueError(f"cannot draw {picture}: its name must end in {', '.join(_PICTURES)}")
    if picture and not find_spec("matplotlib"):
        raise ValueError("--plot needs matplotlib, which the extra outrider[bench] installs")


def _colours(panels: Sequence[Panel]) -> dict[str, str]:
    colours = {mode: colour for colour, modes in _COLOURS.items() for mode in modes}
    names = dict.fromkeys(str(row[panel.line]) for panel in panels for row in panel.rows)
    others = [name for name in names if name not in colours]
    return colours | {name: _FOR_OTHERS[index % len(_FOR_OTHERS)] for index, name in enumerate(others)}


def plot(path: Path | None, panels: Sequence[Panel], log_x: bool = False) -> None:
    if path is None:
        return
    from matplotlib.figure import Figure

    across = 2 if len(panels) == 4 else min(3, len(panels))
    down = math.ceil(len(panels) / across)
    figure = Figure(figsize=(4.8 * across, 3.6 * down + 0.8), layout="constrained")
    colours = _colours(panels)
    lines: dict[Any, Any] = {}  # by label
    for index, (title, rows, x, y, line) in enumerate(panels, 1):
        axes = figure.add_subplot(down, across, index, title=textwrap.fill(title, _TITLE_WIDTH), xlabel=x, ylabel=y)
        for name in dict.fromkeys(str(row[line]) for row in rows):
            own = [row for row in rows if str(row[line]) == name and row.get(y) is not None]
            axes.plot([row[x] for row in own], [row[y] for row in own], marker="o", label=name, color=colours[name])
        if log_x:
            axes.set_xscale("log", base=2)
            axes.xaxis.set_major_formatter("{x:g}")
        axes.set_ylim(bottom=min(0, axes.get_ylim()[0]))
        axes.grid(alpha=0.3)
        lines |= {each.get_label(): each for each in axes.get_lines()}
    figure.legend(lines.values(), lines, loc="outside lower center", ncols=2 * across, fontsize="small")
    figure.savefig(path, dpi=80)
