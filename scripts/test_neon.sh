#!/usr/bin/env bash
# Test the CPU kernels' NEON form on an x86 machine, under QEMU. It checks results, and says nothing of speed.
#
#     sudo apt-get install libc6-arm64-cross qemu-user-static    # it also needs micromamba and pip
#     scripts/test_neon.sh [ARGUMENTS FOR PYTEST]
#
# By default it tests the 8-bit matmul. Each kernel takes about half a minute to compile under QEMU.
# QEMU_CPU names the processor: neoverse-n1 has the dot product instruction, and cortex-a72 lacks it.
set -euo pipefail
cd "$(dirname "$0")/.."
root=$PWD/build/arm64

if [ ! -d "$root/site" ]; then
  rm -rf "$root"
  micromamba create --quiet --yes --prefix "$root" --platform linux-aarch64 -c conda-forge python=3.15 libstdcxx
  python3 -m pip install --quiet --target "$root/site" --only-binary=:all: --python-version 3.15 \
    --platform=manylinux{2014,_2_27,_2_28}_aarch64 . chex hypothesis pytest pytest-xdist
fi

if [ $# -eq 0 ]; then set -- tests/kernels/test_matrix.py -k 8_bit; fi
export QEMU_CPU=${QEMU_CPU:-neoverse-n1} LD_LIBRARY_PATH=$root/lib PYTHONPATH=$PWD:$root/site
qemu-aarch64-static -L /usr/aarch64-linux-gnu "$root/bin/python3.15" -m pytest -q "$@"
