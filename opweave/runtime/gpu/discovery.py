"""Finds GPUs by name, or says why one cannot be used."""

import functools
import importlib
import threading
from typing import Any

from opweave.devices import parse_device
from opweave.errors import DeviceError
from opweave.runtime.gpu.device import Gpu

# In order of choice, for a device that is only said to be a GPU.
APIS = ("cuda", "vulkan", "opencl")

_opening = threading.Lock()


def _driver(api: str) -> Any:
    try:
        return importlib.import_module(f"opweave.runtime.gpu.{api}")
    except ImportError as error:
        raise DeviceError(
            f"{api} needs the Python package {error.name!r}, which the extra opweave[{api}] has"
        ) from None
    except OSError:  # The vulkan package loads its library as it is imported.
        raise DeviceError(f"the {api} loader library is not installed") from None


def device_count(api: str) -> int:
    """How many devices an API has. Raises `DeviceError` if it has none."""
    with _opening:
        found: int = _driver(api).count()
    if not found:
        raise DeviceError(f"the {api} driver has no device")
    return found


@functools.cache
def _opened(api: str, number: int) -> Gpu:
    return _driver(api).open_device(number)  # type: ignore[no-any-return]


def open_gpu(device: Any) -> Gpu:
    """The GPU with a name such as `"cuda"` or `"vulkan:1"`. Each is opened once."""
    kind, number = parse_device(device)
    reasons = []
    for api in APIS if kind == "gpu" else [kind]:
        try:
            if number >= (count := device_count(api)):
                raise DeviceError(f"the last {api} device is {api}:{count - 1}")
            with _opening:
                return _opened(api, number)
        except DeviceError as error:
            reasons.append(error.message)
    raise DeviceError(
        f"cannot run on {device}: {'; '.join(reasons)}", "`opweave devices` lists what is usable."
    )
