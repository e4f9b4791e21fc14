"""List the kernels of random programs that are furthest from this machine's roofline."""

import argparse
import json
import os
import statistics
import timeit
from pathlib import Path

import numpy as np
from random_programs import draw

from opweave import dsl

SHORTEST = 20e-6  # A quicker kernel is mostly the cost of a launch.


def fastest(graph, *args):
    return min((graph.profile(*args).rows[0] for _ in range(3)), key=lambda row: row.seconds)


class Roofline:
    """The rates of a large matrix product, and of adding to tensors of every size."""

    def __init__(self):
        square = np.ones((768, 768), np.float32)
        self.flops = fastest(dsl.graph(lambda a, b: a @ b), square, square).gflops * 1e9
        self.sizes, add = [2**bits for bits in range(18, 28)], dsl.graph(lambda x: x + 1)
        self.rates = [fastest(add, np.ones(n // 8, np.float32)).gigabytes * 1e9 for n in self.sizes]

    def share(self, row):
        """Of the speed that the slower of arithmetic and memory would allow."""
        moved = row.gigabytes * 1e9 * row.seconds / row.launches
        rate = np.interp(np.log(max(moved, 1)), np.log(self.sizes), self.rates)
        return max(row.gflops * 1e9 / self.flops, row.gigabytes * 1e9 / rate)


def loss_against_tuning(program, args):
    """Timed afresh and in turns, so that a winner's luck does not count."""
    graphs = program.graph(), program.graph()
    graphs[0](*args)
    graphs[1].tune(*args)
    turns = [[min(timeit.repeat(lambda g=g: g(*args), number=1)) for g in graphs] for _ in range(9)]
    return statistics.median(untuned / tuned for untuned, tuned in turns)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=300, help="programs; default: %(default)s")
    parser.add_argument("--show", type=int, default=20, help="kernels; default: %(default)s")
    parser.add_argument("--tune", action="store_true", help="also compare with g.tune")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the summary here")
    config = parser.parse_args()

    os.environ["OPWEAVE_CACHE_DIR"] = "off"  # It may have tuned kernels, and should get none.
    roofline, found, losses = Roofline(), [], []
    print(f"roofline: {roofline.flops / 1e9:.0f} GFLOP/s, {max(roofline.rates) / 1e9:.0f} GB/s")
    for number in range(config.count):
        program = draw(config.seed, number)
        graph, args = program.graph(), program.arguments()
        rows = [row for row in graph.profile(*args).rows if row.seconds > SHORTEST]
        found += [(roofline.share(row), number, program, row) for row in rows]
        if config.tune:
            losses.append(loss_against_tuning(program, args))
    found.sort(key=lambda entry: entry[0])
    print("roofline        ms  kernel, program and schedule")
    for share, number, program, row in found[: config.show]:
        print(f"{share:8.1%} {row.seconds * 1e3:9.3f}  {row.kernel} in {number}: {program}")
        print(f"{'':20}{row.schedule}")
    shares = [share for share, *_ in found]
    summary = {"kernels": len(shares), "median": statistics.median(shares), "lowest": shares[0]}
    summary["geomean"] = statistics.geometric_mean(shares)
    print(
        "{kernels} kernels reach {geomean:.0%} of the roofline as a geometric mean".format(
            **summary
        )
    )
    if losses:
        summary["untuned"] = statistics.geometric_mean(losses)
        print(f"untuned, the programs take {summary['untuned']:.3f} times as long as tuned")
    if config.json:
        config.json.write_text(json.dumps(summary, indent=1) + "\n")


if __name__ == "__main__":
    main()
