"""The public interface: graphs, their types, and function transforms. Ops are in `dsl.ops`."""

from opweave.devices import DeviceKind, DeviceRef
from opweave.dialect.ops import (
    ConvInputLayout,
    FilterLayout,
    InterpolationMode,
    QuantizationEncoding,
)
from opweave.dialect.types import BufferType, Shape, TensorType
from opweave.dialect.value import Value
from opweave.dims import Dim
from opweave.dsl import ops, optim
from opweave.dsl.custom import register_callback, register_kernel
from opweave.dsl.derivatives import grad, hessian, jacfwd, jacrev, jvp, value_and_grad, vjp
from opweave.dsl.graphs import graph
from opweave.dsl.mapping import vmap
from opweave.dsl.max_engine import (
    CPU,
    Accelerator,
    InferenceSession,
    Model,
    Tensor,
    accelerator_count,
)
from opweave.dsl.max_graph import Graph
from opweave.dsl.max_values import BufferValue, TensorValue, Weight
from opweave.dsl.overrides import checkpoint, custom_vjp
from opweave.dsl.replaying import from_mlir
from opweave.dtypes import DType
from opweave.runtime.array import Array, Buffer
from opweave.runtime.executable import Executable
from opweave.runtime.world import World, world

__all__ = [
    "CPU",
    "Accelerator",
    "Array",
    "Buffer",
    "BufferType",
    "BufferValue",
    "ConvInputLayout",
    "DType",
    "DeviceKind",
    "DeviceRef",
    "Dim",
    "Executable",
    "FilterLayout",
    "Graph",
    "InferenceSession",
    "InterpolationMode",
    "Model",
    "QuantizationEncoding",
    "Shape",
    "Tensor",
    "TensorType",
    "TensorValue",
    "Value",
    "Weight",
    "World",
    "accelerator_count",
    "checkpoint",
    "custom_vjp",
    "from_mlir",
    "grad",
    "graph",
    "hessian",
    "jacfwd",
    "jacrev",
    "jvp",
    "ops",
    "optim",
    "register_callback",
    "register_kernel",
    "value_and_grad",
    "vjp",
    "vmap",
    "world",
]
