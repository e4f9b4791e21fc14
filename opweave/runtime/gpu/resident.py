"""A tensor in a GPU's memory."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import numpy.typing as npt

from opweave.runtime.gpu.device import Gpu


class Resident:
    """Row-major elements at `address`, which is a multiple of 16. `owner` keeps them there."""

    __slots__ = ("__weakref__", "address", "dtype", "gpu", "owner", "shape")

    def __init__(
        self, gpu: Gpu, owner: Any, address: int, dtype: np.dtype[Any], shape: tuple[int, ...]
    ) -> None:
        self.gpu, self.owner, self.address = gpu, owner, address
        self.dtype, self.shape = dtype, shape

    @staticmethod
    def empty(gpu: Gpu, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Resident:
        memory = gpu.allocate(math.prod(shape) * dtype.itemsize)
        return Resident(gpu, memory, memory.address, dtype, shape)

    @staticmethod
    def uploaded(gpu: Gpu, array: npt.NDArray[Any]) -> Resident:
        """A copy of a row-major array."""
        with gpu:
            made = Resident.empty(gpu, array.dtype, array.shape)
            gpu.upload(made.address, array)
        return made

    def copy(self) -> Resident:
        with self.gpu:
            made = Resident.empty(self.gpu, self.dtype, self.shape)
            self.gpu.copy(made.address, self.address, self.nbytes)
        return made

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def overlaps(self, other: Resident) -> bool:
        return self.gpu is other.gpu and -other.nbytes < other.address - self.address < self.nbytes

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> npt.NDArray[Any]:
        if copy is False:
            raise ValueError(f"an array on {self.gpu.name} cannot be read without a copy")
        array = np.empty(self.shape, self.dtype)
        with self.gpu:
            self.gpu.download(self.address, array)
        return np.asarray(array, dtype)
