# What the topic scripts share. Each starts with: source "$(dirname "$0")/lib.sh"
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

# Toolchains are installed here, once.
tools=${WARPLOOM_CI_TOOLS:-${XDG_CACHE_HOME:-$HOME/.cache}/warploom-ci}

# Files that other programs wrote, which the repository does not hold. CONTRIBUTING.md lists them.
test_data=${WARPLOOM_TEST_DATA:-$PWD/../shared}

# has_test_data WHAT: whether there is a folder of test data. If none is named or found, it says that WHAT is not run.
has_test_data() {
  [ -n "${WARPLOOM_TEST_DATA:-}" ] || [ -d "$test_data/quantized" ] && return
  echo "NOT RUN, since WARPLOOM_TEST_DATA names no folder: $1" | tee -a "${WARPLOOM_CI_NOT_RUN:-/dev/null}"
  return 1
}

# conda_env NAME PACKAGE...: installs conda-forge packages into $tools/NAME and prints that folder.
conda_env() {
  local prefix=$tools/$1
  shift
  if ! is_installed "$prefix" "$@"; then
    rm -rf "$prefix"
    micromamba create --quiet --yes --prefix "$prefix" --channel conda-forge "$@" >&2 || return
    echo "$*" >"$prefix/.installed"
  fi
  echo "$prefix"
}

# python_env NAME REQUIREMENT...: the same for a virtual environment with packages from PyPI.
# It also sees the packages of the interpreter $PYTHON, if that is set.
python_env() {
  local prefix=$tools/$1
  shift
  if ! is_installed "$prefix" "$@"; then
    "${PYTHON:-python3}" -m venv --clear ${PYTHON:+--system-site-packages} "$prefix" >&2 || return
    "$prefix/bin/pip" install --quiet "$@" >&2 || return
    echo "$*" >"$prefix/.installed"
  fi
  echo "$prefix"
}

# torch_python: installs PyTorch, transformers and the Python package's test tools, and prints their interpreter.
torch_python() {
  local torch environment
  # PyPI has PyTorch only with gigabytes of CUDA libraries.
  torch=$(conda_env torch python=3.11 pytorch-cpu=2.13.0 numpy) || return
  environment=$(PYTHON=$torch/bin/python python_env python \
    accelerate==1.16.0 gguf==0.19.0 jax ml_dtypes mypy==2.5.0 peft==0.22.0 pytest transformers==5.17.0) || return
  echo "$environment/bin/python"
}

# llama_cpp: installs llama.cpp's programs, and prints the folder whose bin holds them.
llama_cpp() {
  conda_env llama llama.cpp=9222
}

is_installed() {
  local record=$1/.installed
  shift
  [ -f "$record" ] && [ "$(<"$record")" = "$*" ]
}
