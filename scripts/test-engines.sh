#!/usr/bin/env bash
# Tests the plug-ins against the official wheels of vLLM and SGLang, on the CPU. Run scripts/test.sh first.
#
# Usage: scripts/test-engines.sh [PYTEST_OPTION...]
set -euo pipefail
source "$(dirname "$0")/common.sh"

engines=(vllm==0.35.0 sglang==1.0.1)
python=$PWD/build/engines-venv/bin/python
packages_of() { "$1" -c 'import sysconfig; print(sysconfig.get_path("purelib"))'; }

step "Installing ${engines[*]} into build/engines-venv"
# It sees the packages of build/venv, PyTorch above all, and what it installs hides those without changing them.
[[ -x $python ]] || build/venv/bin/python -m venv --without-pip build/engines-venv
packages_of build/venv/bin/python > "$(packages_of "$python")/tests.pth"
# Loading weights takes none of the kernels that the engines depend on, which are gigabytes.
"$python" -m pip install --quiet --no-compile --no-warn-conflicts --requirement tests/engines/requirements.txt
"$python" -m pip install --quiet --no-compile --no-deps "${engines[@]}"

export OMP_NUM_THREADS=1 HF_HUB_OFFLINE=1 PYTHONPATH=$PWD/build/python GLOO_SOCKET_IFNAME=lo SGLANG_HOST_IP=127.0.0.1
export VLLM_NO_USAGE_STATS=1 DO_NOT_TRACK=1 VLLM_CACHE_ROOT=$PWD/build/vllm-cache

# Each engine sets up the process for itself, so they can't share one.
step "Tests with vLLM"
"$python" -m pytest --quiet --numprocesses auto --maxprocesses 2 tests/engines/in_vllm "$@"
step "Tests with SGLang"
"$python" -m pytest --quiet tests/engines/in_sglang "$@"
