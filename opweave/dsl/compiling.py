"""From a traced function to loaded machine code, through the disk cache."""

import contextlib
import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from opweave.dialect import convert, mlir, registration
from opweave.dialect.graph import Function
from opweave.dialect.ops.kernels import custom_bodies
from opweave.runtime import cache, serialization
from opweave.runtime.machine import Library, Machine
from opweave.runtime.plan import Program
from opweave.runtime.support import load_support

_DECLARED = registration  # Importing it declares the dialect to MLIR.


@contextmanager
def _without_collections() -> Iterator[None]:
    """Compiling makes many small objects and frees few, so collecting meanwhile is wasted time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def lowered(function: Function, stage: str) -> Any:
    # The compiler proper is imported late, here and below: a warm cache never needs it.
    from opweave.lowering import stages

    return stages.advance(convert.write_module([function]), stage)


@_without_collections()
def compile_function(function: Function, machine: Machine, timed: bool = False) -> Program:
    def build() -> bytes:
        from opweave.lowering.cpu import backend

        # The first time, LLVM can compile this while Python runs the passes.
        threading.Thread(target=_try_support_library).start()
        module = lowered(function, "linalg")
        return serialization.dumps(backend.compile_module(module, machine, timed))

    # With locations, because run-time errors name the user's lines.
    text = mlir.to_text(convert.write_module([function]), locations=True)
    return serialization.loads(
        cache.cached(f"{timed}{text}{custom_bodies(function.body)}", machine, build)
    )


def support_library() -> Library:
    def build() -> bytes:
        from opweave.lowering.cpu import backend

        return backend.compile_support(Machine.host())

    return load_support(lambda: cache.cached("support", Machine.host(), build))


def _try_support_library() -> None:
    with contextlib.suppress(Exception):  # The caller asks for it again, and gets the error then.
        support_library()
