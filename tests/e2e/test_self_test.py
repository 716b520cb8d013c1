"""fst-bench --self-test passes on a sound device, and tells what is wrong with any other."""

import re
import signal

import pytest
from benching import Bench
from harness import copy_library, needs_simulation, simulated

SMALL = ["--self-test", "--size", "1MB"]


def self_test(folder, exit_code, *args, device="auto", env=None):
    """The report of a run that must end with this code, and leave nothing behind."""
    done = Bench().run(*SMALL, "--dir", folder, "--device", device, *args, env=env, cwd=folder.parent)
    assert done.returncode == exit_code, done.stdout + done.stderr
    assert max(map(len, done.stdout.splitlines())) <= 80
    assert not list(folder.parent.rglob("fst-bench-*")) and not list(folder.parent.glob("core*"))
    return done.stdout


def rows(report, label):
    """{check: what is said of it} for the rows with this label."""
    found = re.findall(rf"^  {label} +(.*)\n((?: {{12}}.*\n)*)", report, re.MULTILINE)
    return {name: " ".join(said.split()) for name, said in found}


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "models"


def test_the_device_under_test_passes(folder):
    # CTest runs the conformance checks.
    report = self_test(folder, 0, "--parts", "loads,speed", device=Bench().device)
    assert "Result: passed" in report and "--parts left some checks out" in report
    assert "FP8 model --dequantize" in rows(report, "ok") and "GB/s" in report


@needs_simulation
def test_every_usable_gpu_is_tested_alone_and_with_the_others(folder):
    machine = simulated(devices=4, reserved=1, faulty_device=1)
    report = self_test(folder, 0, "--parts", "loads,speed", env=machine)
    assert "--verify full on cuda:0, cuda:2, cuda:3\n" in report and "across cuda:0,2,3\n" in report
    assert "device cuda:1 (sm_90) cannot be used: it is reserved" in report
    held = rows(report, "ok")
    assert "FP8 model --tp 4 --dequantize" in held and "BF16 model --io gds --chunk-size 64KiB" in held
    assert re.search(r"GB/s in .*% of the bus's [\d.]+ GB/s", held["--device cuda:0,2,3 --tp 4"])
    assert "named cannot be used" in self_test(folder, 5, "--parts", "loads", device="cuda:0,1", env=machine)


@needs_simulation
def test_wrong_results_and_crashes_are_named_and_the_other_checks_still_run(folder):
    machine = simulated(devices=1, wrong_op="dequantize", crashing_op="to_fnuz")
    report = self_test(folder, 4, "--parts", "conformance,loads", env=machine)
    failed = rows(report, "FAILED")
    assert [name.split()[0] for name in failed] == ["FNUZ", "dequantising", "FP8", "FP8"]
    crash, wrong, wrong_load, crashed_load = failed.values()
    assert crash == crashed_load == "cuda:0: its process crashed (Aborted) > simulated: memory access fault"
    assert re.fullmatch(r"cuda:0: F8_E4M3 to BF16, .*: the value at row 0, column 0 is \S+, not \S+", wrong)
    assert "second reading" in wrong_load
    assert "a device tells its own memory from any other" in rows(report, "ok")
    assert "Result: the self-test failed" in report and ", 4 failed" in report


@needs_simulation
def test_one_bad_gpu_among_good_ones_fails_the_test(folder):
    report = self_test(
        folder, 4, "--parts", "loads", env=simulated(devices=2, wrong_op="cast", faulty_device=1)
    )
    [(name, said)] = rows(report, "FAILED").items()
    assert "--dtype f16" in name and said.startswith("cuda:1: ") and "cuda:0: " not in said


@needs_simulation
def test_a_hang_is_ended(folder):
    machine = simulated(devices=1, hanging_op="cast")
    report = self_test(folder, 4, "--parts", "loads", "--timeout", 3, env=machine)
    assert "it hung" in rows(report, "FAILED")["BF16 model --dtype f16 --check-finite"]
    assert "FP8 model --dequantize" in rows(report, "ok")


@needs_simulation
def test_an_interrupt_leaves_no_files(folder):
    bench = Bench("env", *(f"{name}={value}" for name, value in simulated(hanging_op="cast").items()))
    with bench.started(*SMALL, "--parts", "loads", "--dir", folder, "--device", "cuda:0") as process:
        assert any("--pad-rows" in line for line in process.stdout)
        assert list(folder.iterdir())
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == -signal.SIGINT
    assert not list(folder.iterdir())


def test_without_a_gpu_the_report_gives_the_reason_and_the_remedy(folder, tmp_path):
    without_plugins = copy_library(tmp_path)
    for device in ("auto", "rocm:0"):
        report = " ".join(self_test(folder, 5, device=device, env=without_plugins).split())
        assert "Result: no GPU can be used" in report
        assert "libfst_hip.so" in report and "--device cpu" in report


def test_a_folder_that_cannot_be_written_ends_the_report_without_telling_the_home(folder, tmp_path):
    folder.touch()
    report = self_test(folder, 1, "--parts", "loads", device="cpu", env={"HOME": str(tmp_path)})
    assert "could not finish" in report and "~/models: cannot make a folder" in report
    assert tmp_path.name not in report


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["--self-test", "--tp", 2], "Leave --tp out"),
        (["--self-test", "model"], "no PATH"),
        (["--self-test", "--parts", "all"], "choose from"),
        (["--self-test", "--timeout", 0], "more than 0"),
        (["--self-test", "--device", "tpu"], "--device cannot be"),
        (["--parts", "loads"], "applies to --self-test"),
    ],
)
def test_what_would_be_ignored_is_refused(arguments, said):
    done = Bench().run(*arguments)
    assert (done.returncode, done.stdout) == (2, "") and said in done.stderr
