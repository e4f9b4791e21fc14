"""A compiled graph as plain data: regions, and calls of PyTorch for what lies between them.

Nothing here refers to the trace, so another process can load it. Values go by their nodes' names.
"""

import functools
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
import torch
from torch.fx.node import map_aggregate

from opweave import dsl
from opweave.errors import CheckError, Source
from opweave.frontends.pytorch import linalg_errors, profiles, reports, tensors
from opweave.frontends.pytorch.sizes import evaluate
from opweave.runtime.cpu.teams import Team
from opweave.runtime.executable import Executable

_TEAM = Team(torch._C.__file__) if sys.platform == "linux" and torch._C.has_openmp else None
# The symbols that a value tells, each with the way to read it.
Binds: TypeAlias = Sequence[tuple[Any, Callable[[Any], Any]]]


@dataclass
class Values:
    """What one call has computed so far."""

    by_name: dict[str, Any]
    known: dict[Any, Any] = field(default_factory=dict)  # The value of each symbol.

    def bind(self, binds: Binds, value: Any) -> None:
        self.known.update((symbol, read(value)) for symbol, read in binds)

    def resolve(self, nest: Any) -> Any:
        return map_aggregate(nest, self._leaf)

    def _leaf(self, leaf: Any) -> Any:
        if isinstance(leaf, Named):
            return self.by_name[leaf.name]
        return leaf(self) if isinstance(leaf, TorchCall) else evaluate(leaf, self.known)


@dataclass(frozen=True)
class Named:
    name: str


@dataclass(frozen=True)
class TorchCall:
    """Its arguments may hold named values, formulas and further calls."""

    target: Callable[..., Any]
    args: Any
    kwargs: Any

    def __call__(self, values: Values) -> Any:
        return self.target(*values.resolve(self.args), **values.resolve(self.kwargs))


@dataclass(frozen=True)
class TorchStep:
    name: str
    call: TorchCall
    binds: Binds
    source: Source | None

    def run(self, values: Values, kind: str) -> None:
        start = time.monotonic_ns()
        values.by_name[self.name] = result = self.call(values)
        values.bind(self.binds, result)
        if profiles.recordings:
            profiles.record_fallback(f"{kind}/{self.call.target}", start, self.source)


@dataclass(frozen=True)
class Port:
    """A tensor that enters or leaves a region. It crosses with its axes in memory `order`."""

    name: str
    order: tuple[int, ...] | None
    dtype: Any
    device: Any
    strides: tuple[Any, ...]
    binds: Binds
    is_conj: bool  # Such a result crosses conjugated, because later views count on its bit.

    def arranged(self, tensor: Any) -> Any:
        return tensor.permute(self.order) if self.order else tensor

    def restored(self, result: Any, values: Values) -> Any:
        """A result with the strides and the conjugate bit that PyTorch would have given it."""
        tensor = self._strided(result, values)
        return tensor.conj() if self.is_conj else tensor

    def _strided(self, result: Any, values: Values) -> Any:
        tensor = tensors.to_tensor(result, self.dtype, self.device)
        tensor = tensor.permute(tensors.inverse(self.order)) if self.order else tensor
        if self.binds:  # Its strides may need its own sizes.
            values.bind(self.binds, tensor)
        if tensor.stride() == self.strides:
            return tensor
        strides = tuple(evaluate(stride, values.known) for stride in self.strides)
        if tensor.stride() == strides:
            return tensor
        axes = zip(tensor.shape, tensor.stride(), strides, strict=True)
        if not tensor.numel() or all(size == 1 or a == b for size, a, b in axes):
            return tensor.as_strided(tensor.shape, strides)
        spread = tensor.new_empty_strided(tensor.shape, strides)
        distinct = tuple(slice(None) if stride else slice(1) for stride in strides)
        spread[distinct] = tensor[distinct]
        return spread


@dataclass(frozen=True)
class Region:
    """Its executable takes the `inputs`, `dims`, `scalars` and perhaps a seed, in that order."""

    executable: Executable
    device: str
    inputs: Sequence[Port]
    stores: Mapping[str, str]  # For each input that it writes, the name of the new value.
    dims: Sequence[Any]
    scalars: Sequence[Any]
    is_random: bool
    outputs: Sequence[Port]
    items: Sequence[tuple[str, Binds]]  # The results that are numbers.

    def run(self, values: Values, kind: str) -> None:
        args, staged, by_name, known = [], [], values.by_name, values.known
        for port in self.inputs:
            tensor = port.arranged(by_name[port.name])
            if port.name not in self.stores:
                args.append(self._argument(tensor))
                continue
            by_name[self.stores[port.name]] = by_name[port.name]
            if (shared := tensors.as_buffer(tensor, self.device)) is not None:
                args.append(shared)
            else:
                args.append(dsl.Buffer(self._argument(tensor), self.device))
                staged.append((tensor, args[-1]))
        args += [np.empty((known[symbol], 0), bool) for symbol in self.dims]
        args += [np.array(known[s], np.int64 if s.is_integer else np.float64) for s in self.scalars]
        if self.is_random:
            args.append(torch.randint(2**62, (), device="cpu").numpy())
        call: Callable[..., Any] = self.executable
        if profiles.recordings:
            call = functools.partial(profiles.record_call, kind, self.executable)
        if _TEAM and self.device == "cpu":
            call = functools.partial(_TEAM.call, torch.get_num_threads(), call)
        try:
            results = call(*args)
        except CheckError as error:
            if linalg_errors.is_one(error):
                raise torch.linalg.LinAlgError(str(error)) from None
            raise
        for tensor, buffer in staged:
            tensor.detach().copy_(tensors.to_tensor(buffer, tensor.dtype, tensor.device))
        for (name, binds), item in zip(self.items, results[len(self.outputs) :], strict=True):
            by_name[name] = item.item()
            values.bind(binds, by_name[name])
        for port, result in zip(self.outputs, results, strict=False):
            by_name[port.name] = port.restored(result, values)

    def _argument(self, tensor: Any) -> Any:
        if tensor.is_cuda and self.device.startswith("cuda") and not tensor.is_complex():
            return tensor.detach().resolve_neg()
        return tensors.to_array(tensor.contiguous())


@dataclass(frozen=True)
class Schedule:
    arguments: Sequence[str]
    binds: Mapping[str, Binds]  # Of the arguments.
    steps: Sequence[tuple[Region | TorchStep, Sequence[str]]]  # With the values that then die.
    results: Any
    summary: reports.Partition

    def run(self, args: list[Any]) -> Any:
        values = Values(dict(zip(self.arguments, args, strict=True)))
        args.clear()  # What a backward graph was given can then be freed as it goes.
        for name, binds in self.binds.items():
            values.bind(binds, values.by_name[name])
        for step, dying in self.steps:
            step.run(values, self.summary.kind)
            for name in dying:
                values.by_name.pop(name, None)
        return values.resolve(self.results)
