"""Elementary functions are within 4 ulp everywhere, and treat special values as NumPy does."""

import math

import numpy as np
import pytest

from opweave import dsl
from opweave.dsl import ops

mpmath = pytest.importorskip("mpmath")

COUNT = 4000
ULPS = 4

pytestmark = [
    pytest.mark.parametrize("dtype", [np.float32, np.float64]),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
]


def by_mpmath(function):
    """A long double reference for a function that NumPy lacks and that is flat beyond 30."""

    def reference(xs):
        with mpmath.workdps(25):
            values = [x if np.isnan(x) else function(float(x)) for x in np.clip(xs, -30, 30)]
            exact = np.array([np.longdouble(str(value)) for value in values])
        return np.where(exact == 0, xs, exact)  # mpmath has no negative zero.

    return reference


REFERENCES = {
    "exp": np.exp,
    "expm1": np.expm1,
    "tanh": np.tanh,
    "log": np.log,
    "log1p": np.log1p,
    "atanh": np.arctanh,
    "erf": by_mpmath(mpmath.erf),
    "erfc": by_mpmath(mpmath.erfc),
    "sin": np.sin,
    "cos": np.cos,
    "acos": np.arccos,
    "exp2": np.exp2,
    "sinh": np.sinh,
    "cosh": np.cosh,
    "log2": np.log2,
    "log10": np.log10,
    "asinh": np.arcsinh,
    "acosh": np.arccosh,
    "cbrt": np.cbrt,
    "tan": np.tan,
    "asin": np.arcsin,
    "atan": np.arctan,
}


def run(name, *operands):
    result = np.asarray(dsl.graph(getattr(ops, name))(*operands))
    assert result.dtype == operands[0].dtype
    return result


def special_values(dtype):
    info = np.finfo(dtype)
    ends = [0, info.smallest_subnormal, info.tiny, info.max, math.inf, math.nan]
    ordinary = [0.5, 1 - info.epsneg, 1, 1 + info.eps, 1.5, 2, 3, 2.0**info.nmant + 1]
    values = np.array(ends + ordinary, dtype)
    return np.concatenate([values, -values])


def special_pairs(dtype):
    return [grid.ravel() for grid in np.meshgrid(special_values(dtype), special_values(dtype))]


def any_floats(rng, dtype, count=COUNT):
    """Random bit patterns, so every exponent is equally likely."""
    values = np.frombuffer(rng.bytes(2 * count * np.dtype(dtype).itemsize), dtype)
    return values[np.isfinite(values)][:count]


def assert_close(actual, exact, operands, ulps=ULPS):
    rounded = exact.astype(actual.dtype)
    spacing = np.spacing(np.minimum(abs(rounded), np.finfo(actual.dtype).max / 2))
    close = (actual == rounded) | (abs(actual - exact) / spacing <= ulps)
    close &= np.signbit(actual) == np.signbit(rounded)
    wrong = np.flatnonzero(~np.where(np.isnan(rounded), np.isnan(actual), close))[:5]
    assert not wrong.size, f"{[x[wrong] for x in operands]}: {actual[wrong]} for {rounded[wrong]}"


def check(name, reference, *operands):
    exact = reference(*(x.astype(np.longdouble) for x in operands))
    assert_close(run(name, *operands), exact, operands)


@pytest.mark.parametrize("name", REFERENCES)
def test_whole_range(name, dtype):
    rng = np.random.default_rng(0)
    count = COUNT // 20 if name.startswith("erf") else COUNT  # mpmath is slow.
    past_underflow = 1.2 * math.log(np.finfo(dtype).max)
    near_one = 1 - 2 ** rng.uniform(-53, 0, count)
    samples = [special_values(dtype), any_floats(rng, dtype, count), near_one, -near_one]
    samples += [rng.uniform(-end, end, count) for end in (1, 4, 11, 28, past_underflow)]
    check(name, REFERENCES[name], np.concatenate(samples).astype(dtype))


@pytest.mark.parametrize("name", ["sin", "cos", "tan"])
def test_near_multiples_of_half_pi(name, dtype):
    multiples = np.round(2 ** np.random.default_rng(1).uniform(0, 50, COUNT)) * (math.pi / 2)
    closest = 16367173 * 2.0**72 if dtype is np.float32 else 6381956970095103 * 2.0**797
    check(name, REFERENCES[name], np.append(multiples, closest).astype(dtype))


