"""Derivatives through branches, loops and buffers.

Each program is written once over `m`, which is opweave or eager PyTorch in float64.
"""

import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from effort import long
from numpy.testing import assert_allclose

from opweave import dsl
from opweave.dsl import ops
from opweave.runtime.plan import Allocate, Repeat


def total(x):
    return ops.reshape(ops.sum(x, axis=None), [])


def _buffer(x):
    buffer = ops.buffer_create(dsl.BufferType(x.dtype, x.shape, x.device))
    ops.buffer_store(buffer, x)
    return buffer


def _torch_loop(state, test, body):
    while test(*state):
        state = body(*state)
    return state


def _torch_scan(f, carry, xs, reverse=False):
    ys = [None] * len(xs)
    for i in range(len(xs))[:: -1 if reverse else 1]:
        carry, ys[i] = f(carry, xs[i])
    return carry, torch.stack(ys)


def _torch_grad(f):
    def gradient(x):
        x = x.clone().requires_grad_()
        y = f(x)
        if not y.requires_grad:
            return torch.zeros_like(x)
        return torch.autograd.grad(y, x, create_graph=True, materialize_grads=True)[0]

    return gradient


OPWEAVE = SimpleNamespace(
    **{name: getattr(ops, name) for name in ("sin", "cos", "tanh", "sqrt", "log", "scan")},
    total=total,
    real=lambda i: ops.cast(i, dsl.DType.float64),
    cond=lambda p, a, b: ops.cond(p, None, a, b),
    loop=ops.while_loop,
    call=lambda f, *args: ops.call(dsl.graph(f), *args)[0],
    buffer=_buffer,
    load=ops.buffer_load,
    store=ops.buffer_store,
    store_at=lambda buffer, i, x: ops.buffer_store_slice(buffer, x, [i]),
    checkpoint=dsl.checkpoint,
    grad=dsl.grad,
    slope=lambda f, x, direction: dsl.jvp(f, (x,), (direction,))[1],
    vmap=dsl.vmap,
)
TORCH = SimpleNamespace(
    **{name: getattr(torch, name) for name in ("sin", "cos", "tanh", "sqrt", "log")},
    scan=_torch_scan,
    total=torch.sum,
    real=float,
    cond=lambda p, a, b: a() if p else b(),
    loop=_torch_loop,
    call=lambda f, *args: f(*args),
    buffer=lambda x: [x],
    load=lambda buffer: buffer[0],
    store=lambda buffer, x: buffer.__setitem__(0, x),
    store_at=lambda b, i, x: b.__setitem__(0, torch.where(torch.arange(len(b[0])) == i, x, b[0])),
    checkpoint=lambda f: f,
    grad=_torch_grad,
    slope=lambda f, x, direction: torch.sum(_torch_grad(f)(x) * direction),
    vmap=lambda f: lambda xs: torch.stack([f(x) for x in xs]),
)


def branch(m, x):
    """The side that is not taken is NaN, and so are its derivatives."""
    first = x[0]
    (y,) = m.cond(first > 0, lambda: [m.sqrt(first) * x], lambda: [m.log(-first) * m.sin(x)])
    return m.total(y * x)


def nested_branches(m, x):
    def inner():
        return m.cond(x[1] > 1, lambda: [x, x], lambda: [m.cos(x), x * x[2]])

    a, b = m.cond(x[0] > 0, inner, lambda: [x * 0 + 1, m.tanh(x)])
    return m.total(a * b * b)


def subgraph(m, x):
    def f(a, b):
        return m.sin(a) * b

    return m.total(m.call(f, m.call(f, x, x), x * 2))


def growth(m, x):
    """As many trips as the data asks for, which may be none."""
    (y,) = m.loop([x], lambda y: m.total(y * y) < 9, lambda y: [y * 1.3 + m.sin(y * x) * 0.1])
    return m.total(m.sin(y) * x)


def rotating_state(m, x):
    """The derivative reaches `c` only on the second trip, and `a` is overwritten."""
    one = m.cos(x * 0)
    _, a, b, c = m.loop(
        [0, x, one, one],
        lambda i, *_: m.real(i) < x[1] * 3,
        lambda i, a, b, c: [i + 1, m.sin(c), a * b, b + 0.5],
    )
    return m.total(a * b + c * c)


