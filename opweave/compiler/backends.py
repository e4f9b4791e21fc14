"""Which back end compiles for a device. Each is imported when it is first needed."""

import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from opweave.devices import DEVICES
from opweave.errors import ArgumentError
from opweave.runtime.cpu.machine import Machine
from opweave.runtime.cpu.memory_checks import checks_memory
from opweave.runtime.gpu.target import Target

if TYPE_CHECKING:
    from opweave.lowering.backend import Backend
    from opweave.lowering.cpu.host.backend import HostBackend

REGISTERED: dict[str, Callable[[Machine], "HostBackend"]] = {}


def register_backend(name: str, backend: Callable[[Machine], "HostBackend"]) -> None:
    """Makes `device=name` compile with a subclass of `HostBackend`."""
    if not re.fullmatch(r"[\w-]+", name) or name in DEVICES:
        raise ArgumentError(
            f"the device name {name!r} is taken, or is not letters, digits and dashes"
        )
    REGISTERED[name], DEVICES[name] = backend, "cpu"


def host_backend(machine: Machine) -> "HostBackend":
    if checks_memory():
        from opweave.lowering.cpu.memory_checks.backend import CheckingBackend

        return CheckingBackend(machine)
    from opweave.lowering.cpu.backend import CpuBackend

    return CpuBackend(machine)


def backend_for(machine: Machine | Target) -> "Backend[Any, Any]":
    if isinstance(machine, Machine):
        return host_backend(machine)
    from opweave.lowering.gpu.backend import GpuBackend

    return GpuBackend(machine, host_backend(Machine.host()))
