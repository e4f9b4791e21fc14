"""Asks a Vulkan driver what it does not report: whether a multiply-add rounds once."""

import numpy as np

from opweave.dialect import mlir
from opweave.dialect.mlir import ir
from opweave.lowering.gpu.targets import spirv
from opweave.lowering.gpu.targets.code import Place
from opweave.lowering.gpu.targets.vulkan import VulkanCode
from opweave.runtime.gpu.device import Dispatch, Gpu
from opweave.runtime.gpu.resident import Resident
from opweave.runtime.plan import Phase


@mlir.active()
def _fuses(gpu: Gpu, dtype: type[np.floating]) -> bool:
    module, tiny = ir.Module.create(), np.finfo(dtype).eps
    code = VulkanCode(module, "probe", 1, gpu.target)
    place = Place(code.parameters[0], f"f{np.finfo(dtype).bits}")
    code.store(place, 0, 0, [code.apply("math.fma", *(code.load(place, i)[0] for i in range(3)))])
    code.finish()
    spirv.to_spirv(module)
    data = Resident.uploaded(gpu, np.array([1 + tiny, 1 - tiny, -1], dtype))
    with gpu:
        function = gpu.load(Phase("probe", spirv.to_binaries(module)[0], 1, 0, 1))
        gpu.record([Dispatch(function, 1, (data.address, 0, 0))])()
    return bool(np.asarray(data)[0] == -tiny * tiny)


def fuses_fma(gpu: Gpu) -> bool:
    return _fuses(gpu, np.float32) and (not gpu.target.has_doubles or _fuses(gpu, np.float64))
