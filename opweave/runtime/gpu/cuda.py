"""NVIDIA GPUs, through the driver API. Work goes to the default stream, as PyTorch's does."""

import functools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt
from cuda.bindings import driver

from opweave.errors import DeviceError
from opweave.runtime.gpu.device import Dispatch, Gpu
from opweave.runtime.gpu.target import cuda_target
from opweave.runtime.plan import Phase

OLDEST = 70
STAGED_BYTES = 2**16
_OUT_OF_MEMORY = 2


def _call(function: Any, *args: Any) -> Any:
    status, *results = function(*args)
    if status:
        error = MemoryError if status == _OUT_OF_MEMORY else DeviceError
        raise error(f"the CUDA driver's {function.__name__} failed with {status.name}")
    return results[0] if results else None


def count() -> int:
    try:
        _call(driver.cuInit, 0)
    except RuntimeError:  # What the bindings raise without a driver library.
        raise DeviceError("the NVIDIA driver is not installed") from None
    return int(_call(driver.cuDeviceGetCount))


@dataclass(eq=False)
class _Function:
    handle: Any
    threads: int
    shared_bytes: int


class _Recording:
    """Launches one by one the first time, and then as a CUDA graph, which takes time to make."""

    def __init__(self, gpu: "Cuda", dispatches: Sequence[Dispatch]) -> None:
        self.gpu, self.dispatches = gpu, dispatches
        self.values = np.array([each.parameters for each in dispatches], np.int64)
        self.pointers = self.values.ctypes.data + 8 * np.arange(self.values.size, dtype=np.int64)
        self.has_run, self.graph = False, None

    def _launch(self, stream: Any) -> None:
        first = self.pointers.ctypes.data
        for number, (function, groups, *_) in enumerate(self.dispatches):
            shape = groups, 1, 1, function.threads, 1, 1, function.shared_bytes
            _call(driver.cuLaunchKernel, function.handle, *shape, stream, first + 24 * number, 0)

    def _capture(self) -> Any:
        stream = self.gpu.capturing_stream
        mode = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        _call(driver.cuStreamBeginCapture, stream, mode)
        try:
            self._launch(stream)
        finally:
            captured = _call(driver.cuStreamEndCapture, stream)
        graph = _call(driver.cuGraphInstantiate, captured, 0)
        _call(driver.cuGraphDestroy, captured)
        weakref.finalize(self, self.gpu.chores.append, lambda: driver.cuGraphExecDestroy(graph))
        return graph

    def __call__(self) -> None:
        if self.has_run and len(self.dispatches) > 1:
            self.graph = self._capture() if self.graph is None else self.graph
            _call(driver.cuGraphLaunch, self.graph, 0)
        else:
            self._launch(0)
            self.has_run = True


class Cuda(Gpu):
    def __init__(self, number: int) -> None:
        device = _call(driver.cuDeviceGet, number)

        def attribute(name: str) -> int:
            which = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
            return int(_call(driver.cuDeviceGetAttribute, which, device))

        model = _call(driver.cuDeviceGetName, 256, device).partition(b"\0")[0].decode().strip()
        major, minor = (attribute(f"COMPUTE_CAPABILITY_{part}") for part in ("MAJOR", "MINOR"))
        if 10 * major + minor < OLDEST:
            raise DeviceError(f"{model} has compute capability {major}.{minor}, and 7.0 is needed")
        limits = attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"), attribute("MULTIPROCESSOR_COUNT")
        self._context = _call(driver.cuDevicePrimaryCtxRetain, device)
        super().__init__("cuda", number, model, cuda_target(10 * major + minor, *limits))

    def _activate(self) -> None:
        _call(driver.cuCtxPushCurrent, self._context)

    def _deactivate(self) -> None:
        driver.cuCtxPopCurrent()

    @functools.cached_property
    def capturing_stream(self) -> Any:
        return _call(driver.cuStreamCreate, driver.CUstream_flags.CU_STREAM_NON_BLOCKING.value)

    def _reserve(self, size: int) -> int | None:
        try:
            return int(_call(driver.cuMemAlloc, size)) if size < 2**62 else None
        except MemoryError:
            return None

    def _release(self, address: int) -> None:
        _call(driver.cuMemFree, address)

    def upload(self, address: int, data: npt.NDArray[Any]) -> None:
        if data.nbytes > STAGED_BYTES:
            _call(driver.cuMemcpyHtoD, address, data.ctypes.data, data.nbytes)
        elif data.nbytes:
            # Pageable memory is taken at once, with no wait. The caller's may be pinned.
            _call(driver.cuMemcpyHtoDAsync, address, data.tobytes(), data.nbytes, 0)

    def download(self, address: int, data: npt.NDArray[Any]) -> None:
        if data.nbytes:
            _call(driver.cuMemcpyDtoH, data.ctypes.data, address, data.nbytes)

    def copy(self, target: int, source: int, count: int) -> None:
        if count:
            _call(driver.cuMemcpyDtoDAsync, target, source, count, 0)

    def load(self, phase: Phase) -> Any:
        module = _call(driver.cuModuleLoadData, phase.image + b"\0")
        handle = _call(driver.cuModuleGetFunction, module, phase.name.encode())
        limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        _call(driver.cuFuncSetAttribute, handle, limit, phase.shared_bytes)

        def unload() -> None:
            self.synchronize()
            driver.cuModuleUnload(module)

        function = _Function(handle, phase.threads, phase.shared_bytes)
        weakref.finalize(function, self.chores.append, unload)
        return function

    def record(self, dispatches: Sequence[Dispatch]) -> Callable[[], None]:
        return _Recording(self, dispatches)

    def synchronize(self) -> None:
        _call(driver.cuStreamSynchronize, 0)

    def precede(self, stream: int) -> None:
        """Makes another stream wait for the work so far."""
        event = _call(driver.cuEventCreate, driver.CUevent_flags.CU_EVENT_DISABLE_TIMING.value)
        _call(driver.cuEventRecord, event, 0)
        _call(driver.cuStreamWaitEvent, stream, event, 0)
        _call(driver.cuEventDestroy, event)

    def synchronize_every_stream(self) -> None:
        _call(driver.cuCtxSynchronize)


open_device = Cuda
