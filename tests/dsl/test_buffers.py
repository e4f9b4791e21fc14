"""Buffers: program order, stores in place, and what an error leaves behind."""

import numpy as np
import pytest
from internals import plan_of
from numpy.testing import assert_array_equal

from opweave import dsl
from opweave.dsl import DType, ops
from opweave.runtime import plan

SQUARE = np.arange(70 * 70, dtype=np.float32).reshape(70, 70) % 13


def test_a_buffer_starts_as_a_copy_and_keeps_its_stores_between_calls():
    start = np.zeros(3, np.float32)
    buffer = dsl.Buffer(start)
    bump = dsl.graph(lambda b: ops.buffer_store(b, ops.buffer_load(b) + 1))
    assert [bump(buffer) for _ in range(3)] == [None] * 3
    assert buffer.tolist() == [3, 3, 3]
    assert not start.any()
    assert bump.cache_info().hits == 2


def test_a_load_is_not_changed_by_later_stores_or_calls():
    @dsl.graph
    def f(b):
        before = ops.buffer_load(b)
        b[0] = before[1]
        between = ops.buffer_load(b)
        ops.buffer_store(b, between * 2)
        return before, between, ops.buffer_load(b)

    buffer = dsl.Buffer(np.array([1, 2]))
    first = f(buffer)
    f(buffer)
    assert [x.tolist() for x in first] == [[1, 2], [2, 2], [4, 4]]


def test_two_buffers_swap():
    @dsl.graph
    def swap(a, b):
        x, y = ops.buffer_load(a), ops.buffer_load(b)
        ops.buffer_store(a, y)
        ops.buffer_store(b, x)

    a, b = dsl.Buffer(SQUARE), dsl.Buffer(-SQUARE)
    swap(a, b)
    assert_array_equal([a, b], [-SQUARE, SQUARE])


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x.T,
        lambda x: x[::-1] + x,
        lambda x: x @ x,
        lambda x: x - x[0],
        lambda x: x + x[1, 2],
    ],
    ids=["transpose", "flip", "square", "first_row", "one_element"],
)
def test_a_store_may_read_other_elements_of_its_own_buffer(change):
    buffer = dsl.Buffer(SQUARE)
    dsl.graph(lambda b: ops.buffer_store(b, change(ops.buffer_load(b))))(buffer)
    assert_array_equal(buffer, change(SQUARE))


@pytest.mark.parametrize(
    ("to", "source"),
    [np.s_[1:, :-1], np.s_[:-1, 1:], np.s_[::-1, :], np.s_[::2, :35], ((..., 3), 5)],
)
def test_overlapping_slices_are_read_before_they_are_written(to, source):
    def move(x):
        x[to] = x[source]

    buffer, expected = dsl.Buffer(SQUARE), SQUARE.copy()
    dsl.graph(move)(buffer)
    move(expected)
    assert_array_equal(buffer, expected)


def test_one_compile_stores_any_number_of_rows_at_any_offset():
    @dsl.graph(inputs=[None, "f32[n, 2]", None])
    def append(cache, rows, at):
        ops.buffer_store_slice(cache, rows, [(slice(at, at + rows.shape[0]), "n")])

    cache, rows = dsl.Buffer(np.zeros((8, 2), np.float32)), SQUARE[:8, :2]
    for start, stop in [(0, 3), (3, 3), (3, 4), (4, 8), (8, 8)]:
        append(cache, rows[start:stop], start)
    assert_array_equal(cache, rows)
    assert append.cache_info().misses == 1
    with pytest.raises(IndexError, match="buffer_store_slice"):
        append(cache, -rows[:3], 6)
    assert_array_equal(cache, rows)


def test_a_created_buffer_is_zero_in_every_call_and_every_trip():
    def body(i, total):
        scratch = ops.buffer_create(dsl.BufferType(DType.int64, [3]))
        scratch[i] = i + 1
        return i + 1, total + ops.buffer_load(scratch)

    f = dsl.graph(lambda x: ops.while_loop([0, x], lambda i, _: i < 3, body)[1])
    assert [f(np.zeros(3, np.int64)).tolist() for _ in range(2)] == [[1, 2, 3]] * 2


def test_after_an_error_buffers_hold_exactly_the_stores_before_it():
    @dsl.graph
    def f(early, target, late, x, indices):
        doubled = x * 2
        ops.buffer_store(early, x + 1)
        picked = ops.gather(x, indices, 0)
        ops.buffer_store(late, doubled)
        ops.buffer_store(target, picked)

    x, indices = np.arange(100, dtype=np.float32), np.arange(100)
    buffers = [dsl.Buffer(0 * x) for _ in range(3)]
    with pytest.raises(IndexError):
        f(*buffers, x, indices + 1)
    assert_array_equal(buffers, [x + 1, 0 * x, 0 * x])
    f(*buffers, x, indices)
    assert_array_equal(buffers, [x + 1, x, 2 * x])


