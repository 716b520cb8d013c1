"""fst-bench --processes, which needs no launcher."""

import os
import signal
import time
from pathlib import Path

import pytest
from benching import LAYER_BYTES, QUICK, Bench, on_disk, write_llama


def children_of(process):
    return [int(pid) for pid in Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()]


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def test_a_sweep_shows_what_sharing_saves_the_disk(tmp_path):
    options = ["--size", "30MB", "--dir", on_disk(tmp_path), "--runs", 1, "--warmup", 0, "--no-mmap"]
    report = Bench().report(*options, "--processes", "--tp", "1,4", "--share", "on,off")
    cases = {(case["cache"], case["tp"], case["share"]): case for case in report["cases"]}
    assert len(cases) == 8 and not list(tmp_path.iterdir())
    for case in cases.values():
        assert case["processes"] == case["tp"] == len(case["ranks"]) and case["verified"]
        assert case["cpu_s_per_gb"] == pytest.approx(case["cpu_s"] / case["bytes_loaded"] * 1e9, rel=0.01)
    size = report["checkpoints"][0]["bytes"]
    from_disk = {key: case["bytes_from_disk"] / size for key, case in cases.items()}
    if not any(from_disk.values()):
        pytest.skip("needs a kernel that counts the blocks that a process reads")
    assert from_disk["warm", 4, "on"] < 0.01
    assert from_disk["cold", 4, "on"] == pytest.approx(1, abs=0.05)
    assert from_disk["cold", 4, "off"] > 1.3


def test_the_table_is_printed_once_and_a_gate_is_the_exit_code(tmp_path):
    done = Bench().run(write_llama(tmp_path), *QUICK, "--processes", "--tp", 2, "--min-gbps", 1e6)
    assert done.returncode == 6 and done.stdout.count("CPU/GB") == 1
    assert "2 processes on 1 host" in done.stdout


def test_saved_ranks_say_how_many_processes_they_need(fst, tmp_path):
    fst.report(write_llama(tmp_path / "model"), "--tp", 2, "--save", tmp_path / "shards")
    [case] = Bench().report(tmp_path / "shards", *QUICK, "--processes")["cases"]
    assert case["processes"] == 2 and [rank["bytes_loaded"] for rank in case["ranks"]] == [LAYER_BYTES] * 2


@pytest.mark.parametrize(
    ("options", "variables", "remedy"),
    [
        ([], {}, "Say how many with --tp"),
        (["--tp", 2, "--rank", 1], {}, "drop --rank"),
        (["--tp", 2], {"RANK": "0", "WORLD_SIZE": "2"}, "drop --processes"),
    ],
)
def test_what_makes_no_sense_is_refused(tmp_path, options, variables, remedy):
    assert remedy in Bench().error(2, write_llama(tmp_path), "--processes", *options, env=variables)


def test_a_rank_that_dies_ends_the_benchmark_with_its_number(tmp_path):
    with Bench().endless(tmp_path, "--processes", "--tp", 4) as process:
        others = children_of(process)
        os.kill(others[1], signal.SIGKILL)
        _, errors = process.communicate(timeout=60)
    assert process.returncode == 1 and "the process of rank 2 ended" in errors
    assert not list(tmp_path.iterdir()) and not any(map(is_running, others))


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_no_rank_outlives_the_first(tmp_path, ending):
    with Bench().endless(tmp_path, "--processes", "--tp", 4) as process:
        others = children_of(process)
        process.send_signal(ending)
        process.communicate(timeout=60)
    deadline = time.monotonic() + 30
    while any(map(is_running, others)):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    assert len(others) == 3 and (ending == signal.SIGKILL or not list(tmp_path.iterdir()))
