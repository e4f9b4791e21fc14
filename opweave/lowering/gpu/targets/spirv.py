"""From the `gpu` dialect to SPIR-V, declaring only the capabilities that a kernel uses."""

import re
from collections.abc import Set
from typing import Any

from opweave.dialect import mlir
from opweave.dialect.mlir import ir
from opweave.errors import DeviceError
from opweave.runtime.gpu.target import VULKAN_FEATURES, Target

SHUFFLES, MATRICES = "shuffles", "matrices"

_ALWAYS = ["Shader", "Int64", "PhysicalStorageBufferAddresses"]
_CAPABILITIES = {
    "shaderFloat16": ["Float16"],
    "shaderFloat64": ["Float64"],
    "shaderInt8": ["Int8"],
    "shaderInt16": ["Int16"],
    "storageBuffer8BitAccess": ["StorageBuffer8BitAccess"],
    "storageBuffer16BitAccess": ["StorageBuffer16BitAccess"],
    "shaderBufferInt64Atomics": ["Int64Atomics"],
    "shaderBufferFloat32AtomicAdd": ["AtomicFloat32AddEXT"],
    SHUFFLES: ["GroupNonUniform", "GroupNonUniformShuffle"],
    MATRICES: ["CooperativeMatrixKHR", "VulkanMemoryModel", "VulkanMemoryModelDeviceScope"],
}
_EXTENSIONS = {
    "shaderBufferFloat32AtomicAdd": "SPV_EXT_shader_atomic_float_add",
    MATRICES: "SPV_KHR_cooperative_matrix",
}
_MODES = "opweave.execution_modes"
_ROUNDED = {"spirv.FAdd", "spirv.FSub", "spirv.FMul", "spirv.FDiv"}
_TO_SPIRV = (
    "builtin.module(gpu.module(convert-math-to-spirv),convert-gpu-to-spirv,"
    "spirv.module(spirv-lower-abi-attrs))"
)


def describe(unit: Any, function: Any, threads: int, needs: Set[str], target: Target) -> None:
    """Records on a `gpu.module` what it asks of the device, which must have that."""
    for feature in sorted(needs & set(VULKAN_FEATURES) - set(target.features)):
        raise DeviceError(f"this graph needs the Vulkan feature {feature}, which the device lacks")
    modes = [
        (mode, bits)
        for mode in ("SignedZeroInfNanPreserve", "DenormPreserve")
        for bits in ([32, 64] if "shaderFloat64" in needs else [32])
        if f"shader{mode}Float{bits}" in target.features
    ]
    capabilities = [*_ALWAYS, *(x for need in sorted(needs) for x in _CAPABILITIES[need])]
    capabilities += dict.fromkeys(mode for mode, _ in modes)
    extensions = [_EXTENSIONS[need] for need in sorted(needs & _EXTENSIONS.keys())]
    # MLIR wants 1.6 for cooperative matrices. Vulkan 1.2's 1.5 will do, since the runtime asks
    # for full subgroups.
    triple = f"#spirv.vce<v1.6, [{', '.join(capabilities)}], [{', '.join(extensions)}]>"
    limits = f"#spirv.resource_limits<subgroup_size = {target.subgroup}>"
    environment = mlir.attribute(f"#spirv.target_env<{triple}, api=Vulkan, {limits}>")
    unit.attributes["spirv.target_env"] = environment
    unit.attributes["targets"] = ir.ArrayAttr.get([environment])
    unit.attributes[_MODES] = mlir.attribute(str([[*mode] for mode in modes]).replace("'", '"'))
    abi = f"#spirv.entry_point_abi<workgroup_size = [{threads}, 1, 1]>"
    function.attributes["spirv.entry_point_abi"] = mlir.attribute(abi)


def _complete(op: Any) -> Any:
    if op.name in _ROUNDED:  # Or drivers reorder sums, and turn x * 0 into 0.
        op.attributes["no_contraction"] = ir.UnitAttr.get()
    elif op.name == "spirv.GlobalVariable" and "binding" in op.attributes:
        del op.attributes["binding"], op.attributes["descriptor_set"]  # It is the push constants.
    return ir.WalkResult.ADVANCE


def _share(op: Any) -> Any:
    """In Vulkan's memory model, a barrier orders only the accesses that say they are shared."""
    access = {"spirv.Load": "memory_access", "spirv.Store": "memory_access"}.get(op.name)
    access = "memory_operand" if re.search("CooperativeMatrix(Load|Store)", op.name) else access
    if access and "Workgroup" in str(op.operands[0].type):
        op.attributes[access] = mlir.attribute("#spirv.memory_access<NonPrivatePointer>")
    elif op.name == "spirv.ControlBarrier":
        semantics = "AcquireRelease|WorkgroupMemory|MakeAvailable|MakeVisible"
        op.attributes["memory_semantics"] = mlir.attribute(f"#spirv.memory_semantics<{semantics}>")
    return ir.WalkResult.ADVANCE


def to_spirv(module: Any) -> None:
    """Replaces the body of each `gpu.module` by a `spirv.module`."""
    mlir.run_pipeline(module, _TO_SPIRV)
    units, shaders = (
        [op.operation for op in module.body.operations if op.operation.name == name]
        for name in ("gpu.module", "spirv.module")
    )
    for unit, shader in zip(units, shaders, strict=True):
        environment = str(unit.attributes["spirv.target_env"])
        triple = environment[environment.index("#spirv.vce") : environment.index("]>") + 2]
        model = "Vulkan" if "VulkanMemoryModel" in triple else "GLSL450"
        shader.attributes["vce_triple"] = mlir.attribute(triple.replace("v1.6", "v1.5"))
        shader.attributes["memory_model"] = mlir.attribute(f"#spirv.memory_model<{model}>")
        shader.attributes["addressing_model"] = mlir.attribute(
            "#spirv.addressing_model<PhysicalStorageBuffer64>"
        )
        shader.walk(_complete)
        if model == "Vulkan":
            shader.walk(_share)
        for mode, bits in unit.attributes[_MODES]:
            attributes = {
                "fn": ir.FlatSymbolRefAttr.get(unit.attributes["sym_name"].value),
                "execution_mode": mlir.attribute(f"#spirv.execution_mode<{mode.value}>"),
                "values": ir.ArrayAttr.get([mlir.integer(bits.value, 32)]),
            }
            where = ir.InsertionPoint(shader.regions[0].blocks[0])
            ir.Operation.create("spirv.ExecutionMode", attributes=attributes, ip=where)
        del unit.attributes[_MODES]
        body = unit.regions[0].blocks[0]
        for op in reversed(list(body.operations)):
            op.erase()
        body.append(shader)


def to_binaries(module: Any) -> list[bytes]:
    mlir.run_pipeline(module, "builtin.module(gpu-module-to-binary)", verify=False)
    return [mlir.gpu_object(op.attributes["objects"][0]) for op in module.body.operations]
