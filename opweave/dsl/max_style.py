"""The names with which a program written for MAX builds and runs its graphs."""

from opweave.devices import DeviceKind
from opweave.dialect.value import Value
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

__all__ = [
    "CPU",
    "Accelerator",
    "BufferValue",
    "DeviceKind",
    "Graph",
    "InferenceSession",
    "Model",
    "Tensor",
    "TensorValue",
    "Value",
    "Weight",
    "accelerator_count",
]
