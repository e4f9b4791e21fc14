"""The only module that imports the MLIR bindings, and the home of their workarounds."""

import ctypes
import functools
import os
import re
import struct
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any


@contextmanager
def _with_own_llvm() -> Iterator[None]:
    """For imports. An OpenCL driver may have made another LLVM global, which MLIR must not use."""
    flags = sys.getdlopenflags()
    # Not always, because it would also hide a preloaded `malloc` from MLIR alone.
    if sys.platform == "linux" and hasattr(ctypes.CDLL(None), "LLVMContextCreate"):
        sys.setdlopenflags(flags | getattr(os, "RTLD_DEEPBIND", 0))
    try:
        yield
    finally:
        sys.setdlopenflags(flags)


@functools.cache
@_with_own_llvm()
def _bindings() -> SimpleNamespace:
    """They are loaded on first use, which a program whose code is in the cache never reaches."""
    from torch_mlir import ir, passmanager
    from torch_mlir._mlir_libs import _mlir, _mlirDialectsGPU, _mlirDialectsIRDL, _mlirDialectsLLVM

    # The bindings import a dialect's module whenever they wrap one of its ops. A failed import is
    # retried every time, and the generated modules take longer to load than a small graph to
    # compile. A pass that wants their op classes imports them itself.
    _mlir.globals.dialect_search_modules = []
    return SimpleNamespace(
        ir=ir,
        passes=passmanager,
        gpu=_mlirDialectsGPU,
        irdl=_mlirDialectsIRDL,
        llvm=_mlirDialectsLLVM,
    )


class _Ir:
    """Stands for the module `torch_mlir.ir`."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        setattr(self, name, found := getattr(_bindings().ir, name))
        return found


ir: Any = _Ir()

_DIALECTS = ["arith", "cf", "func", "irdl", "linalg", "llvm", "math", "scf", "tensor", "vector"]

_creation = threading.RLock()
_contexts: list[Any] = []
_declarations: list[Callable[[], None]] = []


def declares_ow(declare: Callable[[], None]) -> None:
    """Registers the work that `load_ow` does."""
    _declarations.append(declare)


def load_ow() -> None:
    """Declares the `ow` dialect, once. A compile that prints no `ow` op never needs it."""
    with _creation, active():
        while _declarations:
            _declarations.pop()()


def context() -> Any:
    """The one context, which every thread shares under the GIL."""
    with _creation:  # Concurrent dialect loads crash.
        if not _contexts:
            made = ir.Context(load_on_create_dialects=[])
            for name in _DIALECTS:
                made.get_dialect_descriptor(name)  # Loads it.
            made.enable_multithreading(False)  # Python callbacks deadlock on MLIR's threads.
            _contexts.append(made)
        return _contexts[0]


@contextmanager
def active() -> Iterator[None]:
    """Makes the context current. As a decorator, `@active()` does so for a whole function."""
    with context(), ir.Location.unknown():
        yield


def load_gpu_dialects() -> None:
    with _creation:
        for name in ("gpu", "memref", "nvvm", "spirv"):
            context().get_dialect_descriptor(name)


@functools.cache
@_with_own_llvm()
def stablehlo() -> Any:
    """StableHLO's bindings, with its dialect and CHLO loaded."""
    from torch_mlir._mlir_libs import _stablehlo

    with _creation, active():
        _stablehlo.register_dialect(context())
        _stablehlo.register_stablehlo_passes()
        # Nothing registers CHLO, but a pass loads the dialects that it depends on.
        empty = ir.Module.create()
        run_pipeline(empty, "builtin.module(func.func(stablehlo-complex-math-expander))")
    return _stablehlo


@contextmanager
def allowing_unknown_dialects(allows: bool) -> Iterator[None]:
    with _creation:
        context().allow_unregistered_dialects = allows
        try:
            yield
        finally:
            context().allow_unregistered_dialects = False


def pass_manager(pipeline: str) -> Any:
    return _bindings().passes.PassManager.parse(pipeline, context())


def gpu_object(attribute: Any) -> bytes:
    return bytes(_bindings().gpu.ObjectAttr(attribute).object)


def load_dialect(irdl: Any) -> None:
    _bindings().irdl.load_dialects(irdl)


@functools.cache
def attribute(text: str) -> Any:
    return ir.Attribute.parse(text, context())


@functools.cache
def type_(text: str) -> Any:
    return ir.Type.parse(text, context())


