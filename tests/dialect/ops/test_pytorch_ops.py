"""Every row of the PyTorch and OpKind lists is a public op, and has a case in the op table."""

import re

import pytest
from table import CASES

from opweave.cli import support_matrix
from opweave.dsl import ops

# The rows whose function is not their last word in snake case.
NAMES = {
    "Attention softmax": "masked_softmax",
    "Concatenate heads": "concatenate_heads",
    "Split QKV and heads": "split_qkv_heads",
    "torch.nn.BatchNorm2d": "batch_norm",
    "torch.nn.L1Loss": "l1_loss",
    "torch.nn.MSELoss": "mse_loss",
    "torch.nn.RMSNorm": "rms_norm",
}


def function_name(row):
    word = row.rpartition(".")[2]
    return NAMES.get(row) or re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", "_", word).lower()


def test_each_pytorch_row_is_an_op_under_its_name():
    rows = support_matrix.read_list("pytorch")

    for row, entries in rows.items():
        assert function_name(row) in ops.__all__, row
        assert getattr(ops, function_name(row)).__name__ in entries, row


@pytest.mark.parametrize(("name", "count"), [("pytorch", 168), ("opkind", 34)])
def test_each_row_has_cases(name, count):
    rows, ids = support_matrix.read_list(name), [case.id for case in CASES]
    assert len(rows) == count
    for row, entries in rows.items():
        assert entries and all(support_matrix.cases_of(entry, ids) for entry in entries), row
