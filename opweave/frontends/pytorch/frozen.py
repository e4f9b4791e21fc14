"""`options={"freeze": True}`: graphs read a snapshot in place of parameters and buffers."""

import copy
import sys
import threading
import weakref
from collections.abc import Iterable, Iterator, Sequence
from types import FrameType
from typing import Any

import torch
from torch._dynamo import eval_frame
from torch.utils.weak import WeakIdKeyDictionary

from opweave.errors import ArgumentError, DerivativeError
from opweave.frontends.pytorch.footprint import Footprint
from opweave.frontends.pytorch.memory import storages

_lock = threading.RLock()
_snapshots = WeakIdKeyDictionary()  # By the call of `torch.compile` that asked for each.
_copies: set[int] = set()  # Their identities, while they live.


def frozen_positions(args: Sequence[Any]) -> list[int]:
    """Where `args` has tensors of a snapshot, which never change."""
    return [at for at, x in enumerate(args) if id(x) in _copies]


def _copied(tensors: Sequence[Any]) -> list[Any]:
    """Copies with the same strides and offsets, which share storage where the originals do."""
    with torch.inference_mode(False):
        made = copy.deepcopy([tensor.detach() for tensor in tensors])
        pairs = zip(tensors, made, strict=True)
        made = [torch.nn.Parameter(y, False) if _is_parameter(x) else y for x, y in pairs]
    for tensor in made:
        _copies.add(id(tensor))
        weakref.finalize(tensor, _copies.discard, id(tensor))
    return made


def _is_parameter(value: Any) -> bool:
    return isinstance(value, torch.nn.Parameter)


def _form(tensor: Any) -> str:
    strides = f" with strides {tensor.stride()}" if tensor.layout is torch.strided else ""
    return f"{tensor.dtype}{list(tensor.shape)}{strides} on {tensor.device}"


def _is_unchanged(tensor: Any, kept: Any) -> bool:
    return bool(torch.equal(tensor, kept) or torch.allclose(tensor, kept, 0, 0, equal_nan=True))


class _Snapshot:
    """A copy of each tensor while that tensor lives, or None once a graph has written it."""

    def __init__(self) -> None:
        self.copies = WeakIdKeyDictionary()
        self.storages: set[int] = set()  # Those that the copied tensors had.
        self.found: dict[Any, dict[int, Any]] = {}  # Recent look-ups in `copies`.

    def take(self, tensors: Iterable[Any]) -> None:
        new = list({id(x): x for x in tensors if x not in self.copies}.values())
        for tensor, made in zip(new, _copied(new), strict=True):
            self.copies[tensor] = made
            self.storages |= storages(tensor)
            weakref.finalize(tensor, _Snapshot._forget, weakref.ref(self))

    @staticmethod
    def _forget(reference: weakref.ref["_Snapshot"]) -> None:
        if snapshot := reference():
            snapshot.found = {}

    def thaw(self, written: set[int]) -> None:
        """Leaves out the tensors in these storages."""
        for tensor in list(self.copies):
            if storages(tensor) & written:
                self.copies[tensor], self.found = None, {}
        self.storages -= written


def _frames() -> Iterator[FrameType]:
    """The running frames, out to that of the function that `torch.compile` gave."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        yield frame
        if frame.f_code.co_name == "compile_wrapper" and frame.f_globals is vars(eval_frame):
            return
        frame = frame.f_back
    raise ArgumentError("the option freeze works only under torch.compile")


def _running_snapshot() -> _Snapshot:
    """Equal calls of `torch.compile` share their graphs. Only the stack tells which one runs."""
    *_, outermost = _frames()
    context = outermost.f_locals["self"]
    if context not in _snapshots:
        _snapshots[context] = _Snapshot()
    return _snapshots[context]  # type: ignore[no-any-return]


def _running_state() -> Iterator[Any]:
    """The parameters and buffers of the modules in this call. A later one may need the others."""
    for frame in list(_frames()):
        values = [*frame.f_locals.values(), *map(frame.f_globals.get, frame.f_code.co_names)]
        values += [each for value in values if type(value) is tuple for each in value]
        for module in (value for value in values if isinstance(value, torch.nn.Module)):
            state = (*module.parameters(), *module.buffers())
            yield from (x for x in state if not torch.nn.parameter.is_lazy(x))


class _AtSnapshot(torch.autograd.Function):  # type: ignore[misc]
    """Gives the copies. Their gradients are the originals' only while the two are equal."""

    @staticmethod
    def forward(context: Any, names: list[str], copies: list[Any], *originals: Any) -> Any:
        context.set_materialize_grads(False)
        context.compared = list(zip(names, originals, copies, strict=True))
        return tuple(kept.detach() for kept in copies)

    @staticmethod
    def backward(context: Any, *gradients: Any) -> Any:
        for (name, original, kept), gradient in zip(context.compared, gradients, strict=True):
            if gradient is not None and not _is_unchanged(original, kept):
                raise DerivativeError(
                    f"{name} needs a gradient, but has changed since the option freeze copied it",
                    "To train a model, leave out that option.",
                )
        return None, None, *gradients


class Frozen:
    """The arguments of one graph that are parameters or buffers."""

    def __init__(self, positions: Sequence[int], footprint: Footprint) -> None:
        self._positions, self._footprint = positions, footprint

    def arguments(self, given: Sequence[Any]) -> list[Any]:
        """`given`, with the snapshot's tensors in place of the module's."""
        footprint, args = self._footprint, list(given)
        with _lock:
            copies = self._copies(given)
        for at, kept in copies.items():
            args[at] = kept
        for at in footprint.returned & copies.keys():  # Nobody may write a snapshot through a view.
            args[at] = given[at] if _is_unchanged(given[at], args[at]) else copy.deepcopy(args[at])
        if footprint.has_backward and (trained := [i for i in copies if given[i].requires_grad]):
            names, kept = [footprint.names[i] for i in trained], [args[i] for i in trained]
            with torch.enable_grad():
                tracked = _AtSnapshot.apply(names, kept, *(given[i] for i in trained))
            for at, tensor in zip(trained, tracked, strict=True):
                args[at] = tensor
        return args

    def _copies(self, args: Sequence[Any]) -> dict[int, Any]:
        snapshot = _running_snapshot()
        written = set[int]().union(*(storages(args[at]) for at in self._footprint.written))
        key = self, *[id(args[at]) for at in self._positions]
        if (found := snapshot.found.get(key)) is None or written & snapshot.storages:
            snapshot.take([*(args[at] for at in self._positions), *_running_state()])
            snapshot.thaw(written)
            pairs = ((at, snapshot.copies[args[at]]) for at in self._positions)
            found = {at: kept for at, kept in pairs if kept is not None}
            for at, kept in found.items():
                if _form(args[at]) != _form(kept):
                    raise ArgumentError(
                        f"{self._footprint.names[at]} was frozen as {_form(kept)}, "
                        f"but is now {_form(args[at])}",
                        "Call torch.compile again for a new snapshot.",
                    )
            snapshot.found[key] = found
        return found
