"""The whole pipeline, as the passes between one named stage and the next."""

import importlib
from typing import Any

from opweave.errors import ArgumentError
from opweave.lowering import expand
from opweave.lowering.cpu import backend as cpu
from opweave.lowering.linalg import launches
from opweave.passes import canonicalize, fuse
from opweave.passes.autodiff import functions
from opweave.passes.registry import PASSES, register_pass

# Importing these adds their passes.
_REGISTERED = (canonicalize, cpu, expand, functions, fuse, launches)

STAGES = {"traced": [], "fused": ["canonicalize", "fuse"], "linalg": ["to-linalg"]}


def advance(module: Any, stage: str, target: str = "cpu") -> Any:
    """Takes a traced module to `stage`."""
    if stage == "target":
        return lower(advance(module, "fused"), target)
    if stage not in STAGES:
        raise ArgumentError(f"unknown stage {stage!r}", f"Use one of {', '.join(STAGES)}, target.")
    for reached, passes in STAGES.items():
        for name in passes:
            module = PASSES[name](module)
        if reached == stage:
            return module


@register_pass("lower")
def lower(module: Any, target: str = "cpu") -> Any:
    """Run --to-linalg, then --to-vector --to-llvm, or --to-gpu and --to-spirv or --to-nvvm."""
    module = PASSES["to-linalg"](module)
    if target == "cpu":
        return PASSES["to-llvm"](PASSES["to-vector"](module))
    # Importing it adds its passes, which a CPU's first compile need not wait for.
    importlib.import_module("opweave.lowering.gpu.backend")
    module = PASSES["to-gpu"](module, target=target)
    return PASSES["to-spirv" if target.startswith("vulkan") else "to-nvvm"](module)
