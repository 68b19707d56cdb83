#!/usr/bin/env bash
# The candle topic on an NVIDIA GPU. It is not routine, since it installs 2 GB of toolkit and candle compiles its own
# kernels for a quarter of an hour. With --no-run it only builds, for the GPU that CUDA_COMPUTE_CAP names (90: H100).
source "$(dirname "$0")/lib.sh"

toolkit=$(conda_env nvcc cuda-version=13.0 cuda-nvcc cuda-cudart-dev cuda-driver-dev cuda-nvrtc-dev libcublas-dev libcurand-dev)
export PATH=$toolkit/bin:$PATH CUDA_HOME=$toolkit/targets/x86_64-linux

if [ "${1:-}" = --no-run ]; then
  cargo build --manifest-path crates/warploom-candle/Cargo.toml --target-dir "${CARGO_TARGET_DIR:-target}/candle" \
    --features cuda --tests --examples
else
  LD_LIBRARY_PATH=$CUDA_HOME/lib:${LD_LIBRARY_PATH:-} bash .ci/candle --features cuda
fi
