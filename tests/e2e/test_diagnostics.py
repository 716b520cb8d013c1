"""What a load tells its user beside the result: diagnostics, and the log of --verbose."""

import json
import re

import pytest
from harness import write_safetensors

LISTS = {"check": "checks", "note": "notes", "warning": "warnings"}


@pytest.mark.parametrize("dry_run", [False, True])
def test_the_diagnostics_are_the_checks_notes_and_warnings_with_codes(fst, tmp_path, dry_run):
    tensors = {name: ("I8", [2, 2], b"abcd") for name in ("a.weight", "stray")}
    write_safetensors(tmp_path / "model.safetensors", tensors)
    index = {"weight_map": {"a.weight": "model.safetensors"}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    options = ["--dequantize", "--exclude", "absent", "--check-finite", *["--dry-run"] * dry_run]
    report = fst.report(tmp_path / "model.safetensors.index.json", *options)

    diagnostics = report["diagnostics"]
    assert len(diagnostics) == sum(len(report[key]) for key in LISTS.values())
    for severity, key in LISTS.items():
        assert [one["text"] for one in diagnostics if one["severity"] == severity] == report[key]
    assert len(report["checks"]) == (0 if dry_run else 1)
    assert all(re.fullmatch(r"[a-z0-9]+(-[a-z0-9]+)*", one["code"]) for one in diagnostics)
    found = {one["code"]: (one["severity"], one["tensor"]) for one in diagnostics}
    assert found["unindexed-tensors-skipped"] == ("note", "stray")
    assert found["scale-missing"] == ("warning", "a.weight")
    assert found["pattern-unmatched"] == ("warning", None)


def test_verbose_logs_the_choices_on_stderr_and_changes_no_result(fst, model):
    options = [model, "--json", "--list", "--io", "pread", "--threads", 1]
    quiet, verbose = fst.run(*options), fst.run(*options, "--verbose")
    assert (quiet.returncode, verbose.returncode, quiet.stderr) == (0, 0, "")
    assert all(line.startswith("debug: ") for line in verbose.stderr.splitlines())
    assert "the engine is pread" in verbose.stderr and "1 thread" in verbose.stderr
    tensors = [json.loads(done.stdout)["ranks"][0]["tensors"] for done in (quiet, verbose)]
    assert tensors[0] == tensors[1]


def test_the_log_shows_a_path_without_obeying_it(fst, tmp_path):
    path = write_safetensors(tmp_path / "a\x1b[2J.safetensors", {"w": ("U8", [1], b"a")})
    log = fst.run(path, "--verbose").stderr
    assert "a\\x1b[2J" in log and "\x1b" not in log
