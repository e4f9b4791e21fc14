"""The switch of the checking mode, which `lowering.cpu.guards` compiles in."""

import os

from opweave.errors import ArgumentError


def checks_memory() -> bool:
    """It is read at each compile, so one process can have graphs with and without it."""
    setting = os.environ.get("OPWEAVE_CHECK_MEMORY", "")
    if setting not in ("", "0", "1"):
        raise ArgumentError(f"OPWEAVE_CHECK_MEMORY must be 0 or 1, not {setting!r}")
    return setting == "1"