def nested_loops(m, x):
    """The inner count differs from one outer trip to the next."""

    def outer(i, y):
        _, z = m.loop([0, y], lambda j, z: j < i, lambda j, z: [j + 1, m.sin(z) * x + y * 0.5])
        return [i + 1, z + x * 0.1]

    return m.total(m.loop([0, x], lambda i, y: m.real(i) < x[1] * 3, outer)[1] ** 2)


def branch_in_loop(m, x):
    def body(i, y):
        return [i + 1, *m.cond(i % 2 == 0, lambda: [m.sin(y) * x[i % 3]], lambda: [y * y + x])]

    return m.total(m.loop([0, x], lambda i, y: m.real(i) < x[1] * 3, body)[1])


def loop_in_branch(m, x):
    return m.cond(x[0] > 0, lambda: [growth(m, x)], lambda: [m.total(x**3)])[0] * x[1]


def scanned(m, x):
    def step(carry, item):
        return m.tanh(carry * item + x), carry * item

    carry, ys = m.scan(step, x, x)
    back, zs = m.scan(lambda c, y: (m.sin(c + y), m.total(c * y)), carry, ys, reverse=True)
    return m.total(back * zs)


def stores(m, x):
    buffer = m.buffer(x * x)
    before = m.load(buffer)
    m.store_at(buffer, 1, m.sin(x[0]))
    m.cond(x[0] > 0, lambda: m.store(buffer, m.load(buffer) * x), lambda: None)
    return m.total(m.load(buffer) * before)


def stores_in_loop(m, x):
    buffer = m.buffer(x)

    def body(i):
        scratch = m.buffer(m.sin(m.load(buffer)))
        m.cond(i % 2 == 0, lambda: m.store(scratch, m.load(scratch) * x), lambda: None)
        m.store_at(buffer, i % 3, m.total(m.load(scratch)))
        return [i + 1]

    m.loop([0], lambda i: m.real(i) < x[1] * 3, body)
    return m.total(m.load(buffer) ** 2)


def overwritten_rows(m, x):
    """Reads the buffer before and after stores that come back to the same places."""
    buffer = m.buffer(x * x)

    def body(i, y):
        before = m.load(buffer)[(i + 1) % 3] * m.load(buffer)[i % 3]
        m.store_at(buffer, i % 3, m.sin(before) + y)
        return [i + 1, m.cos(y * m.total(m.load(buffer) ** 2))]

    _, y = m.loop([0, x[0]], lambda i, y: m.real(i) < x[1] * 3, body)
    return m.total(m.load(buffer) ** 2) * y


def predicate_reads_buffer(m, x):
    buffer = m.buffer(x)

    def body(i):
        m.store(buffer, m.load(buffer) * (1.3 + 0.1 * m.sin(x)))
        return [i + 1]

    m.loop([0], lambda i: m.total(m.load(buffer) ** 2) < 9, body)
    return m.total(m.sin(m.load(buffer)))


def descent(m, x):
    """A loop of gradients of a loop."""

    def body(i, y):
        return [i + 1, y - 0.01 * m.grad(lambda z: growth(m, z) * x[0])(y)]

    return m.total(m.loop([0, x], lambda i, y: i < 2, body)[1] ** 2)


def checkpointed(program):
    def f(m, x):
        return m.sin(m.checkpoint(lambda y: program(m, y) * x[0])(x))

    f.__name__ = f"checkpointed_{program.__name__}"
    return f


# Between them, the rows take every branch, and loops of no trips, one trip and many.
POINTS = np.array([[0.3, 1.6, -0.4], [-0.7, 0.2, 0.5], [2.5, -1.9, 0.8], [0.1, 0.6, 0.2]])


def derivative(m, program, modes):
    """Each letter of `modes` takes one more derivative, forward or in reverse, along a vector."""

    def along(f, mode):
        if mode == "f":
            return lambda x: m.slope(f, x, m.cos(x))
        return lambda x: m.total(m.grad(f)(x) * m.cos(x))

    def f(x):
        return program(m, x)

    for mode in modes[:-1]:
        f = along(f, mode)
    return m.grad(f) if modes[-1] == "r" else along(f, "f")


def assert_like_torch(make, points, inputs=None):
    compiled = dsl.graph(make(OPWEAVE), inputs=inputs)
    for x in points:
        expected = make(TORCH)(torch.tensor(x)).detach().numpy()
        assert np.isfinite(expected).all()
        assert_allclose(compiled(x), expected, rtol=1e-8, atol=1e-10)


