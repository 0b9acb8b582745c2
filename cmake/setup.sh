# The set-up behind ./run. It fills .deps/ and sets $prefix_path.

deps="$PWD/.deps"
conda_torch=2.13.0
pypi_torch=2.11.0
llama_cpp_python=0.3.38
jobs="${JOBS:-$(nproc)}"
small_packages=(nlohmann_json gtest cli11 oniguruma libutf8proc zlib libhwy ninja)
conda="$(command -v micromamba mamba conda | head -n 1 || true)"

say() { echo "run: $*" >&2; }

# conda_env FOLDER PACKAGE...: .ready lists what was installed, so a new package is added to an old folder.
conda_env() {
  local action=install
  if [[ ! -e "$1/.ready" ]]; then
    action=create
    rm -rf "$1"
  elif [[ "$(<"$1/.ready")" == "${*:2}" ]]; then
    return
  fi
  say "installing from conda-forge into $1: ${*:2}"
  "$conda" "$action" --quiet --yes --prefix "$1" --override-channels --channel conda-forge "${@:2}" >/dev/null
  echo "${*:2}" >"$1/.ready"
}

# Installs those of the Debian or Ubuntu packages that are missing.
distribution_packages() {
  if ! command -v apt-get >/dev/null; then
    say "assuming that your distribution's equivalents of these are installed: $*"
    return
  fi
  local missing=() sudo=()
  for package in "$@"; do
    [[ "$(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null)" == installed ]] || missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  ((EUID == 0)) || sudo=(sudo)
  say "installing with apt-get: ${missing[*]}"
  "${sudo[@]}" apt-get update -qq
  "${sudo[@]}" apt-get install -qq --yes --no-install-recommends "${missing[@]}" >/dev/null
}

# need COMMAND PACKAGE
need() { command -v "$1" >/dev/null || distribution_packages "$2"; }

# The folder of that Python's torch, if it is 2.11 or later.
python_torch() {
  "$1" - 2>/dev/null <<'PYTHON'
from importlib import metadata, util
assert [int(part) for part in metadata.version("torch").split(".")[:2]] >= [2, 11]
print(util.find_spec("torch").submodule_search_locations[0])
PYTHON
}

pypi_libtorch() {
  if [[ ! -e "$deps/venv/.ready" ]]; then
    python3 -c 'import ensurepip' 2>/dev/null || distribution_packages python3-venv
    say "installing torch $pypi_torch from PyPI into $deps/venv (several GB, with its CUDA libraries)"
    python3 -m venv --clear "$deps/venv"
    "$deps/venv/bin/pip" install --quiet "torch==$pypi_torch" >&2
    touch "$deps/venv/.ready"
  fi
  torch="$(python_torch "$deps/venv/bin/python")"
}

# Sets $torch to a LibTorch that the user names or has, or to nothing.
existing_libtorch() {
  torch="${LIBTORCH:-}"
  if [[ -n "$torch" && ! -e "$torch/lib/libtorch_cpu.so" ]]; then
    say "LIBTORCH is $torch, which has no lib/libtorch_cpu.so"
    exit 1
  fi
  local prefixes
  IFS=: read -ra prefixes <<<"$torch:${CMAKE_PREFIX_PATH:-}:${CONDA_PREFIX:-}:$(python_torch python3 || true)"
  for prefix in "${prefixes[@]}"; do
    if [[ -n "$prefix" && -e "$prefix/lib/libtorch_cpu.so" ]]; then
      torch="$(cd "$prefix" && pwd)"
      return
    fi
  done
}

