"""Derivatives of `ow` IR, in `ow` IR, so that they are fused, compiled and differentiated in turn.

Ops carry their own rules; a composite without one is differentiated through its definition.
Only control flow is handled here.
"""
