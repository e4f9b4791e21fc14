"""What the compiler must know about a GPU."""

from dataclasses import dataclass

WIDEST = 16  # Bytes in one access. Every tensor starts at a multiple of it.


@dataclass(frozen=True)
class Target:
    """A GPU's limits and features. Counts of threads are powers of two."""

    api: str  # "vulkan" or "cuda".
    subgroup: int  # Threads that can shuffle among themselves.
    most_threads: int  # In a workgroup.
    most_groups: int  # In a launch.
    shared_bytes: int  # Of a workgroup.
    units: int  # How many workgroups it takes to give every multiprocessor one.
    features: tuple[str, ...] = ()  # Vulkan's optional ones, by the names of their fields.
    architecture: int = 0  # CUDA's compute capability: 90 is sm_90.
    matrix: tuple[int, ...] = ()  # Rows, columns and depth of Vulkan's cooperative f16 matrices.
    fuses_fma: bool = True  # Whether a multiply-add rounds once, which Vulkan leaves open.
    cuts_loops: bool = False  # Mesa's software driver ends a thread's loops after 65,535 trips.

    def summary(self) -> str:
        lacks = [name for name in VULKAN_FEATURES if name not in self.features]
        parts = [f"sm_{self.architecture}"] if self.architecture else []
        parts += [f"subgroups of {self.subgroup}", f"{self.shared_bytes // 1024} KiB shared"]
        parts += ["cooperative matrices"] if self.matrix else []
        parts += [f"without {' or '.join(lacks)}"] if lacks and self.api == "vulkan" else []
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

# What IR is lowered for when it is only to be read.
TYPICAL = {
    "vulkan": Target("vulkan", 32, 1024, 65535, 2**15, 64, VULKAN_FEATURES),
    "vulkan-matrix": Target(
        "vulkan", 32, 1024, 65535, 2**15, 64, VULKAN_FEATURES, matrix=(16, 16, 16)
    ),
    "cuda": cuda_target(80),
    "sm_75": cuda_target(75, 64 * 1024, 40),
    "sm_80": cuda_target(80, 163 * 1024),
    "sm_90": cuda_target(90, 227 * 1024, 132),
}
