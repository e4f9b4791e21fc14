"""The public interface: graphs, their types, and function transforms. Ops are in `dsl.ops`."""

from opweave.devices import DeviceRef
from opweave.dialect.types import BufferType, Shape, TensorType
from opweave.dims import Dim
from opweave.dsl import ops
from opweave.dsl.derivatives import grad, hessian, jacfwd, jacrev, jvp, value_and_grad, vjp
from opweave.dsl.graphs import from_mlir, graph
from opweave.dsl.mapping import vmap
from opweave.dsl.overrides import checkpoint, custom_vjp
from opweave.dtypes import DType
from opweave.runtime.array import Array, Buffer
from opweave.runtime.executable import Executable

__all__ = [
    "Array",
    "Buffer",
    "BufferType",
    "DType",
    "DeviceRef",
    "Dim",
    "Executable",
    "Shape",
    "TensorType",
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
    "value_and_grad",
    "vjp",
    "vmap",
]
from opweave.dialect.ops.convolutions import *
from opweave.dialect.ops.quantized import *
from opweave.dialect.ops.resampling import *
from opweave.dsl.custom import *
from opweave.dsl.max_style import *
