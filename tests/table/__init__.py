"""The op table: what each op means, as cases with PyTorch references.

`harness` has the format of a case and `checks` what is done with one. A new case goes in the
`cases_*` module of its family, and every check picks it up.
"""

import importlib
import os
import pkgutil

CASES = [
    case
    for module in pkgutil.iter_modules(__path__)
    if module.name.startswith("cases_")
    for case in importlib.import_module(f"table.{module.name}").case.values()
]

# The dearest checks take each op's last case, and all of them only in a long run.
IS_LONG = bool(os.environ.get("OPWEAVE_LONG_TESTS"))


def one_for_each_op(cases):
    return cases if IS_LONG else list({case.op_name: case for case in cases}.values())
