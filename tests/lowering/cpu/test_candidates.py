"""Every candidate of every family gives the right values, not only the one that is chosen."""

import numpy as np
import pytest
from fuzz.comparisons import with_reference
from sample_kernels import KERNELS, arguments, launched, with_each_candidate
from test_schedules import SCHEDULES, program_of

from opweave import dsl
from opweave.dsl import ops
from opweave.kernel.reference import run_kernel
from opweave.lowering.schedules import forcing


@pytest.mark.parametrize("name", SCHEDULES)
def test_each_candidate_of_a_graphs_kernels(name):
    program = program_of(name, "f32", symbolic=name in ("rows", "scan", "matvec"))
    assert len([*with_each_candidate(lambda: with_reference(program))]) > 1


@pytest.mark.parametrize("name", KERNELS)
def test_each_candidate_does_what_plain_loops_do(name):
    kernel, args = KERNELS[name], arguments(KERNELS[name])
    (wanted,) = run_kernel(kernel, args, {})
    for found in with_each_candidate(lambda: launched(kernel, args)):
        np.testing.assert_allclose(found, wanted, 1e-5 if wanted.dtype.kind == "f" else 0)


def test_a_profile_names_the_candidate_that_ran():
    x, offered = np.ones((40, 50), np.float32), []

    def last(kernel, candidates):
        offered.extend(candidates)
        return candidates[-1]

    with forcing(last):
        forced = dsl.graph(lambda x: ops.relu(x @ x.T)).profile(x)
    chosen = dsl.graph(lambda x: ops.relu(x @ x.T)).profile(x)
    assert str(offered[-1]) in str(forced) and str(offered[0]) not in str(forced)
    assert chosen.rows[0].schedule == str(offered[0])
