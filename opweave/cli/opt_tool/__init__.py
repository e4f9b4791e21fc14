"""`opt-tool`: runs passes on MLIR text, as `mlir-opt` does."""
