"""Runs the op table on GPUs, and assembles its PTX."""

import offline
import pytest
from effort import LONG
from table import CASES, checks, one_for_each_op

DIFFERENTIABLE = [case for case in CASES if case.wrt]


def each(cases):
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.id)


@each(CASES if LONG else one_for_each_op(CASES))
def test_values_on_vulkan(case, vulkan):
    checks.check_values(case, vulkan)


@each(CASES if LONG else one_for_each_op(CASES)[1::40])
def test_values_on_opencl(case, opencl):
    checks.check_values(case, opencl)


@each(CASES)
def test_values_on_cuda(case, cuda):
    checks.check_values(case, cuda)


@each(DIFFERENTIABLE if LONG else DIFFERENTIABLE[::80])
def test_derivatives_on_a_gpu(case, device):
    checks.check_derivatives(case, device)


@each(one_for_each_op(CASES)[:: 1 if LONG else 2])
def test_ptx_assembles(case, ptxas):
    linalg = checks.launches_of(case, "cuda")
    for architecture in ("sm_80", "sm_90") if LONG else ("sm_90",):
        if entries := offline.images(linalg, architecture):
            assert "Compiling entry function" in offline.assemble(ptxas, entries, 3 if LONG else 0)
