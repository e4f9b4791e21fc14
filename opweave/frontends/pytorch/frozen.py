"""Watches the parameters and buffers that were compiled as weights."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from opweave.frontends.pytorch.tensors import DTYPES, to_array

MOST_CHANGES = 2  # One that changes more often is cheaper to pass than to prepare again.
SMALL_BYTES = 2**13
SAMPLE_BYTES = 64


def can_freeze(tensor: Any) -> bool:
    # A tensor that was made in inference mode has no version.
    is_dense = tensor.layout is torch.strided and tensor.dtype in DTYPES
    return bool(is_dense and not tensor.is_inference())


def _watched_bytes(tensor: Any) -> Any:
    """All of a small tensor, and the middle of a large one.

    Writes through `.data`, and batch norm's to its statistics, leave the version as it is.
    """
    if not tensor.is_cpu:
        return memoryview(b"")
    elements = to_array(tensor).ravel("K").view("u1").data
    middle = len(elements) // 2
    return elements if len(elements) <= SMALL_BYTES else elements[middle : middle + SAMPLE_BYTES]


class Frozen:
    """The positions among a graph's arguments that hold weights."""

    def __init__(self, positions: Iterable[int], args: Sequence[Any]) -> None:
        self._changes: Counter[int] = Counter()
        self._stamps = {position: self._stamp(args[position]) for position in positions}

    @staticmethod
    def _stamp(tensor: Any) -> tuple[Any, ...]:
        # The tensor is kept, so that no other can get its address.
        watched = _watched_bytes(tensor)
        return tensor.data_ptr(), tensor._version, watched, watched.tobytes(), tensor.detach()

    @property
    def positions(self) -> list[int]:
        return list(self._stamps)

    def changed(self, args: Sequence[Any]) -> list[int]:
        """The positions whose weight is not what it was."""
        return [
            position
            for position, (address, version, watched, contents, _) in self._stamps.items()
            if (tensor := args[position]).data_ptr() != address
            or tensor._version != version
            or watched.tobytes() != contents
        ]

    def accept(self, changed: Sequence[int], args: Sequence[Any]) -> None:
        """Watches the new contents, or stops taking for a weight what keeps changing."""
        self._changes.update(changed)
        for position in changed:
            if self._changes[position] <= MOST_CHANGES and can_freeze(args[position]):
                self._stamps[position] = self._stamp(args[position])
            else:
                del self._stamps[position]
