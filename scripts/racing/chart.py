"""The results as one SVG picture: a panel of bars for each case and checkpoint."""

from collections.abc import Iterator
from html import escape

from .cases import CASES, COMMAND, PEERS
from .job import Record
from .results import Heat, heats

COLUMNS, PANEL, LABELS, BARS, ROW, HEADING, MARGIN = 3, 330, 104, 170, 18, 46, 16
STYLE = """text{font:12px system-ui,sans-serif;fill:#1f2328} .title{font-weight:600;font-size:13px}
.note{fill:#59636e;font-size:11px} .name{text-anchor:end} line{stroke:#1f2328}
.ceiling{stroke:#cf222e;stroke-dasharray:3 3} .halo{stroke:#fff;stroke-width:3px}"""
CAPTION = "Median GB/s: longer is faster. A line spans all the runs, and the dashed one is the ceiling."


def text(x: float, y: float, content: str, kind: str) -> str:
    printable = "".join(filter(str.isprintable, content))
    return f'<text x="{x:.1f}" y="{y}" class="{kind}">{escape(printable)}</text>'


def panel(heat: Heat) -> Iterator[str]:
    standings = sorted(heat.standings, key=lambda standing: standing.median)
    scale = BARS / max(heat.ceiling or 0, *(standing.rate(min(standing.seconds)) for standing in standings))
    yield text(0, 12, f"{heat.title}: {heat.checkpoint}", "title")
    if heat.ceiling:
        x, bottom = LABELS + heat.ceiling * scale, 22 + len(standings) * ROW
        yield f'<line class="ceiling" x1="{x:.1f}" x2="{x:.1f}" y1="18" y2="{bottom}"/>'
        yield text(x - 10, bottom + 11, f"{heat.ceiling:.1f}", "note")
    for row, standing in enumerate(standings):
        y = 22 + row * ROW
        colour = "#0969da" if standing.name == COMMAND else "#afb8c1" if standing.name in PEERS else "#80bfff"
        slowest, fastest = (LABELS + standing.rate(pick(standing.seconds)) * scale for pick in (max, min))
        # Where the question is how long something takes, the label says so.
        timed = CASES[heat.case].whole_process or CASES[heat.case].cache == "half"
        label = f"{standing.median:.2f} s" if timed else f"{standing.rate():.1f}"
        yield text(LABELS - 6, y + 11, standing.name, "name")
        width = standing.rate() * scale
        yield f'<rect x="{LABELS}" y="{y}" width="{width:.1f}" height="14" fill="{colour}"/>'
        yield f'<line x1="{slowest:.1f}" x2="{fastest:.1f}" y1="{y + 7}" y2="{y + 7}"/>'
        yield from (text(fastest + 4, y + 11, label, kind) for kind in ("halo", "value"))


def svg(all_results: list[Record]) -> str:
    shown = [heat for heat in heats(all_results) if heat.standings]
    parts, top = [text(MARGIN, 22, CAPTION, "note")], 38
    for first in range(0, len(shown), COLUMNS):
        row = shown[first : first + COLUMNS]
        for column, heat in enumerate(row):
            parts += [f'<g transform="translate({MARGIN + column * PANEL} {top})">', *panel(heat), "</g>"]
        top += HEADING + ROW * max(len(heat.standings) for heat in row)
    width = 2 * MARGIN + COLUMNS * PANEL
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {top}" width="{width}" role="img">'
    )
    head = [opening, "<title>Load speed by case and loader</title>", f"<style>{STYLE}</style>"]
    return "\n".join([*head, '<rect width="100%" height="100%" fill="#fff"/>', *parts, "</svg>\n"])
