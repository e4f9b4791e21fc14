"""The op table: what each op means, as cases with PyTorch references.

`harness` has the format of a case and `checks` what is done with one. A new case goes in the
`cases_*` module of its family, and every check picks it up.
"""

import importlib
import pkgutil

CASES = [
    case
    for module in pkgutil.iter_modules(__path__)
    if module.name.startswith("cases_")
    for case in importlib.import_module(f"table.{module.name}").case.values()
]
