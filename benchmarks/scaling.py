"""Start-up time, peak memory, and how compile time, run time and memory grow with a program.

Each figure comes from a process of its own. Needs Linux.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SMALL_GRAPH = """
import numpy as np
from opweave import dsl
dsl.graph(lambda x: dsl.ops.softmax(x * 2))(np.ones((4, 8), np.float32))
"""


def peak_bytes():
    status = Path("/proc/self/status").read_text()
    return 1024 * int(status.partition("VmHWM:")[2].split()[0])


def gpt2_memory():
    """The growth of the peak, compiler included, over the bytes of the weights."""
    from engines.with_opweave import build
    from workloads import WORKLOADS, Random

    workload = WORKLOADS["gpt2"]
    weights, args = workload.weights(Random(0)), workload.args(Random(3))
    before = peak_bytes()
    build(workload, weights, None).call(*args)
    return [(peak_bytes() - before) / sum(weight.nbytes for weight in weights.values())]


def blocks(count, batch):
    """Seconds to compile, seconds to run and bytes of a call, for transformer blocks."""
    from engines.with_opweave import OpweaveOps
    from workloads import Random, block, block_weights

    from opweave import dsl

    random, count, batch = Random(0), int(count), int(batch)
    weights = [block_weights(random, "h", 128) for _ in range(count)]
    x = random(batch * 128, 128)

    def model(x):
        for number, own in enumerate(weights):  # The scale keeps their kernels from being shared.
            x = block(OpweaveOps(), own, "h", x * (1 + number / 1000), batch, 128, 128)
        return x

    dsl.graph(lambda x: x + 1)(x[0])  # Loads the compiler.
    start = time.perf_counter()
    run = dsl.graph(model).compile(x)
    compiled = time.perf_counter() - start
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before, times = peak_bytes(), []
    for _ in range(15):
        start = time.perf_counter()
        run(x)
        times.append(time.perf_counter() - start)
    return compiled, statistics.median(times), peak_bytes() - before


def in_new_process(*arguments, cache=None):
    with tempfile.TemporaryDirectory() as empty:
        environment = os.environ | {"OPWEAVE_CACHE_DIR": cache or empty}
        command = [sys.executable, *map(str, arguments)]
        return [*map(float, subprocess.check_output(command, env=environment).split())]


def main():
    with tempfile.TemporaryDirectory() as cache:
        times = []
        for _ in range(6):
            start = time.perf_counter()
            in_new_process("-c", SMALL_GRAPH, cache=cache)
            times.append(time.perf_counter() - start)
    cold, warm = times[0], statistics.median(times[1:])
    print(f"new process, small graph: {cold:.2f} s cold, {warm:.2f} s warm")
    print(f"gpt2 peak memory: {in_new_process(__file__, 'gpt2_memory')[0]:.2f} times its weights")
    base, deep, wide = (
        in_new_process(__file__, "blocks", *size) for size in [(8, 16), (80, 16), (8, 160)]
    )
    print(f"ten times the ops: {deep[0] / base[0]:.1f} times the compile time")
    print(f"ten times the batch: {wide[1] / base[1]:.1f} times the run time, ", end="")
    print(f"{wide[2] / base[2]:.1f} times the memory")


if __name__ == "__main__":
    if sys.argv[1:]:
        print(*globals()[sys.argv[1]](*sys.argv[2:]))
    else:
        main()
