"""Makes an executable of a file: from its native code if that fits, and otherwise from its IR."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, BinaryIO

import numpy as np

from opweave.devices import DeviceRef
from opweave.errors import CollectiveError, DeviceError, LoadError
from opweave.runtime import cache, locks, serialization
from opweave.runtime.atomic import PathLike
from opweave.runtime.call import nests
from opweave.runtime.call.convention import Convention
from opweave.runtime.call.keywords import Keywords
from opweave.runtime.call.linking import Linked
from opweave.runtime.cpu.machine import Machine
from opweave.runtime.cpu.support import load_support
from opweave.runtime.executable import Executable
from opweave.runtime.gpu.device import Gpu
from opweave.runtime.gpu.discovery import open_gpu
from opweave.runtime.gpu.resident import Resident
from opweave.runtime.gpu.target import Target
from opweave.runtime.memory.weights import Data
from opweave.runtime.saved import container
from opweave.runtime.saved.native import Native
from opweave.runtime.saved.portable import Portable, Stored, compiler, detached
from opweave.runtime.saved.saving import Contents

_SCALARS = {None: None, "bool": bool, "int": int, "float": float}


def load(
    path: PathLike, device: str | DeviceRef | None = None, *, mmap: bool = False
) -> Executable:
    """The executable that `Executable.save` wrote. The file is a program: load only what you trust.

    `device` chooses another GPU for a graph that was compiled for one. With `mmap`, the weights
    stay in the file, which then must not change. Without it, nothing depends on the file.
    """
    with open(os.fspath(path), "rb") as file:
        return load_file(file, device, mmap)


def load_file(file: BinaryIO, device: str | DeviceRef | None, mmap: bool) -> Executable:
    """`load`, for a file or a pipe that is open at its start."""
    with _reading(path := file.name):
        manifest, arrays = container.read(file, mmap)
        convention, portable = _convention(manifest), _portable(manifest, arrays)
        saved_for, release = str(manifest["device"]), manifest["release"]
        on_gpu = DeviceRef.from_device(saved_for).is_gpu()
        is_ours = manifest["build"] == cache.compiler_version().hex()
        native = _native(manifest["native"], arrays) if is_ours else None
    place = saved_for if device is None else device
    if DeviceRef.from_device(place).is_gpu() != on_gpu:
        raise DeviceError(f"the graph in {path} is for {saved_for}, so it cannot run on {place}")
    gpu = open_gpu(place) if on_gpu else None
    with _reading(path):
        misfit = native.misfit(gpu) if native else f"another build of opweave ({release}) wrote it"
        if native and not misfit:
            name = gpu.name if gpu else saved_for
            return _linked(Contents(convention, name, portable, native), gpu)
        builder = compiler(f"{path} must be compiled again, because {misfit}")
        function = builder.restore(portable, convention)
    executable: Executable = builder.reassemble(function, place, convention, portable)
    return executable


@contextlib.contextmanager
def _reading(path: PathLike) -> Iterator[None]:
    """A checksum vouches for a file's bytes, but not for the program that wrote them."""
    try:
        yield
    except (LoadError, CollectiveError):
        raise
    except (
        ArithmeticError,
        AttributeError,
        LookupError,
        MemoryError,  # From the length that a damaged pipe states.
        RuntimeError,  # From the linker, or from too deep a nesting.
        TypeError,
        ValueError,
    ) as error:
        raise LoadError(f"cannot load {path}: {type(error).__name__}: {error}") from error


def _convention(manifest: Any) -> Convention:
    arguments, results = (nests.rebuild(manifest[part]) for part in ("arguments", "results"))
    labels = tuple(map(str, manifest["labels"]))
    scalars = tuple(_SCALARS[kind] for kind in manifest["scalars"])
    if "keywords" in manifest:
        keywords = Keywords(tuple(manifest["keywords"]), int(manifest["positional"]))
    else:
        keywords = Keywords.of_labels(arguments, labels)
    return Convention(str(manifest["name"]), arguments, results, labels, scalars, keywords)


def _portable(manifest: Any, arrays: Sequence[Data]) -> Portable:
    weights = {
        name: Stored(arrays[entry["array"]], entry["moves"])
        for name, entry in manifest["weights"].items()
    }
    return Portable(arrays[manifest["ir"]].tobytes().decode(), weights)


def _native(entry: Any, arrays: Sequence[Data]) -> Native:
    fields = {k: tuple(v) if isinstance(v, list) else v for k, v in (entry["target"] or {}).items()}
    return Native(
        serialization.loads(arrays[entry["program"]].tobytes()),
        [arrays[number] for number in entry["forms"]],
        Machine(**entry["machine"]),
        arrays[entry["support"]].tobytes(),
        Target(**fields) if fields else None,  # type: ignore[arg-type]
        entry["gpu_model"],
    )


@locks.compiling()
def _linked(contents: Contents, gpu: Gpu | None) -> Executable:
    convention, program = contents.convention, contents.native.program
    convention.check(program.plans[0].inputs, len(program.plans[0].outputs))
    support = contents.native.support
    linked = Linked(program, lambda: load_support(lambda: support), gpu)
    placed = _uploaded(contents, gpu) if gpu else contents
    return Executable(linked, convention, placed.native.forms, lambda: placed)


def _uploaded(contents: Contents, gpu: Gpu) -> Contents:
    """With the GPU's weights there, and no second copy of them here."""
    _, _, portable, native = contents
    forms = [
        Resident.uploaded(gpu, np.asarray(form)) if on_gpu else detached(form)
        for form, on_gpu in zip(native.forms, native.program.plans[0].on_gpu("weight"), strict=True)
    ]
    moved = dict(zip(map(id, native.forms), forms, strict=True))
    weights = {
        name: Stored(moved.get(id(stored.array), stored.array), stored.moves).detached()
        for name, stored in portable.weights.items()
    }
    return contents._replace(
        portable=replace(portable, weights=weights), native=replace(native, forms=forms)
    )
