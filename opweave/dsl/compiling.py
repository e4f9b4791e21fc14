"""From a traced function to loaded machine code, through the disk cache."""

import functools
import gc
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from opweave.devices import DeviceRef
from opweave.dialect import convert, mlir, registration
from opweave.dialect.graph import Function
from opweave.dialect.ops.kernels import custom_bodies
from opweave.dsl import locations
from opweave.errors import DeviceError
from opweave.runtime import cache, locks, serialization
from opweave.runtime.checking import checks_memory
from opweave.runtime.gpu.device import Gpu
from opweave.runtime.gpu.discovery import open_gpu
from opweave.runtime.gpu.target import Target
from opweave.runtime.linking import Linked
from opweave.runtime.machine import Library, Machine
from opweave.runtime.plan import Program
from opweave.runtime.support import load_support

_DECLARED = registration  # Importing it declares the dialect to MLIR.


@contextmanager
def _alone() -> Iterator[None]:
    """No other thread compiles, and no collection runs: a compile frees few of its many objects."""
    with locks.compiling():
        was_enabled = gc.isenabled()
        gc.disable()
        try:
            yield
        finally:
            if was_enabled:
                gc.enable()


@locks.compiling()
def lowered(function: Function, stage: str, target: str = "cpu", stays_here: bool = False) -> Any:
    """Its messages name the user's folders only if it `stays_here`, as code for this process."""
    # The compiler proper is imported late, here and below: a warm cache never needs it.
    from opweave.lowering import stages

    module = stages.advance(convert.write_module([function]), stage, target)
    return module if stays_here else locations.clean_messages(module)


@_alone()
def compile_function(function: Function, machine: Machine, timed: bool = False) -> Program:
    def build() -> bytes:
        from opweave.lowering.cpu import backend

        # The first time, LLVM can compile this while Python runs the passes.
        with ThreadPoolExecutor(1) as helper:
            helper.submit(support_library)  # If that fails, linking asks again and gets the error.
            module = lowered(function, "linalg", stays_here=True)
            return serialization.dumps(backend.compile_module(module, machine, timed))

    return serialization.loads(cache.cached(f"{timed}{identity(function)}", machine, build))


@_alone()
def compile_for_gpu(function: Function, target: Target) -> Program:
    def build() -> bytes:
        from opweave.lowering.gpu import backend

        module = lowered(function, "linalg", stays_here=True)
        return serialization.dumps(backend.compile_module(module, target))

    return serialization.loads(cache.cached(f"{target}{identity(function)}", Machine.host(), build))


def identity(function: Function) -> str:
    # With locations, because run-time errors name the user's lines.
    text = mlir.to_text(convert.write_module([function]), locations=True)
    return f"{checks_memory()}{text}{custom_bodies(function.body)}"


def gpus_of(function: Function) -> set[DeviceRef]:
    values = [*function.body.args, *(x for op in function.body.walk() for x in op.results)]
    return {x.device for x in values if x.device.is_gpu()}


@functools.cache
def target_of(gpu: Gpu) -> Target:
    """The GPU's target, with what only running a kernel can tell."""
    if gpu.target.api == "cuda":
        return gpu.target
    from opweave.lowering.gpu.probe import fuses_fma

    return replace(gpu.target, fuses_fma=fuses_fma(gpu))


def link(function: Function, device: str | DeviceRef, timed: bool = False) -> Linked:
    """Compiles and loads `function`. Its values on a GPU are on `device`, if that is one."""
    gpus = gpus_of(function)
    if len(gpus) > 1:
        names = " and ".join(sorted(map(str, gpus)))
        raise DeviceError(f"{function.name} has values on {names}, but a graph runs on one GPU")
    if not gpus:
        return Linked(compile_function(function, Machine.host(), timed), support_library, None)
    gpu = open_gpu(device if DeviceRef.from_device(device).is_gpu() else gpus.pop())
    return Linked(compile_for_gpu(function, target_of(gpu)), support_library, gpu)


def support(machine: Machine) -> bytes:
    def build() -> bytes:
        from opweave.lowering.cpu import backend

        return backend.compile_support(machine)

    return cache.cached("support", machine, build)


def support_library() -> Library:
    return load_support(lambda: support(Machine.host()))
