"""OpenCL devices. Version 1.2 hides addresses, so ours are a buffer's number and an offset."""

import functools
import itertools
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import pyopencl as cl

from opweave.errors import DeviceError
from opweave.runtime.gpu.device import Dispatch, Gpu
from opweave.runtime.gpu.target import OFFSET_BITS, OPENCL_FEATURES, Target
from opweave.runtime.plan import Phase

MOST_THREADS = 256  # Drivers allow more only to kernels that need few registers.


@contextmanager
def _explained(action: str) -> Iterator[None]:
    try:
        yield
    except cl.MemoryError:
        raise MemoryError(f"OpenCL has no memory left to {action}") from None
    except cl.Error as error:
        raise DeviceError(f"OpenCL could not {action}: {error}") from None


@functools.cache
def _devices() -> list[Any]:
    """GPUs come first, and of those the ones with memory of their own."""
    try:
        platforms = cl.get_platforms()
    except cl.Error:
        raise DeviceError("no OpenCL driver is installed") from None
    with _explained("list its devices"):
        found = [device for platform in platforms for device in platform.get_devices()]
        return sorted(found, key=lambda x: (not x.type & cl.device_type.GPU, x.host_unified_memory))


def count() -> int:
    return len(_devices())


def _target(device: Any) -> Target:
    extensions, model = set(device.extensions.split()), device.name.strip()
    if device.version.split()[1] in ("1.0", "1.1"):
        raise DeviceError(f"the driver of {model} is older than OpenCL 1.2")
    if device.profile != "FULL_PROFILE" and "cles_khr_int64" not in extensions:
        raise DeviceError(f"{model} has no 64-bit integers")
    threads = min(device.max_work_group_size, device.max_work_item_sizes[0], MOST_THREADS)
    return Target(
        "opencl",
        1,  # No version of OpenCL promises which threads form a subgroup.
        1 << threads.bit_length() - 1,
        (2**31 - 1) // MOST_THREADS,  # The count of all threads must fit a 32-bit device's size_t.
        min(device.local_mem_size, 2**16) - 256,  # Some drivers keep a few bytes for themselves.
        device.max_compute_units,
        tuple(name for name in OPENCL_FEATURES if name in extensions),
        is_software=bool(device.type & cl.device_type.CPU),
    )


class _Function(NamedTuple):
    kernel: Any
    threads: int
    tensors: int  # How many addresses of its record it takes the buffers of.


class OpenCl(Gpu):
    """Each run of kernels is waited for, so nothing is in flight between calls."""

    def __init__(self, number: int) -> None:
        self._device = device = _devices()[number]
        with _explained("open the device"):
            target, self._context = _target(device), cl.Context([device])
            self._queue = cl.CommandQueue(self._context)
        if device.platform.name == "Portable Computing Language":
            # Or PoCL 7 repeats a load after a barrier, where it may read another value.
            os.environ["POCL_PREGION_VALUE_REMAT"] = "0"
        self._buffers: dict[int, Any] = {0: None}  # The null address has no buffer.
        self._numbers = itertools.count(1)
        super().__init__("opencl", number, device.name.strip(), target)

    def _split(self, address: int) -> tuple[Any, int]:
        number, offset = divmod(int(address), 2**OFFSET_BITS)
        return self._buffers[number], offset

    def _reserve(self, size: int) -> int | None:
        if size <= min(self._device.max_mem_alloc_size, 2**OFFSET_BITS - 1):
            with suppress(MemoryError), _explained("allocate"):
                buffer = cl.Buffer(self._context, cl.mem_flags.READ_WRITE, size)
                # A driver may look for the memory only when it is first used.
                cl.enqueue_copy(self._queue, buffer, np.zeros(1, np.uint8))
                self._buffers[number := next(self._numbers)] = buffer
                return number << OFFSET_BITS
        return None

    def _release(self, address: int) -> None:
        self._buffers.pop(address >> OFFSET_BITS).release()

    def upload(self, address: int, data: npt.NDArray[Any]) -> None:
        if data.nbytes:
            buffer, offset = self._split(address)
            with _explained("copy to the device"):
                cl.enqueue_copy(self._queue, buffer, _bytes(data), dst_offset=offset)

    def download(self, address: int, data: npt.NDArray[Any]) -> None:
        if data.nbytes:
            buffer, offset = self._split(address)
            with _explained("copy from the device"):
                cl.enqueue_copy(self._queue, _bytes(data), buffer, src_offset=offset)

    def copy(self, target: int, source: int, count: int) -> None:
        if count:
            (writing, offset), (reading, start) = self._split(target), self._split(source)
            with _explained("copy within the device"):
                cl.enqueue_copy(
                    self._queue,
                    writing,
                    reading,
                    byte_count=count,
                    src_offset=start,
                    dst_offset=offset,
                ).wait()

    def load(self, phase: Phase) -> Any:
        rounds = self._device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT
        options = ["-w", "-cl-fp32-correctly-rounded-divide-sqrt"] if rounds else ["-w"]
        with _explained(f"compile {phase.name}"), warnings.catch_warnings():
            warnings.simplefilter("ignore", cl.CompilerWarning)  # Some drivers log each success.
            program = cl.Program(self._context, phase.image.decode()).build(options)
            kernel = cl.Kernel(program, phase.name)
        if 8 * kernel.num_args > (most := self._device.max_parameter_size):
            raise DeviceError(
                f"a kernel takes {8 * kernel.num_args} bytes of arguments, "
                f"and {self.model} allows {most}"
            )
        return _Function(kernel, phase.threads, kernel.num_args - 5)

    def record(self, dispatches: Sequence[Dispatch]) -> Callable[[], None]:
        return functools.partial(self._run, dispatches)

    def _run(self, dispatches: Sequence[Dispatch]) -> None:
        with _explained("run its work"):
            try:
                for (kernel, threads, tensors), groups, parameters, record in dispatches:
                    addresses = *parameters[:2], *record[1 : 1 + tensors]
                    buffers = (self._split(address)[0] for address in addresses)
                    for position, value in enumerate([*map(np.int64, parameters), *buffers]):
                        kernel.set_arg(position, value)
                    cl.enqueue_nd_range_kernel(self._queue, kernel, (groups * threads,), (threads,))
            finally:
                self._queue.finish()

    def synchronize(self) -> None:
        pass


def _bytes(data: npt.NDArray[Any]) -> npt.NDArray[np.uint8]:
    return data.reshape(-1).view(np.uint8)


open_device = OpenCl
