"""CPython's C API, through ctypes."""

import ctypes
from typing import Any


def python_function(name: str, result: Any, *parameters: Any) -> Any:
    """A function of CPython's C API."""
    return ctypes.PYFUNCTYPE(result, *parameters)((name, ctypes.pythonapi))


def address_of(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def capsule_pointer(capsule: Any, name: bytes | None) -> int:
    pointer = python_function(
        "PyCapsule_GetPointer", ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p
    )
    return int(pointer(capsule, name))
