"""What runs a compiled graph. Nothing in here imports MLIR."""
