"""What the compiler must know about a GPU."""

from dataclasses import dataclass

WIDEST = 16  # Bytes in one access. Every tensor starts at a multiple of it.
OFFSET_BITS = 40  # Of an OpenCL address. The bits above them number its buffer.


@dataclass(frozen=True)
class Target:
    """A GPU's limits and features. Counts of threads are powers of two."""

    api: str  # "cuda", "vulkan" or "opencl".
    subgroup: int  # Threads that can shuffle among themselves.
    most_threads: int  # In a workgroup.
    most_groups: int  # In a launch.
    shared_bytes: int  # Of a workgroup.
    units: int  # How many workgroups it takes to give every multiprocessor one.
    features: tuple[str, ...] = ()  # Those of `VULKAN_FEATURES` or `OPENCL_FEATURES`.
    architecture: int = 0  # CUDA's compute capability: 90 is sm_90.
    matrix: tuple[int, ...] = ()  # Rows, columns and depth of Vulkan's cooperative f16 matrices.
    fuses_fma: bool = True  # Whether a multiply-add rounds once, which Vulkan leaves open.
    cuts_loops: bool = False  # Mesa's software driver ends a thread's loops after 65,535 trips.
    is_software: bool = False  # Whether a CPU stands in for the GPU.
    becomes_metal: bool = False  # Whether the driver translates it by SPIRV-Cross, like MoltenVK.

    @property
    def neighbours(self) -> int:
        """How many threads should read neighbouring memory together."""
        return self.subgroup if self.subgroup > 1 or self.is_software else 32

    @property
    def has_doubles(self) -> bool:
        return self._has("shaderFloat64", "cl_khr_fp64")

    @property
    def has_wide_atomics(self) -> bool:
        """Whether it has them for 64 bits."""
        return self._has("shaderBufferInt64Atomics", "cl_khr_int64_extended_atomics")

    def _has(self, *names: str) -> bool:
        return self.api == "cuda" or any(name in self.features for name in names)

    def summary(self) -> str:
        optional = {"vulkan": VULKAN_FEATURES, "opencl": OPENCL_FEATURES}.get(self.api, ())
        lacks = [name for name in optional if name not in self.features]
        parts = [f"sm_{self.architecture}"] if self.architecture else []
        parts += [f"subgroups of {self.subgroup}"] if self.subgroup > 1 else []
        parts += [f"{self.shared_bytes // 1024} KiB shared"]
        parts += ["cooperative matrices"] if self.matrix else []
        parts += [f"without {' or '.join(lacks)}"] if lacks else []
        return ", ".join(parts)


def cuda_target(architecture: int, shared_bytes: int = 99 * 1024, units: int = 108) -> Target:
    return Target("cuda", 32, 1024, 2**31 - 1, shared_bytes, units, architecture=architecture)


VULKAN_FEATURES = (
    "shaderFloat16",
    "shaderFloat64",
    "shaderInt8",
    "shaderInt16",
    "storageBuffer8BitAccess",
    "storageBuffer16BitAccess",
    "shaderBufferInt64Atomics",
    "shaderBufferFloat32AtomicAdd",
    "shaderSignedZeroInfNanPreserveFloat32",
    "shaderSignedZeroInfNanPreserveFloat64",
    "shaderDenormPreserveFloat32",
    "shaderDenormPreserveFloat64",
)
OPENCL_FEATURES = ("cl_khr_fp64", "cl_khr_int64_extended_atomics")

# What IR is lowered for when it is only to be read.
TYPICAL = {
    "vulkan": Target("vulkan", 32, 1024, 65535, 2**15, 64, VULKAN_FEATURES),
    "vulkan-matrix": Target(
        "vulkan", 32, 1024, 65535, 2**15, 64, VULKAN_FEATURES, matrix=(16, 16, 16)
    ),
    "opencl": Target("opencl", 1, 256, 2**23 - 1, 2**15, 64, OPENCL_FEATURES),
    "cuda": cuda_target(80),
    "sm_75": cuda_target(75, 64 * 1024, 40),
    "sm_80": cuda_target(80, 163 * 1024),
    "sm_90": cuda_target(90, 227 * 1024, 132),
}
