"""The kind of code for each API."""

from typing import Any

from opweave.lowering.gpu.targets.cuda import CudaCode
from opweave.lowering.gpu.targets.opencl import OpenClCode
from opweave.lowering.gpu.targets.vulkan import VulkanCode

CODES: dict[str, Any] = {"cuda": CudaCode, "vulkan": VulkanCode, "opencl": OpenClCode}
