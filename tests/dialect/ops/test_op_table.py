"""Runs the op table: values, IR, first and second derivatives, and vmap."""

import importlib
import pkgutil
import runpy
from collections import Counter
from pathlib import Path

import pytest
from effort import LONG
from table import CASES, checks, one_for_each_op

from opweave.dialect import ops

REFERENCE = runpy.run_path(str(Path(__file__).parents[3] / "tools" / "op_reference.py"))

# They act on the host, serve custom kernels or draw random numbers, so PyTorch is no reference.
TESTED_ELSEWHERE = {
    "check", "max_over", "min_over", "register_callback", "register_kernel", "sum_over",
    "fold_in", "random_bits", "random_int", "random_normal",
}  # fmt: skip
UPSTREAM = "func.func(canonicalize,cse,linalg-fuse-elementwise-ops)"
NOT_UPSTREAM = {"print", "constant", "constant_external"}  # A callback, and further arguments.
NOT_UPSTREAM |= {"svd", "pinv", "lstsq"}  # Written, but with an `scf.if` that we cannot read back.
DIFFERENTIABLE = [case for case in CASES if case.wrt]


def each(cases):
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.id)


def test_every_public_op_has_a_case():
    names = {function.__name__ for function in REFERENCE["public_ops"]().values()}  # No synonyms.
    assert names - {case.op_name for case in CASES} <= TESTED_ELSEWHERE


def test_no_family_hides_an_op_of_another():
    found = pkgutil.walk_packages(ops.__path__, f"{ops.__name__}.")
    families = [importlib.import_module(module.name) for module in found]
    counts = Counter(name for family in families for name in getattr(family, "__all__", ()))
    assert [name for name, count in counts.items() if count > 1] == []


def test_the_op_reference_is_current():
    page = REFERENCE["PAGE"].read_text(encoding="utf-8")
    assert page == REFERENCE["render"](), "run python tools/op_reference.py"


def test_ids_are_unique():
    assert len({case.id for case in CASES}) == len(CASES)


@each(CASES)
def test_values(case):
    checks.check_values(case)


@each(one_for_each_op(CASES))
def test_ir_parses_back(case):
    checks.check_ir(case)


@each(CASES if LONG else one_for_each_op(CASES)[::4])
def test_its_linalg_is_read_back(case):
    checks.check_values(case, passes=["fuse", "to-linalg", UPSTREAM])


@each([x for x in one_for_each_op(CASES)[:: 1 if LONG else 6] if x.op_name not in NOT_UPSTREAM])
def test_it_can_be_written_in_upstream_dialects(case):
    checks.check_upstream(case)


@each(one_for_each_op(DIFFERENTIABLE))
def test_derivatives(case):
    checks.check_derivatives(case)


@each(one_for_each_op(DIFFERENTIABLE)[:: 1 if LONG else 4])
def test_second_derivatives(case):
    checks.check_second_derivatives(case)


@each(one_for_each_op([case for case in CASES if case.batchable]))
def test_vmap(case):
    checks.check_vmap(case)
