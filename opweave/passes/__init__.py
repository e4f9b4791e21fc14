"""Passes over `ow` IR, and what users write their own with."""

from opweave.passes.registry import register_pass
from opweave.passes.simplify.matching import match
from opweave.passes.simplify.user_rewrites import register_rewrite

__all__ = ["match", "register_pass", "register_rewrite"]
