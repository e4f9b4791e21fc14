"""Fit the prices of the CPU's cost model to the times of random programs' candidate schedules."""

import argparse
import os
import re
from pathlib import Path

import numpy as np
from random_programs import draw

from opweave.compiler import tuning
from opweave.lowering.cpu.schedules import prices as table
from opweave.lowering.cpu.schedules.costs import Calls, Work
from opweave.runtime.cpu import targets
from opweave.runtime.cpu.machine import Machine
from opweave.runtime.cpu.threads import thread_count

SHORTEST = 10_000  # Nanoseconds. A quicker kernel is mostly the cost of a launch.


def measure(program, machine):
    """For each kernel, the counts of work, the tasks and the time of each candidate."""
    graph = program.graph()
    leaves, form = graph._parameters.split(tuple(program.arguments()), {})
    launches = [event.kernel for event in graph._timed(leaves, form)[1]()]
    for name, trials in tuning.time_candidates(lambda: graph._timed(leaves, form)[1]).items():
        calls = Calls({dim: np.array(float(size)) for dim, size in trials.sizes.items()})
        works = {
            x: x.chosen(trials.sizes).whole_work(trials.kernel, machine, calls)
            for x in trials.times
        }
        rows = [
            (
                dict(work),
                work.tasks,
                trials.nanoseconds(x) / launches.count(name),
                str(x.chosen(trials.sizes)),
            )
            for x, work in works.items()
        ]
        if len(rows) > 1 and min(time for _, _, time, _ in rows) > SHORTEST:
            yield f"{name} of {program}", rows


class Model:
    def __init__(self, kernels):
        rows = [row for _, candidates in kernels for row in candidates]
        self.work = Work(np.array([float(tasks) for _, tasks, _, _ in rows]))
        for kind in table.PRICES[0]:
            self.work[kind] = np.array([float(counts.get(kind, 0)) for counts, *_ in rows])
        self.times = np.log([time for _, _, time, _ in rows])
        self.owners = np.repeat(np.arange(len(kernels)), [len(x) for _, x in kernels])
        best = np.array([self.times[self.owners == i].min() for i in range(len(kernels))])
        self.behind = self.times - best[self.owners]
        self.weights = np.exp(-self.behind / 2)  # How slow a hopeless candidate is matters little.

    def estimates(self, logs):
        prices = dict(zip(self.work, np.exp(logs), strict=True))
        return np.log(self.work.nanoseconds(prices, thread_count()))

    def errors(self, logs):
        """Only the order within a kernel decides anything, so their common error counts less."""
        errors = self.estimates(logs) - self.times
        common = np.bincount(self.owners, errors * self.weights) / np.bincount(
            self.owners, self.weights
        )
        return (errors - 0.7 * common[self.owners]) * self.weights

    def losses(self, logs):
        """For each kernel, the log of the time of the candidate that it picks, over the best's."""
        estimates = self.estimates(logs)
        own = (np.flatnonzero(self.owners == i) for i in range(self.owners[-1] + 1))
        return np.array([self.behind[rows[estimates[rows].argmin()]] for rows in own])

    def fit(self, start):
        """Gauss and Newton's method, held lightly to the prices so far."""
        logs, hold = start, np.eye(len(start)) * 0.5
        for _ in range(60):
            errors = self.errors(logs)
            slopes = np.array(
                [self.errors(logs + 1e-4 * step) - errors for step in np.eye(len(logs))]
            )
            system = np.vstack([slopes.T / 1e-4, hold]), np.append(errors, hold @ (logs - start))
            logs = logs - np.clip(np.linalg.lstsq(*system)[0], -1, 1) / 2
        return logs


def write(prices, column):
    def replaced(match):
        pair = match[2].split(", ")
        pair[column] = f"{float(f'{prices[match[1]]:.2g}'):g}"
        return f'"{match[1]}": ({", ".join(pair)})'

    path = Path(table.__file__)
    path.write_text(re.sub(r'"([\w ]+)": \(([^)]*)\)', replaced, path.read_text()))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", default="host", help="x86-64-v3 measures AVX2 on any later CPU")
    parser.add_argument("--seed", type=int, default=100)
    parser.add_argument("--count", type=int, default=300, help="programs; default: %(default)s")
    parser.add_argument("--write", action="store_true", help="replace the prices in the source")
    config = parser.parse_args()

    os.environ["OPWEAVE_CACHE_DIR"] = "off"
    machine = targets.named(config.target)
    Machine.host = staticmethod(lambda: machine)
    kernels = [x for i in range(config.count) for x in measure(draw(config.seed, i), machine)]
    start = np.log([*table.PRICES[machine.has_masks].values()])
    halves = Model(kernels[::2]), Model(kernels[1::2])
    unseen = [a.losses(b.fit(start)) for a, b in (halves, halves[::-1])]
    model = Model(kernels)
    prices = dict(zip(model.work, np.exp(model.fit(start)), strict=True))
    print(*(f"{kind:14}{price:8.3f}" for kind, price in prices.items()), sep="\n")
    print(
        f"Over {len(kernels)} kernels, the model's choice takes so many times as long as the best:"
    )
    print(f"{np.exp(model.losses(start).mean()):.3f} with the old prices")
    print(f"{np.exp(np.concatenate(unseen).mean()):.3f} with prices fitted to the other half")
    if config.write:
        write(prices, machine.has_masks)


if __name__ == "__main__":
    main()
