"""MAX's engine and driver: sessions, models, devices and the tensors that models exchange."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from opweave.devices import DeviceRef
from opweave.dialect.core.types import BufferType, Type
from opweave.dsl.max.graph import Graph
from opweave.dtypes import DType, as_dtype
from opweave.errors import ArgumentError, DeviceError
from opweave.runtime.executable import Executable
from opweave.runtime.gpu.discovery import APIS, device_count, open_gpu
from opweave.runtime.memory.array import Array, Buffer, wrap


def CPU(id: int = 0) -> DeviceRef:  # noqa: N802
    """The host. A device is its own `DeviceRef`."""
    return DeviceRef.CPU(id)


def Accelerator(id: int = 0) -> DeviceRef:  # noqa: N802
    """A GPU. Raises `DeviceError` if neither CUDA nor Vulkan has it."""
    return _usable(DeviceRef.GPU(id))


def accelerator_count() -> int:
    """How many GPUs a session can use."""
    for api in APIS:
        with contextlib.suppress(DeviceError):
            return device_count(api)
    return 0


def _usable(device: Any) -> DeviceRef:
    if (reference := DeviceRef.from_device(device)).is_gpu():
        open_gpu(device)
    return reference


class Tensor(Array):
    """A model's input or result. Passed as a buffer input, it is updated in place."""

    __slots__ = ()

    @classmethod
    def from_dlpack(cls, array: Any) -> Tensor:
        """A copy of a DLPack tensor."""
        return cls(array)

    @classmethod
    def zeros(cls, shape: Sequence[int], dtype: DType, device: Any = None) -> Tensor:
        return cls(np.zeros(shape, as_dtype(dtype).to_numpy()), device or "cpu")

    @property
    def rank(self) -> int:
        return self.ndim

    def copy(self, device: Any = None) -> Tensor:
        return Tensor(self, device or self._device_name)


class TensorSpec(NamedTuple):
    """A model's input or output. A symbolic size is None."""

    name: str
    dtype: DType
    shape: list[int | None]


def _specs(stem: str, types: Sequence[Type]) -> list[TensorSpec]:
    return [
        TensorSpec(f"{stem}{i}", t.dtype, [n if isinstance(n, int) else None for n in t.shape])
        for i, t in enumerate(types)
    ]


class Model:
    """A compiled `Graph`, with its weights."""

    def __init__(self, graph: Graph, executable: Executable) -> None:
        self.executable = executable
        self.input_metadata = _specs("input", graph.input_types)
        self.output_metadata = _specs("output", graph.output_types)
        self._buffers = {i for i, t in enumerate(graph.input_types) if isinstance(t, BufferType)}

    def execute(self, *args: Any) -> list[Tensor]:
        """Runs the model on one array, tensor or number for each input."""
        given: list[Any] = list(args)
        buffers: dict[int, Buffer] = {}  # One for each tensor, so that passing it twice is refused.
        for i, x in enumerate(args):
            if isinstance(x, Tensor) and i in self._buffers:
                given[i] = buffers.setdefault(id(x), wrap(Buffer, x._data))
            elif isinstance(x, Tensor):
                given[i] = wrap(Array, x._data)
        return [wrap(Tensor, result._data) for result in self.executable(*given)]

    __call__ = execute


class InferenceSession:
    """Compiles graphs.

    `num_threads` and `custom_extensions` have no effect: threads are set by `OPWEAVE_NUM_THREADS`,
    and kernels come from `dsl.register_kernel`.
    """

    def __init__(
        self,
        devices: Iterable[Any] | None = None,
        num_threads: int | None = None,
        *,
        custom_extensions: Any = None,
    ) -> None:
        if isinstance(devices, str) or not isinstance(devices, Iterable | None):
            raise ArgumentError(f"devices must be a list, such as [CPU()], not {devices!r}")
        self.devices = [_usable(device) for device in devices or [CPU()]]

    def load(
        self,
        model: Graph,
        *,
        custom_extensions: Any = None,
        weights_registry: Mapping[str, Any] | None = None,
    ) -> Model:
        """Compiles a graph. `weights_registry` has an array for each of its weights, by name."""
        if not isinstance(model, Graph):
            raise ArgumentError(f"load takes a Graph, not {model!r}")
        registry = {} if weights_registry is None else weights_registry
        if not isinstance(registry, Mapping):
            raise ArgumentError(f"weights_registry must be a dict, not a {type(registry).__name__}")
        used = {name: registry[name] for name in model.weight_names if name in registry}
        function = model.as_function(used)
        if missing := [name for name in model.weight_names if name not in used]:
            raise ArgumentError(
                f"{model.name}: weights_registry lacks {', '.join(map(repr, missing))}"
            )
        return Model(model, function.compile())
