"""The `options` of `torch.compile`."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Self

import torch

from opweave.dsl import DeviceRef
from opweave.errors import ArgumentError


def check_quantize(quantize: Any) -> None:
    if quantize not in (None, "int8"):
        raise ArgumentError(f'quantize is "int8" or None, not {quantize!r}')


@dataclass(frozen=True)
class Options:
    device: str = "cpu"
    fallback: bool = True
    freeze: bool = False
    quantize: str | None = None

    @classmethod
    def read(cls, given: Mapping[str, Any], device: Any) -> Self:
        """`device` is where the inputs are."""
        if unknown := sorted(set(given) - {field.name for field in fields(cls)}, key=str):
            hint = "The options are device, fallback, freeze and quantize."
            raise ArgumentError(f"unknown option {unknown[0]!r}", hint)
        check_quantize(quantize := given.get("quantize"))
        fallback, freeze = given.get("fallback", True), given.get("freeze", bool(quantize))
        for name, flag in (("fallback", fallback), ("freeze", freeze)):
            if not isinstance(flag, bool):
                raise ArgumentError(f"the option {name} is True or False, not {flag!r}")
        if quantize and not freeze:
            raise ArgumentError("the option quantize takes a snapshot, so freeze cannot be False")
        device = given.get("device", device)
        if not isinstance(device, str | torch.device | DeviceRef):
            raise ArgumentError(f'the option device is a name such as "cpu", not {device!r}')
        is_gpu = DeviceRef.from_device(str(device)).is_gpu()
        return cls(str(device) if is_gpu else "cpu", fallback, freeze, quantize)
