"""Passes by name, each with what it works on: Python's view of a module, or MLIR's."""

import functools
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from opweave.dialect.core.graph import Function
from opweave.errors import ArgumentError
from opweave.passes.module import Module

Run = TypeVar("Run", bound=Callable[..., Any])


@dataclass(frozen=True)
class Pass:
    """`run` takes the module, and then options. It changes the module, or returns another."""

    name: str
    run: Callable[..., Any]
    takes_mlir: bool = False
    imports: bool = False  # Whether it reads other dialects into `ow`, or leaves them alone.

    @property
    def summary(self) -> str:
        return (self.run.__doc__ or "").strip().partition("\n")[0]


PASSES: dict[str, Pass] = {}


def _registrar(name: str, **traits: bool) -> Callable[[Run], Run]:
    if not re.fullmatch("[a-zA-Z][a-zA-Z0-9_-]*", name) or name in PASSES:
        raise ArgumentError(
            f"the pass name {name!r} is taken, or is not letters, digits and dashes"
        )

    def register(run: Run) -> Run:
        PASSES[name] = Pass(name, run, **traits)
        return run

    return register


def register_pass(name: str) -> Callable[[Run], Run]:
    """Makes a function of an MLIR `Module` available as `opt-tool --name`, and in `passes=`.

    The function changes the module in place and returns None, or returns a new module. Its other
    parameters are the pass's options, which are converted to their annotated types. The first line
    of its docstring is the flag's help.
    """
    return _registrar(name, takes_mlir=True)


def module_pass(name: str, imports: bool = False) -> Callable[[Run], Run]:
    """Registers a pass on Python's view of a module."""
    return _registrar(name, imports=imports)


def function_pass(name: str, imports: bool = False) -> Callable[[Run], Run]:
    """Registers a rewrite of one `Function` into one or several. It stays callable as it is."""

    def register(rewrite: Run) -> Run:
        @module_pass(name, imports)
        @functools.wraps(rewrite)
        def run(module: Module, **options: Any) -> Module:
            functions: dict[str, Function] = {}
            for made in (rewrite(function, **options) for function in module.functions):
                for function in made if isinstance(made, list) else [made]:
                    functions.setdefault(function.name, function)  # Equal helpers have one name.
            return replace(module, functions=list(functions.values()))

        return rewrite

    return register
