"""The op table: what each op means, as cases with PyTorch references.

`harness` has the format of a case and `checks` what is done with one. A new case goes in the
`cases_*` module of its family, and every check picks it up.
"""

import importlib
import pkgutil

from effort import LONG

CASES = [
    case
    for module in pkgutil.iter_modules(__path__)
    if module.name.startswith("cases_")
    for case in importlib.import_module(f"table.{module.name}").case.values()
]


def one_for_each_op(cases):
    """The dearest checks take each op's last case, and all of them only in a long run."""
    return cases if LONG else list({case.op_name: case for case in cases if not case.slow}.values())
