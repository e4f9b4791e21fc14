"""How the reference computes floats: by PyTorch in float64, rounded once for each op.

With `noise`, an op also makes errors of the size that docs/numerics.md allows. Many such runs show
how far each result of a program may stray, through cancellation, ties and thresholds alike.
Each part of a complex number errs by as much as its modulus would.
"""

import numpy as np
import torch

from fuzz.program import COMPLEX, DTYPES, FLOATS, NAMES, PARTS, paired

LARGEST = 1e15  # No sum of squares of such numbers overflows in f32.


class UnfitError(Exception):
    """A statement does not suit its operands, or has no one right answer for them."""


def require(condition):
    if not condition:
        raise UnfitError


def is_float(x):
    return isinstance(x, np.ndarray | np.generic) and NAMES.get(x.dtype) in FLOATS


def is_complex(x):
    return isinstance(x, np.ndarray | np.generic) and NAMES.get(x.dtype) in COMPLEX


def is_inexact(x):
    return is_float(x) or is_complex(x)


def real_dtype(dtype):
    return DTYPES[PARTS.get(NAMES[dtype], NAMES[dtype])]


def rounded(x, dtype):
    """With the precision of `dtype`. It stays real or complex, as it is."""
    dtype = real_dtype(dtype)
    if is_complex(x):
        return paired(rounded(x.real, dtype), rounded(x.imag, dtype))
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
    if NAMES[wide] in COMPLEX:
        return _holds(real_dtype(wide), real_dtype(narrow))
    return wide.itemsize > narrow.itemsize and (
        NAMES[wide] in FLOATS or narrow.kind in ("u", "i" if wide.kind == "i" else "u")
    )


class Noise:
    """Errors of up to `ulps` units in the last place of the type that an op computes in."""

    def __init__(self, seed, ulps):
        self.rng, self.ulps = np.random.default_rng(seed), ulps
        # A number on an axis often stays there, and errors may grow faster along it than beside it.
        self.keeps_axes = seed % 5 == 4

    def __call__(self, x, dtype, errs):
        limits = np.finfo(np.float64 if real_dtype(dtype) == np.float64 else np.float32)
        size = np.where(np.isfinite(x), np.abs(x), 0)
        scale = {"exact": 0, "absolute": size + 1, "largest": size.max(initial=0)}.get(errs, size)
        if is_complex(x):
            parts = [(part, (part != 0) | (not self.keeps_axes)) for part in (x.real, x.imag)]
            return paired(*(self._moved(part, scale * moves, limits) for part, moves in parts))
        return self._moved(x, scale, limits)

    def _moved(self, x, scale, limits):
        x = x + scale * (self.rng.uniform(-1, 1, x.shape) * self.ulps * float(limits.eps))
        if (tiny := np.abs(x) < 1024 * float(limits.smallest_normal)).any():
            # A subnormal factor may be flushed, and a zero has either sign.
            x = x * np.where(tiny, self.rng.choice([-0.0, 0.0, 1, 2], x.shape), 1)
        return np.asarray(x)

    def cancelled(self, exact, noisy):
        """What is no larger than its error may come out as exactly 0."""
        if is_complex(exact):
            whole = np.rint(exact)  # So may a quotient come out as 1, which is a pole of `atanh`.
            lost = np.abs(noisy - exact) > np.abs(whole - exact)
            noisy = np.where(lost & (self.rng.random(lost.shape) < 0.3), whole, noisy)
            return paired(
                *(self.cancelled(part(exact), part(noisy)) for part in (np.real, np.imag))
            )
        lost = np.abs(noisy - exact) > np.abs(exact) / 2
        return np.where(lost & (self.rng.random(lost.shape) < 0.3), noisy * 0, noisy)


def _largest(x):
    return np.abs(x).max(initial=0, where=np.isfinite(x))


def _is_tame(x, finite=False):
    return _largest(x) <= LARGEST and (np.isfinite(x).all() or not (finite or is_complex(x)))


def computed(function, integers=None, operands=1, errs="inputs", finite=False):
    """A reference op from a PyTorch function for floats, and a NumPy one for other dtypes.

    The first `operands` arguments are promoted. `errs` is "exact", or what errors scale with: the
    "result" alone, also the "inputs", and also the result's "largest" element, or 1 if they are
    "absolute". With `finite`, the op leaves open what an infinity or a NaN gives. So does every op
    on complex numbers, whose inputs always err, since the sign of a zero picks the side of a cut.
    """

    def op(reference, *args, **kwargs):
        args = [*promoted(*args[:operands]), *args[operands:]]
        dtype, noise = args[0].dtype, reference.noise
        if not is_inexact(args[0]):
            require(integers)
            return np.asarray(integers(*args, **kwargs)).astype(dtype)

        def evaluate(disturbed):
            def to_torch(x):
                if not is_inexact(x):
                    return torch.from_numpy(np.array(x)) if hasattr(x, "dtype") else x
                x = np.array(x, np.complex128 if is_complex(x) else np.float64, order="C")
                require(not reference.strict or _is_tame(x, finite))
                return torch.from_numpy(noise(x, dtype, "inputs") if disturbed else x)

            named = {name: to_torch(x) for name, x in kwargs.items()}
            return function(*map(to_torch, args), **named).numpy()

        result = evaluate(disturbed=False)
        require(not reference.strict or _is_tame(result))
        reference.largest = max(reference.largest, _largest(result))
        if noise:
            same = errs in ("exact", "result") and not is_complex(args[0])
            moved = result if same else evaluate(disturbed=True)
            result = noise.cancelled(result, noise(moved, dtype, errs))
        return rounded(result, dtype)

    return op
