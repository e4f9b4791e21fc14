"""Times the factorisations beside NumPy's LAPACK, and compares their residuals.

NumPy has no LU, so SciPy's stands in. NumPy computes f32 matrices in f64.
"""

import argparse
import statistics
import time

import numpy as np
import scipy.linalg

import opweave.numpy as xp


def relative(error, *factors):
    """The largest over the batch of an error's norm, over those of what made it."""
    size = np.prod([np.linalg.norm(x, axis=(-2, -1)) for x in factors], axis=0)
    return (np.linalg.norm(error, axis=(-2, -1)) / size).max()


def off_unitary(q):
    eye = np.eye(q.shape[-1])
    return relative(q.mT @ q - eye, eye)


def lu_residual(a, packed, pivots):
    a, rows = a.reshape(-1, *a.shape[-2:]).copy(), np.arange(a.size // a.shape[-1] ** 2)
    for j, pivot in enumerate(pivots.astype(int).reshape(len(a), -1).T):
        a[rows, j], a[rows, pivot] = a[rows, pivot], a[rows, j].copy()
    return relative((np.tril(packed, -1) + np.eye(a.shape[-1])) @ np.triu(packed) - a, a)


# Each has the kinds of its operands, and the residual of those and the results.
CASES = {
    "cholesky": (["definite"], lambda a, low: relative(low @ low.mT - a, a)),
    "lu_factor": (["general"], lu_residual),
    "qr": (["general"], lambda a, q, r: max(relative(q @ r - a, a), off_unitary(q))),
    "solve": (["general", "column"], lambda a, b, x: relative(a @ x - b, a, x)),
    "inv": (["general"], lambda a, x: relative(a @ x - np.eye(a.shape[-1]), a, x)),
    "eigh": (
        ["symmetric"],
        lambda a, w, v: max(relative(a @ v - v * w[..., None, :], a), off_unitary(v)),
    ),
    "svd": (
        ["general"],
        lambda a, u, s, vh: max(
            relative(u * s[..., None, :] @ vh - a, a), *map(off_unitary, (u, vh))
        ),
    ),
}


def operand(kind, shape, dtype, rng):
    x = rng.standard_normal((*shape[:-1], 1) if kind == "column" else shape)
    if kind == "definite":
        x = x @ x.mT / shape[-1] + 0.01 * np.eye(shape[-1])
    return (x + x.mT if kind == "symmetric" else x).astype(dtype)


def seconds(function, args):
    """The median of a few calls, once the other side's threads have stopped spinning."""
    time.sleep(0.12)
    times = []
    while len(times) < 2 or (sum(times) < 0.15 and len(times) < 200):
        start = time.perf_counter()
        function(*args)
        times.append(time.perf_counter() - start)
    return statistics.median_low(times)


def compare(name, shape, dtype, eager):
    kinds, residual = CASES[name]
    rng = np.random.default_rng(0)
    args = [operand(kind, shape, dtype, rng) for kind in kinds]
    theirs = scipy.linalg.lu_factor if name == "lu_factor" else getattr(np.linalg, name)
    ours = getattr(xp.linalg, name) if eager else xp.jit(getattr(xp.linalg, name))
    residuals = [
        residual(*(np.asarray(x, float) for x in (*args, *xp.tree_leaves(function(*args)))))
        for function in (ours, theirs)
    ]
    times = [seconds(ours, [*map(xp.asarray, args)]), seconds(theirs, args)]
    print(
        f"{name:10}{np.dtype(dtype).name:9}{' x '.join(map(str, shape)):17}"
        f"{times[0] * 1e3:10.3f} ms{times[1] / times[0]:8.2f} x speed"
        f"{residuals[0] / residuals[1]:8.1f} x residual",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(CASES), metavar="NAME")
    parser.add_argument("--orders", type=int, nargs="*", default=[200, 700, 2000])
    parser.add_argument(
        "--small", type=int, nargs="*", default=[3, 8, 16], help="orders in batches"
    )
    parser.add_argument("--batch", type=int, default=4096)
    parser.add_argument("--dtypes", nargs="+", default=["float32", "float64"])
    parser.add_argument("--eager", action="store_true", help="with symbolic sizes, as without jit")
    options = parser.parse_args()
    shapes = [(n, n) for n in options.orders] + [(options.batch, n, n) for n in options.small]
    for name in options.names:
        for dtype in options.dtypes:
            for shape in shapes:
                compare(name, shape, dtype, options.eager)


if __name__ == "__main__":
    main()
