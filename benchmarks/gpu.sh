#!/usr/bin/env bash
# Builds, tests and benchmarks on a machine with a GPU and no network. It needs cmake, a compiler,
# the CUDA toolkit, 70 GB of disk, and a python3 that has torch, transformers and accelerate.
#
#   benchmarks/gpu.sh pack            where there is a network: fills .deps/offline, to copy along
#   benchmarks/gpu.sh build           builds bigtorch and its tests
#   benchmarks/gpu.sh test [REGEX]    runs the whole test suite, or the tests whose names match
#   benchmarks/gpu.sh peers           builds llama.cpp for the GPU, and makes the models
#   benchmarks/gpu.sh bench [REGEX]   prints the GPU's rows, or those whose titles match
#   benchmarks/gpu.sh                 all of these but pack
#
# For short sessions, run the rows in parts: Host, "4 GB", resident, bf16 and packed.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
source cmake/setup.sh
offline="$deps/offline"
export PATH="$deps/llama.cpp-gpu/bin:$PATH:$offline/bin"
export PYTHONPATH="$offline/llama.cpp/gguf-py${PYTHONPATH:+:$PYTHONPATH}"

case "${1:-all}" in
  pack)
    conda_env "$offline" --no-deps "${small_packages[@]}" libzlib
    download_llama_cpp python3 "$offline/llama.cpp"
    ;;
  build)
    cmake --preset default -B build-gpu -DBIGTORCH_BUILD_BENCHMARKS=ON -DBIGTORCH_TESTS_RUN_ALONE='*' \
      -DCMAKE_PREFIX_PATH="$(python_torch python3);$offline"
    cmake --build build-gpu --parallel "$jobs"
    ;;
  test)
    # The simulator would displace the GPU.
    ctest --test-dir build-gpu --output-on-failure --parallel "$jobs" -LE simulated -R "${2:-.}"
    ;;
  peers)
    python3 benchmarks/make_models.py "$deps/models" llama llama-gguf large large-gguf &
    compile_llama_cpp "$offline/llama.cpp" "$deps/llama.cpp-gpu" -DGGML_CUDA=ON \
      -DCMAKE_CUDA_ARCHITECTURES=native -DGGML_CUDA_FA=OFF
    wait $!
    python3 benchmarks/make_models.py "$deps/models" large-Q8_0 large-Q4_K_M
    ;;
  bench)
    [[ ! "Host time" =~ ${2:-} ]] || build-gpu/bin/bigtorch-bench-marks
    python3 benchmarks/run.py --gpu --bin build-gpu/bin --models "$deps/models" --only "${2:-}"
    ;;
  all)
    status=0
    benchmarks/gpu.sh build
    benchmarks/gpu.sh test || status=$?
    benchmarks/gpu.sh peers
    benchmarks/gpu.sh bench
    exit "$status"
    ;;
  *)
    sed -n '2,12s/^# \?//p' benchmarks/gpu.sh >&2
    exit 1
    ;;
esac