def test_a_store_that_fails_leaves_its_buffer_whole():
    @dsl.graph
    def f(b, x, indices):
        b[1:] = ops.gather(x, indices, 0)

    buffer = dsl.Buffer(np.zeros(101, np.float32))
    with pytest.raises(IndexError):
        f(buffer, np.ones(100, np.float32), np.arange(1, 101))
    assert not np.any(buffer)


def test_a_slice_store_after_an_error_has_not_happened():
    @dsl.graph
    def f(b, x, i):
        picked = x[i]
        b[0] = 5
        return picked

    buffer = dsl.Buffer(np.zeros(2, np.float32))
    with pytest.raises(IndexError):
        f(buffer, np.ones(3, np.float32), 3)
    assert buffer.tolist() == [0, 0]


def test_an_error_in_a_loop_keeps_the_earlier_trips():
    @dsl.graph
    def fill(b, count):
        def body(i):
            b[i] = i + 1
            return i + 1

        ops.while_loop([0], lambda i: i < count, body)

    buffer = dsl.Buffer(np.zeros(3, np.int64))
    with pytest.raises(IndexError):
        fill(buffer, 5)
    assert buffer.tolist() == [1, 2, 3]


def test_one_buffer_as_two_arguments_is_refused_even_after_a_good_call():
    f = dsl.graph(lambda a, b: ops.buffer_store(a, ops.buffer_load(b)))
    a, b = dsl.Buffer(SQUARE), dsl.Buffer(SQUARE)
    f(a, b)
    with pytest.raises(ValueError, match="one buffer is passed as both a and b"):
        f(a, a)


def test_an_input_that_views_a_buffer_does_not_see_its_stores():
    @dsl.graph
    def f(b, x):
        ops.buffer_store(b, x.T)
        return x + 0

    f(dsl.Buffer(SQUARE), SQUARE)
    buffer = dsl.Buffer(SQUARE)
    assert_array_equal(f(buffer, np.asarray(buffer)), SQUARE)
    assert_array_equal(buffer, SQUARE.T)


def test_a_subgraph_stores_in_program_order():
    bump = dsl.graph(lambda b: ops.buffer_store(b, ops.buffer_load(b) + 1))
    f = dsl.graph(lambda b: [(bump(b), ops.buffer_load(b))[1] for _ in range(3)])
    assert [x.item() for x in f(dsl.Buffer(np.array(0)))] == [1, 2, 3]


@pytest.mark.parametrize("use", [ops.buffer_load, ops.exp, lambda b: ops.buffer_store(b, 1.0)])
def test_a_buffer_that_is_not_an_argument_is_refused(use):
    buffer = dsl.Buffer(np.zeros((), np.float32))
    with pytest.raises(TypeError, match=r"cannot capture a dsl\.Buffer"):
        dsl.graph(lambda: use(buffer))()


def _update_cache(cache, rows, positions):
    ops.buffer_store(cache, ops.index_copy(ops.buffer_load(cache), rows, positions, axis=1))
    return ops.sum(ops.buffer_load(cache), None)


def test_a_scatter_into_a_buffer_copies_nothing_and_fails_before_it_writes():
    cache_type = dsl.BufferType(DType.float32, ["heads", 50, 8])
    f = dsl.graph(_update_cache, inputs=[cache_type, "f32[heads, n, 8]", "i64[n]"])
    planned = plan_of(f)
    assert not any(isinstance(step, plan.Copy) for step in planned.steps)

    expected, rows = np.zeros((2, 50, 8), np.float32), SQUARE[:6, :8].reshape(2, 3, 8)
    cache = dsl.Buffer(expected)
    for positions in ([7, 0, -1], [4, 4, -50]):
        expected[:, positions] = rows
        assert f(cache, rows, np.array(positions)).tolist() == [[[expected.sum()]]]
    for positions in ([1, 2, 50], [1, -51, 2]):
        with pytest.raises(IndexError, match="size 50"):
            f(cache, rows + 1, np.array(positions))
    f(cache, rows[:, :0], np.zeros(0, np.int64))
    assert_array_equal(cache, expected)
    f(dsl.Buffer(expected[:0]), rows[:0], np.array([1, 2, 50]))  # No element goes there.


def test_a_scatter_into_a_buffer_may_read_that_buffer():
    @dsl.graph
    def f(b, positions):
        old = ops.buffer_load(b)
        ops.buffer_store(b, ops.index_copy(old, ops.flip(old, 0), positions))
        return old + 0

    buffer = dsl.Buffer(SQUARE)
    assert_array_equal(f(buffer, np.arange(70)), SQUARE)
    assert_array_equal(buffer, SQUARE[::-1])
