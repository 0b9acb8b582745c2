# The set-up behind ./run. It fills .deps/ and sets $prefix_path.

deps="$PWD/.deps"
conda_torch=2.13.0
pypi_torch=2.11.0
small_packages=(nlohmann_json gtest cli11 pcre2 zlib libhwy)
conda="$(command -v micromamba mamba conda | head -n 1 || true)"

say() { echo "run: $*" >&2; }

# conda_env FOLDER PACKAGE...
conda_env() {
  [[ -e "$1/.ready" ]] && return
  say "installing from conda-forge into $1: ${*:2}"
  rm -rf "$1"
  "$conda" create --quiet --yes --prefix "$1" --override-channels --channel conda-forge "${@:2}" >/dev/null
  touch "$1/.ready"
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
    conda_env "$deps/conda" "libtorch=$conda_torch=cpu_*mkl*" "${small_packages[@]}"
    torch="$deps/conda"
    prefix_path="$torch"
  elif [[ -n "$conda" ]]; then
    conda_env "$deps/small" "${small_packages[@]}"
    prefix_path="$torch;$deps/small"
  else
    distribution_packages nlohmann-json3-dev libgtest-dev libcli11-dev libpcre2-dev zlib1g-dev libhwy-dev
    [[ -n "$torch" ]] || pypi_libtorch
    prefix_path="$torch"
  fi
  say "using the LibTorch in $torch"
  # CMake remembers what it found.
  if [[ -e build/CMakeCache.txt ]] && ! grep -qF "=$prefix_path" build/CMakeCache.txt; then
    rm build/CMakeCache.txt
  fi
}

download_gpt2() {
  need curl curl
  mkdir -p "$deps/gpt2"
  for file in config.json tokenizer.json model.safetensors; do
    [[ -e "$deps/gpt2/$file" ]] && continue
    say "downloading $file of openai-community/gpt2 into $deps/gpt2"
    curl --fail --location --retry 3 --progress-bar --output "$deps/gpt2/$file.part" \
      "${HF_ENDPOINT:-https://huggingface.co}/openai-community/gpt2/resolve/main/$file"
    mv "$deps/gpt2/$file.part" "$deps/gpt2/$file"
  done
}

# The Python peers, on the same LibTorch as the default build.
set_up_peers() {
  [[ -n "$conda" ]] || { say "the peers need micromamba, mamba or conda"; exit 1; }
  conda_env "$deps/peers" "pytorch=$conda_torch=cpu_mkl*" "llama.cpp=*=cpu*" pip
  "$deps/peers/bin/pip" install --quiet --requirement benchmarks/requirements.txt
}
