"""Forward mode against reverse mode, and against differences of the reference."""

import numpy as np

from fuzz.oracle import Expectation, MismatchError
from fuzz.program import INEXACT, paired
from fuzz.reference import Reference
from fuzz.rounding import is_complex, is_inexact, real_dtype
from opweave import dsl
from opweave.dsl import ops

STEPS = [-2e-6, -3e-7, 0, 4e-7, 1.5e-6]
NEIGHBOURS, ASIDE = 30, 1e-5  # How many points near a mismatch must show it too, and how near.
LARGEST = 1e4  # Past this, cancellation inside a program could outweigh the tolerances.
UNMOVED = 1e6  # Past this, a step loses too many of its digits when it is added to an input.


def _both_modes(program, varied):
    """A graph of the arguments and tangents, which gives primals, tangents and cotangents."""
    names, function = program.parameters, program.function(ops)

    def graph(args, tangents):
        def floats(*primals):
            given = dict(zip(names, args, strict=True)) | dict(zip(varied, primals, strict=True))
            buffers = [_buffer_with(x) if name[0] == "b" else x for name, x in given.items()]
            results = [*function(*buffers), *(x[...] if x.is_buffer else x for x in buffers)]
            return [x for x in results if x.dtype.is_inexact()], results

        primals = [args[names.index(name)] for name in varied]
        _, pushed, results = dsl.jvp(floats, primals, tangents, has_aux=True)
        ys, pullback, _ = dsl.vjp(floats, *primals, has_aux=True)
        cotangents = [_wave(y) for y in ys]
        return results, pushed, cotangents, pullback(cotangents)

    types = [[str(program.inputs[name]) for name in each] for each in (names, varied)]
    return dsl.graph(graph, inputs=types)


def _buffer_with(x):
    buffer = ops.buffer_create(dsl.BufferType(x.dtype, x.shape))
    ops.buffer_store(buffer, x)
    return buffer


def _wave(y):
    """A cotangent. It is made in the graph, since a size may depend on the data."""
    positions = ops.reshape(ops.range(0, y.type.size), y.shape)
    wave = ops.cast(positions * 5 % 7 - 3, y.dtype)
    return wave + 1j if y.dtype.is_complex() else wave


def _tangent(x, rng):
    if is_complex(x):
        return paired(_tangent(x.real, rng), _tangent(x.imag, rng))
    unmoved = np.isfinite(x) & (np.abs(x) > UNMOVED)
    return np.array(np.where(unmoved, 0, rng.normal(size=x.shape)), x.dtype)


def derivatives(program):
    names = program.parameters
    varied = [name for name in names if program.inputs[name].dtype in INEXACT]
    graph = _both_modes(program, varied)
    for call in range(len(program.calls)):
        expected, rng = Expectation(program, call), np.random.default_rng(call)
        given = dict(zip(names, expected.arguments, strict=True))
        tangents = [_tangent(given[name], rng) for name in varied]
        results, *parts = graph(expected.arguments, tangents)
        expected.check(results, f"beside derivatives, call {call}")
        pushed, cotangents, pulled = ([np.asarray(x) for x in part] for part in parts)
        reference = Reference()
        expected.run(reference)
        precise = all(real_dtype(x.dtype) == np.float64 for x in pushed + pulled)
        if reference.largest < LARGEST and precise:
            _check_transposes(tangents, pushed, cotangents, pulled)
            if "stop_gradient" not in str(program):
                direction = dict(zip(varied, tangents, strict=True))
                _check_slopes(expected, [direction.get(name) for name in names], pushed, rng)


def _check_transposes(tangents, pushed, cotangents, pulled):
    """Re <J t, c> = Re <t, J' c>. A slope that is infinite somewhere leaves nothing to compare."""
    forward, backward = (
        np.concatenate([[0.0], *(np.ravel(x * y).real for x, y in zip(xs, ys, strict=True))])
        for xs, ys in ((pushed, cotangents), (tangents, pulled))
    )
    scale = 1 + np.abs(forward).sum() + np.abs(backward).sum()
    if abs(forward.sum() - backward.sum()) > 1e-7 * scale:
        raise MismatchError(f"jvp gives {forward.sum()}, but vjp gives {backward.sum()}")


def _moved(arguments, direction, step):
    return [x if t is None else x + step * t for x, t in zip(arguments, direction, strict=True)]


def _differences(expected, arguments, direction):
    """For each float result, its slopes between the steps, or None if its shape changes."""
    runs = (expected.run(Reference(), _moved(arguments, direction, step)) for step in STEPS)
    for ys in zip(*(filter(is_inexact, values) for values in runs), strict=True):
        if len({y.shape for y in ys}) > 1:
            yield None
        else:
            slopes = (np.diff(ys, axis=0).T / np.diff(STEPS)).T
            yield np.where(np.abs(ys[0]) < LARGEST, slopes, np.nan)


def _agree(slopes, slope, tolerance):
    if slopes is None or slopes.shape[1:] != slope.shape:
        return False
    return (np.abs(slopes - slope) < tolerance).all(axis=0)


def _check_slopes(expected, direction, pushed, rng):
    """Only where differences on both sides agree, so away from kinks, jumps and poles."""
    arguments = expected.arguments
    differences = _differences(expected, arguments, direction)
    for i, (found, slopes) in enumerate(zip(pushed, differences, strict=True)):
        if slopes is None or slopes.shape[1:] != found.shape:
            continue
        slope, tolerance = slopes[0], 1e-3 * (1 + np.abs(slopes[0]))
        smooth = _agree(slopes, slope, tolerance / 8)
        wrong = smooth & np.isfinite(found) & (np.abs(found - slope) > tolerance)
        # A kink can have one slope both ways along a line, as the median of three ties has.
        for _ in range(NEIGHBOURS * wrong.any()):
            pairs = zip(arguments, direction, strict=True)
            aside = [None if t is None else _tangent(x, rng) for x, t in pairs]
            nearby = [*_differences(expected, _moved(arguments, aside, ASIDE), direction)][i]
            wrong &= _agree(nearby, slope, tolerance)
        if wrong.any():
            raise MismatchError(f"tangent {i} has {found[wrong][:3]}, not {slope[wrong][:3]}")
