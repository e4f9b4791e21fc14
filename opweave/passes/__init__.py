"""Passes over `ow` IR, and the registry through which `opt-tool` and users reach every pass."""

from opweave.passes.registry import register_pass

__all__ = ["register_pass"]
