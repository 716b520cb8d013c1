"""The saved results, and the figures drawn from them."""

import json
import os
import platform
import statistics
from dataclasses import dataclass
from datetime import datetime, timezone
from importlib import metadata
from pathlib import Path

from . import RaceError
from .cases import CASES
from .job import Record

SCHEMA = 1
PACKAGES = ["torch", "fastsafetensors", "instanttensor", "runai-model-streamer", "safetensors"]


def installed_version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def new_results(arguments: list[str], fst_version: str, driver: str | None) -> Record:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    models = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return {
        "schema": SCHEMA,
        "date": datetime.now(timezone.utc).isoformat(timespec="seconds"),
        "arguments": arguments,
        "machine": {
            "cpu": models[0] if models else platform.machine(),
            "cpus": len(os.sched_getaffinity(0)),
            "memory_bytes": os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"),
            "kernel": platform.release(),
            "gpu_driver": driver,
        },
        "versions": {"fst": fst_version, "python": platform.python_version()}
        | {package: installed_version(package) for package in PACKAGES},
        "ceilings": {},
        "chosen": {},
        "cases": [],
    }


def save(results: Record, path: Path) -> None:
    partial = path.with_name(path.name + ".partial")
    partial.write_text(json.dumps(results, indent=1) + "\n")
    partial.replace(path)


def read(path: Path) -> Record:
    try:
        results: Record = json.loads(path.read_bytes())
        if results["schema"] > SCHEMA:
            raise RaceError(f"{path} has a later schema than this script knows: use a newer one")
        return {key: results[key] for key in ("date", "machine", "versions", "ceilings", "chosen", "cases")}
    except (ValueError, KeyError, TypeError):
        raise RaceError(f"{path} does not hold the results of a race") from None


@dataclass(frozen=True)
class Standing:
    """An entrant that finished every one of its runs."""

    record: Record
    seconds: list[float]

    @property
    def name(self) -> str:
        return str(self.record["name"])

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)

    def rate(self, seconds: float | None = None) -> float:
        return int(self.record["bytes"]) / 1e9 / (seconds or self.median)

    def peak(self, key: str) -> int | None:
        return max((s[key] for s in self.record["samples"] if s[key] is not None), default=None)


@dataclass
class Heat:
    """One case on one checkpoint."""

    case: str
    checkpoint: str
    entrants: dict[str, Record]
    skipped: str | None = None
    ceiling: float | None = None

    @property
    def title(self) -> str:
        return CASES[self.case].title

    @property
    def standings(self) -> list[Standing]:
        span = "process_s" if CASES[self.case].whole_process else "load_s"
        finishers = [
            record for record in self.entrants.values() if record["samples"] and not record["failure"]
        ]
        return [Standing(record, [sample[span] for sample in record["samples"]]) for record in finishers]


def heats(all_results: list[Record]) -> list[Heat]:
    """Where several files hold the same entrant in the same case, the last one counts."""
    merged: dict[tuple[str, str], Heat] = {}
    for result in (result for results in all_results for result in results["cases"]):
        key = result["case"], result["checkpoint"]
        heat = merged.setdefault(key, Heat(*key, {}))
        heat.entrants |= {record["name"]: record for record in result["entrants"]}
        heat.skipped = result["skipped"]
        heat.ceiling = result.get("ceiling_gb_per_s") or heat.ceiling
    return sorted(merged.values(), key=lambda heat: list(CASES).index(heat.case))
