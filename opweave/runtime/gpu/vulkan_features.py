"""Reads what a Vulkan device offers, and makes a logical device with all that kernels can use."""

from typing import Any, NamedTuple

import vulkan as vk

from opweave.errors import DeviceError
from opweave.runtime.gpu.target import VULKAN_FEATURES, Target

VERSION = vk.VK_MAKE_VERSION(1, 2, 0)
# Kernels reach memory by address, so no limit on bindings or on their range applies to them.
_REQUIRED = ("shaderInt64", "bufferDeviceAddress")
_ATOMICS, _MATRICES = "VK_EXT_shader_atomic_float", "VK_KHR_cooperative_matrix"
_SIZE_CONTROL = "VK_EXT_subgroup_size_control"
_PORTABILITY = "VK_KHR_portability_subset"
_FOR_SUBGROUPS = ("subgroupSizeControl", "computeFullSubgroups")
_FOR_MATRICES = ("cooperativeMatrix", "vulkanMemoryModel", "vulkanMemoryModelDeviceScope")
_TYPICAL_UNITS = 64  # Vulkan does not say how many multiprocessors there are.


class Subgroups(NamedTuple):
    """Shuffles need full subgroups of one size, which a driver gives only if it is asked."""

    size: int  # 1 if it cannot.
    required: Any = None  # What asks for the size, on a device that has several.

    def of(self, threads: int) -> dict[str, Any]:
        """Fields for the stage of a shader with so many threads."""
        flag = vk.lib.VK_PIPELINE_SHADER_STAGE_CREATE_REQUIRE_FULL_SUBGROUPS_BIT
        is_whole = self.size > 1 and threads % self.size == 0
        return {"pNext": self.required, "flags": flag if is_whole else 0}


def _subgroups(basics: Any, control: Any, features: set[str]) -> Subgroups:
    shuffles = basics.subgroupSupportedOperations & vk.VK_SUBGROUP_FEATURE_SHUFFLE_BIT
    if not (shuffles and {*_FOR_SUBGROUPS} <= features):
        return Subgroups(1)
    if control.minSubgroupSize == control.maxSubgroupSize:
        return Subgroups(control.maxSubgroupSize)
    if not control.requiredSubgroupSizeStages & vk.VK_SHADER_STAGE_COMPUTE_BIT:
        return Subgroups(1)
    size = basics.subgroupSize
    return Subgroups(
        size, vk.VkPipelineShaderStageRequiredSubgroupSizeCreateInfo(requiredSubgroupSize=size)
    )


def _chain(extensions: set[str]) -> list[Any]:
    """Empty feature structures. The first leads to the rest."""
    kinds = [vk.VkPhysicalDeviceVulkan11Features, vk.VkPhysicalDeviceVulkan12Features]
    kinds += [vk.VkPhysicalDeviceShaderAtomicFloatFeaturesEXT] * (_ATOMICS in extensions)
    kinds += [vk.VkPhysicalDeviceCooperativeMatrixFeaturesKHR] * (_MATRICES in extensions)
    kinds += [vk.VkPhysicalDeviceSubgroupSizeControlFeatures] * (_SIZE_CONTROL in extensions)
    chain: list[Any] = []
    for kind in [*kinds, vk.VkPhysicalDeviceFeatures2]:
        chain.insert(0, kind(pNext=chain[0] if chain else None))
    return chain


