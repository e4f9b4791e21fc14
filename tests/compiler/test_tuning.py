"""`g.tune`. The times are made up, so that no test depends on the machine's load."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from opweave import dsl
from opweave.compiler import tuning
from opweave.dsl import ops

X = np.random.default_rng(0).normal(size=(40, 70)).astype(np.float32)


@pytest.fixture(autouse=True)
def last_candidate_wins(monkeypatch, tmp_path):
    monkeypatch.setenv("OPWEAVE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(tuning.Trials, "nanoseconds", lambda x, s: 100 / (1 + [*x.times].index(s)))


def schedule_of(graph, *args):
    return graph.profile(*args).rows[0].schedule


def test_the_winner_serves_this_graph_and_later_ones():
    graph = dsl.graph(ops.tanh)
    graph(X)
    untuned, tuned = schedule_of(graph, X), graph.tune(X).rows[0].schedule
    assert untuned != tuned == graph.compile(X)._linked.program.schedules[0][1]
    assert_allclose(graph(X), np.tanh(X), 1e-5)
    assert schedule_of(dsl.graph(ops.tanh), X) == tuned
    larger = dsl.graph(lambda x, y: (ops.tanh(x), ops.cumsum(y))).profile(X, X[0])
    assert tuned in [row.schedule for row in larger.rows]


def test_a_gain_that_may_be_noise_changes_nothing(monkeypatch):
    monkeypatch.setattr(tuning.Trials, "nanoseconds", lambda x, s: 100 - ([*x.times].index(s) > 0))
    graph = dsl.graph(ops.tanh)
    assert schedule_of(graph, X) == graph.tune(X).rows[0].schedule


def test_buffers_are_left_as_they_are():
    def double(state):
        state[...] = state[...] * 2

    dsl.graph(double).tune(state := dsl.Buffer(X))
    assert_array_equal(state, X)


def test_other_sizes_keep_their_own_schedules():
    graph = dsl.graph(ops.sum, inputs=["f32[n, m]"])
    untuned, tuned = schedule_of(graph, X), graph.tune(X).rows[0].schedule
    assert untuned != tuned and untuned.count("BySize") == tuned.count("BySize") > 0
    for x in (X, X[:, :2], X.reshape(1, -1)):
        assert_allclose(graph(x), x.sum(-1, keepdims=True), 0, 1e-4)


def test_sizes_that_depend_on_data_can_be_tuned():
    x, graph = np.linspace(-1, 1, 301), dsl.graph(lambda x: x[x > 0] * 2)
    graph.tune(x)
    assert np.array_equal(graph(x), x[x > 0] * 2)