@functools.lru_cache(maxsize=1024)
def integer(value: int, bits: int = 64) -> Any:
    return ir.IntegerAttr.get(type_(f"i{bits}"), (value + 2**63) % 2**64 - 2**63)


def create_function(
    module: Any, name: str, inputs: Sequence[Any], outputs: Sequence[Any], **attributes: Any
) -> Any:
    """Appends a `func.func` to `module`, and returns its entry block."""
    attributes["sym_name"] = ir.StringAttr.get(name)
    attributes["function_type"] = ir.TypeAttr.get(ir.FunctionType.get(inputs, outputs))
    where = ir.InsertionPoint(module.body)
    function = ir.Operation.create("func.func", attributes=attributes, regions=1, ip=where)
    return function.regions[0].blocks.append(*inputs)


def create(name: str, type_: Any, operands: Sequence[Any] = (), **attributes: Any) -> Any:
    """The result of a new op at the current insertion point."""
    return ir.Operation.create(name, [type_], operands, attributes).result


def to_text(module: Any, locations: bool = False) -> str:
    return str(module.operation.get_asm(enable_debug_info=locations, assume_verified=True))


def run_pipeline(module: Any, pipeline: str, verify: bool = True) -> None:
    """Runs upstream passes, given as for `mlir-opt --pass-pipeline`."""
    manager = pass_manager(pipeline)
    manager.enable_verifier(verify)
    manager.run(module.operation)


_FLOAT_TOKEN = re.compile(
    r'"[^"]*"|(?<![\w.%@$!-])(?:(?P<type>half|float|double)\b|(?P<literal>'
    r"f0x[0-9A-F]+|[-+]?\d+\.\d+(?:e[-+]\d+)?|[-+](?:inf|qnan|s?nan\(0x\w+\))))"
)
_FLOAT_HINT = re.compile(r"\.\d|f0x|inf|nan")
_FLOAT_FORMATS = {"half": ("e", "H", 10), "float": ("f", "I", 23), "double": ("d", "Q", 52)}


def _float_bits(literal: str, kind: str) -> int:
    as_float, as_integer, mantissa = _FLOAT_FORMATS[kind]

    def bits(text: str) -> int:
        return int(struct.unpack(as_integer, struct.pack(as_float, float(text)))[0])

    if literal.startswith("f0x"):
        return int(literal[3:], 16)
    if "nan" not in literal:
        return bits(literal)
    payload = int(literal[literal.index("(") + 1 : -1], 16) if "(" in literal else 0
    return bits(literal[0] + "inf") | ("snan" not in literal) << mantissa - 1 | payload


@functools.cache
def _c_function(name: str, result: Any, *parameters: Any) -> Any:
    """One of MLIR's, LLVM's or Python's. Looking a name up searches what a library links to."""
    library = ctypes.pythonapi if name.startswith("Py") else ctypes.PyDLL(_bindings().llvm.__file__)
    return ctypes.PYFUNCTYPE(result, *parameters)((name, library))


def _translated(op: Any) -> str:
    """As the bindings' `translate_module_to_llvmir`, which never frees the text."""
    address, capsule = ctypes.c_void_p, op._CAPIPtr
    name = _c_function("PyCapsule_GetName", address, ctypes.py_object)(capsule)
    pointer = _c_function("PyCapsule_GetPointer", address, ctypes.py_object, address)(capsule, name)
    text = _c_function("mlirTranslateModuleToLLVMIRToString", address, address)(pointer)
    try:
        return ctypes.string_at(text).decode()
    finally:
        _c_function("LLVMDisposeMessage", None, address)(text)


def to_llvm_ir(module: Any) -> str:
    """LLVM IR text that llvmlite reads. Its LLVM is older, and spells float literals otherwise.

    Every op must be in the LLVM dialect already: the translation crashes on any other.
    """
    kind = "float"

    def respell(token: re.Match[str]) -> str:
        nonlocal kind
        kind = token["type"] or kind
        if not token["literal"]:
            return token[0]
        width = 8 * struct.calcsize(_FLOAT_FORMATS[kind][0])
        return f"bitcast (i{width} {_float_bits(token['literal'], kind)} to {kind})"

    lines = _translated(module.operation).split("\n")
    return "\n".join(_FLOAT_TOKEN.sub(respell, x) if _FLOAT_HINT.search(x) else x for x in lines)
