"""fst-bench under real Open MPI, on this machine's shared memory and loopback."""

import json
import shutil
import signal
import subprocess

import pytest
from benching import LAYER_BYTES, QUICK, Bench, on_disk, write_llama
from harness import BIN, SIMULATION, copy_library, needs_simulation

MPIRUN = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]
MPIRUN += ["--mca", "pml", "ob1", "--mca", "btl", "self,vader", "--mca", "oob_tcp_if_include", "lo"]
needs_mpi = pytest.mark.skipif(
    not shutil.which("mpirun") or not (BIN.parent / "lib" / "fst" / "libfst_mpi.so").exists(),
    reason="needs Open MPI and the MPI plug-in",
)


def job(processes):
    return Bench(*MPIRUN, "-n", processes)


@needs_mpi
def test_four_processes_sweep_tp_sizes_and_print_one_report(tmp_path):
    report = job(4).report("--size", "4MB", "--dir", on_disk(tmp_path), "--tp", "1,2,4", "--runs", 2)
    assert not list(tmp_path.iterdir()) and len(report["machine"]["processes"]) == 4
    assert [(c["cache"], c["tp"], c["processes"]) for c in report["cases"]] == [
        (cache, tp, tp) for cache in ("cold", "warm") for tp in (1, 2, 4)
    ]
    for case in report["cases"]:
        ranks = case["ranks"]
        assert [(r["rank"], r["host"]) for r in ranks] == [
            (i, report["machine"]["host"]) for i in range(case["tp"])
        ]
        assert case["samples_s"] == [
            max(times) for times in zip(*(r["samples_s"] for r in ranks), strict=True)
        ]
        assert case["bytes_loaded"] == sum(r["bytes_loaded"] for r in ranks) == pytest.approx(4e6, rel=0.05)
        assert case["verified"] and case["ceiling_gb_per_s"] > 0 and case["speedup_over_mmap"] > 0
    storage = [c for c in report["checkpoints"][0]["ceilings"] if c["resource"] == "storage"]
    assert [ceiling["processes"] for ceiling in storage] == [1, 2, 4]


@needs_mpi
def test_tp_defaults_to_the_job_and_a_gate_is_its_exit_code(tmp_path):
    report = job(2).report(write_llama(tmp_path), *QUICK, "--min-gbps", 1e6, exit_code=6)
    assert [rank["bytes_loaded"] for rank in report["cases"][0]["ranks"]] == [LAYER_BYTES, LAYER_BYTES]


@needs_mpi
def test_too_few_processes_are_refused_once(tmp_path):
    done = job(2).run(write_llama(tmp_path), "--tp", "2,4")
    assert done.returncode == 2 and done.stderr.count("--tp 4 needs as many processes") == 1


def run_with_a_faulty_rank(folder, fault, *options):
    """A job on simulated GPUs, whose second process has this setting."""
    shutil.copytree(SIMULATION, libraries := folder / "lib")
    shutil.copy(BIN.parent / "lib" / "fst" / "libfst_mpi.so", libraries / "fst")
    healthy = Bench("-n", 1, "env", f"LD_LIBRARY_PATH={libraries}")
    faulty = Bench(*healthy.launcher, fault)
    options = ["--device", "cuda", *QUICK, *options]
    command = [*MPIRUN, *healthy.command(*options), ":", *faulty.command(*options)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


@needs_mpi
@needs_simulation
def test_a_rank_that_fails_midway_ends_the_job_with_its_cause(tmp_path):
    options = [write_llama(tmp_path), "--json", "--runs", 5]
    done = run_with_a_faulty_rank(tmp_path, "FST_SIMULATED_FLIPPED_UPLOAD=3", *options)
    error = json.loads(done.stdout)["error"]
    assert done.returncode == 4 and error.startswith("rank 1 on ") and "mismatch" in error


@needs_mpi
@needs_simulation
def test_a_job_opens_its_devices_before_it_writes_a_checkpoint(tmp_path):
    done = run_with_a_faulty_rank(tmp_path, "FST_SIMULATED_RESERVED=1", "--size", "2MB", "--dir", tmp_path)
    assert done.returncode == 5 and "device cuda:1 (sm_90) cannot be used" in done.stderr
    assert "writing the synthetic checkpoint" not in done.stderr


@needs_mpi
@needs_simulation
def test_a_process_that_no_case_uses_leaves_its_device_alone(tmp_path):
    done = run_with_a_faulty_rank(tmp_path, "FST_SIMULATED_RESERVED=1", write_llama(tmp_path), "--tp", 1)
    assert done.returncode == 0, done.stderr


@needs_mpi
def test_an_interrupted_job_removes_its_checkpoint(tmp_path):
    with job(2).endless(tmp_path) as process:
        process.send_signal(signal.SIGINT)
        process.communicate(timeout=60)
    assert process.returncode != 0 and not list(tmp_path.iterdir())


def test_without_the_plugin_only_a_launched_job_is_refused(tmp_path):
    bare = copy_library(tmp_path)
    options = [write_llama(tmp_path / "model"), "--device", "cpu", *QUICK]
    assert Bench().report(*options, env=bare)["status"] == "ok"
    launched = bare | {"OMPI_COMM_WORLD_RANK": "0", "OMPI_COMM_WORLD_SIZE": "2"}
    assert "need MPI" in Bench().error(5, *options, env=launched)
