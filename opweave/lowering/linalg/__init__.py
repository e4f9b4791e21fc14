"""Kernels as functions of linalg ops, which are all that a back end reads.

Each stage is a `linalg.generic`, whose `ow.loops` numbers its dimensions among the kernel's
loops. An access that is no plain indexing map is a `tensor.extract`. What linalg cannot say is
one of three ops that consume a generic's results: `ow.kernel_scan`, `ow.kernel_scatter` and
`ow.kernel_sort`.
"""
