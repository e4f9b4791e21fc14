"""A kernel whose linalg was edited means what its ops say, or is refused at the op."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from opweave import dsl
from opweave.dialect import mlir, registration
from opweave.dsl import compiling, ops
from opweave.errors import IRError

X, Y = np.random.default_rng(0).integers(-9, 9, (2, 20, 20)).astype(np.float32)


@pytest.fixture
def run_edited(monkeypatch, tmp_path):
    monkeypatch.setenv("OPWEAVE_CACHE_DIR", str(tmp_path))  # The key does not know of the edit.

    def run(old, new):
        graph = dsl.graph(lambda x, y: ops.sum(x - y))
        text = graph.mlir(X, Y, stage="linalg")
        assert old in text
        module = registration.parse(text.replace(old, new, 1), "edited.mlir")
        mlir.run_pipeline(module, "builtin.module(cse)")
        monkeypatch.setattr(compiling, "lowered", lambda *args, **options: module)
        return np.asarray(graph(X, Y))[:, 0]

    return run


KEPT = {
    "nothing": ("return", "return", (X - Y).sum(1)),
    "swapped operands": ("subf %in, %in_0", "subf %in_0, %in", (Y - X).sum(1)),
    "swapped inputs": ("ins(%arg0, %arg1", "ins(%arg1, %arg0", (Y - X).sum(1)),
    "another op": ("arith.subf", "arith.mulf", (X * Y).sum(1)),
    "a transposing map": ("[#map, ", "[affine_map<(d0, d1) -> (d1, d0)>, ", (X.T - Y).sum(1)),
    "a diagonal": (
        "[#map, ",
        "[affine_map<(d0, d1) -> (d1, d1)>, ",
        (X.diagonal() - Y).sum(1),
    ),
}


@pytest.mark.parametrize(("old", "new", "expected"), KEPT.values(), ids=KEPT)
def test_it_keeps_its_meaning(run_edited, old, new, expected):
    assert_array_equal(run_edited(old, new), expected)


REFUSED = {
    "the total comes second": ("addf %out, %3", "addf %3, %out", "arith.addf"),
    "the total is subtracted": ("arith.addf", "arith.subf", "linalg.yield"),
    "a reversed map": ("[#map, ", "[affine_map<(d0, d1) -> (d0, 19 - d1)>, ", "linalg.generic"),
    "a strided map": (
        "[#map, ",
        "[affine_map<(d0, d1) -> (d0, d1 * 2 mod 20)>, ",
        "linalg.generic",
    ),
    "another start": ("constant 0.0", "constant 1.0", "linalg.generic"),
    "another combiner from zero": ("arith.addf", "arith.maximumf", "linalg.generic"),
    "a flag": ("%in, %in_0 : f32", "%in, %in_0 fastmath<fast> : f32", "arith.subf"),
    "an unknown op": ("arith.subf", "arith.maxnumf", "arith.maxnumf"),
}


@pytest.mark.parametrize(("old", "new", "op"), REFUSED.values(), ids=REFUSED)
def test_or_it_is_refused(run_edited, old, new, op):
    with pytest.raises(IRError, match=rf"edited.mlir:\d+:\d+: error: .* this {op} in a kernel"):
        run_edited(old, new)