PROGRAMS = [
    branch,
    nested_branches,
    subgraph,
    growth,
    rotating_state,
    nested_loops,
    branch_in_loop,
    loop_in_branch,
    scanned,
    stores,
    stores_in_loop,
    overwritten_rows,
    predicate_reads_buffer,
    descent,
    *map(checkpointed, [growth, nested_loops, scanned, stores_in_loop, descent]),
]


def _name(value):
    return getattr(value, "__name__", None)


CASES = [
    *((program, modes) for program in PROGRAMS[:-1] for modes in ("r", "f")),
    *((program, "rr") for program in (branch, subgraph, growth, nested_loops, stores_in_loop)),
    (rotating_state, "rf"),
    (branch_in_loop, "fr"),
    (scanned, "rf"),
    (checkpointed(growth), "rr"),
    (overwritten_rows, "rr"),
    (checkpointed(overwritten_rows), "r"),
    (branch, "rfr"),
]


@pytest.mark.parametrize(("program", "modes"), CASES, ids=_name)
def test_derivatives_match_pytorch(program, modes):
    assert_like_torch(lambda m: derivative(m, program, modes), POINTS)


@pytest.mark.parametrize("program", [growth, scanned, checkpointed(scanned)], ids=_name)
def test_one_compile_serves_every_length(program):
    points = [np.linspace(0.3, 0.9, n) for n in (1, 2, 9, 17)]
    assert_like_torch(lambda m: derivative(m, program, "r"), points, inputs=["f64[n]"])


@pytest.mark.parametrize("inputs", [None, ["f64[]", "f64[n]"]])
@pytest.mark.parametrize("wrap", [lambda f: f, dsl.checkpoint], ids=["plain", "checkpoint"])
def test_an_empty_scan_passes_the_cotangent_through(inputs, wrap):
    def loss(start, xs):
        carry, ys = ops.scan(lambda c, x: (c * x, c), start, xs)
        return carry * 3 + total(ys)

    start, xs = dsl.graph(dsl.grad(wrap(loss), (0, 1)), inputs=inputs)(np.array(2.0), np.zeros(0))
    assert (start.item(), np.asarray(xs).shape) == (3, (0,))


def test_a_scan_over_containers():
    def loss(xs):
        def step(carry, x):
            return {"n": carry["n"] + 1, "p": carry["p"] * x["a"]}, (carry["p"] * x["b"], None)

        carry, (ys, _) = ops.scan(step, {"n": 0, "p": np.array(1.0)}, xs, reverse=True)
        return total(ys), carry["n"]

    found, n = dsl.grad(loss, has_aux=True)(
        {"a": np.array([2.0, 3, 5]), "b": np.array([1.0, 2, 4])}
    )
    assert n.item() == 3
    assert_allclose(found["a"], [0, 5, 5])
    assert_allclose(found["b"], [15, 5, 1])


def test_state_that_the_loss_ignores_adds_no_nan():
    def f(x):
        return ops.while_loop(
            [x, x, 0], lambda a, b, i: i < 2, lambda a, b, i: [a * a, ops.sqrt(b - 5), i + 1]
        )[0]

    assert dsl.grad(f)(np.array(2.0)).item() == 32


def test_a_pullback_may_be_called_again_in_a_branch_or_differentiated():
    def square_twice(a):
        return ops.while_loop([a], lambda a: total(a) < 50, lambda a: a * a)[0]

    @dsl.graph
    def f(x):
        _, pull = dsl.vjp(square_twice, x)
        (branched,) = ops.cond(x[0] > 0, None, lambda: pull(x * 2)[0], lambda: x)
        return pull(x)[0], branched, dsl.grad(lambda g: total(pull(g)[0]))(x)

    x = np.array([1.0, 2, 3])
    assert_allclose(f(x), [4 * x**4, 8 * x**4, 4 * x**3])


def test_a_buffer_argument_is_differentiated_at_its_first_contents_and_stored_once():
    def f(buffer):
        ops.buffer_store(buffer, ops.buffer_load(buffer) ** 2)
        return total(ops.buffer_load(buffer))

    x = np.array([1.0, 2, 3])
    for transform, expected in ((dsl.grad, 2 * x), (dsl.hessian, 2 * np.eye(3))):
        buffer = dsl.Buffer(x)
        assert_allclose(transform(f)(buffer), expected)
        assert_allclose(buffer, x * x)


