"""MAX's driver: devices, and the tensors that models exchange."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Protocol, Self, TypeAlias, runtime_checkable

from opweave.devices import DeviceRef
from opweave.errors import DeviceError
from opweave.runtime.gpu.discovery import APIS, device_count, open_gpu
from opweave.runtime.memory.array import Array, Buffer

Device: TypeAlias = DeviceRef


class _Kind(type):
    """A device is its own `DeviceRef`, so `isinstance` has to look at its kind."""

    def __instancecheck__(cls, x: Any) -> bool:
        return isinstance(x, DeviceRef) and x.is_cpu() == (cls is CPU)

    def __call__(cls, id: int = 0) -> DeviceRef:
        return usable(DeviceRef("cpu" if cls is CPU else "gpu", 0 if id == -1 else id))


class CPU(DeviceRef, metaclass=_Kind):
    """The host. As in MAX, the id -1 means the default one."""

    def __init__(self, id: int = 0) -> None: ...


class Accelerator(DeviceRef, metaclass=_Kind):
    """A GPU. Raises `DeviceError` if no API has it."""

    def __init__(self, id: int = 0) -> None: ...


def usable(device: Any) -> DeviceRef:
    """The reference to a device. Raises `DeviceError` if it cannot be opened."""
    if (reference := DeviceRef.from_device(device)).is_gpu():
        open_gpu(device)
    return reference


def _synchronize(device: DeviceRef) -> None:
    if device.is_gpu():  # A call on the CPU is complete when it returns.
        with (gpu := open_gpu(device)):
            gpu.synchronize()


DeviceRef.synchronize = _synchronize


def accelerator_api() -> str:
    """The API that `Accelerator()` uses, such as `"cuda"`, or `"cpu"` without a GPU."""
    for api in APIS:
        with contextlib.suppress(DeviceError):
            device_count(api)
            return api
    return "cpu"


def accelerator_count() -> int:
    """How many GPUs a session can use."""
    return 0 if (api := accelerator_api()) == "cpu" else device_count(api)


@dataclass(frozen=True)
class DeviceSpec:
    """Names a device that need not exist."""

    id: int
    device_type: str = "cpu"

    @staticmethod
    def cpu(id: int = -1) -> DeviceSpec:
        return DeviceSpec(id)

    @staticmethod
    def accelerator(id: int = 0) -> DeviceSpec:
        return DeviceSpec(id, "gpu")


def load_devices(device_specs: Iterable[DeviceSpec]) -> list[DeviceRef]:
    return [CPU(x.id) if x.device_type == "cpu" else Accelerator(x.id) for x in device_specs]


def scan_available_devices() -> list[DeviceSpec]:
    """Every GPU, or the host if there is none."""
    return [*map(DeviceSpec.accelerator, range(accelerator_count()))] or [DeviceSpec.cpu()]


def devices_exist(devices: Iterable[DeviceSpec]) -> bool:
    return all(x.device_type == "cpu" or 0 <= x.id < accelerator_count() for x in devices)


@runtime_checkable
class DLPackArray(Protocol):
    """Any tensor that can be read through DLPack."""

    def __dlpack__(self) -> Any: ...
    def __dlpack_device__(self) -> Any: ...


class Tensor(Array, Buffer):
    """A model's result: an array that is also a buffer.

    A model updates it in place if it is passed as a buffer input. A `dsl.graph` only reads it.
    """

    __slots__ = ()

    @classmethod
    def from_dlpack(cls, array: Any, *, copy: bool | None = None) -> Self:
        """A copy on the CPU, unless `copy` is False."""
        return super().from_dlpack(array, copy=False) if copy is False else cls(array)
