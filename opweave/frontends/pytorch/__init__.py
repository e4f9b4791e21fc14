"""PyTorch models on opweave: the `torch.compile` backend, and `torch.export` conversion."""

from opweave.frontends.pytorch.backend import backend
from opweave.frontends.pytorch.exported import from_exported
from opweave.frontends.pytorch.profiles import profiling
from opweave.frontends.pytorch.reports import Report, UnsupportedError, reporting

__all__ = ["Report", "UnsupportedError", "backend", "from_exported", "profiling", "reporting"]
