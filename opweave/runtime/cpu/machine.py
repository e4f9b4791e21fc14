"""The CPU that code is generated for, and LLVM's part in generating and loading it."""

from __future__ import annotations

import contextlib
import functools
import itertools
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import llvmlite.binding as llvm

from opweave.runtime.cpu import arm

llvm.initialize_native_target()
llvm.initialize_native_asmprinter()
llvm.initialize_native_asmparser()
# Strength reduction takes a third of LLVM's time, and our addresses are lifted already.
llvm.set_option("opweave", "-disable-lsr")
# llvmlite takes one lock around every call. Each compile here has its own LLVM context and target
# machine, which is all that LLVM asks of threads, so the slow calls can do without.
for _name in ("TargetMachineEmitToMemory", "RunNewModulePassManager", "ParseAssembly"):
    getattr(llvm.ffi.lib, f"LLVMPY_{_name}")._lock = contextlib.nullcontext()
# Each round makes the addresses known that the next needs to put more values in registers.
_INLINING = """
    lower_atomic always_inliner sroa sccp simplify_cfg instruction_combine loop_rotate loop_unroll
    sroa simplify_cfg instruction_combine sroa jump_threading simplify_cfg aggressive_dce
"""


class _Passes(llvm.ModulePassManager):  # type: ignore[misc]
    _dispose = llvm.NewPassManager._dispose  # llvmlite's order of bases hides this, and so leaks.


@dataclass(frozen=True)
class Machine:
    triple: str
    cpu: str
    features: str  # As LLVM spells them: "+avx2,-avx512f".

    @staticmethod
    @functools.cache
    def host() -> Machine:
        triple, features = llvm.get_process_triple(), llvm.get_host_cpu_features()
        if llvm.get_triple_parts(triple).Arch == "aarch64":
            features.update(arm.host_extensions())
        return Machine(triple, llvm.get_host_cpu_name(), features.flatten())

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86")

    def has(self, feature: str) -> bool:
        return f",+{feature}," in f",{self.features},"

    @functools.cached_property
    def has_masks(self) -> bool:
        """Whether it has AVX-512."""
        return "+avx512bw" in self.features.split(",")

    @functools.cached_property
    def has_vnni(self) -> bool:
        """Whether its widest vectors have x86's exact dot product of bytes."""
        return self.has("avx512vnni" if self.has_masks else "avxvnni")

    @functools.cached_property
    def has_matrix_unit(self) -> bool:
        """Whether it has AMX, and the one system that we know how to ask for it."""
        has_all = self.has_masks and self.has("amx-bf16") and self.has("amx-int8")
        return has_all and "linux" in self.triple

    @functools.cached_property
    def lanes(self) -> int:
        """The f32 lanes in a vector register."""
        return 16 if self.has_masks else 8 if "+avx2" in self.features.split(",") else 4

    @property
    def registers(self) -> int:
        return 16 if self.is_x86 and not self.has_masks else 32

    @property
    def vector_registers(self) -> list[str]:
        return [f"{'xmm' if self.is_x86 else 'v'}{number}" for number in range(self.registers)]

    def compile(self, llvm_ir: str, effort: int = 2, assembly: bool = False) -> Any:
        """An object file's bytes, or assembly text. Vectorised IR needs few passes."""
        target = _target_machine(self, effort, threading.get_ident())
        with llvm.create_context() as context, llvm.parse_assembly(llvm_ir, context) as module:
            module.triple, module.data_layout = self.triple, str(target.target_data)
            builder = llvm.create_pass_builder(
                target, llvm.create_pipeline_tuning_options(speed_level=0)
            )
            passes = _Passes()
            passes.add_sroa_pass()
            passes.add_simplify_cfg_pass()
            passes.add_loop_rotate_pass()
            passes.run(module, builder)
            return target.emit_assembly(module) if assembly else target.emit_object(module)

    def compile_inlining(self, llvm_ir: str, callees: Sequence[str]) -> bytes:
        """An object file in which the functions of `callees` are optimised into their caller.

        They must run on one thread, since their atomic operations become plain ones.
        """
        target = _target_machine(self, 2, threading.get_ident())
        with llvm.create_context() as context, llvm.parse_assembly(llvm_ir, context) as module:
            own = {function.name for function in module.functions if not function.is_declaration}
            for text in callees:
                module.link_in(llvm.parse_assembly(text, context))
            for function in module.functions:
                if not (function.is_declaration or function.name in own):
                    function.linkage = "internal"
                    function.add_function_attribute("alwaysinline")
            module.triple, module.data_layout = self.triple, str(target.target_data)
            builder = llvm.create_pass_builder(
                target, llvm.create_pipeline_tuning_options(speed_level=0)
            )
            passes = _Passes()
            for name in _INLINING.split():
                getattr(passes, f"add_{name}_pass")()
            passes.run(module, builder)
            return bytes(target.emit_object(module))


@functools.lru_cache(maxsize=64)
def _target_machine(machine: Machine, effort: int, thread: int) -> Any:
    if machine.triple != Machine.host().triple:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
    # Some CPUs prefer 256-bit vectors unless told otherwise, and would split ours.
    features = machine.features + ",-prefer-256-bit" * machine.has_masks
    # A load for each lane is about as fast as a gather on Intel's CPUs, and far faster on AMD's.
    features += ",+prefer-no-gather,+prefer-no-scatter" * machine.is_x86
    # Loops are scheduled already, and a particular CPU's model of them only costs compile time.
    cpu = "x86-64-v4" if machine.has_masks else machine.cpu
    target = llvm.Target.from_triple(machine.triple)
    return target.create_target_machine(cpu, features, effort, reloc="pic", codemodel="small")


_LIBRARIES_PER_JIT = 32  # Making a JIT takes a millisecond.
_serials = itertools.count()


@functools.lru_cache(maxsize=1)
def _jit(generation: int) -> Any:
    """A JIT keeps 10 KiB of each library that it has unloaded, and goes with its last library."""
    return llvm.create_lljit_compiler(use_jit_link=True)


class Library:
    """Object files linked into this process. The code is unmapped when this is collected."""

    def __init__(
        self, images: Sequence[bytes], exports: Sequence[str], uses: Library | None = None
    ) -> None:
        serial = next(_serials)
        self.name, self._uses = f"opweave{serial}", uses
        builder = llvm.JITLibraryBuilder().add_current_process()
        for name, address in uses.addresses.items() if uses else ():
            builder.import_symbol(name, address)
        for image in images:
            builder.add_object_img(image)
        for name in exports:
            builder.export_symbol(name)
        self._tracker = builder.link(_jit(serial // _LIBRARIES_PER_JIT), self.name)
        self.addresses: dict[str, int] = {name: self._tracker[name] for name in exports}
