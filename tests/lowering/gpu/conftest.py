"""Devices and tools. One that is missing skips its tests, unless OPWEAVE_REQUIRE names it."""

import functools
import shutil

import pytest
import stand_in

from opweave.errors import DeviceError
from opweave.runtime import settings
from opweave.runtime.gpu import discovery
from opweave.runtime.gpu.discovery import open_gpu

NEEDS = ("vulkan", "cuda", "opencl", "ptxas", "spirv-val", "spirv-cross", "oclgrind", "radv")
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


def installed(program):
    return shutil.which(program) or missing(program, f"{program} is not on the PATH")


@pytest.fixture
def vulkan(capfd):
    yield usable("vulkan")
    assert "Validation " not in capfd.readouterr().out  # The layer prints its complaints.


@pytest.fixture
def cuda():
    return usable("cuda")


@pytest.fixture
def opencl():
    return usable("opencl")


@pytest.fixture(params=["vulkan", "cuda", "opencl"])
def device(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def ptxas():
    return installed("ptxas")


@pytest.fixture
def spirv_val():
    return installed("spirv-val")


@pytest.fixture
def driver(monkeypatch):
    """A stand-in for CUDA's."""
    monkeypatch.setattr("opweave.runtime.gpu.cuda.driver", made := stand_in.Driver())
    monkeypatch.setattr(discovery, "_opened", functools.cache(discovery._opened.__wrapped__))
    yield made
    assert made.depth == 0
