"""The devices and the tools of the GPU tests."""

import functools

import pytest
from effort import LONG
from machines import stand_in
from needs import installed, usable

from opweave.runtime.gpu import discovery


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


@pytest.fixture(params=["vulkan", "cuda", *["opencl"] * LONG])
def device(request):
    """PoCL takes a second over each kernel, so the quick tests have only a sample on OpenCL."""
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
