"""Runs the GPU tests, then times opweave beside PyTorch, eager and compiled, on a CUDA GPU.

python benchmarks/gpu.py [--no-tests] [-k NAME,NAME]
"""

import argparse
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F  # noqa: N812

from opweave import dsl
from opweave.dsl import ops

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT / "examples"))
import gpt2  # noqa: E402

F32, BF16 = torch.float32, torch.bfloat16
TOLERANCES = {F32: 1e-4, BF16: 2e-2}  # Of the largest result.
ROWS, WIDTH = 32768, 4096


class Workload(NamedTuple):
    ours: Callable[..., Any]
    theirs: Callable[..., Any]
    dtype: torch.dtype
    shapes: list[tuple[int, ...]]
    flops: float = 0  # None are counted for a workload that memory limits.


def memory_bound(dtype: torch.dtype) -> dict[str, Workload]:
    big, row = (ROWS, WIDTH), (WIDTH,)
    return {
        "bias_gelu_residual": Workload(
            lambda x, b, y: ops.gelu(x + b, "tanh") + y,
            lambda x, b, y: F.gelu(x + b, approximate="tanh") + y,
            dtype,
            [big, row, big],
        ),
        "swiglu": Workload(
            lambda x, y: ops.silu(x) * y, lambda x, y: F.silu(x) * y, dtype, [big, big]
        ),
        "softmax": Workload(ops.softmax, lambda x: F.softmax(x, -1), dtype, [big]),
        "layer_norm": Workload(
            lambda x, w, b: ops.layer_norm(x, w, b, 1e-5),
            lambda x, w, b: F.layer_norm(x, row, w, b),
            dtype,
            [big, row, row],
        ),
        "column_sum": Workload(
            lambda x: ops.sum(x, 0), lambda x: x.sum(0, keepdim=True), dtype, [big]
        ),
        "transpose_add": Workload(
            lambda x, y: x.T + y, lambda x, y: x.T + y, dtype, [big[::-1], big]
        ),
    }


def product(dtype: torch.dtype, n: int, transposed: bool = False) -> Workload:
    multiply = (lambda a, b: a @ b.T) if transposed else (lambda a, b: a @ b)
    return Workload(multiply, multiply, dtype, [(n, n)] * 2, 2 * n**3)


WORKLOADS = {
    **{f"{name} f32": x for name, x in memory_bound(F32).items()},
    **{f"{name} bf16": x for name, x in memory_bound(BF16).items()},
    "matmul 4096 bf16": product(BF16, 4096),
    "matmul 4096 bf16, a @ b.T": product(BF16, 4096, transposed=True),
    "matmul 8192 bf16": product(BF16, 8192),
    "matmul 4096 f32": product(F32, 4096),
    "causal attention bf16": Workload(
        lambda q, k, v: ops.attention(q, k, v, is_causal=True),
        lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True),
        BF16,
        [(4, 16, 4096, 128)] * 3,
        2 * 64 * 4096**2 * 128,
    ),
}


def seconds(fn: Callable[..., Any], *args: Any, calls: int = 20) -> float:
    """The median of five batches of calls. Each ends when the GPU is idle."""
    times = []
    for _ in range(1 + 5):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            fn(*args)
        torch.cuda.synchronize()
        times.append((time.perf_counter() - start) / calls)
    return statistics.median(times[1:])


def measure(name: str, workload: Workload, copy_rate: float) -> None:
    tensors = [torch.randn(shape, dtype=workload.dtype, device="cuda") for shape in workload.shapes]
    arrays = [dsl.Array(x, "cuda") for x in tensors]
    ours, wanted = dsl.graph(workload.ours, device="cuda"), workload.theirs(*tensors)
    error = (torch.from_dlpack(ours(*arrays)) - wanted).abs().max() / wanted.abs().max()
    if not error <= TOLERANCES[workload.dtype]:
        sys.exit(f"{name}: the results differ from PyTorch's by {error:.1e} of the largest")
    torch.compiler.reset()
    peers = workload.theirs, torch.compile(workload.theirs, dynamic=False)
    own, (eager, compiled) = seconds(ours, *arrays), (seconds(x, *tensors) for x in peers)
    rate = sum(x.nbytes for x in (*tensors, wanted)) / own
    speed = (
        f"{workload.flops / own / 1e12:.0f} TFLOP/s"
        if workload.flops
        else f"{rate / copy_rate:.0%} of copy"
    )
    print(f"| {name} | {own * 1e6:.0f} | {eager / own:.2f} | {compiled / own:.2f} | {speed} |")


