"""opweave: a tensor compiler in Python on MLIR. Programs start from `opweave.dsl`."""

__version__ = "0.1.0"
