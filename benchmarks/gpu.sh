#!/usr/bin/env bash
# Builds, tests and benchmarks on a machine with a GPU and no network. It needs cmake, a compiler,
# the CUDA toolkit, and a python3 that has torch, transformers and accelerate.
#
#   benchmarks/gpu.sh pack    where there is a network: puts the small dependencies in .deps/offline
#   benchmarks/gpu.sh         on the GPU machine, with .deps/offline copied along
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
source cmake/setup.sh

if [[ "${1:-}" == pack ]]; then
  conda_env "$deps/offline" --no-deps "${small_packages[@]}" libzlib
  exit
fi

python3 benchmarks/make_models.py "$deps/models" llama &
cmake --preset default -B build-gpu -DCMAKE_PREFIX_PATH="$(python_torch python3);$deps/offline"
cmake --build build-gpu --parallel "$(nproc)" --target bigtorch_tests
wait
status=0
build-gpu/bin/bigtorch_tests --gtest_filter='Device*' --gtest_brief=1 || status=$?
python3 benchmarks/run.py --gpu --bin build-gpu/bin --models "$deps/models"
exit "$status"