def random_gpt2() -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """GPT-2's smallest size. Its speed does not depend on the values of its weights."""
    config = {"model_type": "gpt2", "n_positions": 1024, "n_head": 12, "n_embd": 768}
    shapes = {"wte.weight": (50257, 768), "wpe.weight": (1024, 768)}
    layers = {"ln_1": (768,), "attn.c_attn": (768, 2304), "attn.c_proj": (768, 768)}
    layers |= {"ln_2": (768,), "mlp.c_fc": (768, 3072), "mlp.c_proj": (3072, 768)}
    named = {f"h.{i}.{name}": shape for i in range(12) for name, shape in layers.items()}
    for name, shape in (named | {"ln_f": (768,)}).items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    rng = np.random.default_rng(0)
    weights = {
        name: rng.standard_normal(shape, np.float32) / 25 + ("ln_" in name and "weight" in name)
        for name, shape in shapes.items()
    }
    return config | {"n_layer": 12, "layer_norm_epsilon": 1e-5}, weights


def pytorch_step(weights: dict[str, np.ndarray], length: int) -> Callable[..., torch.Tensor]:
    """One token with a static KV cache, which is the form that CUDA graphs can replay."""
    w = {name: torch.from_numpy(x).cuda() for name, x in weights.items()}
    caches = [torch.zeros(1, 12, length, 64, device="cuda") for _ in range(24)]
    for tensor in (*w.values(), *caches):
        torch._dynamo.mark_static_address(tensor)

    def norm(x: torch.Tensor, name: str) -> torch.Tensor:
        return F.layer_norm(x, (768,), w[f"{name}.weight"], w[f"{name}.bias"])

    def linear(x: torch.Tensor, name: str) -> torch.Tensor:
        return torch.addmm(w[f"{name}.bias"], x, w[f"{name}.weight"])

    def step(both: torch.Tensor) -> torch.Tensor:
        token, position = both[:1], both[1:]
        x = w["wte.weight"][token] + w["wpe.weight"][position]
        seen = (torch.arange(length, device="cuda") <= position)[None]
        for i, (keys, values) in enumerate(zip(caches[::2], caches[1::2], strict=True)):
            q, k, v = linear(norm(x, f"h.{i}.ln_1"), f"h.{i}.attn.c_attn").view(3, 1, 12, 1, 64)
            keys.index_copy_(2, position, k)
            values.index_copy_(2, position, v)
            mixed = F.scaled_dot_product_attention(q, keys, values, seen).view(1, 768)
            x = x + linear(mixed, f"h.{i}.attn.c_proj")
            hidden = F.gelu(linear(norm(x, f"h.{i}.ln_2"), f"h.{i}.mlp.c_fc"), approximate="tanh")
            x = x + linear(hidden, f"h.{i}.mlp.c_proj")
        return norm(x, "ln_f") @ w["wte.weight"].T

    return step


def measure_decoding(count: int = 128) -> None:
    """Greedy tokens. Every engine hands its logits to NumPy, which picks the next token."""
    config, weights = random_gpt2()
    model, step = gpt2.GPT2(config, weights, "cuda"), pytorch_step(weights, count)

    def ours(token: int, position: int) -> Any:
        return model.decode(np.array([token]), position, model.cache)

    def theirs(fn: Callable[..., torch.Tensor]) -> Callable[[int, int], Any]:
        return lambda *both: fn(torch.tensor(both, device="cuda")).cpu()

    def generate(engine: Callable[[int, int], Any]) -> list[int]:
        tokens = [0]
        for position in range(count):
            tokens.append(int(np.asarray(engine(tokens[-1], position)).argmax()))
        return tokens

    torch.compiler.reset()
    engines = [ours, theirs(step), theirs(torch.compile(step, mode="reduce-overhead"))]
    if generate(engines[0]) != generate(engines[1]):
        sys.exit("gpt2: the tokens differ from PyTorch's")
    own, eager, compiled = (seconds(generate, engine, calls=1) / count for engine in engines)
    print(
        f"| GPT-2, one token | {own * 1e6:.0f} | {eager / own:.2f} | {compiled / own:.2f} "
        f"| {1 / own:.0f} tokens/s |"
    )


@torch.no_grad()
def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no-tests", action="store_true", help="only take the timings")
    parser.add_argument("-k", default="", help="only workloads whose name has one of these")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("PyTorch finds no CUDA GPU")
    tests = [
        sys.executable,
        "-m",
        "pytest",
        "-n",
        "auto",
        "-k",
        "cuda",
        ROOT / "tests" / "lowering" / "gpu",
    ]
    if not args.no_tests and (status := subprocess.run(tests).returncode):
        return status
    source = torch.empty(ROWS, WIDTH, device="cuda")
    copy_rate = 2 * source.nbytes / seconds(torch.empty_like(source).copy_, source)
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}", end="; ")
    print(f"a copy moves {copy_rate / 1e9:.0f} GB/s\n")
    print("| Workload | opweave, µs | Eager / opweave | Compiled / opweave | Rate |")
    print("|---|--:|--:|--:|--:|")
    wanted = args.k.split(",")
    for name, workload in WORKLOADS.items():
        if any(part in name for part in wanted):
            measure(name, workload, copy_rate)
    if any(part in "gpt2" for part in wanted):
        measure_decoding()
    return 0


if __name__ == "__main__":
    sys.exit(main())
