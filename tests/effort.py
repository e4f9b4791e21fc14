"""Whether to run the slow checks too."""

import pytest

from opweave.runtime import settings

LONG = settings.switch("OPWEAVE_LONG_TESTS")
long = pytest.mark.skipif(not LONG, reason="set OPWEAVE_LONG_TESTS=1")
