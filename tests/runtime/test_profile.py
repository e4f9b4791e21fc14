"""`g.profile`: what it counts, and the trace that it writes."""

import itertools
import json

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from opweave import dsl
from opweave.dsl import ops
from opweave.runtime.profile import Event, Profile


@dsl.graph(inputs=["f32[m, 24]", "f32[24, 40]"])
def product_and_softmax(a, b):
    product = a @ b
    return ops.softmax(product)


FIRST_LINE = product_and_softmax.__wrapped__.__code__.co_firstlineno + 2


@pytest.fixture(scope="module")
def profile():
    return product_and_softmax.profile(np.ones((7, 24), np.float32), np.ones((24, 40), np.float32))


def test_each_kernel_has_its_work_and_its_line(profile):
    rows = {row.kernel: row for row in profile.rows}
    product, softmax = (rows.pop(name) for name in product_and_softmax.compile().kernels)
    assert not rows
    assert product.gflops * product.seconds * 1e9 == pytest.approx(2 * 7 * 24 * 40)
    assert product.gigabytes * product.seconds * 1e9 == pytest.approx(4 * (7 * 64 + 24 * 40))
    assert softmax.gigabytes * softmax.seconds * 1e9 == pytest.approx(4 * 2 * 7 * 40)
    assert product.lines == (f"test_profile.py:{FIRST_LINE}",)
    assert softmax.lines == (f"test_profile.py:{FIRST_LINE + 1}",)


def test_the_trace_has_a_complete_event_for_each_launch_in_order(profile, tmp_path):
    profile.save_trace(tmp_path / "a trace.json")
    events = json.loads((tmp_path / "a trace.json").read_text())["traceEvents"]
    assert [event["name"] for event in events] == product_and_softmax.compile().kernels
    assert all(event["ph"] == "X" and {"pid", "tid"} <= event.keys() for event in events)
    assert events[0]["ts"] == 0 and events[0]["args"]["flops"] == 2 * 7 * 24 * 40
    assert all(0 <= a["dur"] <= b["ts"] - a["ts"] for a, b in itertools.pairwise(events))


def test_times_are_medians_of_each_calls_total():
    def run(first, second, other):
        spans = [("a", first), ("a", second), ("b", other)]
        return [Event(kernel, 50, 50 + time, 6000, 1500, ()) for kernel, time in spans]

    shown = repr(Profile([run(1000, 1000, 9000), run(900, 99000, 9000), run(2000, 1000, 9000)]))
    assert [line.split() for line in shown.splitlines()[1:]] == [
        ["b", "1", "0.009", "75.0%", "0.7", "0.2"],
        ["a", "2", "0.003", "25.0%", "4.0", "1.0"],
        ["total", "3", "0.012"],
    ]


def test_every_trip_counts_and_buffers_are_left_alone():
    @dsl.graph
    def doubled(buffer, trips):
        def step(i):
            ops.buffer_store(buffer, ops.buffer_load(buffer) * 2)
            return i + 1

        ops.while_loop(0, lambda i: i < trips, step)

    buffer = dsl.Buffer(np.ones(9, np.float32))
    launches = {
        row.kernel.rpartition("_")[0]: row.launches for row in doubled.profile(buffer, 5).rows
    }
    assert (launches["mul"], launches["greater"]) == (5, 6)
    assert_array_equal(buffer, np.ones(9))
    assert doubled.cache_info().currsize == 0


def test_a_graph_without_kernels():
    profile = dsl.graph(lambda x: x).profile(np.ones(3))
    assert (profile.rows, profile.seconds) == ([], 0)
    assert repr(profile).splitlines()[-1].split() == ["total", "0", "0.000"]