def _matrix_shape(instance: Any, physical: Any) -> tuple[int, ...]:
    """The largest product of f16 matrices into f32 that a subgroup can make."""
    name = b"vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR"
    # The package's own wrapper leaves out the structure types.
    query = vk.ffi.cast(f"PFN_{name.decode()}", vk.lib.vkGetInstanceProcAddr(instance, name))
    count = vk.ffi.new("uint32_t*")
    query(physical, count, vk.ffi.NULL)
    offers = vk.ffi.new(
        "VkCooperativeMatrixPropertiesKHR[]", [vk.VkCooperativeMatrixPropertiesKHR()] * count[0]
    )
    query(physical, count, offers)
    half, single = vk.VK_COMPONENT_TYPE_FLOAT16_KHR, vk.VK_COMPONENT_TYPE_FLOAT32_KHR
    wanted = (half, half, single, single, vk.VK_SCOPE_SUBGROUP_KHR)
    shapes = [
        (x.MSize, x.NSize, x.KSize)
        for x in offers
        if (x.AType, x.BType, x.CType, x.ResultType, x.scope) == wanted
    ]
    return max((shape for shape in shapes if set(shape) <= {8, 16}), default=())


def create_device(instance: Any, physical: Any, family: int) -> tuple[Any, Target, int, Subgroups]:
    """The device, its target, the size of its largest allocation, and its subgroups."""
    basics = vk.vkGetPhysicalDeviceProperties(physical)
    if basics.apiVersion < VERSION:
        raise DeviceError(f"the driver of {basics.deviceName} is older than Vulkan 1.2")
    extensions = {x.extensionName for x in vk.vkEnumerateDeviceExtensionProperties(physical, None)}
    extensions &= {_ATOMICS, _MATRICES, _SIZE_CONTROL, _PORTABILITY}
    control = vk.VkPhysicalDeviceSubgroupSizeControlProperties()
    newer = vk.VkPhysicalDeviceVulkan12Properties(
        pNext=control if _SIZE_CONTROL in extensions else None
    )
    older = vk.VkPhysicalDeviceVulkan11Properties(pNext=newer)
    vk.vkGetPhysicalDeviceProperties2(physical, vk.VkPhysicalDeviceProperties2(pNext=older))
    offered, enabled = _chain(extensions), _chain(extensions)
    vk.vkGetPhysicalDeviceFeatures2(physical, offered[0])
    found = {name for name in VULKAN_FEATURES if getattr(newer, name, False)}
    pairs = [(offered[0].features, enabled[0].features), *zip(offered, enabled, strict=True)]
    for name in (*_REQUIRED, *VULKAN_FEATURES, *_FOR_MATRICES, *_FOR_SUBGROUPS):
        for offer, request in pairs:
            if getattr(offer, name, False):
                setattr(request, name, True)
                found.add(name)
    if missing := [name for name in _REQUIRED if name not in found]:
        raise DeviceError(f"{basics.deviceName} lacks the Vulkan feature {missing[0]}")
    queue = vk.VkDeviceQueueCreateInfo(queueFamilyIndex=family, pQueuePriorities=[1.0])
    info = vk.VkDeviceCreateInfo(
        pNext=enabled[0], pQueueCreateInfos=[queue], ppEnabledExtensionNames=sorted(extensions)
    )
    limits, is_software = basics.limits, basics.deviceType == vk.VK_PHYSICAL_DEVICE_TYPE_CPU
    threads = min(limits.maxComputeWorkGroupInvocations, limits.maxComputeWorkGroupSize[0], 1024)
    subgroups = _subgroups(older, control, found)
    if subgroups.required is not None:
        threads = min(threads, control.maxComputeWorkgroupSubgroups * subgroups.size)
    has_matrices = subgroups.size > 1 and {*_FOR_MATRICES, "shaderFloat16"} <= found
    target = Target(
        "vulkan",
        subgroups.size,
        1 << threads.bit_length() - 1,
        min(limits.maxComputeWorkGroupCount[0], 2**31 - 1),
        limits.maxComputeSharedMemorySize,
        4 if is_software else _TYPICAL_UNITS,
        tuple(name for name in VULKAN_FEATURES if name in found),
        matrix=_matrix_shape(instance, physical) if has_matrices else (),
        cuts_loops=is_software,
        is_software=is_software,
        becomes_metal=_PORTABILITY in extensions,
    )
    return vk.vkCreateDevice(physical, info, None), target, older.maxMemoryAllocationSize, subgroups
