"""The results as one SVG picture: a panel of bars for each case and checkpoint."""

import math
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from .cases import CASES, COMMAND, PEERS
from .job import Record
from .results import Heat, heats

COLUMNS = 3
CAPTION = "Median GB/s: longer is faster. A line spans all the runs, and the dashed one is the ceiling."
STYLE: dict[Any, Any] = {
    "font.size": 9,
    "text.parse_math": False,  # a folder's name may hold dollar signs
    "svg.fonttype": "none",  # text stays text
    "svg.hashsalt": "fst",  # the same results give the same file
    "axes.spines.top": False,
    "axes.spines.right": False,
}


def colour_of(name: str) -> str:
    return "#0969da" if name == COMMAND else "#afb8c1" if name in PEERS else "#80bfff"


def draw_panel(axes: Axes, heat: Heat) -> None:
    standings = sorted(heat.standings, key=lambda standing: standing.median)
    bars = axes.barh(
        [standing.name for standing in standings],
        [standing.rate() for standing in standings],
        xerr=[
            [standing.rate() - standing.rate(max(standing.seconds)) for standing in standings],
            [standing.rate(min(standing.seconds)) - standing.rate() for standing in standings],
        ],
        color=[colour_of(standing.name) for standing in standings],
        error_kw={"linewidth": 1},
    )
    # Where the question is how long something takes, the label says so.
    timed = CASES[heat.case].whole_process or CASES[heat.case].cache == "half"
    labels = [f"{standing.median:.2f} s" if timed else f"{standing.rate():.1f}" for standing in standings]
    axes.bar_label(bars, labels, padding=3, bbox={"facecolor": "white", "edgecolor": "none", "pad": 0})
    if heat.ceiling:
        axes.axvline(heat.ceiling, color="#cf222e", linestyle="--", linewidth=1)
    axes.margins(x=0.2)
    axes.invert_yaxis()
    title = "".join(filter(str.isprintable, f"{heat.title}: {heat.checkpoint}"))
    axes.set_title(title, loc="left", fontweight="bold", fontsize=10)


def save(all_results: list[Record], path: Path) -> None:
    shown = [heat for heat in heats(all_results) if heat.standings]
    rows = math.ceil(len(shown) / COLUMNS)
    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=(3.7 * COLUMNS, 0.4 + 2 * rows), layout="constrained")
        figure.suptitle(CAPTION, color="#59636e")
        for index, heat in enumerate(shown):
            draw_panel(figure.add_subplot(rows, COLUMNS, index + 1), heat)
        figure.savefig(path, format="svg", metadata={"Title": "Load speed by case and loader", "Date": None})
