"""The CPUs that code can be compiled for by name, and whether one CPU runs another's code."""

import llvmlite.binding as llvm

from opweave.errors import DeviceError
from opweave.runtime.cpu.machine import Machine

# What each level of the x86-64 psABI adds to the one before.
_X86_LEVELS = {
    "x86-64": "+sse2",
    "x86-64-v2": "+cx16,+popcnt,+sahf,+sse3,+sse4.1,+sse4.2,+ssse3",
    "x86-64-v3": "+avx,+avx2,+bmi,+bmi2,+f16c,+fma,+lzcnt,+movbe,+xsave",
    "x86-64-v4": "+avx512bw,+avx512cd,+avx512dq,+avx512f,+avx512vl",
}
_ARM_LEVELS = {"aarch64": "+neon", "aarch64-dotprod": "+dotprod", "aarch64-i8mm": "+i8mm"}
TARGETS = {
    level: Machine(f"{arch}-unknown-linux-gnu", cpu or level, ",".join([*levels.values()][:count]))
    for arch, cpu, levels in [("x86_64", "", _X86_LEVELS), ("aarch64", "generic", _ARM_LEVELS)]
    for count, level in enumerate(levels, 1)
}


def named(target: str) -> Machine:
    if target != "host" and target not in TARGETS:
        raise DeviceError(f"unknown target {target!r}", f"Use host, {', '.join(TARGETS)}.")
    return TARGETS.get(target) or Machine.host()


def extensions(machine: Machine) -> set[str]:
    return {name[1:] for name in machine.features.split(",") if name.startswith("+")}


def _system(machine: Machine) -> tuple[str, str]:
    parts = llvm.get_triple_parts(machine.triple)
    return parts.Arch, parts.OS


def misfit(needed: Machine) -> str:
    """Why this CPU cannot run code for `needed`, or nothing if it can."""
    host = Machine.host()
    if _system(needed) != _system(host):
        return f"its code is for {needed.triple}, not for {host.triple}"
    if lacking := sorted(extensions(needed) - extensions(host)):
        return f"its code may use {', '.join(lacking)}, which this CPU lacks"
    # Only on x86 does LLVM list every extension. Elsewhere, the CPU's name implies further ones.
    if not host.is_x86 and needed.cpu not in ("generic", host.cpu):
        return f"its code is for {needed.cpu}, not for {host.cpu}"
    return ""
