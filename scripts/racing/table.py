"""The results as Markdown."""

import html
import statistics
from collections.abc import Iterator

from .cases import COMMAND, CONTESTANTS, PEERS
from .job import Record
from .results import Heat, Standing, heats

SUMMARY = ["case", "checkpoint", "fst-load, s", "GB/s", "of ceiling", "against", "its s", "fst-load's speed"]
DETAILS = ["case", "checkpoint", "loader", "runs", "s", "GB/s", "CPU s", "host GB", "device GB", "settings"]
LEGEND = """\
Times are medians, with the fastest and the slowest run. "Within the spread" marks ranges that overlap.
Host memory is the peak resident set, mapped files and the interpreter included. Device memory is the peak
that the driver reports, the tensors and the context included. CPU time is the whole command's, less that of
a run that loads next to nothing. A packed checkpoint's rate counts unpacked bytes, so it can pass the
ceiling."""


def plain(text: str) -> str:
    printable = "".join(letter if letter.isprintable() else " " for letter in text)
    return html.escape(printable, quote=False).replace("|", "\\|").replace("[", "\\[")


def table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(map(plain, row))} |" for row in [header, ["---"] * len(header), *rows])


def times(standing: Standing) -> str:
    spread = f" ({min(standing.seconds):.3f}-{max(standing.seconds):.3f})"
    return f"{standing.median:.3f}" + (spread if len(standing.seconds) > 1 else "")


def verdict(ours: Standing, theirs: Standing) -> str:
    apart = max(ours.seconds) < min(theirs.seconds) or max(theirs.seconds) < min(ours.seconds)
    single = min(len(ours.seconds), len(theirs.seconds)) == 1
    doubt = ", one run" if single else "" if apart else ", within the spread"
    return f"{theirs.median / ours.median:.2f}x{doubt}"


def summary_rows(heat: Heat) -> Iterator[list[str]]:
    """fst-load against the best peer, and against its own baseline where the case has one."""
    ours = next((standing for standing in heat.standings if standing.name == COMMAND), None)
    if ours is None:
        return
    peers = sorted((s for s in heat.standings if s.name in PEERS), key=lambda standing: standing.median)
    others = peers[:1] + [standing for standing in heat.standings if standing.name not in CONTESTANTS]
    share = f"{ours.rate() / heat.ceiling:.0%} of {heat.ceiling:.1f}" if heat.ceiling else ""
    for comparison in [[other.name, times(other), verdict(ours, other)] for other in others] or [[""] * 3]:
        yield [heat.title, heat.checkpoint, times(ours), f"{ours.rate():.1f}", share, *comparison]


def detail_rows(heat: Heat) -> Iterator[list[str]]:
    for standing in sorted(heat.standings, key=lambda standing: standing.median):
        peaks = [standing.peak("host_bytes"), standing.peak("device_bytes")]
        settings = " ".join(f"{key}={value}" for key, value in standing.record["settings"].items())
        cpu_seconds = [sample["cpu_s"] for sample in standing.record["samples"] if "cpu_s" in sample]
        if saving := standing.record.get("saving"):
            share = saving["bytes"] / standing.record["bytes"]
            settings = f"{share:.1%} of the size, saved in {saving['seconds']:.1f} s"
        yield [
            *(heat.title, heat.checkpoint, standing.name),
            *(str(len(standing.seconds)), times(standing), f"{standing.rate():.1f}"),
            f"{statistics.median(cpu_seconds):.2f}" if cpu_seconds else "",
            *("" if peak is None else f"{peak / 1e9:.2f}" for peak in peaks),
            settings or "defaults",
        ]


def absences(all_heats: list[Heat]) -> list[str]:
    places: dict[str, list[str]] = {}
    for heat in all_heats:
        reasons = [
            f"{name} did not finish: {r['failure']}" for name, r in heat.entrants.items() if r["failure"]
        ]
        for reason in reasons + ([f"Skipped: {heat.skipped}"] if heat.skipped else []):
            places.setdefault(reason, []).append(f"{heat.case} on {heat.checkpoint}")
    return [f"- {plain(reason)} ({plain(', '.join(where))})" for reason, where in places.items()]


def setting(results: Record) -> str:
    machine = results["machine"]
    parts = [f"{machine['cpus']} CPUs ({machine['cpu']})", f"{machine['memory_bytes'] / 2**30:.0f} GiB"]
    parts += [f"Linux {machine['kernel']}"]
    parts += [ceiling["device"] for ceiling in results["ceilings"].values() if "device" in ceiling]
    parts += [f"driver {machine['gpu_driver']}"] if machine["gpu_driver"] else []
    versions = [f"{name} {version}" for name, version in results["versions"].items() if version]
    return plain(f"{results['date'][:10]}: {', '.join(parts)}; {', '.join(versions)}.")


def markdown(all_results: list[Record]) -> str:
    all_heats = heats(all_results)
    sections = [
        table(SUMMARY, [row for heat in all_heats for row in summary_rows(heat)]),
        table(DETAILS, [row for heat in all_heats for row in detail_rows(heat)]),
        "\n".join(absences(all_heats)),
        LEGEND,
        *dict.fromkeys(map(setting, all_results)),
    ]
    return "\n\n".join(section for section in sections if section)
