"""Branches, loops and scans."""

import dataclasses

import numpy as np
import pytest
from internals import plan_of
from numpy.testing import assert_allclose, assert_array_equal

from opweave import dims, dsl
from opweave.dialect.ops import repeat, row_of, slice_op, with_row
from opweave.dialect.ops.factorizations.matrices import as_dim
from opweave.dsl import ops
from opweave.runtime.plan import Repeat

X = np.arange(33 * 33).reshape(33, 33) % 7


def test_cond_gives_inputs_constants_and_one_value_twice():
    @dsl.graph
    def f(flag, x):
        return ops.cond(flag, [x.type] * 2, lambda: [x, x], lambda: [x.T + 1, ops.constant(X * 2)])

    assert_array_equal(f(True, X), [X, X])
    assert_array_equal(f(False, X), [X.T + 1, X * 2])
    assert f.cache_info().misses == 1


def test_only_the_taken_branch_stores():
    @dsl.graph
    def f(flag, a, b):
        ops.cond(flag, None, lambda: ops.buffer_store(a, 1), lambda: ops.buffer_store(b, 2))

    a, b = dsl.Buffer(np.array(0)), dsl.Buffer(np.array(0))
    f(False, a, b)
    assert (a.item(), b.item()) == (0, 2)


def test_an_untaken_branch_or_trip_raises_nothing():
    @dsl.graph
    def f(x, i):
        (branched,) = ops.cond(i < 3, None, lambda: x[i], lambda: -1)
        return branched, ops.while_loop([i], lambda j: j < 3, lambda j: j + x[i])[0]

    assert [y.item() for y in f(np.array([4, 5, 6]), 99)] == [-1, 99]
    assert [y.item() for y in f(np.array([4, 5, 6]), 1)] == [5, 6]


def test_an_untaken_branch_may_index_a_weight_or_an_empty_axis_out_of_range():
    @dsl.graph(inputs=[None, "i64[n]"])
    def f(flag, x):
        return ops.cond(
            flag, None, lambda: ops.gather(X, np.arange(99), 0)[98, 0] + x[0], lambda: 7
        )

    assert f(False, np.zeros(0, np.int64))[0].item() == 7


BODIES = {
    "swap": lambda a, b, c: (b, a, c),
    "rotate": lambda a, b, c: (b, c, a),
    "fibonacci": lambda a, b, c: (b, a + b, a),
    "one_value_thrice": lambda a, b, c: (a + c,) * 3,
    "transposes": lambda a, b, c: (a.T, b.T + a, c[::-1] - b),
    "products": lambda a, b, c: (a @ b, b @ b, c - a[0]),
}


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize("body", BODIES.values(), ids=BODIES)
def test_all_of_a_loops_state_changes_at_once(body, symbolic):
    @dsl.graph(inputs=["i64[n, n]" if symbolic else None, None])
    def f(x, trips):
        y = x + 1
        state = ops.while_loop(
            [0, x, y, y], lambda i, *_: i < trips, lambda i, *rest: (i + 1, *body(*rest))
        )
        return *state[1:], y

    x, expected = X.copy(), (X, X + 1, X + 1)
    for trips in range(5):
        assert_array_equal(f(x, trips), [*expected, X + 1])
        expected = body(*expected)
    assert_array_equal(x, X)


def test_a_body_may_read_the_value_that_its_state_started_from():
    @dsl.graph
    def f(x):
        start = x * 2
        return ops.while_loop([0, start], lambda i, _: i < 3, lambda i, y: (i + 1, y + start))[1]

    assert_array_equal(f(X), X * 8)


