"""Asks the operating system for an Arm CPU's dot products, which LLVM does not report."""

import ctypes
import sys

_AT_HWCAP, _AT_HWCAP2 = 16, 26
# By LLVM's name: the word and the bit in Linux's auxiliary vector, and the name on macOS.
_EXTENSIONS = {"dotprod": (_AT_HWCAP, 20, "FEAT_DotProd"), "i8mm": (_AT_HWCAP2, 13, "FEAT_I8MM")}


def _has(word: int, bit: int, name: str) -> bool:
    library = ctypes.CDLL(None)
    if sys.platform == "darwin":
        value, size = ctypes.c_int(), ctypes.c_size_t(4)  # An unknown name leaves the value 0.
        answer = ctypes.byref(value), ctypes.byref(size)
        library.sysctlbyname(f"hw.optional.arm.{name}".encode(), *answer, None, ctypes.c_size_t())
        return bool(value.value)
    return bool(library.getauxval(ctypes.c_ulong(word)) >> bit & 1)


def host_extensions() -> dict[str, bool]:
    return {"neon": True} | {name: _has(*where) for name, where in _EXTENSIONS.items()}
