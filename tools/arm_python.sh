#!/usr/bin/env bash
# Unpacks Debian's Python for aarch64 into .venv/arm, for the tests that run under qemu-user.
# It gets what opweave.runtime needs and no MLIR, so it can only run the code that it is given.
set -euo pipefail
cd "$(dirname "$0")/.."

root=.venv/arm
rm -rf $root
mmdebstrap --quiet --variant=extract --arch=arm64 --include=python3,libstdc++6 bookworm $root
needs=$(.venv/bin/python -m pip list --format=freeze |
    grep -iE '^(llvmlite|ml.dtypes|numpy|optree|platformdirs|safetensors|xxhash|lark)==')
.venv/bin/python -m pip install -q --target $root/site --only-binary=:all: --python-version 3.11 \
    --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 $needs
