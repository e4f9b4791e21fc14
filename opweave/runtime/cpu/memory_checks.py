"""The switch of the checking mode, which `lowering.cpu.memory_checks` compiles in."""

from opweave.runtime import settings


def checks_memory() -> bool:
    """It is read at each compile, so one process can have graphs with and without it."""
    return settings.switch("OPWEAVE_CHECK_MEMORY")
