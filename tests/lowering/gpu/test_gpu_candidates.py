"""Every candidate of every family gives the right values, not only the one that is chosen."""

import numpy as np
import pytest
from effort import LONG
from programs import PROGRAMS
from sample_kernels import KERNELS, arguments, launched, with_each_candidate

from opweave.kernel.reference import run_kernel

QUICK = ["vectors", "softmax_symbolic", "columns", "selection", "scatter", "matmul"]


@pytest.mark.parametrize("name", PROGRAMS if LONG else QUICK)
def test_each_candidate_gives_the_cpus_results(name, device):
    assert [*with_each_candidate(lambda: PROGRAMS[name].check(device))]


@pytest.mark.parametrize("name", KERNELS)
def test_each_candidate_does_what_plain_loops_do(name, device):
    kernel, args = KERNELS[name], arguments(KERNELS[name])
    (wanted,) = run_kernel(kernel, args, {})
    for found in with_each_candidate(lambda: launched(kernel, args, device)):
        np.testing.assert_allclose(found, wanted, 1e-5 if wanted.dtype.kind == "f" else 0)
