"""--save: two runs into one folder, and signals. strace stops a run at a chosen call, so nothing is timed."""

import itertools
import os
import re
import resource
import shutil
import signal
import subprocess
import time
from contextlib import contextmanager, suppress

import pytest
from harness import Fst
from saving import files, hidden, require_strace, shard, tree, write_model

ALL, RANK_0, RANK_1 = (), ("--rank", 0), ("--rank", 1)
UNTRACEABLE_CHECKS = {"ASAN_OPTIONS": "detect_leaks=0"}


class Paused:
    """A save that has stopped after its nth call of a kind, unless it ended first."""

    def __init__(self, process, log):
        self.process, self.pid = process, None
        while self.pid is None and process.poll() is None:
            time.sleep(0.002)
            stop = re.search(r"^(\d+) +--- stopped by SIGSTOP", log.read_text(), re.MULTILINE)
            self.pid = stop and int(stop[1])

    def finish(self):
        while self.pid and self.process.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGCONT)  # again and again, as each thread counts its own calls
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(0.05)
        self.pid = None
        self.message = self.process.communicate()[1]
        return self.process.returncode


@pytest.fixture
def pause(fst, tmp_path, out):
    require_strace()
    numbers = itertools.count()

    @contextmanager
    def paused(model, ranks, calls="ftruncate,truncate", nth=1, **popen):
        log = tmp_path / f"trace-{next(numbers)}"
        log.touch()
        strace = ["strace", "-f", "-o", log, f"-einject={calls}:signal=STOP:when={nth}"]
        options = ("--save", out, "--force", "--device", "cpu", "--io", "pread", "--threads", 1)
        environment = os.environ | UNTRACEABLE_CHECKS
        pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
        command = [*strace, *fst.command(model, "--tp", 2, *ranks, *options)]
        with subprocess.Popen(command, env=environment, **pipes, **popen) as process:
            run = Paused(process, log)
            try:
                yield run
            finally:
                if run.pid:
                    os.kill(run.pid, signal.SIGKILL)

    return paused


@pytest.mark.parametrize(
    ("first_ranks", "second_ranks", "exists"),
    [(ALL, ALL, False), (ALL, ALL, True), (ALL, RANK_1, True), (RANK_1, ALL, False), (RANK_1, RANK_1, True)],
    ids=["all, all, new", "all, all", "all, rank", "rank, all, new", "rank, rank"],
)
def test_of_two_saves_at_once_one_loses_and_touches_nothing(
    fst, pause, tmp_path, out, first_ranks, second_ranks, exists
):
    models = [write_model(tmp_path / f"model{seed}", seed) for seed in range(3)]
    saves = [tmp_path / f"save{seed}" for seed in range(3)]
    for model, ranks, save in zip(models, (first_ranks, second_ranks, ALL), saves, strict=True):
        fst.report(model, "--tp", 2, *ranks, "--save", save, "--device", "cpu")
    old = files(saves[2]) if exists else {}

    outcomes = set()
    for calls in "/^mkdir", "fchmod", "/^rename(at)?$", "renameat2", "/^unlink":
        for nth in itertools.count(1):
            shutil.rmtree(out.parent, ignore_errors=True)
            if exists:
                shutil.copytree(saves[2], out)
            with pause(models[0], first_ranks, calls, nth) as first:
                if not first.pid:
                    break
                before = tree(out.parent)
                # The second stays in the middle of its save, if it gets that far, while the first goes on.
                with pause(models[1], second_ranks) as second:
                    assert second.pid or tree(out.parent) == before
                    before = tree(out.parent)
                    if first.finish() == 2:
                        assert "another process" in first.message and tree(out.parent) == before
                    outcome = first.process.returncode, second.finish()
            assert outcome in [(0, 2), (2, 0), (0, 0)], (calls, nth, first.message, second.message)
            wanted = dict(old)
            for code, save in zip(outcome, saves, strict=False):
                wanted |= files(save) if code == 0 else {}
            assert files(out) == wanted and not hidden(out), (calls, nth)
            outcomes.add(outcome)
    assert outcomes >= {(0, 2), (2, 0)}


@pytest.mark.parametrize("exists", [False, True], ids=["new", "existing"])
def test_different_ranks_save_at_once_and_each_keeps_others_out(fst, pause, model, tmp_path, out, exists):
    if exists:
        fst.report(model, "--save", out)
    whole = (model, "--tp", 2, "--force", "--device", "cpu", "--save")
    with pause(model, RANK_0) as zero, pause(model, RANK_1) as one:
        assert zero.pid and one.pid and zero.finish() == 0
        for ranks in ALL, RANK_1:
            assert "another process" in fst.error(2, *ranks, *whole, out)
        assert one.finish() == 0
    fst.report(*whole, tmp_path / "fresh")
    assert tree(out) == tree(tmp_path / "fresh") and not hidden(out)


def test_saves_meet_in_the_folder_if_its_parents_differ(fst, pause, model, tmp_path, out):
    """As when containers mount one folder."""
    out.mkdir(parents=True)
    with pause(model, ALL) as first:
        moved = out.rename(tmp_path / "elsewhere")
        assert "another process" in fst.error(2, model, "--save", moved, "--force")
        moved.rename(out)
        assert first.finish() == 0


def test_without_locks_no_staging_folder_is_taken_for_abandoned(fst, pause, model, tmp_path, out):
    locks = [f"-P{path}" for path in (out.parent / ".out.fst-staging-lock", out / ".fst-staging-lock")]
    lockless = Fst("strace", "-f", "-o", tmp_path / "trace", *locks, "-einject=fcntl:error=ENOLCK")
    lockless.env = UNTRACEABLE_CHECKS
    arguments = (model, "--tp", 2, "--save", out, "--force", "--device", "cpu")
    with pause(model, ALL) as first:
        for ranks in ALL, RANK_1:
            assert "remove that folder" in lockless.error(2, *arguments, *ranks)
        assert first.finish() == 0
    assert len(fst.tensors(out)) == 2
    lockless.report(*arguments)
    assert not hidden(out)


@pytest.mark.parametrize("name", ["HUP", "INT", "QUIT", "TERM", "USR1", "USR2", "ALRM", "XCPU"])
def test_a_signal_leaves_the_old_save_and_no_staging(fst, pause, model, out, name):
    number = signal.Signals[f"SIG{name}"]

    def heed():
        signal.signal(number, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))

    fst.report(model, "--save", out, "--device", "cpu")
    before = tree(out.parent)
    with pause(model, ALL, preexec_fn=heed) as run:
        assert hidden(out)
        os.kill(run.pid, number)
        assert run.finish() == -number
    assert tree(out.parent) == before and not hidden(out)


def test_under_nohup_a_hangup_changes_nothing(pause, model, out):
    with pause(model, ALL, preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_IGN)) as run:
        os.kill(run.pid, signal.SIGHUP)
        assert run.finish() == 0
    assert shard(1) in files(out) and not hidden(out)
