"""The public interface: graphs, their types, and function transforms. Ops are in `dsl.ops`."""

from opweave.devices import DeviceKind, DeviceRef
from opweave.dialect.core.nodes import Value
from opweave.dialect.core.types import BufferType, Shape, TensorType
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
from opweave.dsl.max.engine import (
    CPU,
    Accelerator,
    InferenceSession,
    Model,
    Tensor,
    accelerator_count,
)
from opweave.dsl.max.graph import Graph
from opweave.dsl.max.values import BufferValue, TensorValue, Weight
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
    "custom_jvp",
    "custom_vjp",
    "debug_nans",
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