@pytest.mark.parametrize("modes", ["r", "f", "rr"])
def test_a_print_runs_once_although_its_region_is_computed_again(modes, capfd):
    def f(m, x):
        def body(i, y):
            ops.cond(i == 1, None, lambda: ops.print("branch"), lambda: None)
            ops.print("trip")
            return [i + 1, ops.sin(y)]

        def region(y):
            ops.print("region")
            return y * y

        return total(m.loop([0, m.checkpoint(region)(x)], lambda i, y: i < 3, body)[1])

    dsl.graph(derivative(OPWEAVE, f, modes))(POINTS[0])
    printed = capfd.readouterr().out
    assert [printed.count(word) for word in ("region", "trip", "branch")] == [1, 3, 1]


def test_a_narrow_weight_in_a_long_loop_gets_every_trips_gradient():
    def f(w):
        def step(carry, x):
            return carry + ops.cast(w * x, dsl.DType.float32), None

        return ops.scan(step, np.float32(0), np.ones(4096, np.float16))[0]

    assert dsl.grad(f)(np.array(1, np.float16)).item() == 4096


def _gradient_steps(f):
    return dsl.graph(dsl.grad(f, (0, 1)), inputs=["f32[8]", "f32[n, 8]"]).compile()._plan.steps


def test_a_loop_that_stores_one_row_saves_only_that_row():
    def f(w, xs):
        buffer = _buffer(xs)

        def body(i):
            ops.buffer_store_slice(buffer, ops.sin(ops.buffer_load(buffer)[i - 1]) * w, [i])
            return [i + 1]

        ops.while_loop([1], lambda i: i < xs.shape[0], body)
        return total(ops.buffer_load(buffer))

    shapes = [step.layout.shape for step in _gradient_steps(f) if isinstance(step, Allocate)]
    assert max(sum(not isinstance(size, int) for size in shape) for shape in shapes) == 1


def test_a_row_read_in_a_branch_costs_no_whole_cotangent_per_trip():
    def f(w, xs):
        def body(i, y):
            return [i + 1, *ops.cond(i % 2 == 0, None, lambda: y * xs[i], lambda: y)]

        return total(ops.while_loop([0, w], lambda i, y: i < xs.shape[0], body)[1])

    bodies = [repr(step.body) for step in _gradient_steps(f) if isinstance(step, Repeat)]
    assert bodies
    assert not any("Allocate" in body for body in bodies)


# Prints by how many copies of the loop's state the peak memory grows, at 2,500 trips.
PEAK = """
import re, sys
import numpy as np
from opweave import dsl
from opweave.dsl import ops

def total(x):
    return ops.reshape(ops.sum(x, axis=None), [])

def loop(x, ts):
    trips = ops.cast(total(ts), dsl.DType.int64)
    _, y = ops.while_loop([0, x], lambda i, y: i < trips, lambda i, y: [i + 1, ops.sin(y)])
    return total(y)

def scan(x, ts):
    return total(ops.scan(lambda y, t: (ops.sin(y * t), total(y)), x, ts)[1] ** 2)

def again(f):
    return lambda x, ts: total(dsl.grad(f)(x, ts) ** 2)

def peak():
    return int(re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1]) * 1024

f = dsl.graph(dsl.grad(eval(sys.argv[1])), inputs=["f32[4096]", "f32[n]"])
x = np.ones(4096, np.float32)
f(x, x[:1])
before = peak()
f(x, x[:2500])
print((peak() - before) // x.nbytes)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
@pytest.mark.parametrize(
    ("loss", "most"),
    [
        ("loop", 2700),
        ("scan", 2700),
        ("again(scan)", 5 * 2500),
        ("dsl.checkpoint(loop)", 250),
        ("dsl.checkpoint(scan)", 250),
        ("again(dsl.checkpoint(scan))", 1000),
    ],
)
@long
def test_saved_state_grows_linearly_and_as_the_root_under_checkpoint(loss, most):
    run = subprocess.run([sys.executable, "-c", PEAK, loss], stdout=subprocess.PIPE, check=True)
    assert int(run.stdout) <= most
