"""A CUDA driver with no GPU. It holds its caller to the real one's rules, and keeps a log."""

# ruff: noqa: N802, N815

import ctypes
import itertools
import re
from types import SimpleNamespace

import numpy as np
from cuda.bindings import driver

from machines import ptx_simulator

SUCCESS = driver.CUresult.CUDA_SUCCESS
ATTRIBUTES = {
    "COMPUTE_CAPABILITY_MAJOR": 9,
    "COMPUTE_CAPABILITY_MINOR": 0,
    "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": 227 * 1024,
    "MULTIPROCESSOR_COUNT": 132,
}
MEMORY = 2**28


def word_at(address):
    return ctypes.c_int64.from_address(address).value


class Driver:
    """Its device memory is the host's. Names are the real module's, which supplies the enums."""

    def __init__(self):
        self.blocks, self.calls, self.launches = {}, [], []
        self.depth, self.captured, self.count = 0, None, 1
        self.attributes, self.on_launch = dict(ATTRIBUTES), lambda launch: None
        self.memory, self.used = np.zeros(4 * MEMORY, np.uint8), 0

    def simulate(self, launch):
        """For `on_launch`: runs the kernel."""
        function, parameters = launch.function, (launch.record, launch.status, launch.turn)
        shape = launch.groups, function.threads, launch.shared
        memory = self.memory[: self.used], self.memory.ctypes.data
        ptx_simulator.Launch(function.ptx, *shape, parameters, *memory).run()

    def __getattr__(self, name):
        real = getattr(driver, name)
        if not name.startswith("cu"):
            return real

        def call(*args):
            needs_context = not re.match("cu(Init|Device|CtxPush)", name)
            assert self.depth or not needs_context, f"{name} has no current context"
            assert self.captured is None or re.match("cu(Launch|StreamEnd)", name)
            self.calls.append(name)
            result = type(self).__dict__.get(f"_{name}", lambda *args: name)(self, *args)
            return (result, None) if isinstance(result, driver.CUresult) else (SUCCESS, result)

        call.__name__ = name
        return call

    def holds(self, address, count):
        return any(a <= address and address + count <= a + len(x) for a, x in self.blocks.items())

    def _cuDeviceGetCount(self):
        return self.count

    def _cuDeviceGetName(self, length, device):
        return b"Stand-in".ljust(length, b"\0")

    def _cuDeviceGetAttribute(self, which, device):
        return self.attributes[which.name.removeprefix("CU_DEVICE_ATTRIBUTE_")]

    def _cuCtxPushCurrent(self, context):
        self.depth += 1

    def _cuCtxPopCurrent(self):
        self.depth -= 1

    def _cuMemAlloc(self, size):
        if size + sum(map(len, self.blocks.values())) > MEMORY:
            return driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY
        start = self.used + -(self.memory.ctypes.data + self.used) % 256
        block, self.used = self.memory[start : start + size], start + size
        self.blocks[block.ctypes.data] = block
        return block.ctypes.data

    def _cuMemFree(self, address):
        del self.blocks[address]

    def _cuMemcpyHtoD(self, target, source, count, stream=0):
        assert self.holds(target, count)
        ctypes.memmove(target, source, count)

    _cuMemcpyHtoDAsync = _cuMemcpyDtoDAsync = _cuMemcpyHtoD

    def _cuMemcpyDtoH(self, target, source, count):
        assert self.holds(source, count)
        ctypes.memmove(target, source, count)

    def _cuModuleLoadData(self, image):
        assert image.endswith(b"\0")
        return image.decode()

    def _cuModuleGetFunction(self, ptx, name):
        entry = re.search(rf"\.entry {name.decode()}\((.*?)\)\s*\.\w+ntid (\d+)", ptx, re.DOTALL)
        return SimpleNamespace(
            name=name.decode(),
            ptx=ptx,
            parameters=re.findall(r"\.param \.[bu](\d+)", entry[1]),
            threads=int(entry[2]),
            uses_shared=".extern .shared" in ptx,
            most_shared=48 * 1024,
        )

    def _cuFuncSetAttribute(self, function, attribute, value):
        assert value <= self.attributes["MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"]
        function.most_shared = value

    def _cuLaunchKernel(self, function, *shape_and_rest):
        *shape, shared, stream, pointers, extra = shape_and_rest
        assert 0 < shape[0] < 2**31 and shape[1:] == [1, 1, function.threads, 1, 1]
        assert shared <= function.most_shared and bool(shared) == function.uses_shared
        assert function.parameters == ["64"] * 3 and not extra
        record, status, turn = (word_at(word_at(pointers + 8 * i)) for i in range(3))
        assert self.holds(record, 24) and self.holds(status, 8)
        launch = SimpleNamespace(
            name=function.name, groups=shape[0], record=record, status=status, turn=turn
        )
        launch.function, launch.shared = function, shared
        assert (stream == 0) == (self.captured is None)
        self._cuGraphLaunch([launch], 0) if stream == 0 else self.captured.append(launch)

    def _cuStreamBeginCapture(self, stream, mode):
        assert stream != 0, "the default stream cannot be captured"
        self.captured = []

    def _cuStreamEndCapture(self, stream):
        graph, self.captured = self.captured, None
        return graph

    def _cuGraphInstantiate(self, graph, flags):
        return graph

    def _cuGraphLaunch(self, graph, stream):
        for launch in graph:
            words = (word_at(launch.record + 8 * i) for i in itertools.count())
            self.launches.append(launch)
            self.on_launch(SimpleNamespace(**vars(launch), words=words))
