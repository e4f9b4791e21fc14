"""PTX's instructions on registers, for NumPy arrays with an element for each thread."""

import operator

import ml_dtypes
import numpy as np

TYPES = {
    **{f"{kind}{8 * n}": np.dtype(f"u{n}") for kind in "bu" for n in (1, 2, 4, 8)},
    **{f"s{8 * n}": np.dtype(f"i{n}") for n in (1, 2, 4, 8)},
    **{f"f{8 * n}": np.dtype(f"f{n}") for n in (2, 4, 8)},
    "bf16": np.dtype(ml_dtypes.bfloat16),
    "pred": np.dtype(bool),
}
_PLAIN = {
    "add": np.add, "sub": np.subtract, "neg": np.negative, "abs": np.abs, "sqrt": np.sqrt,
    "and": operator.and_, "or": operator.or_, "xor": operator.xor, "not": np.invert,
    "min": np.fmin, "max": np.fmax, "rem": np.fmod, "rcp": np.reciprocal,
    "copysign": lambda sign, x: np.copysign(x, sign),
}  # fmt: skip
_ROUNDINGS = {"rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil, "rni": np.rint}


def typed(bits, dtype):
    return bits.astype(f"u{dtype.itemsize}").view(dtype)


def bits_of(x):
    """Signed integers are extended, as a load or a conversion into a wider register does."""
    return (x if x.dtype.kind in "iub" else x.view(f"u{x.dtype.itemsize}")).astype(np.uint64)


def _fma(a, b, c):
    """In long doubles, whose products of half-length parts are exact."""
    ah, bh = ((x.astype("f8").view("u8") >> 27 << 27).view("f8").astype("g") for x in (a, b))
    exact = (ah * bh + c) + (ah * (b - bh) + (a - ah) * bh) + (a - ah) * (b - bh)
    return np.where(np.isfinite(exact) & (exact != 0), exact, a.astype("g") * b + c).astype(a.dtype)


def _product(a, b, parts):
    if "wide" in parts:
        wide = f"{a.dtype.kind}{2 * a.dtype.itemsize}"
        return a.astype(wide) * b.astype(wide)
    if "hi" in parts:
        return (a.astype(object) * b.astype(object) >> 8 * a.dtype.itemsize).astype(a.dtype)
    return a * b


def _compare(how, a, b):
    unordered = (a != a) | (b != b)
    if how in ("nan", "num"):
        return unordered == (how == "nan")
    holds = getattr(operator, how[:2])(a, b)
    return holds | unordered if how.endswith("u") else holds & ~unordered


def compute(name, parts, sources):
    """The bits of the result. `parts` are the words after the name, and `sources` are bits."""
    kinds = [TYPES[part] for part in parts if part in TYPES]
    x = [typed(source, kinds[-1]) for source in sources]
    if name == "cvt":
        rounding = next((_ROUNDINGS[part] for part in parts if part in _ROUNDINGS), lambda x: x)
        return bits_of(rounding(x[0]).astype(kinds[0]))
    if name == "setp":
        return bits_of(_compare(parts[0], *x))
    if name == "selp":
        return np.where(sources[2], sources[0], sources[1])
    if name in ("shl", "shr"):
        wide = x[0].astype(f"{x[0].dtype.kind}8")
        count = np.minimum(typed(sources[1], TYPES["u32"]), 64).astype(wide.dtype)
        return bits_of(wide << count if name == "shl" else wide >> count)
    if name == "shf":
        both, count = bits_of(x[1]) << 32 | x[0], sources[2] & 31
        return both << count >> 32 if "l" in parts else both >> count
    if name == "bfe":
        start, length = (source.astype("i8") & 255 for source in sources[1:])
        top = (sources[0] << (64 - start - length).astype("u8")).view(f"{x[0].dtype.kind}8")
        return bits_of(top >> (64 - length).astype(top.dtype))
    if name == "prmt":
        both, picks = bits_of(x[1]) << 32 | x[0], [sources[2] >> 4 * i & 15 for i in range(4)]
        picked = [both >> 8 * (pick & 7) & 255 for pick in picks]
        signs = (np.where(p & 8, (b >> 7) * 255, b) for p, b in zip(picks, picked, strict=True))
        return sum(byte << 8 * i for i, byte in enumerate(signs))
    if name in ("mul", "mad"):
        product = _product(x[0], x[1], parts)
        return bits_of(product + typed(sources[2], product.dtype) if name == "mad" else product)
    if name == "div":
        return bits_of(x[0] / x[1] if x[0].dtype.kind == "f" else (x[0] - np.fmod(*x)) // x[1])
    result = _fma(*x) if name == "fma" else _PLAIN[name](*x)
    return bits_of(np.maximum(result, 0) if "relu" in parts else result)
