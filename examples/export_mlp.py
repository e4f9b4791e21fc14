"""Exports a network to C, builds run_mlp.c against it, and compares its output with Python's.

python examples/export_mlp.py [FOLDER]    # Needs a C compiler: $CC, or cc.
"""

import argparse
import os
import shlex
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from opweave import dsl
from opweave.dsl import ops

random = np.random.default_rng(0)
w1, b1, w2, b2 = (
    random.standard_normal(shape, np.float32) / 16 for shape in [(256, 512), 512, (512, 10), 10]
)


@dsl.graph(inputs=["f32[batch, 256]"])
def mlp(x):
    return ops.softmax(ops.gelu(x @ w1 + b1) @ w2 + b2)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description="Export a network to C, and run it there.")
    parser.add_argument("folder", type=Path, nargs="?", default=Path("build/mlp"))
    folder = parser.parse_args(argv).folder.absolute()
    folder.mkdir(parents=True, exist_ok=True)
    mlp.compile().export(folder / "mlp.o")

    sources = [Path(__file__).with_name("run_mlp.c"), folder / "mlp.o"]
    options = ["-I", folder, "-lm", "-pthread", "-o", folder / "run_mlp"]
    compiler = map(os.path.expanduser, shlex.split(os.environ.get("CC", "")) or ["cc"])
    subprocess.run([*compiler, *sources, *options], check=True)

    x = random.standard_normal((37, 256), np.float32)
    text = " ".join(map(str, x.flat))
    printed = subprocess.check_output([folder / "run_mlp"], input=text, text=True)
    from_c, from_python = np.loadtxt(printed.splitlines(), np.float32), np.asarray(mlp(x))
    print("C:     ", from_c[0, :5], "\nPython:", from_python[0, :5])
    equal = int((from_c == from_python).sum())
    print(f"{equal} of {from_python.size} numbers are equal to the last bit")
    return int(equal != from_python.size)


if __name__ == "__main__":
    sys.exit(main())
