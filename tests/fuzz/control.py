"""Statements with regions, and statements on buffers."""

import numpy as np

from fuzz.rounding import require
from fuzz.statements import WITH_AXES


def _buffer(w):
    if (buffer := w.find(prefixes="b")) and not w.chance(0.15):
        return buffer
    x = w.pick()
    if w.chance(0.3):
        return w.let(f"ops.buffer_create(BufferType({x.dtype}, {x}.shape, {x}.device))", prefix="b")
    return w.new(x.dtype, x.shape, kind="b")


def load(w):
    w.let(f"ops.buffer_load({_buffer(w)})")


def store(w):
    buffer = _buffer(w)
    w.emit(f"ops.buffer_store({buffer}, {w.like(buffer.dtype, buffer.shape)})")


def store_slice(w):
    buffer = _buffer(w)
    parts = []
    for size in buffer.shape[: w.axis(buffer) + 1]:
        pairs = [(":", "::-1"), ("at", "0"), ("0", "at"), ("-1", "0"), (":", ":")]
        pairs += [("::2", "::2"), ("::-1", ":")]
        if np.min(size):  # A store's bounds must be on the axis.
            pairs += [("1:", ":-1"), (":-1", "1:")]
        parts.append([str(w.indices(size, [])) if p == "at" else p for p in w.choose(pairs)])
    to, source = (", ".join(side) for side in zip(*parts, strict=True))
    x = w.like(buffer.dtype, buffer.shape)
    w.emit(f"{buffer}[{to}] = {x}[{source}]")


def update(w):
    """Load, compute and store, which the planner may do in place."""
    buffer = _buffer(w)
    w.let(f"ops.buffer_load({buffer})")
    w.write(1)
    x = w.find(lambda x: (x.dtype, x.shape) == (buffer.dtype, buffer.shape))
    w.emit(f"ops.buffer_store({buffer}, {x})")


def _state(w):
    return [w.pick() for _ in range(w.choose([1, 1, 2]))]


def _bind(w, lines, count, call, ignored=""):
    names = [w.fresh() for _ in range(count)]
    w.emit(*lines, f"{ignored}{', '.join(names)}, = {call}")
    w.declare(names)


def cond(w):
    types = _state(w)
    x = w.pick()
    test = w.like("bool", []) if w.chance(0.7) else f"ops.cast({x}, bool)[{'0, ' * x.rank}...]"
    (then, first), (otherwise, second) = (w.region([], types) for _ in range(2))
    _bind(w, first + second, len(types), f"ops.cond({test}, None, {then}, {otherwise})")


def loop(w):
    state = _state(w)
    trips = w.choose([2, 0, 1, 3]) if w.chance(0.5) else w.new("u8", [], "index", 4)
    body, lines = w.region(state, state, counter=w.fresh("trip"))
    initial = ", ".join(["ops.full([], 0, i64)", *map(str, state)])
    call = f"ops.while_loop([{initial}], lambda i, *_: i < {trips}, {body})"
    _bind(w, lines, len(state), call, ignored="_, ")


def scan(w):
    xs = w.pick(ranks=WITH_AXES)
    require(
        all(0 < n < 40 for n in (xs.shape[0] if isinstance(xs.shape[0], tuple) else xs.shape[:1]))
    )
    carry = w.like(xs.dtype, xs.shape[1:])
    body, lines = w.region([carry, f"{xs}[0]"], [carry, carry])
    _bind(w, lines, 2, f"ops.scan({body}, {carry}, {xs}, reverse={w.chance(0.3)})")


def call(w):
    state = _state(w)
    body, lines = w.region(state, state)
    wrapped = f"{w.choose(['checkpoint', 'subgraph'])}({body})"
    _bind(w, lines, len(state), f"{wrapped}({', '.join(map(str, state))})")
