"""Real models under torch.compile: opweave, live and frozen, beside eager mode and Inductor.

Each model and backend gets a process of its own, with empty caches, and then a second one that
finds them full. opweave runs with fallback off, and its outputs must be within TOLERANCE of eager
PyTorch's. Gradients are small, so their error is taken relative to the largest of each tensor.
See docs/pytorch.md.
"""

import argparse
import itertools
import json
import os
import resource
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from run import environment

TOLERANCE = 1e-3
TOKENS, NEW_TOKENS, ROUNDS = 128, 32, 5
TEXT = (
    "A compiler turns a program that people can read into one that a machine can run. It first "
    "checks that the text makes sense, and builds a picture of what has to be computed. Then it "
    "looks for work that need not be done at all, and for steps that can share one trip through "
    "memory. Only at the very end does it choose instructions and registers. Most of this is "
    "hidden from the author, who sees just the time that the build takes and the speed of the "
    "result. When either is poor, a profile usually shows one or two places that deserve a closer "
    "look, and the rest can be left alone. Good tools make that search short, because they say "
    "which line each cost came from."
)
OURS = {
    "opweave": {"backend": "opweave", "options": {"fallback": False}},
    "opweave-frozen": {"backend": "opweave", "options": {"fallback": False, "freeze": True}},
}
PEERS = {
    "inductor": {"backend": "inductor"},
    "inductor-frozen": {"backend": "inductor", "options": {"freezing": True}},
}
BACKENDS = OURS | PEERS | {"eager": {"disable": True}}
STARTS = ("cold start", "warm start")
MEGABYTE = 2**20 if sys.platform == "darwin" else 2**10  # In the unit of `ru_maxrss`.


def load(kind, name, **options):
    import torch
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    return getattr(transformers, kind).from_pretrained(name, dtype=torch.float32, **options).eval()


def tokens(name, count):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt").input_ids[:, :count]


# Each workload gives a model and a function that runs it and returns its outputs.
def resnet50():
    import torch

    model = load("AutoModelForImageClassification", "microsoft/resnet-50").requires_grad_(False)
    image = torch.randn(1, 3, 224, 224)
    return model, lambda: [model(image).logits]


def distilbert():
    name = "distilbert/distilbert-base-uncased"
    model, ids = load("AutoModel", name).requires_grad_(False), tokens(name, TOKENS)
    mask = ids.new_ones(ids.shape)
    return model, lambda: [model(ids, attention_mask=mask).last_hidden_state]


def gpt2():
    name = "openai-community/gpt2"
    model, ids = load("AutoModelForCausalLM", name).requires_grad_(False), tokens(name, TOKENS)
    return model, lambda: [model(ids, use_cache=False).logits]


