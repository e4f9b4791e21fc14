"""Cases of the op table against what ggml computed. tools/ggml_fixtures.py makes the file."""

from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from table import CASES, checks

from opweave.cli import support_matrix

FIXTURES = dict(np.load(Path(__file__).parents[2] / "data" / "ggml.npz"))
COMPARED = {key.partition("/")[0] for key in FIXTURES}

# ggml reads these from a table of f16 values, by an f16 argument.
TABULATED = {"gelu.tanh", "gelu.quick", "ggml.geglu", "ggml.geglu_quick"}
# The user supplies what the custom ops compute, and ggml aborts on its attention's derivative.
NOT_COMPUTED = {"CUSTOM", "MAP_CUSTOM1", "MAP_CUSTOM2", "MAP_CUSTOM3", "FLASH_ATTN_BACK"}
NEWER_THAN_THE_FIXTURES = {"SWIGLU_CLAMP"}


@pytest.mark.parametrize("name", sorted(COMPARED))
def test_values_are_ggmls(name):
    (case,) = (case for case in CASES if case.id == name)
    inputs = [FIXTURES[f"{name}/in{i}"] for i in range(len(case.inputs))]
    outputs = checks._compile(case, case.build, case.inputs)(*inputs)
    tolerance = 4e-3 if name in TABULATED else 2e-5
    for key in (key for key in FIXTURES if key.startswith(f"{name}/out")):
        got, want = outputs[int(key[-1])].squeeze(), FIXTURES[key].squeeze()
        assert got.shape == want.shape
        assert_allclose(got, want, rtol=tolerance, atol=tolerance)


def test_every_operation_and_variant_is_compared():
    rows, missing = support_matrix.read_list("ggml"), set()
    assert len(rows) == 86
    for name, content in rows.items():
        for variant, entries in (content if isinstance(content, dict) else {name: content}).items():
            if not any(support_matrix.cases_of(entry, COMPARED) for entry in entries):
                missing.add(variant.removeprefix("GGML_OP_"))
    assert missing == NOT_COMPUTED | NEWER_THAN_THE_FIXTURES
