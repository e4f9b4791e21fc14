"""What passes work on: the functions and the kernels of one module."""

from dataclasses import dataclass, field
from typing import Any

from opweave import dims
from opweave.dialect import ops
from opweave.dialect.core.checking import check_function
from opweave.dialect.core.graph import Function
from opweave.dialect.core.nodes import Op
from opweave.errors import IRError
from opweave.kernel.checking import check_kernel
from opweave.kernel.stages import Kernel
from opweave.runtime import settings


@dataclass
class Module:
    functions: list[Function]
    kernels: dict[str, Kernel] = field(default_factory=dict)  # By the names that launches use.
    origin: Any = None  # The MLIR module that it was read from, which has tags to carry over.
    kept: list[Any] = field(default_factory=list)  # The MLIR ops there that were not read.
    is_imported: bool = False  # Whether some of it was read from other dialects.

    def names(self) -> list[str]:
        """Those of its functions, read or not."""
        kept = (op.attributes["sym_name"].value for op in self.kept if "sym_name" in op.attributes)
        return [*(function.name for function in self.functions), *kept]


def check_module(module: Module) -> None:
    """Runs the checker of each level, and sees that every launch fits its kernel."""
    for function in module.functions:
        check_function(function)
        for op in (op for op in function.body.walk() if op.definition is ops.launch):
            if op.kernel in module.kernels and not _fits(op, module.kernels[op.kernel]):
                raise IRError(f"this launch does not fit {op.kernel}", source=op.source)
    for kernel in module.kernels.values():
        check_kernel(kernel)


def _fits(launch: Op, kernel: Kernel) -> bool:
    """A result may have another shape than the kernel gives it, with as many elements."""
    return (
        [(x.dtype, *x.shape) for x in launch.operands]
        == [(x.dtype, *x.shape) for x in kernel.inputs]
        and [(x.dtype, x.type.size) for x in launch.results]
        == [(x.dtype, dims.product(x.shape)) for x in kernel.outputs]
        and [*launch.sizes] == [*map(dims.symbol, kernel.sizes)]
        and len(launch.failures) == len(kernel.messages)
    )


def checks_ir() -> bool:
    """Whether the checkers run after every pass, as they do in the tests."""
    return settings.switch("OPWEAVE_CHECK_IR")
