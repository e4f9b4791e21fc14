"""Executables as files. `docs/deploying.md` specifies the format.

A file has a lasting part, which every later release reads: the signature, the traced IR and the
weights. It also has native code, which only the build that wrote it reads. So plans, the ABI and
the packing of weights can change freely.
"""
