"""Checks random graphs in worker processes, and reports each mismatch, error, crash and hang."""

import argparse
import collections
import contextlib
import faulthandler
import functools
import gc
import multiprocessing
import os
import sys
import time
import traceback
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.connection import wait

import torch
from machines import emulated

from fuzz.comparisons import forced
from fuzz.oracle import Expectation
from fuzz.trials import COMPARISONS, Trial, compare
from opweave.errors import DeviceError
from opweave.lowering.cpu.support import pool
from opweave.runtime import settings
from opweave.runtime.gpu.discovery import device_count

THREADS = 3
MOST_SECONDS = 300  # Between runs of the reference, of which a graph may need hundreds.
TRIALS_PER_WORKER = 1000  # MLIR never frees types and attributes.


def _prepare():
    """Every loop with two tasks is shared among threads, and nothing comes from the cache."""
    os.environ["OPWEAVE_NUM_THREADS"] = str(THREADS)
    os.environ["OPWEAVE_CHECK_MEMORY"] = settings.text("OPWEAVE_CHECK_MEMORY") or "1"
    pool.PARALLEL_WORK = 0
    os.environ |= {"OPWEAVE_CACHE_DIR": "off", "OPWEAVE_CHECK_IR": "1"}
    torch.set_num_threads(1)
    gc.freeze()  # Collections need not walk PyTorch's objects.


def _lack(device):
    """Why this machine cannot use a device, or None."""
    if device == "arm":
        return None if emulated.is_installed() else "qemu-user or tools/arm_python.sh is missing"
    try:
        device and device_count(device)
    except DeviceError as error:
        return error.message
    return None


def _lacks(names):
    """Asks in another process, because workers cannot use a driver that was opened before them."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as other:
        reasons = other.map(_lack, [COMPARISONS[name].device for name in names])
        return {name: reason for name, reason in zip(names, reasons, strict=True) if reason}


def _restart_watchdog():
    faulthandler.dump_traceback_later(MOST_SECONDS, exit=True)


def _work(pipe):
    """For each trial that comes, sends its program and then its outcome."""
    faulthandler.enable()
    Expectation.before_run = staticmethod(_restart_watchdog)

    def action(name, program):
        pipe.send(("program", str(program)))
        if compare(name, program):
            pipe.send(("Comparisons", {"given static shapes": 1}))
        pipe.send(("Schedules drawn", dict(forced)))
        forced.clear()

    while trial := pipe.recv():
        _restart_watchdog()
        try:
            trial.run(functools.partial(action, trial.name))
            pipe.send(("passed", ""))
        except Exception:
            pipe.send(("failed", traceback.format_exc(-4)))


class Worker:
    def __init__(self):
        self.pipe, theirs = multiprocessing.Pipe()
        context = multiprocessing.get_context("fork")
        self.process = context.Process(target=_work, args=[theirs], daemon=True)
        self.process.start()
        theirs.close()
        self.trial, self.program, self.begun = None, "", 0

    def begin(self, trial):
        self.trial, self.program, self.begun = trial, "", self.begun + 1
        self.pipe.send(trial)

    def receive(self):
        try:
            return self.pipe.recv()
        except (EOFError, ConnectionError):
            self.process.join()
            return "failed", f"The process crashed or hung: exit code {self.process.exitcode}\n"

    def stop(self):
        with contextlib.suppress(ConnectionError):
            self.pipe.send(None)
        self.process.join()


def outcomes(trials, processes, counts):
    """Each trial with its program and, if it failed, the reason."""
    trials, busy = iter(trials), {}

    def feed(worker):
        trial = next(trials, None)
        spent = worker and (worker.begun == TRIALS_PER_WORKER or not worker.process.is_alive())
        if worker and (spent or not trial):
            worker.stop()
        if trial:
            worker = Worker() if spent or not worker else worker
            worker.begin(trial)
            busy[worker.pipe] = worker

    for _ in range(processes):
        feed(None)
    while busy:
        for pipe in wait(busy):
            worker = busy[pipe]
            match worker.receive():
                case "program", text:
                    worker.program = text
                case title, dict(more):
                    counts[title].update(more)
                case _, reason:
                    yield worker.trial, worker.program, reason
                    feed(busy.pop(pipe))


def shrink(trial):
    @functools.cache
    def failure(text):
        try:
            compare(trial.name, programs[text])
        except Exception as error:
            return error
        return None

    def action(program):
        programs[str(program)] = program
        if error := failure(str(program)):
            smallest.append(program)
            raise error

    programs, smallest = {}, []
    try:
        trial.run(action, shrink=True)
    except Exception:
        print(smallest[-1], flush=True)
        raise
    print(f"Graph {trial.number} passes.")


def main():
    parser = argparse.ArgumentParser("python -m fuzz", description=__doc__)
    add = parser.add_argument
    add("--seed", type=int, default=0)
    add("--count", type=int, default=20_000, help="graphs to check (default: %(default)s)")
    add("--first", type=int, default=0, help="the number of the first graph")
    add("--processes", type=int, default=os.cpu_count())
    add("--size", type=int, default=3, help="mean statements in a graph (default: %(default)s)")
    add("--only", nargs="+", choices=COMPARISONS, help="comparisons (default: all that can run)")
    add("--shrink", type=int, metavar="NUMBER", help="shrink this graph, if it fails")
    args = parser.parse_args()
    if min(args.count, args.processes, args.size) < 1:
        parser.error("--count, --processes and --size must be at least 1")
    lacks = _lacks(args.only or [*COMPARISONS])
    for name, reason in lacks.items():
        if args.only:
            parser.error(f"{reason}: name the other comparisons with --only")
        print(f"Left out: {name}, because {reason}.", flush=True)
    names = tuple(name for name in args.only or COMPARISONS if name not in lacks)
    _prepare()
    numbered = functools.partial(Trial, args.seed, size=args.size, names=names)
    if args.shrink is not None:
        return shrink(numbered(args.shrink))
    counts = {title: collections.Counter() for title in ("Comparisons", "Schedules drawn")}
    distinct, failed, start = set(), [], time.monotonic()
    trials = map(numbered, range(args.first, args.first + args.count))
    for done, (trial, program, reason) in enumerate(outcomes(trials, args.processes, counts), 1):
        counts["Comparisons"][trial.name] += 1
        distinct.add(hash(program))
        if reason:
            failed.append(trial.number)
            print(f"\nGraph {trial.number} fails ({trial.name}):\n{program}\n{reason}", flush=True)
        if done % 250 == 0 or done == args.count:
            seconds = time.monotonic() - start
            print(f"{done} graphs, {len(failed)} failed, {seconds:.0f} s", flush=True)
    times = os.times()
    each = (times.children_user + times.children_system) / args.count
    print(f"Seed {args.seed}: {len(distinct)} distinct graphs, {each:.3f} CPU-seconds each")
    for title, counter in counts.items():
        print(f"{title}:", ", ".join(f"{name} {n}" for name, n in sorted(counter.items())))
    if failed:
        sys.exit(f"Failed: {sorted(failed)}. Add --shrink NUMBER to shrink one.")
    return None


if __name__ == "__main__":
    main()
