"""An MLP whose weights are sharded: over the ranks under mpiexec, and otherwise over two devices.

Each shard has some of the hidden units, so some columns of the first matrix and the same rows of
the second. One all-reduce adds up what the shards make of them.
"""

import argparse
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from opweave import dsl
from opweave.dsl import DeviceRef, ops

WIDTH, HIDDEN, BATCH = 256, 1536, 32
TOLERANCE = 1e-4


def mlp(x: Any, up: Any, down: Any, group: Any) -> list[Any]:
    """`relu(x @ up) @ down` on each device that this process drives."""
    copies = ops.distributed_broadcast(x, group)
    ups = ops.shard_and_stack([up], group, axis=1)
    downs = ops.shard_and_stack([down], group, axis=0)
    parts = [ops.relu(x @ u[0]) @ d[0] for x, u, d in zip(copies, ups, downs, strict=True)]
    return ops.allreduce.sum(parts, group)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpu", action="store_true", help="put the second shard on a GPU")
    second = DeviceRef.GPU() if parser.parse_args(argv).gpu else DeviceRef.CPU(1)
    world, devices = dsl.world(), [DeviceRef.CPU(0), second]
    if world.size > 1 and second.is_gpu():
        parser.error("--gpu is for a single process")
    rng = np.random.default_rng(0)
    x = rng.standard_normal((BATCH, WIDTH), np.float32)
    up = rng.standard_normal((WIDTH, HIDDEN), np.float32) / WIDTH**0.5
    down = rng.standard_normal((HIDDEN, WIDTH), np.float32) / HIDDEN**0.5

    @dsl.graph
    def forward(x: Any) -> Any:
        return mlp(x, up, down, world if world.size > 1 else devices)[0]

    error = np.abs(np.asarray(forward(x)) - np.maximum(x @ up, 0) @ down).max()
    where = f"{world.size} ranks" if world.size > 1 else " and ".join(map(str, devices))
    if world.rank == 0:
        print(f"Sharded over {where}. Largest difference from NumPy: {error:.1e}")
    if not error <= TOLERANCE:
        sys.exit(f"error: that is more than {TOLERANCE}")


if __name__ == "__main__":
    main()
