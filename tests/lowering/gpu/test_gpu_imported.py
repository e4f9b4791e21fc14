"""Other people's linalg and TOSA on a GPU."""

import pytest
from effort import LONG
from foreign import CASES


@pytest.mark.parametrize("name", list(CASES)[:: 1 if LONG else 3])
def test_it_means_what_it_says(name, device):
    CASES[name].check(device)