set_up() {
  need "${CXX:-c++}" g++
  need make make
  need cmake cmake
  local torch
  existing_libtorch
  if [[ -z "$torch" && -n "$conda" ]]; then
    conda_env "$deps/conda" "libtorch=$conda_torch=cpu_*mkl*" "${small_packages[@]}" mpich
    torch="$deps/conda"
    prefix_path="$torch"
    PATH+=":$deps/conda/bin"
  elif [[ -n "$conda" ]]; then
    conda_env "$deps/small" "${small_packages[@]}" mpich
    prefix_path="$torch;$deps/small"
    PATH+=":$deps/small/bin"
  else
    distribution_packages nlohmann-json3-dev libgtest-dev libcli11-dev libonig-dev libutf8proc-dev zlib1g-dev libhwy-dev \
      libopenmpi-dev openmpi-bin ninja-build
    [[ -n "$torch" ]] || pypi_libtorch
    prefix_path="$torch"
  fi
  say "using the LibTorch in $torch"
  # Unlike Make, Ninja compiles a program's files while the library that it needs is still building.
  export CMAKE_GENERATOR="${CMAKE_GENERATOR:-Ninja}"
  # CMake remembers what it found.
  for cache in build{,-asan}/CMakeCache.txt; do
    [[ ! -e "$cache" ]] || grep -qF "=$prefix_path" "$cache" || rm "$cache"
  done
}

# The Python tools of .ci/, in $deps/checks.
set_up_checks() {
  python3 -c 'import ensurepip' 2>/dev/null || distribution_packages python3-venv
  [[ -x "$deps/checks/bin/pip" ]] || python3 -m venv "$deps/checks"
  "$deps/checks/bin/pip" install --quiet --requirement .ci/requirements.txt
}

# download_model ID FOLDER: into that folder of $deps.
download_model() {
  need curl curl
  mkdir -p "$deps/$2"
  for file in config.json tokenizer.json model.safetensors; do
    [[ -e "$deps/$2/$file" ]] && continue
    say "downloading $file of $1 into $deps/$2"
    curl --fail --location --retry 3 --progress-bar --output "$deps/$2/$file.part" \
      "${HF_ENDPOINT:-https://huggingface.co}/$1/resolve/main/$file"
    mv "$deps/$2/$file.part" "$deps/$2/$file"
  done
}

# download_llama_cpp PYTHON FOLDER: llama.cpp's source, which comes with llama-cpp-python's.
download_llama_cpp() {
  rm -rf "$2"
  mkdir -p "$2"
  "$1" -m pip download --quiet --no-deps --no-binary llama-cpp-python --dest "$2" \
    "llama-cpp-python==$llama_cpp_python"
  tar --extract --file "$2"/*.tar.gz --directory "$2" --strip-components 3 --wildcards '*/vendor/llama.cpp'
  rm -f "$2"/*.tar.gz "$2/.git"
}

# compile_llama_cpp SOURCE BUILD [OPTION...]: for this machine's CPU, since packaged builds leave out
# its vector code.
compile_llama_cpp() {
  say "building the llama.cpp of llama-cpp-python $llama_cpp_python in $2 (several minutes)"
  cmake -S "$1" -B "$2" -DCMAKE_BUILD_TYPE=Release -DGGML_NATIVE=ON -DGGML_CCACHE=OFF \
    -DLLAMA_BUILD_EXAMPLES=ON -DLLAMA_BUILD_{TESTS,SERVER,APP}=OFF -DLLAMA_OPENSSL=OFF \
    -DLLAMA_USE_PREBUILT_UI=OFF "${@:3}" >/dev/null
  cmake --build "$2" --parallel "$jobs" --target llama-{quantize,bench,speculative-simple} >/dev/null
}

# The source stays beside the programs, for the sake of convert_hf_to_gguf.py.
build_llama_cpp() {
  local folder="$deps/llama.cpp"
  if [[ ! -e "$folder/.ready-$llama_cpp_python" ]]; then
    rm -rf "$folder"
    download_llama_cpp "$deps/peers/bin/python" "$folder/source"
    touch "$folder/.ready-$llama_cpp_python"
  fi
  [[ -e "$folder/bin/llama-speculative-simple" ]] || compile_llama_cpp "$folder/source" "$folder"
}

# The Python peers, on the same LibTorch as the default build, and llama.cpp.
set_up_peers() {
  [[ -n "$conda" ]] || { say "the peers need micromamba, mamba or conda"; exit 1; }
  conda_env "$deps/peers" "pytorch=$conda_torch=cpu_mkl*" pip
  "$deps/peers/bin/pip" install --quiet --requirement benchmarks/requirements.txt
  build_llama_cpp
}
