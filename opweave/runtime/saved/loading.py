"""Makes an executable of a file: from its native code if that fits, and otherwise from its IR."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from opweave.devices import DeviceRef
from opweave.errors import CollectiveError, DeviceError, LoadError
from opweave.runtime import cache, locks, nests, serialization
from opweave.runtime.atomic import PathLike
from opweave.runtime.convention import Convention
from opweave.runtime.executable import Executable
from opweave.runtime.gpu.device import Gpu
from opweave.runtime.gpu.discovery import open_gpu
from opweave.runtime.gpu.resident import Resident
from opweave.runtime.gpu.target import Target
from opweave.runtime.keywords import Keywords
from opweave.runtime.linking import Linked
from opweave.runtime.machine import Machine
from opweave.runtime.saved import container
from opweave.runtime.saved.native import Native
from opweave.runtime.saved.portable import Portable, Stored, compiler
from opweave.runtime.saved.saving import Contents
from opweave.runtime.support import load_support
from opweave.runtime.weights import Data

_SCALARS = {None: None, "bool": bool, "int": int, "float": float}


def load(path: PathLike, device: str | DeviceRef | None = None) -> Executable:
    """The executable that `Executable.save` wrote. The file is a program: load only what you trust.

    `device` chooses another GPU for a graph that was compiled for one.
    """
    with _reading(path):
        manifest, arrays = container.read(path)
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
        shipping = compiler(f"{path} must be compiled again, because {misfit}")
        function, sources = shipping.restore(portable, convention)
    return shipping.assemble(function, place, convention, sources)  # type: ignore[no-any-return]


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
    convention, _, _, native = contents
    plan = native.program.plans[0]
    convention.check(plan.inputs, len(plan.outputs))
    linked = Linked(native.program, lambda: load_support(lambda: native.support), gpu)
    forms = [
        Resident.uploaded(gpu, np.asarray(form)) if gpu and on_gpu else form
        for form, on_gpu in zip(native.forms, plan.on_gpu("weight"), strict=True)
    ]
    return Executable(linked, convention, forms, lambda: contents)
