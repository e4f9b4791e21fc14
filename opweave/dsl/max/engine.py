"""MAX's engine: sessions, and the models that they compile."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from opweave.dialect.core.types import BufferType, Type
from opweave.dsl.max.driver import CPU, Tensor, usable
from opweave.dsl.max.graph import Graph
from opweave.dtypes import DType
from opweave.errors import ArgumentError
from opweave.runtime.executable import Executable
from opweave.runtime.memory.array import Array, Buffer, wrap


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
        self.input_devices = [type_.device for type_ in graph.input_types]
        self.output_devices = [type_.device for type_ in graph.output_types]
        self._buffers = {i for i, t in enumerate(graph.input_types) if isinstance(t, BufferType)}

    def execute(self, *args: Any) -> list[Tensor]:
        """Runs the model on one buffer, array or number for each input."""
        given: list[Any] = list(args)
        buffers: dict[int, Buffer] = {}  # One for each tensor, so that passing it twice is refused.
        for i, x in enumerate(args):
            if i not in self._buffers:
                given[i] = wrap(Array, x._data) if isinstance(x, Buffer) else x
            elif isinstance(x, Buffer):
                given[i] = buffers.setdefault(id(x), wrap(Buffer, x._data))
        return [wrap(Tensor, result._data) for result in self.executable(*given)]

    def __call__(self, *args: Any, **kwargs: Any) -> list[Tensor]:
        """`execute`, in which inputs may also be given by their names in `input_metadata`."""
        names = [spec.name for spec in self.input_metadata[len(args) :]]
        if kwargs and kwargs.keys() != set(names):
            raise ArgumentError(f"the inputs that are left are {names}, not {[*kwargs]}")
        return self.execute(*args, *(kwargs[name] for name in names if kwargs))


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
        self.devices = [usable(device) for device in devices or [CPU()]]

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
