"""Devices and tools. One that is missing skips its tests, unless OPWEAVE_REQUIRE names it."""

import shutil

import pytest

from opweave.errors import DeviceError
from opweave.runtime import settings
from opweave.runtime.gpu.discovery import open_gpu

DEVICES = ("cuda", "vulkan", "opencl", "arm", "radv")
NEEDS = (*DEVICES, "oclgrind", "ptxas", "spirv-cross", "spirv-val")
REQUIRED = settings.text("OPWEAVE_REQUIRE").lower().replace(",", " ").split()
if unknown := set(REQUIRED) - set(NEEDS):
    raise pytest.UsageError(f"OPWEAVE_REQUIRE takes {', '.join(NEEDS)}, not {min(unknown)!r}")


def missing(name, reason):
    (pytest.fail if name in REQUIRED else pytest.skip)(reason)


def usable(api):
    try:
        open_gpu(api)
    except DeviceError as error:
        missing(api, error.message)
    return api


def installed(program, need=None):
    return shutil.which(program) or missing(need or program, f"{program} is not on the PATH")
