"""The example GPT's losses and throughput on several ranks, against one. Each has one thread.

Runs of the two sizes alternate, and the fastest of each counts.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

sys.path.insert(0, str(Path(__file__).parent.parent / "examples"))

COMPARED_STEPS, TIMED_STEPS, ROUNDS = 20, 100, 3


def work():
    """What each rank does. Rank 0 prints the findings."""
    import char_gpt

    from opweave import dsl

    text = "\n".join(topics.values())
    config = char_gpt.Config("".join(sorted(set(text))))
    run, tokens = char_gpt.Run(config), config.encode(text)
    losses = [run.advance(tokens) for _ in range(COMPARED_STEPS)]
    start = time.perf_counter()
    for _ in range(TIMED_STEPS):
        run.advance(tokens)
    seconds = (time.perf_counter() - start) / TIMED_STEPS
    sizes = [x.nbytes for name, x in run.tensors().items() if name.startswith("params")]
    if dsl.world().rank == 0:
        found = {"losses": losses, "seconds": seconds, "tokens": config.batch * config.context}
        print(json.dumps(found | {"bytes": sum(sizes)}))


def launch(launcher, ranks):
    command = [launcher, "-n", str(ranks), sys.executable, __file__, "--work"]
    environment = os.environ | {"OPWEAVE_NUM_THREADS": "1"}
    done = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True)
    return json.loads(done.stdout)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2, help="default: %(default)s")
    parser.add_argument("--launcher", default="mpiexec", help="default: %(default)s")
    parser.add_argument("--work", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.work:
        return work()
    rounds = [[launch(args.launcher, ranks) for ranks in (1, args.ranks)] for _ in range(ROUNDS)]
    one, many = (min(runs, key=lambda run: run["seconds"]) for runs in zip(*rounds, strict=True))
    for ranks, run in ((1, one), (args.ranks, many)):
        print(
            f"{ranks} x 1 thread: {1e3 * run['seconds']:.2f} ms a step, "
            f"{run['tokens'] / run['seconds']:,.0f} tokens/s, "
            f"loss {run['losses'][0]:.6f} to {run['losses'][-1]:.6f}"
        )
    difference = np.abs(np.subtract(one["losses"], many["losses"])).max()
    print(f"Largest difference in loss over {COMPARED_STEPS} steps: {difference:.1e}")
    print(f"Throughput: {one['seconds'] / many['seconds']:.2f} times one rank's")
    print(f"Gradients: {many['bytes']:,} bytes a step")


if __name__ == "__main__":
    main()
