"""--save: what a kill or a full disk leaves behind."""

import itertools
import os
import re
import resource
import shutil
import subprocess

import pytest
from harness import write_safetensors
from packing import packed, write_llama
from saving import files, hidden, limit, require_strace, shard, write_model


def works(*command):
    return (
        shutil.which(command[0]) and subprocess.run(command, check=False, capture_output=True).returncode == 0
    )


def interrupted_saves(fst, tmp_path, fault, arguments, reset, cwd=None):
    """Meets each call that changes the disk with `fault`, in turn, and yields each run that this stopped."""
    require_strace()
    for calls in [
        "/^mkdir",
        "/truncate",
        "pwrite64",
        "fsync",
        "/^link",
        "/^rename(at)?$",
        "renameat2",
        "/^unlink",
    ]:
        for nth in itertools.count(1):
            reset()
            log = tmp_path / "trace"
            strace = ["strace", "-f", "-o", log, f"-etrace={calls}", f"-einject={calls}:{fault}:when={nth}"]
            command = fst.command(*arguments, "--device", "cpu", "--io", "pread", "--threads", 1)
            environment = {**os.environ, "ASAN_OPTIONS": "detect_leaks=0"}  # that check can't run traced
            done = subprocess.run(
                [*strace, *command], check=False, capture_output=True, text=True, env=environment, cwd=cwd
            )
            if not re.search("INJECTED|SIGKILL", log.read_text()):
                assert done.returncode == 0, done.stderr
                break
            yield done
            if calls == "pwrite64" and nth == 8:
                break


@pytest.mark.parametrize(
    ("fault", "start"),
    [
        ("signal=KILL", "absent"),
        ("signal=KILL", "older save and a subfolder"),
        ("signal=KILL", "older save in the working directory"),
        ("error=ENOSPC", "older save and a subfolder"),
        ("error=ENOSPC", "older save in the working directory"),
    ],
)
def test_a_fault_at_any_moment_leaves_the_old_or_the_new(fst, model, tmp_path, out, fault, start):
    template, fresh = tmp_path / "template", tmp_path / "fresh"
    fst.report(model, "--tp", 2, "--save", fresh)
    if start != "absent":
        fst.report(write_model(tmp_path / "older", seed=1), "--tp", 4, "--save", template)
        for folder in template, fresh:
            (folder / "notes.txt").write_text("mine")
    if "subfolder" in start:
        write_safetensors(template / "sub" / "deep" / "mine", {})
    old, new = files(template), files(fresh)

    def reset():
        shutil.rmtree(out.parent, ignore_errors=True)
        if template.exists():
            shutil.copytree(template, out)

    arguments = (model, "--tp", 2, "--save", out, "--force")
    outcomes = set()
    cwd = out if "working" in start else None
    for done in interrupted_saves(fst, tmp_path, fault, arguments, reset, cwd):
        assert "subfolder" not in start or files(out / "sub" / "deep") == files(template / "sub" / "deep")
        left = files(out)
        outcome = "old" if left == old else "new" if left == new else "mixed"
        assert done.returncode in (-9, 1) or (done.returncode, outcome) == (0, "new"), done.stderr
        if outcome == "mixed":
            assert cwd and done.returncode == -9 and shard(0) not in left
            assert {**left, **files(out / ".fst-staging-all" / "replaced")} == old
            assert all(data in (old.get(name), new.get(name)) for name, data in left.items())
            fst.error(3, out, "--device", "cpu")
        if (outcome, bool(hidden(out))) not in outcomes:
            outcomes.add((outcome, bool(hidden(out))))
            fst.report(*arguments, "--device", "cpu")
            assert files(out) == new and not hidden(out)
    assert {outcome for outcome, _ in outcomes} >= {"old", "new"}


@pytest.mark.parametrize("fault", ["signal=KILL", "error=ENOSPC"])
def test_a_fault_while_a_rank_is_replaced_by_its_packed_form(fst, model, tmp_path, out, fault):
    expected = fst.tensors(model, "--tp", 2, "--save", tmp_path / "old", "--device", "cpu")
    old = files(tmp_path / "old")

    def reset():
        shutil.rmtree(out.parent, ignore_errors=True)
        shutil.copytree(tmp_path / "old", out)

    arguments = (model, "--tp", 2, "--rank", 1, "--save", out, "--pack", "--force")
    outcomes = set()
    for done in interrupted_saves(fst, tmp_path, fault, arguments, reset):
        left = files(out)
        outcome = "old" if left == old else "new" if packed(1) in left else "lacking"
        if outcome == "lacking":
            assert done.returncode == -9 and left | files(out / ".fst-staging-rank-1" / "replaced") == old
        else:
            assert fst.tensors(out, "--device", "cpu") == expected
        outcomes.add(outcome)
    assert outcomes >= {"old", "new"}


def test_a_packed_save_needs_only_its_own_size(fst, tmp_path, out):
    out.mkdir(parents=True)
    if not works("unshare", "-rm", "mount", "-t", "tmpfs", "none", str(out)):
        pytest.skip("needs a mount namespace for a small tmpfs")
    write_llama(tmp_path / "model")  # 1,287 kB, or 870 packed
    command = fst.command(tmp_path / "model", "--save", out, "--pack", "--device", "cpu")
    for size, words in ("600k", "takes at least"), ("800k", "No space left"), ("1000k", "packed to"):
        script = f'mount -t tmpfs -o size={size} none "$0" && {{ "$@" 2>&1 || test -z "$(ls -A "$0")"; }}'
        assert words in subprocess.check_output(
            ["unshare", "-rm", "sh", "-c", script, out, *command], text=True
        )


def test_a_file_size_limit_is_an_error_that_leaves_nothing(fst, model, out):
    assert "too large" in fst.error(
        1, model, "--save", out, "--device", "cpu", preexec_fn=limit(resource.RLIMIT_FSIZE, 20_000)
    )
    assert not os.listdir(out.parent)


def test_a_small_mount_point_takes_one_save_and_keeps_it(fst, model, tmp_path, out):
    out.mkdir(parents=True)
    if not works("unshare", "-rm", "mount", "-t", "tmpfs", "none", str(out)):
        pytest.skip("needs a mount namespace for a small tmpfs")
    script = """
        mount -t tmpfs -o size=160k none "$0" && "$@" || exit
        "$@" --force --dtype f32
        echo "exit $?"
        cp -a "$0" "$0.copy"
    """
    command = fst.command(model, "--save", out, "--device", "cpu")
    done = subprocess.run(
        ["unshare", "-rm", "sh", "-c", script, out, *command], check=False, capture_output=True, text=True
    )
    assert "exit 1" in done.stdout and "free space" in done.stderr
    fst.report(model, "--save", tmp_path / "fresh")
    assert files(out.with_suffix(".copy")) == files(tmp_path / "fresh") and not hidden(out)