def smollm2():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model, ids = load("AutoModelForCausalLM", name).requires_grad_(False), tokens(name, 32)
    options = {
        "attention_mask": ids.new_ones(ids.shape),
        "cache_implementation": "static",
        "do_sample": False,
        "min_new_tokens": NEW_TOKENS,
        "max_new_tokens": NEW_TOKENS,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    return model, lambda: list(model.generate(ids, **options).logits)


def distilbert_step():
    """The loss and every gradient. Dropout is off, since each backend draws its own numbers."""
    import torch

    name = "distilbert/distilbert-base-uncased"
    model = load("AutoModelForSequenceClassification", name, num_labels=2)
    ids, labels = tokens(name, TOKENS).view(4, -1), torch.tensor([0, 1, 1, 0])
    mask = (torch.arange(ids.shape[1]) < torch.tensor([[32], [20], [27], [9]])).long()

    def step():
        model.zero_grad()
        loss = model(ids, attention_mask=mask, labels=labels).loss
        loss.backward()
        return [loss.detach(), *(parameter.grad for parameter in model.parameters())]

    return model, step


INFERENCE = {f.__name__: f for f in (resnet50, distilbert, gpt2, smollm2)}
WORKLOADS = INFERENCE | {"distilbert_step": distilbert_step}


def timed(run):
    start = time.perf_counter()
    outputs = run()
    return time.perf_counter() - start, outputs


def largest_error(outputs, expected, relative):
    import torch

    # A key's bias has a gradient of 0, which leaves nothing but rounding to be relative to.
    errors = [
        (got - want).abs().max() / (want.abs().max().clamp(min=1e-4) if relative else 1)
        for got, want in zip(outputs, expected, strict=True)
    ]
    return torch.stack(errors).max().item()  # Unlike Python's max, it keeps a NaN.


def serve(workload, backend, device):
    """Compiles and checks, then times one round for each line on standard input."""
    import torch

    channel, sys.stdout = sys.stdout, sys.stderr
    torch.set_grad_enabled(workload not in INFERENCE)
    model, run = WORKLOADS[workload]()
    expected = run()
    if backend in OURS:
        BACKENDS[backend]["options"]["device"] = device
    first, outputs = timed(lambda: compiled_in_place(model, BACKENDS[backend]) or run())
    error = largest_error(outputs, expected, relative=workload not in INFERENCE)
    del outputs, expected
    run()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / MEGABYTE
    print(json.dumps({"first": first, "error": error, "peak": peak}), file=channel, flush=True)
    for _ in sys.stdin:
        times = [timed(run)[0]]
        while sum(times) < 0.5:
            times.append(timed(run)[0])
        print(json.dumps(statistics.median(times)), file=channel, flush=True)


def compiled_in_place(model, settings):
    import torch

    model.forward = torch.compile(model.forward, fullgraph=True, **settings)


class Worker:
    """It is kept stopped between rounds, so that its idle threads take nothing from the others."""

    def __init__(self, workload, backend, config, cache):
        command = [sys.executable, __file__, "--serve", workload, backend, config.device]
        self.name, pipe = f"{workload} with {backend}", subprocess.PIPE
        self.process = subprocess.Popen(
            command, stdin=pipe, stdout=pipe, text=True, env=environment(config.threads, cache)
        )

    def answer(self):
        if not (line := self.process.stdout.readline()):
            sys.exit(f"{self.name} failed")
        self.process.send_signal(signal.SIGSTOP)
        return json.loads(line)

    def round(self):
        self.process.send_signal(signal.SIGCONT)
        print(file=self.process.stdin, flush=True)
        return self.answer()

    def close(self):
        self.process.send_signal(signal.SIGCONT)
        self.process.communicate()


def measure(workload, backends, config):
    """Each backend's figures. Their rounds alternate, so that a drift affects all alike."""
    workers, results = {}, {}
    with tempfile.TemporaryDirectory(prefix="bench-") as scratch:
        try:
            for backend in backends:
                (cache := Path(scratch, backend)).mkdir()
                workers[backend] = Worker(workload, backend, config, cache)
                results[backend] = workers[backend].answer()
            rounds = [[worker.round() for worker in workers.values()] for _ in range(ROUNDS)]
        finally:
            for worker in workers.values():
                worker.close()
        for backend in backends:
            worker = Worker(workload, backend, config, Path(scratch, backend))
            results[backend]["warm first"] = worker.answer()["first"]
            worker.close()
    for result, times in zip(results.values(), zip(*rounds, strict=True), strict=True):
        result["time"] = statistics.median(times)
        result["cold start"] = result["first"] - result["time"]
        result["warm start"] = result["warm first"] - result["time"]
    return results


def compare(found, ours, peer):
    ratios = {"speed": {name: r[peer]["time"] / r[ours]["time"] for name, r in found.items()}}
    for start in STARTS if peer in PEERS else ():
        ratios[start] = {name: r[ours][start] / r[peer][start] for name, r in found.items()}
    for label, each in ratios.items() if found else ():
        listed = ", ".join(f"{name} {ratio:.2f}" for name, ratio in each.items())
        mean = statistics.geometric_mean(each.values())
        print(f"\n{ours}'s {label} over {peer}'s: {listed}; geometric mean {mean:.2f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=["inductor"])
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--device", default="cpu", help="opweave's device")
    parser.add_argument("--serve", nargs=3, help=argparse.SUPPRESS)
    config = parser.parse_args()
    if config.serve:
        return serve(*config.serve)
    print("| Model | Backend | Largest error | Call (ms) | Peak (MB) | Cold (s) | Warm (s) |")
    print("|---|---|---|---|---|---|---|")
    found = {}
    for workload in config.models:
        backends = [*OURS, *config.peers]
        backends = [x for x in backends if workload in INFERENCE or "frozen" not in x]
        found[workload] = measure(workload, [*backends, "eager"], config)
        for backend, result in found[workload].items():
            figures = f"{result['error']:.1e} | {result['time'] * 1e3:.1f} | {result['peak']:.0f}"
            starts = " | ".join("" if backend == "eager" else f"{result[x]:.1f}" for x in STARTS)
            print(f"| {workload} | {backend} | {figures} | {starts} |", flush=True)
    for ours, peer in itertools.product(OURS, [*config.peers, "eager"]):
        compare({name: r for name, r in found.items() if name in INFERENCE}, ours, peer)
    if wrong := [
        f"{name} with {ours}"
        for name, results in found.items()
        for ours in OURS
        if ours in results and not results[ours]["error"] <= TOLERANCE
    ]:
        sys.exit(f"further than {TOLERANCE} from eager: {', '.join(wrong)}")


if __name__ == "__main__":
    main()
