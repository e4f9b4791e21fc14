"""Time everyday ops beside eager PyTorch. See docs/performance.md."""

import argparse
import json
import os
import random
import re
import statistics
import sys
import time
from pathlib import Path

import ml_dtypes
import numpy as np
import torch
from random_programs import DTYPES
from run import processor
from sweep_cases import CASES

from opweave import dsl

ROUNDS, SECONDS = 5, 0.03
MOST = 4  # What a ratio counts as in the mean, so that PyTorch's own cliffs do not hide ours.


def make_input(spec, rng):
    dtype, sizes, bound = re.fullmatch(r"(\w+)\[(.*)\](?:<(\d+))?", spec).groups()
    shape = [int(size.split("=")[-1]) for size in sizes.split(",") if size]
    if dtype[0] in "iu":
        return rng.integers(0, int(bound or 4), shape).astype(DTYPES[dtype])
    return np.asarray(rng.random(shape, np.float32) * 2 - 1, DTYPES[dtype])


def to_torch(array):
    if array.dtype == ml_dtypes.bfloat16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def check(got, want):
    """The first result and every float result, each relative to its largest element."""
    got, want = (x if isinstance(x, tuple | list) else [x] for x in (got, want))
    for i, (g, w) in enumerate(zip(got, want, strict=True)):
        if i == 0 or w.is_floating_point():
            tolerance = (2e-2 if w.element_size() == 2 else 1e-3) * w.is_floating_point()
            g, w = np.asarray(g).astype(float).ravel(), w.double().numpy().ravel()
            slack = tolerance * np.nanmax(np.abs(w))
            assert np.allclose(g, w, 0, slack, equal_nan=True), f"result {i} differs"


def enlarged(case, seed):
    def size(match):
        factor = random.Random(f"{seed} {case.name} {match[1]}").uniform(1, 1.5) if seed else 1
        return f"{match[1]}={int(int(match[2]) * factor)}"

    return re.sub(r"(\w+)=(\d+)", size, case.inputs)


def seconds(f, args):
    time.sleep(0.01)  # The other side's workers stop spinning.
    f(*args)
    times, end = [], time.perf_counter() + SECONDS
    while len(times) < 3 or time.perf_counter() < end:
        start = time.perf_counter()
        f(*args)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def times_of(case, seed, tune):
    """Of PyTorch and of each kind of graph, which take turns."""
    specs = [spec.strip() for spec in enlarged(case, seed).split(";")]
    rng = np.random.default_rng(seed)
    arrays = [make_input(spec, rng) for spec in specs]
    sides = {"torch": (case.theirs, [*map(to_torch, arrays)])}
    kinds = {"static": None, "symbolic": [re.sub(r"=\d+|<\d+", "", spec) for spec in specs]}
    for kind in list(kinds)[: 1 + ("=" in case.inputs)]:
        for name in [kind, f"tuned {kind}"][: 1 + tune]:
            sides[name] = (graph := dsl.graph(case.ours, inputs=kinds[kind])), arrays
            if name != kind:
                graph.tune(*arrays)
            if case.compare:
                check(graph(*arrays), case.theirs(*sides["torch"][1]))
    rounds = [{name: seconds(*side) for name, side in sides.items()} for _ in range(ROUNDS)]
    return {name: statistics.median(each[name] for each in rounds) for name in sides}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="only the cases whose names hold one of these")
    parser.add_argument("--seed", type=int, default=0, help="any but 0 enlarges the named sizes")
    parser.add_argument("--tune", action="store_true", help="also compare with g.tune")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the ratios here")
    config = parser.parse_args()

    os.environ["OPWEAVE_CACHE_DIR"] = "off"  # It may have tuned kernels, and should get none.
    ratios, losses = {}, []
    for case in (x for x in CASES if any(word in x.name for word in config.words or [""])):
        times = times_of(case, config.seed, config.tune)
        theirs = times.pop("torch")
        cells = "".join(f"  {kind} {theirs / ours:5.2f}" for kind, ours in times.items())
        print(f"{case.name:48} torch {theirs * 1e3:7.2f} ms{cells}", flush=True)
        kinds = [kind for kind in times if not kind.startswith("tuned")]
        ratios |= {f"{case.name} ({kind})": theirs / times[kind] for kind in kinds}
        losses += [times[kind] / times[f"tuned {kind}"] for kind in kinds if config.tune]
    geomean = statistics.geometric_mean(min(ratio, MOST) for ratio in ratios.values())
    print(f"geomean {geomean:.2f} and min {min(ratios.values()):.2f} over {len(ratios)} timings")
    if untuned := losses and statistics.geometric_mean(losses):
        print(f"untuned, they take {untuned:.3f} times as long as tuned")
    if config.json:
        setup = {"cpu": processor(), "threads": torch.get_num_threads(), "arguments": sys.argv[1:]}
        results = {"geomean": geomean, "untuned": untuned or None, "ratios": ratios}
        config.json.write_text(json.dumps(setup | results, indent=1) + "\n")


if __name__ == "__main__":
    main()
