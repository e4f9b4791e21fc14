"""Symbolic references to devices."""

from __future__ import annotations

import enum
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

from opweave.errors import DeviceError

# The memory that each kind of device works in. A back end that is registered adds its own.
DEVICES = {"cpu": "cpu", "gpu": "gpu", "vulkan": "gpu", "cuda": "gpu", "opencl": "gpu"}


class DeviceKind(enum.StrEnum):
    """The values of `DeviceRef.device_type`."""

    CPU = "cpu"
    GPU = "gpu"


@dataclass(frozen=True)
class DeviceRef:
    """A device by kind (`"cpu"` or `"gpu"`) and number."""

    device_type: str
    id: int = 0

    to_mlir: ClassVar[Callable[[DeviceRef], Any]]  # The MLIR attribute; the dialect provides it.
    synchronize: ClassVar[Callable[[DeviceRef], None]]  # Waits for its work; `dsl` provides it.

    def __post_init__(self) -> None:
        if self.device_type not in ("cpu", "gpu") or not isinstance(self.id, int) or self.id < 0:
            raise DeviceError(f"there is no device {self.device_type!r} with id {self.id!r}")

    def __str__(self) -> str:
        return f"{self.device_type}:{self.id}"

    @staticmethod
    def CPU(id: int = 0) -> DeviceRef:  # noqa: N802
        return DeviceRef("cpu", id)

    @staticmethod
    def GPU(id: int = 0) -> DeviceRef:  # noqa: N802
        return DeviceRef("gpu", id)

    def is_cpu(self) -> bool:
        return self.device_type == "cpu"

    def is_gpu(self) -> bool:
        return self.device_type == "gpu"

    @property
    def is_host(self) -> bool:
        return self.is_cpu()

    @property
    def label(self) -> str:
        return str(self.device_type)

    @staticmethod
    def from_device(device: Any) -> DeviceRef:
        """The reference to a device named as in `dsl.graph(device=...)`."""
        if isinstance(device, DeviceRef):
            return device
        kind, number = parse_device(device)
        return DeviceRef(DEVICES[kind], number)

    def to_device(self) -> DeviceRef:
        """The device to run on, which is its own reference."""
        return self

    @staticmethod
    def from_mlir(attr: Any) -> DeviceRef:
        """The reference that `to_mlir` made an attribute of."""
        if not isinstance(name := getattr(attr, "value", None), str):
            raise DeviceError(f'a device attribute is a string such as "cpu:0", not {attr}')
        return DeviceRef.from_device(name)


CPU = DeviceRef.CPU()


def parse_device(device: Any) -> tuple[str, int]:
    """The kind and number of a device. The kind `"gpu"` leaves the choice of API open."""
    match = re.fullmatch(r"([\w-]+)(?::(\d{1,9}))?", str(device))
    if not match or match[1] not in DEVICES:
        raise DeviceError(
            f"unknown device {device!r}",
            'Use "cpu", "cuda", "vulkan" or "opencl", with an optional :id.',
        )
    return match[1], int(match[2] or 0)
