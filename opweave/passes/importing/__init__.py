"""Other people's MLIR, read by its meaning into `ow` primitives."""
