"""Forward mode against reverse mode, and against differences of the reference."""

import numpy as np

from fuzz.oracle import Expectation, MismatchError
from fuzz.program import FLOATS
from fuzz.reference import Reference
from fuzz.rounding import is_float
from opweave import dsl
from opweave.dsl import ops

STEPS = [-2e-6, -3e-7, 0, 4e-7, 1.5e-6]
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
            return [x for x in results if x.dtype.is_float()], results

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
    return ops.cast(positions * 5 % 7 - 3, y.dtype)


def derivatives(program):
    names = program.parameters
    varied = [name for name in names if program.inputs[name].dtype in FLOATS]
    graph = _both_modes(program, varied)
    for call in range(len(program.calls)):
        expected, rng = Expectation(program, call), np.random.default_rng(call)
        given = dict(zip(names, expected.arguments, strict=True))
        tangents = [np.array(rng.normal(size=given[x].shape), given[x].dtype) for x in varied]
        results, *parts = graph(expected.arguments, tangents)
        expected.check(results, f"beside derivatives, call {call}")
        pushed, cotangents, pulled = ([np.asarray(x) for x in part] for part in parts)
        reference = Reference()
        expected.run(reference)
        if reference.largest < LARGEST and all(x.dtype == np.float64 for x in pushed + pulled):
            _check_transposes(tangents, pushed, cotangents, pulled)
            if "stop_gradient" not in str(program):
                direction = dict(zip(varied, tangents, strict=True))
                _check_slopes(expected, [direction.get(name) for name in names], pushed)


def _check_transposes(tangents, pushed, cotangents, pulled):
    """<J t, c> = <t, J' c>. A slope that is infinite somewhere leaves nothing to compare."""
    forward, backward = (
        np.concatenate([[0.0], *(np.ravel(x * y) for x, y in zip(xs, ys, strict=True))])
        for xs, ys in ((pushed, cotangents), (tangents, pulled))
    )
    scale = 1 + np.abs(forward).sum() + np.abs(backward).sum()
    if abs(forward.sum() - backward.sum()) > 1e-7 * scale:
        raise MismatchError(f"jvp gives {forward.sum()}, but vjp gives {backward.sum()}")


def _check_slopes(expected, direction, pushed):
    """Only where differences on both sides agree, so away from kinks, jumps and poles."""
    pairs = zip(expected.arguments, direction, strict=True)
    if any(t is not None and (np.abs(x[np.isfinite(x)]) > UNMOVED).any() for x, t in pairs):
        return

    def moved(step):
        pairs = zip(expected.arguments, direction, strict=True)
        values = expected.run(Reference(), [x if t is None else x + step * t for x, t in pairs])
        return [x for x in values if is_float(x)]

    for i, (found, *ys) in enumerate(zip(pushed, *map(moved, STEPS), strict=True)):
        if len({y.shape for y in (found, *ys)}) > 1:
            continue
        slopes = (np.diff(ys, axis=0).T / np.diff(STEPS)).T
        slope, tolerance = slopes[0], 1e-3 * (1 + np.abs(slopes[0]))
        smooth = (np.ptp(slopes, axis=0) < tolerance / 8) & (np.abs(ys[0]) < LARGEST)
        if (wrong := smooth & np.isfinite(found) & (np.abs(found - slope) > tolerance)).any():
            raise MismatchError(f"tangent {i} has {found[wrong][:3]}, not {slope[wrong][:3]}")
