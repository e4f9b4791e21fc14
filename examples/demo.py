"""A small classifier, compiled by opweave and run beside the same model in NumPy."""

import sys
import time
import timeit
from collections.abc import Callable
from typing import Any

import numpy as np

from opweave import dsl
from opweave.dsl import ops

FEATURES, HIDDEN, CLASSES = 256, 1024, 10
BATCHES = (1, 32, 512)
EPSILON = 1e-5
TOLERANCE = 1e-4

rng = np.random.default_rng(0)


def random(*shape: int, scale: float = 1.0) -> Any:
    return rng.standard_normal(shape, np.float32) * scale


gamma, beta = 1 + random(FEATURES, scale=0.1), random(FEATURES, scale=0.1)
w1, b1 = random(FEATURES, HIDDEN, scale=FEATURES**-0.5), random(HIDDEN, scale=0.1)
w2, b2 = random(HIDDEN, CLASSES, scale=HIDDEN**-0.5), random(CLASSES, scale=0.1)


@dsl.graph(inputs=[f"f32[batch, {FEATURES}]"])
def classify(x: Any) -> Any:
    hidden = ops.gelu(ops.layer_norm(x, gamma, beta, EPSILON) @ w1 + b1, "tanh")
    return ops.softmax(hidden @ w2 + b2)


def classify_in_numpy(x: Any) -> Any:
    centered = x - x.mean(-1, keepdims=True)
    normal = centered / np.sqrt((centered * centered).mean(-1, keepdims=True) + EPSILON)
    h = (normal * gamma + beta) @ w1 + b1
    hidden = 0.5 * h * (1 + np.tanh((2 / np.pi) ** 0.5 * (h + 0.044715 * h * h * h)))
    logits = hidden @ w2 + b2
    weights = np.exp(logits - logits.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def microseconds(model: Callable[[Any], Any], x: Any) -> float:
    time.sleep(0.15)  # The other library's threads spin for a while after its last call.
    return min(timeit.repeat(lambda: model(x), number=5, repeat=20)) / 5 * 1e6


def main() -> int:
    print(
        f"Model: layer_norm, linear {FEATURES}x{HIDDEN}, gelu, linear {HIDDEN}x{CLASSES}, softmax"
    )
    started = time.perf_counter()
    kernels = classify.compile().kernels
    print(f"Ready for every batch size in {time.perf_counter() - started:.2f} s")
    print(f"{len(kernels)} kernels: {', '.join(kernels)}\n")

    x = random(1, FEATURES)
    with np.printoptions(precision=4, suppress=True, linewidth=100):
        print("opweave", np.asarray(classify(x))[0])
        print("NumPy  ", classify_in_numpy(x)[0])

    print(f"\n{'batch':>5} {'opweave':>12} {'NumPy':>12} {'speed-up':>9} {'largest error':>14}")
    errors = []
    for batch in BATCHES:
        x = random(batch, FEATURES)
        errors.append(np.abs(np.asarray(classify(x)) - classify_in_numpy(x)).max())
        ours, numpys = microseconds(classify, x), microseconds(classify_in_numpy, x)
        print(f"{batch:5} {ours:9.1f} us {numpys:9.1f} us {numpys / ours:8.1f}x {errors[-1]:14.1e}")
    print(f"\nCompiles: {classify.cache_info().misses}")
    return 0 if np.max(errors) <= TOLERANCE else 1


if __name__ == "__main__":
    sys.exit(main())
