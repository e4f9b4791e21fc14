"""What runs a compiled graph. Nothing in here imports MLIR."""

from opweave.runtime.executable import Executable
from opweave.runtime.loading import load
from opweave.runtime.memory.array import Array, Buffer

__all__ = ["Array", "Buffer", "Executable", "load"]