def test_nested_loops_and_branches():
    def steps(n):
        def step(n, count):
            return *ops.cond(n % 2 == 0, None, lambda: n // 2, lambda: 3 * n + 1), count + 1

        return ops.while_loop([n, 0], lambda n, _: n != 1, step)[1]

    @dsl.graph
    def longest(limit):
        return ops.while_loop(
            [1, 0], lambda n, _: n < limit, lambda n, best: (n + 1, ops.max(best, steps(n)))
        )[1]

    assert [longest(limit).item() for limit in (1, 10, 1000)] == [0, 19, 178]


def test_a_predicate_sees_the_stores_of_the_body():
    @dsl.graph
    def f(b):
        return ops.while_loop(
            [0, b],
            lambda _, b: ops.buffer_load(b) < 100,
            lambda i, b: (ops.buffer_store(b, ops.buffer_load(b) * 2), [i + 1, b])[1],
        )[0]

    buffer = dsl.Buffer(np.array(1))
    assert (f(buffer).item(), buffer.item()) == (7, 128)


def test_a_size_may_change_from_trip_to_trip():
    @dsl.graph
    def f(x):
        def body(i, total):
            prefix = ops.slice_tensor(x, [(slice(0, i * 500), "length")])
            return i + 1, total + ops.sum(ops.cumsum(prefix))

        return ops.while_loop([0, x[:1] * 0], lambda i, _: i < 5, body)[1]

    x = np.arange(2000)
    assert f(x).item() == sum(x[: i * 500].cumsum().sum() for i in range(5))


def test_a_loop_may_carry_many_values_of_mixed_types():
    values = [np.full(i % 3 + 1, i, ("i4", "f4", "f8", "u1")[i % 4]) for i in range(90)]

    @dsl.graph
    def f(values):
        return ops.while_loop([0, *values], lambda i, *_: i < 2, lambda *xs: [x + 1 for x in xs])[
            1:
        ]

    assert [y.tolist() for y in f(values)] == [(x + 2).tolist() for x in values]


@pytest.mark.parametrize("reverse", [False, True])
def test_scan_runs_over_any_length(reverse):
    @dsl.graph(inputs=["f64[n, 3]"])
    def f(xs):
        return ops.scan(lambda total, x: (total + x, total), np.zeros(3), xs, reverse=reverse)

    for length in (0, 1, 9):
        xs = np.random.default_rng(0).normal(size=(length, 3))
        total, before = f(xs)
        order = slice(None, None, -1 if reverse else 1)
        assert_allclose(total, xs.sum(0))
        assert_allclose(before, xs[order].cumsum(0)[order] - xs, atol=1e-12)


def test_loops_and_branches_take_nests():
    @dataclasses.dataclass
    class State:
        count: object
        sums: dict

    def step(s):
        (sums,) = ops.cond(s.count % 2 == 0, None, lambda: {"x": s.sums["x"] * 2}, lambda: s.sums)
        return State(s.count + 1, sums)

    run = dsl.graph(lambda x: ops.while_loop(State(0, {"x": x}), lambda s: s.count < 5, step)[0])
    last = run(np.float32([1, 3]))
    assert (last.count.item(), last.sums["x"].tolist()) == (5, [8, 24])
    with pytest.raises(ValueError, match="the else branch gives"):
        dsl.graph(lambda x: ops.cond(x > 0, None, lambda: {"a": x}, lambda: {"b": x}))(1.0)


@pytest.mark.parametrize("sizes", [(3, 2**20), (2**20, 3)])
def test_a_size_that_holds_in_one_branch_does_not_limit_the_other(sizes):
    def longer(x, y):
        both = ops.cumsum(x), ops.cumsum(y)
        shape = [dims.maximum(x.shape[0], y.shape[0])]
        first, second = (lambda z=z: ops.rebind(z, shape) for z in both)
        return ops.cond(x.shape[0] > y.shape[0], None, first, second)[0] + 1

    found = dsl.graph(longer, inputs=["i64[m]", "i64[n]"])(*(np.ones(n, int) for n in sizes))
    assert_array_equal(found, np.arange(2**20) + 2)


def _sums_of_prefixes(x, lengths):
    """A loop whose trips have sizes, temporaries and loops of their own."""

    def step(i, found):
        prefix = slice_op(x, [0], [1], [as_dim(row_of(lengths, i), "length")])
        tripled = repeat(3, [prefix * 0], lambda _, total: [total + ops.cumsum(prefix)])[0]
        return [with_row(found, i, ops.reshape(ops.sum(tripled), []))]

    return repeat(lengths.shape[0], [lengths * 0], step, independent=True)[0]


@pytest.mark.parametrize("trips", [0, 1, 3, 500])
def test_threads_share_the_trips_of_an_independent_loop(trips):
    x, lengths = np.arange(20000), np.arange(trips) * 37 % 20000
    graph = dsl.graph(_sums_of_prefixes, inputs=["i64[n]", "i64[m]"])
    assert_array_equal(graph(x, lengths), [3 * x[:n].cumsum().sum() for n in lengths])
    assert plan_of(graph, x, lengths).find(Repeat)[0].independent


def test_a_failure_in_one_trip_of_many_is_raised():
    graph = dsl.graph(_sums_of_prefixes, inputs=["i64[n]", "i64[m]"])
    with pytest.raises(ValueError, match="negative"):
        graph(np.arange(9), np.where(np.arange(500) == 400, -1, 5))
