"""The op table: what each op means, as cases with PyTorch references.

`harness` has the format of a case and `checks` what is done with one. A new case goes in the
`cases_*` module of its family, and every check picks it up.
"""

from table import (
    cases_attention,
    cases_control,
    cases_elementwise,
    cases_nn,
    cases_reduce,
    cases_shape,
)

_FAMILIES = (cases_attention, cases_control, cases_elementwise, cases_nn, cases_reduce, cases_shape)
CASES = [case for family in _FAMILIES for case in family.case.values()]
