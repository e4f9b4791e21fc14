"""The whole pipeline, as the passes between one named stage and the next."""

from typing import Any

from opweave.errors import ArgumentError
from opweave.lowering import expand
from opweave.lowering.cpu import backend
from opweave.lowering.linalg import launches
from opweave.passes import canonicalize, fuse
from opweave.passes.autodiff import functions
from opweave.passes.registry import PASSES, register_pass

_REGISTERED = (
    backend,
    canonicalize,
    expand,
    functions,
    fuse,
    launches,
)  # Importing these adds their passes.

STAGES = {
    "traced": [],
    "fused": ["canonicalize", "fuse"],
    "linalg": ["to-linalg"],
    "target": ["to-vector", "to-llvm"],
}


def advance(module: Any, stage: str) -> Any:
    """Takes a traced module to `stage`."""
    if stage not in STAGES:
        raise ArgumentError(f"unknown stage {stage!r}", f"Use one of {', '.join(STAGES)}.")
    for reached, passes in STAGES.items():
        for name in passes:
            module = PASSES[name](module)
        if reached == stage:
            return module


@register_pass("lower")
def lower(module: Any) -> Any:
    """Lower all the way, as --to-linalg --to-vector --to-llvm do."""
    for name in (*STAGES["linalg"], *STAGES["target"]):
        module = PASSES[name](module)
    return module
