"""The public interface: graphs, their types, and function transforms. Ops are in `dsl.ops`."""

from opweave.devices import DeviceKind, DeviceRef
from opweave.dialect.core.nodes import Value
from opweave.dialect.core.types import BufferType, Shape, TensorType
from opweave.dialect.core.types import ShapedType as Type
from opweave.dialect.ops import (
    ConvInputLayout,
    FilterLayout,
    InterpolationMode,
    QuantizationEncoding,
)
from opweave.dims import Dim
from opweave.dsl import ops, optim
from opweave.dsl.custom import register_callback, register_kernel
from opweave.dsl.graphs import debug_nans, graph
from opweave.dsl.importing import from_mlir
from opweave.dsl.max.dims import AlgebraicDim, DimLike, ShapeLike, StaticDim, SymbolicDim
from opweave.dsl.max.driver import (
    CPU,
    Accelerator,
    Device,
    DeviceSpec,
    DLPackArray,
    Tensor,
    accelerator_api,
    accelerator_count,
    devices_exist,
    load_devices,
    scan_available_devices,
)
from opweave.dsl.max.engine import InferenceSession, Model, TensorSpec
from opweave.dsl.max.graph import Graph
from opweave.dsl.max.sharding import ShardingStrategy
from opweave.dsl.max.values import BufferValue, BufferValueLike, TensorValue, TensorValueLike
from opweave.dsl.max.weights import QuantizationConfig, Weight, WeightData
from opweave.dsl.transforms.derivatives import (
    grad,
    hessian,
    jacfwd,
    jacrev,
    jvp,
    value_and_grad,
    vjp,
)
from opweave.dsl.transforms.overrides import checkpoint, custom_jvp, custom_vjp
from opweave.dsl.transforms.vectorizing import vmap
from opweave.dtypes import DType
from opweave.runtime.executable import Executable
from opweave.runtime.memory.array import Array, Buffer
from opweave.runtime.mpi import World, world

__all__ = [
    "CPU",
    "Accelerator",
    "AlgebraicDim",
    "Array",
    "Buffer",
    "BufferType",
    "BufferValue",
    "BufferValueLike",
    "ConvInputLayout",
    "DLPackArray",
    "DType",
    "Device",
    "DeviceKind",
    "DeviceRef",
    "DeviceSpec",
    "Dim",
    "DimLike",
    "Executable",
    "FilterLayout",
    "Graph",
    "InferenceSession",
    "InterpolationMode",
    "Model",
    "QuantizationConfig",
    "QuantizationEncoding",
    "Shape",
    "ShapeLike",
    "ShardingStrategy",
    "StaticDim",
    "SymbolicDim",
    "Tensor",
    "TensorSpec",
    "TensorType",
    "TensorValue",
    "TensorValueLike",
    "Type",
    "Value",
    "Weight",
    "WeightData",
    "World",
    "accelerator_api",
    "accelerator_count",
    "checkpoint",
    "custom_jvp",
    "custom_vjp",
    "debug_nans",
    "devices_exist",
    "from_mlir",
    "grad",
    "graph",
    "hessian",
    "jacfwd",
    "jacrev",
    "jvp",
    "load_devices",
    "ops",
    "optim",
    "register_callback",
    "register_kernel",
    "scan_available_devices",
    "value_and_grad",
    "vjp",
    "vmap",
    "world",
]
