"""Named passes. Each takes an MLIR module and gives one."""

import functools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from opweave.dialect import convert, foreign, mlir, registration
from opweave.dialect.graph import Function
from opweave.dialect.mlir import ir
from opweave.errors import ArgumentError

Run = TypeVar("Run", bound=Callable[..., Any])


@dataclass(frozen=True)
class Pass:
    name: str
    run: Callable[..., Any]

    @property
    def summary(self) -> str:
        return (self.run.__doc__ or "").strip().partition("\n")[0]

    def __call__(self, module: Any, **options: str) -> Any:
        with mlir.active():
            result = self.run(module, **options)
        return module if result is None else result


PASSES: dict[str, Pass] = {}


def register_pass(name: str) -> Callable[[Run], Run]:
    """Makes a function of an MLIR `Module` available as `opt-tool --name`.

    The function changes the module in place and returns None, or returns a new module. Its
    keyword parameters are the pass's options, which arrive as strings. The first line of its
    docstring is the flag's help.
    """
    if not re.fullmatch("[a-zA-Z][a-zA-Z0-9_-]*", name) or name in PASSES:
        raise ArgumentError(
            f"the pass name {name!r} is taken, or is not letters, digits and dashes"
        )

    def register(run: Run) -> Run:
        PASSES[name] = Pass(name, run)
        return run

    return register


def _carry_over(old: Any, new: Any) -> None:
    """Copies the attributes that a pass does not write, such as visibility and users' tags."""
    for name in old.attributes:
        if name not in new.attributes and name not in ("arg_attrs", "res_attrs"):
            new.attributes[name] = old.attributes[name]


def module_like(module: Any) -> Any:
    """An empty module with the name and the attributes of `module`."""
    result = ir.Module.create(module.operation.location)
    _carry_over(module.operation, result.operation)
    return result


def read_or_keep(op: Any, compiles: bool) -> Function | None:
    """An `ow` function, or None for what a pass leaves as it is.

    A pass that `compiles` may leave only kernels, and code that is lowered already.
    """
    try:
        return None if convert.is_kernel(op) else convert.read_function(op)
    except convert.ForeignOpError:
        if compiles and not foreign.is_low_level(op):
            raise
        return None


def rewrite_functions(
    module: Any, rewrite: Callable[[Function], Sequence[Function]], compiles: bool = False
) -> Any:
    """A new module with each `ow` function replaced. Everything else is carried over."""
    result = module_like(module)
    written = set()
    for op in module.body.operations:
        if (function := read_or_keep(op, compiles)) is None:
            op.operation.clone(ip=ir.InsertionPoint(result.body))
            continue
        registration.check_symbols(function)
        for made in rewrite(function):
            if made.name not in written:  # Helpers are named by their contents, so may repeat.
                written.add(made.name)
                with op.location:
                    new = convert.write_function(result, made)
                if made.name == function.name:
                    _carry_over(op, new)
    return result


def function_pass(name: str, compiles: bool = False) -> Callable[[Run], Run]:
    """Registers a rewrite of one `Function` into one or several. It stays callable as it is.

    A pass that `compiles` refuses a function of another dialect, which others leave alone.
    """

    def register(rewrite: Run) -> Run:
        @register_pass(name)
        @functools.wraps(rewrite)
        def run(module: Any, **options: str) -> Any:
            def each(function: Function) -> Sequence[Function]:
                made = rewrite(function, **options)
                return made if isinstance(made, list) else [made]

            return rewrite_functions(module, each, compiles)

        return rewrite

    return register
