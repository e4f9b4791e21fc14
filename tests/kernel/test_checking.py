"""The checker of the loop level refuses what no schedule could emit."""

from dataclasses import replace

import pytest
from sample_kernels import F32, I32, KERNELS, loops

from opweave import dims
from opweave.dialect.core.combiners import Combiner
from opweave.dialect.core.scalar import Memory, constant, load
from opweave.errors import IRError
from opweave.kernel.checking import check_kernel
from opweave.kernel.stages import Kernel, Stage

ROW, COLUMN = loops(3, 3)
X, TOTAL, Y = Memory(F32, (3, 3)), Memory(F32, (3,)), Memory(F32, (3,))
SUM = Stage(
    "reduce", TOTAL, (ROW, COLUMN), ROW.dim, load(X, [ROW.dim, COLUMN.dim]), (COLUMN,), Combiner.ADD
)
COPY = Stage("map", Y, (ROW,), ROW.dim, load(TOTAL, [ROW.dim]))


@pytest.mark.parametrize("kernel", [Kernel([X], [Y], [SUM, COPY]), *KERNELS.values()])
def test_a_valid_kernel_passes(kernel):
    assert check_kernel(kernel) is None


@pytest.mark.parametrize(
    ("stages", "message"),
    [
        ([SUM], "an output is never written"),
        ([COPY, SUM], "a load precedes its store"),
        ([replace(SUM, combiner=None), COPY], "lacks, a combiner"),
        ([replace(SUM, inner=()), COPY], "has such inner loops"),
        ([replace(SUM, kind="scan"), COPY], "a scan is not alone"),
        ([SUM, replace(COPY, value=constant(0, I32))], "not of its target's dtype"),
        ([SUM, replace(COPY, value=SUM.value)], "uses a loop of another stage"),
        (
            [SUM, replace(COPY, value=load(X, [ROW.dim, dims.symbol("n")]))],
            "a dim that it is not given",
        ),
        ([SUM, replace(COPY, value=load(TOTAL, [2 - ROW.dim]))], "read elsewhere"),
    ],
)
def test_a_broken_rule_is_named(stages, message):
    with pytest.raises(IRError, match=message):
        check_kernel(Kernel([X], [Y], stages))
