"""Vulkan devices. Each submission is waited for, so nothing is in flight between calls."""

import bisect
import ctypes
import functools
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import vulkan as vk

from opweave.errors import DeviceError
from opweave.runtime.gpu.device import Dispatch, Gpu
from opweave.runtime.gpu.vulkan_features import VERSION, Subgroups, create_device
from opweave.runtime.plan import Phase

STAGING_BYTES = 2**24
SUBMITTED_SECONDS = 0.1  # A desktop resets a GPU that takes 2 s over one submission.
_PORTABILITY = "VK_KHR_portability_enumeration"  # Without it, the loader hides MoltenVK.
_PARAMETER_BYTES = 24
_COMPUTE = vk.VK_SHADER_STAGE_COMPUTE_BIT
_MAPPED = vk.VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | vk.VK_MEMORY_PROPERTY_HOST_COHERENT_BIT
_USAGE = (
    vk.VK_BUFFER_USAGE_STORAGE_BUFFER_BIT
    | vk.lib.VK_BUFFER_USAGE_SHADER_DEVICE_ADDRESS_BIT
    | vk.VK_BUFFER_USAGE_TRANSFER_SRC_BIT
    | vk.VK_BUFFER_USAGE_TRANSFER_DST_BIT
)
_BEST_FIRST = (
    vk.VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU,
    vk.VK_PHYSICAL_DEVICE_TYPE_INTEGRATED_GPU,
    vk.VK_PHYSICAL_DEVICE_TYPE_VIRTUAL_GPU,
    vk.VK_PHYSICAL_DEVICE_TYPE_OTHER,
    vk.VK_PHYSICAL_DEVICE_TYPE_CPU,
)


@contextmanager
def _explained(action: str) -> Iterator[None]:
    try:
        yield
    except (vk.VkErrorOutOfDeviceMemory, vk.VkErrorOutOfHostMemory):
        raise MemoryError(f"Vulkan has no memory left to {action}") from None
    except vk.VkError as error:
        raise DeviceError(f"Vulkan could not {action}: {type(error).__name__}") from None


@functools.cache
def _instance() -> tuple[Any, list[Any]]:
    application = vk.VkApplicationInfo(apiVersion=VERSION)
    with _explained("find a driver"):
        offered = {x.extensionName for x in vk.vkEnumerateInstanceExtensionProperties(None)}
        extensions = [*offered & {_PORTABILITY}]
        flags = vk.VK_INSTANCE_CREATE_ENUMERATE_PORTABILITY_BIT_KHR if extensions else 0
        info = vk.VkInstanceCreateInfo(
            pApplicationInfo=application, flags=flags, ppEnabledExtensionNames=extensions
        )
        instance = vk.vkCreateInstance(info, None)
        found = list(vk.vkEnumeratePhysicalDevices(instance))
    found.sort(key=lambda x: _BEST_FIRST.index(vk.vkGetPhysicalDeviceProperties(x).deviceType))
    return instance, found


def count() -> int:
    return len(_instance()[1])


class _Block(NamedTuple):
    address: int
    buffer: Any
    memory: Any


@dataclass(eq=False)
class _Pipeline:
    handle: Any


def _create(device: Any, kind: str, **fields: Any) -> Any:
    info = getattr(vk, f"Vk{kind}CreateInfo")(**fields)
    return getattr(vk, f"vkCreate{kind}")(device, info, None)


def _address_of(device: Any, buffer: Any) -> int:
    which = vk.VkBufferDeviceAddressInfo(buffer=buffer)
    # Not the package's wrapper, which drops the result.
    return int(vk.lib.vkGetBufferDeviceAddress(device, vk.ffi.addressof(which)))


class Pipelines:
    """Compiles shaders, all with one layout."""

    def __init__(self, device: Any, subgroups: Subgroups) -> None:
        self._device, self._subgroups = device, subgroups
        constants = vk.VkPushConstantRange(_COMPUTE, 0, _PARAMETER_BYTES)
        self.layout = _create(device, "PipelineLayout", pPushConstantRanges=[constants])

    def compile(self, phase: Phase) -> Any:
        device = self._device
        with _explained(f"compile {phase.name}"):
            shader = _create(device, "ShaderModule", codeSize=len(phase.image), pCode=phase.image)
            stage = vk.VkPipelineShaderStageCreateInfo(
                stage=_COMPUTE, module=shader, pName=phase.name, **self._subgroups.of(phase.threads)
            )
            info = vk.VkComputePipelineCreateInfo(stage=stage, layout=self.layout)
            handle = vk.vkCreateComputePipelines(device, vk.VK_NULL_HANDLE, 1, [info], None)[0]
        vk.vkDestroyShaderModule(device, shader, None)
        return handle


