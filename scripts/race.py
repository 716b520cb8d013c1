#!/usr/bin/env python3
"""Races fst against fastsafetensors, InstantTensor, the Run:ai Model Streamer and safetensors.

  pip install torch numpy nvidia-ml-py fastsafetensors instanttensor runai-model-streamer safetensors
  pip install matplotlib  # for --chart
  scripts/race.py models/dense models/moe --output race.json
  scripts/race.py models/dense models/moe --cases warm,cold@dense,process@dense:2
  scripts/race.py --render race.json --chart race.svg

Every run is a fresh process, and the contestants take turns. The page cache is set and checked before each
run. The clock runs from opening the checkpoint until every tensor is resident and the device is idle;
imports and the GPU runtime's start-up are outside it, except in the case `process`. Afterwards every tensor
is compared with a reference computed from the files. fst runs with its defaults, so it verifies inside the
clock. Each peer tries a few settings once and repeats the best.

The exit status is 1 if fst-load failed a run, and 2 for wrong usage.
"""

import argparse
import json
import math
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from racing import RaceError, results, table
from racing.cases import CASES, COMMAND, CONTESTANTS
from racing.checkpoint import Checkpoint, open_checkpoint
from racing.director import Director, log
from racing.job import Record
from racing.measure import Timekeeper
from racing.saved import SavedCopies


def parse_arguments() -> argparse.Namespace:
    cases = "\n".join(f"  {name:<9} {case.title}" for name, case in CASES.items())
    parser = argparse.ArgumentParser(
        description=__doc__, epilog=f"cases:\n{cases}", formatter_class=argparse.RawDescriptionHelpFormatter
    )
    built = Path(__file__).resolve().parents[1] / "build" / "bin" / COMMAND
    add = parser.add_argument
    add("folders", nargs="*", type=Path, metavar="FOLDER", help="checkpoints, with different folder names")
    add("--cases", default=",".join(CASES), help="a comma list of CASE[@FOLDER_NAME][:RUNS], run in order")
    add("--contestants", default=",".join(CONTESTANTS), help="a comma list (default: %(default)s)")
    add("--runs", type=int, help="runs of each contestant (default: 5, or 3 where the disk is read)")
    add("--drop-beyond", type=float, default=math.inf, metavar="X", help="run a peer only once in a case "
        "where it takes over X times as long as the best peer")  # fmt: skip
    add("--device", type=str.lower, default="cuda:0", help="cuda:N or cpu (default: %(default)s)")
    add(
        "--fst-load", default=built if built.exists() else COMMAND, metavar="PATH", help="the command to race"
    )
    add("--output", type=Path, default=Path("race.json"), help="saved after each case (default: %(default)s)")
    add(
        "--settings-from", type=Path, nargs="+", default=[], metavar="JSON", help="reuse peers' best settings"
    )
    add("--tmpfs", type=Path, default=Path("/dev/shm"), help="for the case tmpfs (default: %(default)s)")
    add("--scratch", type=Path, help="a folder on a disk for the small file (default: the temporary folder)")
    add("--small-mb", type=float, default=500, help="the size of the small file (default: %(default)s)")
    add("--timeout", type=float, default=300, help="seconds that one run may take (default: %(default)s)")
    add("--render", type=Path, nargs="+", metavar="JSON", help="measure nothing: show these saved results")
    add("--chart", type=Path, metavar="SVG", help="draw the results there too, with Matplotlib")
    arguments = parser.parse_args()
    if bool(arguments.folders) == bool(arguments.render):
        parser.error("name either checkpoint folders or --render")
    if not re.fullmatch(r"cpu|cuda:\d+", arguments.device):
        parser.error("--device is cpu or cuda:N")
    if arguments.drop_beyond < 1 or (arguments.runs is not None and arguments.runs < 1):
        parser.error("--runs and --drop-beyond are at least 1")
    return arguments


def require_known(kind: str, name: str, known: list[str]) -> str:
    if name not in known:
        raise RaceError(f"there is no {kind} {name!r}: choose from {', '.join(known)}")
    return name


def programme(arguments: argparse.Namespace) -> list[tuple[str, Checkpoint, int]]:
    checkpoints = {checkpoint.name: checkpoint for checkpoint in map(open_checkpoint, arguments.folders)}
    if len(checkpoints) < len(arguments.folders):
        raise RaceError("two folders have the same name, by which the results would know them: rename one")
    entries = []
    for item in arguments.cases.split(","):
        match = re.fullmatch(r"(.*?)(?:@(.+?))?(?::([1-9]\d*))?", item.strip())
        assert match
        case = require_known("case", match[1].lower(), list(CASES))
        runs = int(match[3] or arguments.runs or CASES[case].default_runs)
        names = [require_known("folder", match[2], list(checkpoints))] if match[2] else list(checkpoints)
        entries += [(case, checkpoints[name], runs) for name in names]
    return entries


def race(arguments: argparse.Namespace) -> Record:
    entries = programme(arguments)
    names = arguments.contestants.lower().split(",")
    contestants = [require_known("contestant", name.strip(), CONTESTANTS) for name in names]
    fst_load = shutil.which(arguments.fst_load)
    if fst_load is None:
        raise RaceError(f"{arguments.fst_load} was not found: build it, or name it with --fst-load")
    version = subprocess.run([fst_load, "--version"], capture_output=True, text=True, check=True).stdout
    chosen = {k: v for path in arguments.settings_from for k, v in results.read(path)["chosen"].items()}

    with tempfile.TemporaryDirectory(prefix="fst-race-", dir=arguments.scratch) as scratch:
        timekeeper = Timekeeper(Path(fst_load), Path(scratch).resolve(), arguments.timeout)
        director = Director(
            timekeeper,
            SavedCopies(timekeeper),
            arguments.device,
            contestants,
            arguments.tmpfs.resolve(),
            int(arguments.small_mb * 1e6),
            arguments.drop_beyond,
            chosen,
        )
        record = results.new_results(sys.argv[1:], version.split()[-1], timekeeper.monitor.driver)
        record |= {"ceilings": director.ceilings, "chosen": director.chosen}
        for entry in entries:
            started = time.monotonic()
            record["cases"].append(director.run(*entry))
            results.save(record, arguments.output)
            log(f"  the case took {time.monotonic() - started:.0f} s")
    return record


def main() -> int:
    arguments = parse_arguments()
    try:
        records = [results.read(path) for path in arguments.render] if arguments.render else [race(arguments)]
        print(table.markdown(records))
        if arguments.chart:
            from racing import chart  # only a chart needs Matplotlib

            chart.save(records, arguments.chart)
    except (RaceError, ImportError, OSError, json.JSONDecodeError) as error:
        log(f"race.py: {error}")
        return 2
    ours = [heat.entrants[COMMAND] for heat in results.heats(records) if COMMAND in heat.entrants]
    return int(any(record["failure"] for record in ours))


if __name__ == "__main__":
    sys.exit(main())
