"""The dialect in MLIR: its declaration, parsing, and conversion from and to Python's view."""
