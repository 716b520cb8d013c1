#!/usr/bin/env bash
# Builds the fuzz targets with Clang, libFuzzer, ASan and UBSan, and runs each of them.
#
#   scripts/fuzz.sh [SECONDS [TARGET...]]      default: 600 seconds of every target in tests/fuzz/seeds
#
# CXX chooses the compiler. The corpus grows in build-fuzz/corpus; a failing input lands in build-fuzz/findings.
# Stack traces have names if llvm-symbolizer is installed, or ASAN_SYMBOLIZER_PATH leads to one.
set -euo pipefail
cd "$(dirname "$0")/.."

seconds=${1:-600}
targets=("${@:2}")
((${#targets[@]})) || mapfile -t targets < <(ls tests/fuzz/seeds)

cmake -S . -B build-fuzz -DCMAKE_CXX_COMPILER="${CXX:-clang++-19}" -DCMAKE_UNITY_BUILD=ON \
  -DCMAKE_CXX_FLAGS="-fsanitize=fuzzer-no-link -gline-tables-only" -DCMAKE_CXX_FLAGS_RELEASE=-O1 \
  -DFST_SANITIZE=address,undefined -DFST_LIBFUZZER=ON
cmake --build build-fuzz --parallel "$(nproc)" --target "${targets[@]/#/fuzz-}"

status=0
for target in "${targets[@]}"; do
  mkdir -p "build-fuzz/corpus/$target" build-fuzz/findings
  "build-fuzz/tests/fuzz/fuzz-$target" -max_total_time="$seconds" -timeout=10 -max_len=8192 -verbosity=0 \
    -print_funcs=0 -print_final_stats=1 -artifact_prefix="build-fuzz/findings/$target-" \
    "build-fuzz/corpus/$target" "tests/fuzz/seeds/$target" || status=1
done
exit "$status"
