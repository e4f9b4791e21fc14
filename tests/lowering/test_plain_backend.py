"""The small back end of docs/extending.md runs the table of ops."""

import re
from pathlib import Path

import pytest
from effort import LONG
from table import CASES, checks, one_for_each_op

from opweave.compiler.backends import REGISTERED
from opweave.devices import DEVICES

PAGE = Path(__file__).parents[2] / "docs" / "extending.md"


@pytest.fixture(scope="module", autouse=True)
def registered():
    blocks = re.findall(r"^```python\n(.*?)^```", PAGE.read_text("utf-8"), re.M | re.S)
    exec(next(block for block in blocks if "register_backend(" in block), {"__name__": __name__})
    yield
    del REGISTERED["plain"], DEVICES["plain"]


@pytest.mark.parametrize("case", one_for_each_op(CASES)[:: 1 if LONG else 3], ids=lambda x: x.id)
def test_values(case):
    checks.check_values(case, "plain")
