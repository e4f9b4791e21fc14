"""From a traced function to loaded machine code, through the disk cache."""

import functools
import gc
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace

from opweave.compiler import private_paths
from opweave.compiler.backends import REGISTERED, backend_for
from opweave.devices import DeviceRef, parse_device
from opweave.dialect import mlir
from opweave.dialect.core.graph import Function
from opweave.dialect.ops.custom.kernels import custom_bodies
from opweave.errors import ArgumentError, DeviceError, Source
from opweave.lowering.schedules import forced, keeps_forced
from opweave.passes.module import Module
from opweave.passes.weights.widths import NARROW_COLUMNS, PANEL_COLUMNS, panel_columns
from opweave.runtime import cache, locks, serialization
from opweave.runtime.call.linking import Linked
from opweave.runtime.cpu.machine import Library, Machine
from opweave.runtime.cpu.memory_checks import checks_memory
from opweave.runtime.cpu.support import load_support
from opweave.runtime.gpu.device import Gpu
from opweave.runtime.gpu.discovery import open_gpu
from opweave.runtime.gpu.target import Target
from opweave.runtime.plan import Program


@contextmanager
def without_collections() -> Iterator[None]:
    """For work that makes many objects, and frees few of them."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def _alone() -> Iterator[None]:
    """No other thread compiles, and no collection runs.

    LLVM's threads need the GIL between their calls, and would idle for Python's usual 5 ms.
    """
    with locks.compiling(), without_collections():
        interval = sys.getswitchinterval()
        sys.setswitchinterval(min(interval, 2e-4))
        try:
            yield
        finally:
            sys.setswitchinterval(interval)


@contextmanager
def packing_for(machine: Machine) -> Iterator[int]:
    """A context in which weights get the panels that suit a CPU. The outermost one counts."""
    columns = panel_columns.get() or (PANEL_COLUMNS if machine.has_masks else NARROW_COLUMNS)
    token = panel_columns.set(columns)
    try:
        yield columns
    finally:
        panel_columns.reset(token)


@locks.compiling()
def lowered(function: Function, stage: str) -> Module:
    # The compiler proper is imported late, here and below: a warm cache never needs it.
    from opweave.compiler import pipeline

    with packing_for(Machine.host()):
        return pipeline.advance(Module([function]), stage)


@locks.compiling()
def printed(function: Function, stage: str, target: str = "cpu") -> str:
    """The IR at a stage, without the folders of the user's files."""
    from opweave.compiler import pipeline

    if stage == "target":
        from opweave.compiler.target_passes import lower

        module = lower(lowered(function, "fused"), target)
    elif stage in pipeline.STAGES:
        portable = pipeline.advance(Module([function]), stage)  # The same on every machine.
        module = private_paths.clean_messages(pipeline.as_mlir(portable))
    else:
        names = ", ".join(pipeline.STAGES)
        raise ArgumentError(f"unknown stage {stage!r}", f"Use one of {names}, target.")
    return mlir.to_text(module)


def identity(function: Function) -> tuple[str, list[Source]]:
    """All that the function's code depends on, and its lines, on which it does not."""
    ops = list(function.body.walk())
    lines = {line: None for op in ops if op.source for line in op.source.lines}
    numbers = {line: number for number, line in enumerate(lines)}
    places = [[numbers[line] for line in op.source.lines] if op.source else [] for op in ops]
    devices = [op.results[0].device for op in ops if op.results and not op.operands]
    parts = function.name, function.weights, function.body.fingerprint(), places, devices
    return f"{parts}{custom_bodies(function.body)}{checks_memory()}", list(lines)


@_alone()
def compile_function(function: Function, machine: Machine | Target) -> Program:
    def build() -> Program:
        backend = backend_for(machine)
        # The first time, LLVM can compile this while Python runs the passes.
        with ThreadPoolExecutor(1) as helper:
            if isinstance(machine, Machine):
                helper.submit(support_library)  # If that fails, linking asks again and raises.
            return backend.compile(lowered(function, "linalg"))

    with packing_for(machine if isinstance(machine, Machine) else Machine.host()) as columns:
        if forced.get() and not keeps_forced.get():
            return build()
        key, lines = identity(function)
        key += f"{machine}{Machine.host()}{columns}"
        if forced.get() or (data := cache.find(key)) is None:
            cache.keep(key, data := serialization.dumps(build(), lines))
    program: Program = serialization.loads(data, lines)
    return program


def gpus_of(function: Function) -> set[DeviceRef]:
    return {device for device in function.devices() if device.is_gpu()}


@functools.cache
def target_of(gpu: Gpu) -> Target:
    """The GPU's target, with what only running a kernel can tell."""
    if gpu.target.api != "vulkan":
        return gpu.target
    from opweave.lowering.gpu.targets.probe import fuses_fma

    return replace(gpu.target, fuses_fma=fuses_fma(gpu))


@locks.compiling()
def link(function: Function, device: str | DeviceRef) -> Linked:
    """Compiles and loads `function`. Its values on a GPU are on `device`, if that is one."""
    gpus = gpus_of(function)
    if len(gpus) > 1:
        names = " and ".join(sorted(map(str, gpus)))
        raise DeviceError(f"{function.name} has values on {names}, but a graph runs on one GPU")
    if backend := REGISTERED.get(parse_device(device)[0]):
        with _alone():
            program = backend(Machine.host()).compile(lowered(function, "linalg"))
        return Linked(program, support_library, None)
    if not gpus:
        return Linked(compile_function(function, Machine.host()), support_library, None)
    gpu = open_gpu(device if DeviceRef.from_device(device).is_gpu() else gpus.pop())
    return Linked(compile_function(function, target_of(gpu)), support_library, gpu)


@locks.compiling()
def timed(linked: Linked) -> Linked:
    """The same code, which reports each launch. A GPU's launches always can."""
    if linked.gpu:
        return linked
    from opweave.lowering.cpu.host.backend import with_timing

    return Linked(with_timing(linked.program, Machine.host()), support_library, None)


def support(machine: Machine) -> bytes:
    def build() -> bytes:
        from opweave.lowering.cpu.support.library import compile_support

        return compile_support(machine)

    return cache.cached(f"support{machine}", build)


def support_library() -> Library:
    return load_support(lambda: support(Machine.host()))
