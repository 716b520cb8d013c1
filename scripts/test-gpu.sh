#!/usr/bin/env bash
# Runs the self-test and the end-to-end tests on a GPU. A missing device is a failure, never a skip.
#
# Usage: scripts/test-gpu.sh DEVICE [PYTEST_ARGUMENT...]      DEVICE is such as cuda:0 or rocm:0
#
# It installs and builds nothing. After scripts/test.sh it needs no settings; otherwise:
#   FST_BIN   the folder of fst-load and fst-bench (build/bin)
#   PYTHON    an interpreter with tests/requirements.txt (build/venv's, or else python3)
set -euo pipefail

[[ ${1:-} =~ ^(cuda|rocm)(:[0-9]+)?$ ]] || { sed -n '4s/^# //p' "$0" >&2; exit 2; }
export FST_TEST_DEVICE=${BASH_REMATCH[1]}${BASH_REMATCH[2]:-:0}
FST_BIN=$(realpath "${FST_BIN:-$(dirname "$0")/../build/bin}")
source "$(dirname "$0")/common.sh"
export FST_BIN PYTHONPATH=$FST_BIN/../python${PYTHONPATH:+:$PYTHONPATH}
PYTHON=${PYTHON:-$(PATH=$PWD/build/venv/bin:$PATH command -v python3)}

step "Self-test on $FST_TEST_DEVICE"
self_test=("$FST_BIN/fst-bench" --self-test --device "$FST_TEST_DEVICE")
"${self_test[@]}"

if [[ $FST_TEST_DEVICE == cuda* ]] && command -v compute-sanitizer > /dev/null; then
  for tool in memcheck racecheck; do
    step "Conformance checks under compute-sanitizer's $tool"
    # One check makes an allocation fail on purpose.
    compute-sanitizer --tool "$tool" --report-api-errors no --error-exitcode 1 \
      "${self_test[@]}" --parts conformance --in-process
  done
else
  step "SKIPPED: compute-sanitizer, which needs a CUDA device and to be on PATH"
fi

step "End-to-end tests on $FST_TEST_DEVICE"
"$PYTHON" -m pytest --quiet "${@:2}"
