"""Many architectures under torch.compile with default options, beside eager mode.

Weights are random, so nothing is downloaded. Each model is run for inference, and for a training
step: the loss, every gradient and AdamW. See docs/pytorch.md.
"""

import argparse
import contextlib
import copy
import json
import statistics
import sys
import time
import warnings

import torch
import transformers
from architecture_cases import CASES

from opweave.frontends.pytorch import reporting

ROUNDS, ROUND_SECONDS = 3, 0.3
# Of the norm of the difference over that of eager mode's result. A unit at the corner of a ReLU
# moves a gradient far more than rounding does, and bf16 has three digits.
TOLERANCES = {"inference": 1e-4, "training": 2e-2, "autocast": 5e-2}


def first_result(model, inputs):
    result = model(**inputs)
    return result if isinstance(result, torch.Tensor) else result[0]


def step_for(name, model, inputs, mode, backend):
    """A function that gives the model's first result, or in training all of its gradients."""
    model = copy.deepcopy(model).train(mode == "training")
    run = torch.compile(first_result, backend=backend, disable=backend == "eager")
    trained = [x for x in model.parameters() if x.requires_grad]
    compiles_update = name.endswith("compiled_step") and backend != "eager"
    optimizer = torch.optim.AdamW(trained, 1e-5, fused=not compiles_update)
    update = torch.compile(optimizer.step, backend=backend) if compiles_update else optimizer.step

    def step():
        autocast = torch.autocast("cpu") if "autocast" in name else contextlib.nullcontext()
        with torch.set_grad_enabled(mode == "training"), autocast:
            result = run(model, inputs).float()
        if mode == "inference":
            return [result]
        optimizer.zero_grad()
        result.sin().mean().backward()
        update()
        return [x.grad for x in trained if x.grad is not None]

    return step


def seconds_of(step):
    start = time.perf_counter()
    step()
    return time.perf_counter() - start


def measure(name, mode, peers):
    torch.manual_seed(0)
    torch._dynamo.reset()
    model, inputs = CASES[name]()
    steps = {x: step_for(name, model, inputs, mode, x) for x in ["opweave", "eager", *peers]}
    with reporting() as report:
        found, expected, *_ = (torch.cat([x.flatten() for x in step()]) for step in steps.values())
    is_random = "dropout" in name and mode == "training"
    times = {backend: [] for backend in steps}
    for _ in range(ROUNDS):  # In turns, so that a busy moment does not fall on one side alone.
        for backend, step in steps.items():
            step()
            these = [seconds_of(step)]
            while sum(these) < ROUND_SECONDS:
                these.append(seconds_of(step))
            times[backend] += these
    return {
        "error": None if is_random else float((found - expected).norm() / expected.norm()),
        "graphs": len(report.graphs),
        "fallbacks": sorted({fallback.op for fallback in report.fallbacks}),
        "ms": {backend: 1e3 * statistics.median(each) for backend, each in times.items()},
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--modes", nargs="+", default=["inference", "training"])
    parser.add_argument("--peers", nargs="*", choices=["inductor"], default=[])
    parser.add_argument("--json", metavar="FILE", help="where to write the figures as well")
    config = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    torch._dynamo.config.allow_rnn = True
    print("| Model | Mode | Error | Graphs | opweave (ms) | Best peer (ms) | Ratio | Fallbacks |")
    print("|---|---|--:|--:|--:|--:|--:|---|")
    results, ratios, wrong = {}, {mode: [] for mode in config.modes}, []
    for name, mode in ((name, mode) for name in config.models for mode in config.modes):
        results[f"{name}/{mode}"] = found = measure(name, mode, config.peers)
        (ours, *others), error = found["ms"].values(), found["error"]
        ratios[mode].append(min(others) / ours)
        if error is not None and not error < TOLERANCES["autocast" if "autocast" in name else mode]:
            wrong.append(f"{name}/{mode}")
        cells = [name, mode, "" if error is None else f"{error:.0e}", found["graphs"]]
        cells += [f"{ours:.1f}", f"{min(others):.1f}", f"{ratios[mode][-1]:.2f}"]
        print("|", " | ".join(map(str, [*cells, " ".join(found["fallbacks"])])), "|", flush=True)
        if config.json:
            with open(config.json, "w") as file:
                json.dump(results, file)
    for mode, each in ratios.items():
        print(
            f"{mode}: geometric mean {statistics.geometric_mean(each):.2f}, least {min(each):.2f}"
        )
    if wrong:
        sys.exit(f"too far from eager mode: {', '.join(wrong)}")


if __name__ == "__main__":
    main()