@pytest.mark.parametrize(
    ("name", "x", "expected"),
    [
        ("exp", [0, -math.inf], [1, 0]),
        ("expm1", [0, -math.inf], [0, -1]),
        ("tanh", [math.inf, -math.inf], [1, -1]),
        ("erf", [math.inf, -math.inf], [1, -1]),
        ("erfc", [0, math.inf, -math.inf], [1, 0, 2]),
        ("log", [1], [0]),
        ("cos", [0], [1]),
        ("acos", [1], [0]),
    ],
)
def test_exact_values(name, x, expected, dtype):
    assert run(name, np.array(x, dtype)).tolist() == expected


def test_pow_from_underflow_to_overflow(dtype):
    rng = np.random.default_rng(2)
    x = np.concatenate([abs(any_floats(rng, dtype)), rng.uniform(0.5, 2, COUNT).astype(dtype)])
    y = rng.uniform(-1.2, 1.05, x.size) * math.log(np.finfo(dtype).max) / np.log(x)
    check("pow", np.power, x, y.astype(dtype))


def test_pow_special_values(dtype):
    check("pow", np.power, *special_pairs(dtype))


def test_pow_of_small_integers_is_exact(dtype):
    x, y = (grid.ravel() for grid in np.meshgrid(np.arange(-10, 11), np.arange(8)))
    np.testing.assert_array_equal(run("pow", x.astype(dtype), y.astype(dtype)), x**y)


def test_mod_is_exact_for_every_exponent_gap(dtype):
    rng = np.random.default_rng(3)
    x, y = (
        np.concatenate(
            [special, any_floats(rng, dtype), rng.uniform(-end, end, COUNT)], dtype=dtype
        )
        for special, end in zip(special_pairs(dtype), (1000, 3), strict=True)
    )
    assert_close(run("mod", x, y), np.mod(x, y), (x, y), ulps=0)


@pytest.mark.parametrize(("name", "reference"), [("atan2", np.arctan2), ("hypot", np.hypot)])
def test_functions_of_a_point(name, reference, dtype):
    rng = np.random.default_rng(4)
    x, y = (
        np.concatenate([special, any_floats(rng, dtype), rng.uniform(-3, 3, COUNT)], dtype=dtype)
        for special in special_pairs(dtype)
    )
    check(name, reference, x, y)


def test_ldexp_reaches_past_the_range_of_its_power(dtype):
    rng = np.random.default_rng(5)
    x, reach = any_floats(rng, dtype), 3 * np.finfo(dtype).maxexp
    exponent = rng.integers(-reach, reach, x.size)
    assert_close(run("ldexp", x, exponent), np.ldexp(x, exponent), (x, exponent), ulps=1)


@pytest.mark.parametrize(
    ("name", "reference", "ranges", "floor"),
    [
        ("erfinv", mpmath.erfinv, [(-1, 1), (0.9999, 0.999999), (0, 1e-7)], 0),
        ("lgamma", mpmath.loggamma, [(0, 3), (0, 12), (0, 1e-9), (0, 1e9)], 0),
        ("lgamma", lambda x: mpmath.log(abs(mpmath.gamma(x))), [(-3, 0), (-40, 0)], 1),
        ("digamma", mpmath.digamma, [(0, 3), (0, 1e9), (-9, 0)], 1),
        ("i0", lambda x: mpmath.besseli(0, x), [(-25, 25), (0, 91)], 0),
        ("i1", lambda x: mpmath.besseli(1, x), [(-25, 25), (0, 91), (0, 1e-9)], 0),
    ],
)
def test_special_functions_are_within_12_ulp(name, reference, ranges, floor, dtype):
    """Of the result, or where terms cancel, of `floor`."""
    rng = np.random.default_rng(6)
    xs = np.concatenate([rng.uniform(*ends, 30) for ends in ranges], dtype=dtype)
    with mpmath.workdps(25):
        exact = np.array([np.longdouble(str(reference(float(x)))) for x in xs])
    spacing = np.spacing(np.maximum(abs(exact), floor).astype(dtype))
    assert (abs(run(name, xs) - exact) / spacing).max() <= 12
