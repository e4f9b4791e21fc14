"""Whether to run the slow checks too."""

import os

import pytest

LONG = os.environ.get("OPWEAVE_LONG_TESTS") == "1"
long = pytest.mark.skipif(not LONG, reason="set OPWEAVE_LONG_TESTS=1")
