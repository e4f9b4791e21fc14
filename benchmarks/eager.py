"""Times warm eager ops on small arrays, beside JAX's."""

import statistics
import time
import timeit

import jax
import jax.numpy as jnp
import numpy as np

import opweave.numpy as xp

EXPRESSIONS = """
    x + y ; x * 2.0 ; x + v ; x > y ; -x ; x ** 2 ; np.exp(x) ; np.maximum(x, 0) ; x.sum()
    x.mean(0) ; x.max(1) ; x.std() ; x.argmax() ; x @ y ; x @ v ; x.T ; x.reshape(-1) ; x[1]
    x[1:, ::2] ; v[k] ; x.at[0].set(1.0) ; np.where(b, x, y) ; np.concatenate([x, y]) ; np.sort(v)
    np.cumsum(v) ; x.astype(np.int32) ; np.zeros(8) ; np.arange(8) ; np.clip(x, 0, 1)
    np.einsum("ij,jk", x, y) ; np.linalg.norm(v) ; np.linalg.solve(x, v) ; np.fft.fft(v)
"""


def microseconds(module, expression, arrays):
    """The median over a few runs of many calls. Only each run's last call is waited for."""
    names = {"np": module} | {name: module.asarray(x) for name, x in arrays.items()}
    timer = timeit.Timer(expression, globals=names)
    times = []
    for count in (1, *[300] * 7):
        start = time.perf_counter()
        timer.timeit(count)
        eval(expression, names).block_until_ready()
        times.append((time.perf_counter() - start) / (count + 1) * 1e6)
    return statistics.median(times[1:])


def main():
    rng = np.random.default_rng(0)
    x, y = rng.standard_normal((2, 8, 8), np.float32)
    arrays = {"x": x, "y": y, "v": x[0], "b": x > 0, "k": np.int32([3, 1, 4])}
    ratios = []
    with jax.default_device(jax.devices("cpu")[0]):
        for expression in filter(None, map(str.strip, EXPRESSIONS.replace("\n", ";").split(";"))):
            ours, theirs = (microseconds(module, expression, arrays) for module in (xp, jnp))
            ratios.append(theirs / ours)
            print(f"{expression:28}{ours:7.1f} us, JAX {theirs:7.1f} us{ratios[-1]:7.2f} x")
    print(f"geometric mean {statistics.geometric_mean(ratios):.2f}, lowest {min(ratios):.2f}")


if __name__ == "__main__":
    main()
