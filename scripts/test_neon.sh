#!/usr/bin/env bash
# Test the CPU kernels' NEON form on an x86 machine, under QEMU. It checks results, and says nothing of speed.
#
#     sudo apt-get install mmdebstrap qemu-user-static    # on Debian, with pip
#     scripts/test_neon.sh [ARGUMENTS FOR PYTEST]
#
# By default it tests the 8-bit matmul. Each kernel takes about half a minute to compile under QEMU.
# QEMU_CPU names the processor: neoverse-n1 has the dot product instruction, and cortex-a72 lacks it.
set -euo pipefail
cd "$(dirname "$0")/.."
root=$PWD/build/arm64

if [ ! -d "$root/site" ]; then
  rm -rf "$root" && mkdir -p "$root"
  mmdebstrap --quiet --variant=extract --architectures=arm64 --include=python3.15,libstdc++6,libgomp1 forky "$root"
  python3 -m pip install --quiet --target "$root/site" --only-binary=:all: --python-version 3.15 \
    --platform=manylinux{2014,_2_27,_2_28}_aarch64 . chex hypothesis pytest pytest-xdist
fi

if [ $# -eq 0 ]; then set -- tests/kernels/test_matrix.py -k 8_bit; fi
export QEMU_CPU=${QEMU_CPU:-neoverse-n1} PYTHONHOME=$root/usr PYTHONPATH=$PWD:$root/site
qemu-aarch64-static -L "$root" "$root/usr/bin/python3.15" -m pytest -q "$@"