class _Recording:
    """The first run times each dispatch alone. Later ones submit as many at once as are quick."""

    def __init__(self, gpu: "Vulkan", dispatches: Sequence[Dispatch]) -> None:
        self.gpu, self.dispatches = gpu, dispatches
        self.batches: list[list[Dispatch]] = []
        self.submissions: list[Callable[[], float]] = []

    def _run_singly(self) -> None:
        batches, taken = list[list[Dispatch]](), 0.0
        for dispatch in self.dispatches:
            seconds = self.gpu.submission([dispatch])()
            if (taken := taken + seconds) > SUBMITTED_SECONDS or not batches:
                batches.append([])
                taken = seconds
            batches[-1].append(dispatch)
        self.batches = batches

    def __call__(self) -> None:
        if not self.batches:
            return self._run_singly()
        self.submissions = self.submissions or [*map(self.gpu.submission, self.batches)]
        for batch, submit in zip(self.batches, self.submissions, strict=True):
            # The same workgroups may have more to do, if a dim has grown.
            if submit() > 4 * SUBMITTED_SECONDS and len(batch) > 1:
                self.batches, self.submissions = [], []


class Vulkan(Gpu):
    def __init__(self, number: int) -> None:
        instance, physical = _instance()[0], _instance()[1][number]
        families = vk.vkGetPhysicalDeviceQueueFamilyProperties(physical)
        family = next(i for i, f in enumerate(families) if f.queueFlags & vk.VK_QUEUE_COMPUTE_BIT)
        with _explained("open the device"):
            self._device, target, self._largest, subgroups = create_device(
                instance, physical, family
            )
            self._queue = vk.vkGetDeviceQueue(self._device, family, 0)
            resettable = vk.VK_COMMAND_POOL_CREATE_RESET_COMMAND_BUFFER_BIT
            self._pool = _create(
                self._device, "CommandPool", queueFamilyIndex=family, flags=resettable
            )
            self._pipelines = Pipelines(self._device, subgroups)
            self._memory_kinds = vk.vkGetPhysicalDeviceMemoryProperties(physical)
            self._blocks: list[_Block] = []  # By address.
            self._staging = self._block(
                STAGING_BYTES, _MAPPED, vk.VK_MEMORY_PROPERTY_HOST_CACHED_BIT
            )
            mapped = vk.vkMapMemory(self._device, self._staging.memory, 0, STAGING_BYTES, 0)
            self._staged, self._transfers = np.frombuffer(mapped, np.uint8), self._commands()
        access = vk.VK_ACCESS_MEMORY_READ_BIT | vk.VK_ACCESS_MEMORY_WRITE_BIT
        self._all_writes = vk.VkMemoryBarrier(srcAccessMask=access, dstAccessMask=access)
        model = vk.vkGetPhysicalDeviceProperties(physical).deviceName
        super().__init__("vulkan", number, model, target)

    def _block(self, size: int, needed: int, preferred: int = 0) -> _Block:
        buffer = _create(self._device, "Buffer", size=size, usage=_USAGE)
        needs, kinds = vk.vkGetBufferMemoryRequirements(self._device, buffer), self._memory_kinds
        kind = next(
            i
            for flags in (needed | preferred, needed)
            for i in range(kinds.memoryTypeCount)
            if needs.memoryTypeBits >> i & 1 and kinds.memoryTypes[i].propertyFlags & flags == flags
        )
        addressed = vk.VkMemoryAllocateFlagsInfo(flags=vk.lib.VK_MEMORY_ALLOCATE_DEVICE_ADDRESS_BIT)
        info = vk.VkMemoryAllocateInfo(
            pNext=addressed, allocationSize=needs.size, memoryTypeIndex=kind
        )
        try:
            memory = vk.vkAllocateMemory(self._device, info, None)
        except vk.VkError:
            vk.vkDestroyBuffer(self._device, buffer, None)
            raise
        vk.vkBindBufferMemory(self._device, buffer, memory, 0)
        # AMD's and Intel's drivers give addresses from 2 ** 63 up, which an i64 has as negative.
        return _Block(ctypes.c_int64(_address_of(self._device, buffer)).value, buffer, memory)

    def _reserve(self, size: int) -> int | None:
        if size > self._largest:
            return None
        try:
            with _explained("allocate"):
                block = self._block(size, vk.VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT)
        except MemoryError:
            return None
        bisect.insort(self._blocks, block, key=lambda block: block.address)
        return block.address

    def _position(self, address: int) -> int:
        return bisect.bisect_right(self._blocks, address, key=lambda block: block.address) - 1

    def _release(self, address: int) -> None:
        block = self._blocks.pop(self._position(address))
        vk.vkDestroyBuffer(self._device, block.buffer, None)
        vk.vkFreeMemory(self._device, block.memory, None)

    def _commands(self) -> Any:
        info = vk.VkCommandBufferAllocateInfo(commandPool=self._pool, commandBufferCount=1)
        return vk.vkAllocateCommandBuffers(self._device, info)[0]

    def _barrier(self, commands: Any) -> None:
        device = vk.VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT | vk.VK_PIPELINE_STAGE_TRANSFER_BIT
        readers = device | vk.VK_PIPELINE_STAGE_HOST_BIT
        vk.vkCmdPipelineBarrier(
            commands, device, readers, 0, 1, [self._all_writes], 0, None, 0, None
        )

    def _submit(self, commands: Any) -> float:
        """Gives the seconds that the work took."""
        start = time.perf_counter()
        with _explained("run its work"):
            submission = vk.VkSubmitInfo(pCommandBuffers=[commands])
            try:
                vk.vkQueueSubmit(self._queue, 1, [submission], vk.VK_NULL_HANDLE)
                vk.vkQueueWaitIdle(self._queue)
            except KeyboardInterrupt:
                vk.vkQueueWaitIdle(self._queue)
                raise
        return time.perf_counter() - start

    def _transfer(self, target: int | None, source: int | None, count: int) -> None:
        """Copies between two addresses, where None is the staging buffer."""
        (reading, start), (writing, offset) = (
            (self._staging, self._staging.address)
            if address is None
            else (self._blocks[self._position(address)], address)
            for address in (source, target)
        )
        region = vk.VkBufferCopy(start - reading.address, offset - writing.address, count)
        vk.vkResetCommandBuffer(self._transfers, 0)  # Ctrl-C may have left it half recorded.
        vk.vkBeginCommandBuffer(self._transfers, vk.VkCommandBufferBeginInfo())
        vk.vkCmdCopyBuffer(self._transfers, reading.buffer, writing.buffer, 1, [region])
        self._barrier(self._transfers)
        vk.vkEndCommandBuffer(self._transfers)
        self._submit(self._transfers)

    def upload(self, address: int, data: npt.NDArray[Any]) -> None:
        for start, part in _parts(data):
            self._staged[: len(part)] = part
            self._transfer(address + start, None, len(part))

    def download(self, address: int, data: npt.NDArray[Any]) -> None:
        for start, part in _parts(data):
            self._transfer(None, address + start, len(part))
            part[:] = self._staged[: len(part)]

    def copy(self, target: int, source: int, count: int) -> None:
        if count:
            self._transfer(target, source, count)

    def load(self, phase: Phase) -> Any:
        device, handle = self._device, self._pipelines.compile(phase)
        pipeline = _Pipeline(handle)
        weakref.finalize(
            pipeline, self.chores.append, lambda: vk.vkDestroyPipeline(device, handle, None)
        )
        return pipeline

    def record(self, dispatches: Sequence[Dispatch]) -> Callable[[], None]:
        return _Recording(self, dispatches)

    def submission(self, dispatches: Sequence[Dispatch]) -> Callable[[], float]:
        commands, layout = self._commands(), self._pipelines.layout
        vk.vkBeginCommandBuffer(commands, vk.VkCommandBufferBeginInfo())
        for pipeline, groups, parameters, _ in dispatches:
            vk.vkCmdBindPipeline(commands, vk.VK_PIPELINE_BIND_POINT_COMPUTE, pipeline.handle)
            words = vk.ffi.new("int64_t[]", parameters)
            vk.vkCmdPushConstants(commands, layout, _COMPUTE, 0, _PARAMETER_BYTES, words)
            vk.vkCmdDispatch(commands, groups, 1, 1)
            self._barrier(commands)
        vk.vkEndCommandBuffer(commands)
        replay = functools.partial(self._submit, commands)
        free = functools.partial(vk.vkFreeCommandBuffers, self._device, self._pool, 1, [commands])
        weakref.finalize(replay, self.chores.append, free)
        return replay

    def synchronize(self) -> None:
        pass


def _parts(data: npt.NDArray[Any]) -> Iterator[tuple[int, npt.NDArray[np.uint8]]]:
    """An array's bytes in pieces that fit the staging buffer, each with its offset."""
    for start in range(0, data.nbytes, STAGING_BYTES):
        yield start, data.reshape(-1).view(np.uint8)[start : start + STAGING_BYTES]


open_device = Vulkan
