"""From tensor ops to kernels: decompose, choose roots, group, and build the loops."""
