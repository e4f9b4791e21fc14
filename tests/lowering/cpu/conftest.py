import pytest

from opweave.compiler import compiling
from opweave.runtime.cpu.machine import Machine

HOST = Machine.host()
MACHINES = {
    "host": HOST,
    "avx2": Machine(HOST.triple, "x86-64-v3", "+avx,+avx2,+fma,+f16c"),
    "sse": Machine(HOST.triple, "x86-64", "+sse2"),
}


@pytest.fixture(params=MACHINES)
def machine(request, monkeypatch):
    chosen = MACHINES[request.param]
    if chosen is not HOST and not set(chosen.features.split(",")) <= set(HOST.features.split(",")):
        pytest.skip(f"this CPU cannot run {request.param} code")
    compiling.support_library()  # It is loaded once, and later tests should get the host's.
    monkeypatch.setattr(Machine, "host", staticmethod(lambda: chosen))
    return request.param
