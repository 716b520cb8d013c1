#!/usr/bin/env bash
# Tests the vLLM plug-in against vLLM's official wheel, on the CPU. Run scripts/test.sh first.
#
# Usage: scripts/test-vllm.sh [PYTEST_OPTION...]
set -euo pipefail
source "$(dirname "$0")/common.sh"

vllm_version=0.35.0
python=$PWD/build/vllm-venv/bin/python
packages_of() { "$1" -c 'import sysconfig; print(sysconfig.get_path("purelib"))'; }

step "Installing vLLM $vllm_version into build/vllm-venv"
# It sees the packages of build/venv, PyTorch above all, and what it installs hides those without changing them.
[[ -x $python ]] || build/venv/bin/python -m venv --without-pip build/vllm-venv
packages_of build/venv/bin/python > "$(packages_of "$python")/tests.pth"
# Loading weights takes none of the kernels that vLLM depends on, which are gigabytes.
"$python" -m pip install --quiet --no-compile --no-warn-conflicts --requirement tests/vllm/requirements.txt
"$python" -m pip install --quiet --no-compile --no-deps "vllm==$vllm_version"

step "Tests with vLLM"
export OMP_NUM_THREADS=1 VLLM_NO_USAGE_STATS=1 DO_NOT_TRACK=1 HF_HUB_OFFLINE=1 VLLM_CACHE_ROOT=$PWD/build/vllm-cache
PYTHONPATH=$PWD/build/python "$python" -m pytest --quiet --numprocesses auto --maxprocesses 2 tests/vllm "$@"
