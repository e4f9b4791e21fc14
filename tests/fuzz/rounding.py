"""How the reference computes floats: by PyTorch in float64, rounded once for each op.

With `noise`, an op also makes errors of the size that docs/numerics.md allows. Many such runs show
how far each result of a program may stray, through cancellation, ties and thresholds alike.
"""

import numpy as np
import torch

from fuzz.program import DTYPES, FLOATS, NAMES

LARGEST = 1e15  # No sum of squares of such numbers overflows in f32.


class UnfitError(Exception):
    """A statement does not suit its operands, or has no one right answer for them."""


def require(condition):
    if not condition:
        raise UnfitError


def is_float(x):
    return isinstance(x, np.ndarray | np.generic) and NAMES.get(x.dtype) in FLOATS


def rounded(x, dtype):
    if dtype == DTYPES["bf16"]:  # ml_dtypes rounds twice, by way of f32.
        step = np.maximum(np.frexp(x)[1], -125) - 8
        x = np.ldexp(np.rint(np.ldexp(x, -step)), step)
    return np.asarray(x).astype(dtype)


def promoted(*operands):
    """Arrays and Python scalars in their common dtype."""
    dtypes = [x.dtype for x in operands if hasattr(x, "dtype")]
    fitting = [wide for wide in dtypes if all(_holds(wide, narrow) for narrow in dtypes)]
    require(fitting)
    return [np.asarray(x).astype(fitting[0]) for x in operands]


def _holds(wide, narrow):
    if wide == narrow or narrow.kind == "b":
        return True
    return wide.itemsize > narrow.itemsize and (
        NAMES[wide] in FLOATS or narrow.kind in ("u", "i" if wide.kind == "i" else "u")
    )


class Noise:
    """Errors of up to `ulps` units in the last place of the type that an op computes in."""

    def __init__(self, seed, ulps):
        self.rng, self.ulps = np.random.default_rng(seed), ulps

    def __call__(self, x, dtype, errs):
        limits = np.finfo(np.float64 if dtype == np.float64 else np.float32)
        size = np.where(np.isfinite(x), np.abs(x), 0)
        scale = {"exact": 0, "absolute": size + 1, "largest": size.max(initial=0)}.get(errs, size)
        x = x + scale * (self.rng.uniform(-1, 1, x.shape) * self.ulps * float(limits.eps))
        if (tiny := np.abs(x) < 1024 * float(limits.smallest_normal)).any():
            # A subnormal factor may be flushed, and a zero has either sign.
            x = x * np.where(tiny, self.rng.choice([-0.0, 0.0, 1, 2], x.shape), 1)
        return np.asarray(x)

    def cancelled(self, exact, noisy):
        """What is no larger than its error may come out as exactly 0."""
        lost = np.abs(noisy - exact) > np.abs(exact) / 2
        return np.where(lost & (self.rng.random(lost.shape) < 0.3), noisy * 0, noisy)


def _largest(x):
    return np.abs(x).max(initial=0, where=np.isfinite(x))


def computed(function, integers=None, operands=1, errs="inputs", finite=False):
    """A reference op from a PyTorch function for floats, and a NumPy one for other dtypes.

    The first `operands` arguments are promoted. `errs` is "exact", or what errors scale with: the
    "result" alone, also the "inputs", and also the result's "largest" element, or 1 if they are
    "absolute". With `finite`, the op leaves open what an infinity or a NaN gives.
    """

    def op(reference, *args, **kwargs):
        args = [*promoted(*args[:operands]), *args[operands:]]
        dtype, noise = args[0].dtype, reference.noise
        if not is_float(args[0]):
            require(integers)
            return np.asarray(integers(*args, **kwargs)).astype(dtype)

        def evaluate(disturbed):
            def to_torch(x):
                if not is_float(x):
                    return torch.from_numpy(np.array(x)) if hasattr(x, "dtype") else x
                x = np.array(x, np.float64, order="C")
                if reference.strict:
                    require(_largest(x) <= LARGEST and (not finite or np.isfinite(x).all()))
                return torch.from_numpy(noise(x, dtype, "inputs") if disturbed else x)

            named = {name: to_torch(x) for name, x in kwargs.items()}
            return function(*map(to_torch, args), **named).numpy()

        result = evaluate(disturbed=False)
        require(not reference.strict or _largest(result) <= LARGEST)
        reference.largest = max(reference.largest, _largest(result))
        if noise:
            moved = result if errs in ("exact", "result") else evaluate(disturbed=True)
            result = noise.cancelled(result, noise(moved, dtype, errs))
        return rounded(result, dtype)

    return op
