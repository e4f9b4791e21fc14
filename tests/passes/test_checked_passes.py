"""The checker of the tensor level, which the tests run after every pass."""

import numpy as np
import pytest
from internals import launches, traced

from opweave import dsl
from opweave.compiler.pipeline import run_pass
from opweave.dsl import ops
from opweave.errors import IRError
from opweave.passes.module import Module
from opweave.passes.registry import Pass

GRAPH, X = (lambda x: ops.sum(ops.exp(x))), np.ones((2, 3), np.float32)


def after(module, damage):
    return run_pass(Pass("damage", lambda module: damage(module) or module), module)


def swap_ops(module):
    module.functions[0].body.ops.reverse()


def drop_the_last_op(module):
    del module.functions[0].body.ops[-1]


def change_an_attribute(module):
    module.functions[0].body.ops[-1].attrs["axis"] = (0,)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (swap_ops, "uses a value that is not defined before it"),
        (drop_the_last_op, "gives a value that is not defined"),
        (change_an_attribute, r"gives \[f32\[1, 3\]\], but its results are \[f32\[2, 1\]\]"),
    ],
)
def test_a_pass_that_leaves_invalid_ir_is_named(damage, message):
    with pytest.raises(IRError, match=f"the pass damage left invalid IR: .*{message}"):
        after(Module([traced(dsl.graph(GRAPH), X)]), damage)


def test_a_launch_must_fit_its_kernel():
    other = launches(dsl.graph(GRAPH), X.T).kernels
    with pytest.raises(IRError, match="does not fit"):
        after(launches(dsl.graph(GRAPH), X), lambda module: module.kernels.update(other))
