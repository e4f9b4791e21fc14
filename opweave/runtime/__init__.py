"""What runs a compiled graph. Nothing in here imports MLIR."""

from opweave.runtime.array import Array, Buffer
from opweave.runtime.executable import Executable
from opweave.runtime.saved.loading import load

__all__ = ["Array", "Buffer", "Executable", "load"]
