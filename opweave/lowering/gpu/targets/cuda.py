"""Kernels for NVIDIA GPUs: their memory accesses, and the way from the `gpu` dialect to PTX."""

import functools
import threading
from collections.abc import Iterable, Sequence
from typing import Any

import llvmlite.binding as llvm

from opweave.dialect import mlir
from opweave.dialect.mlir import ir
from opweave.dtypes import DType
from opweave.lowering.codegen.arithmetic import Arithmetic
from opweave.lowering.codegen.builder import Reg, Word, bytes_of, intrinsic_attributes
from opweave.lowering.gpu.targets.code import Place
from opweave.lowering.gpu.targets.pointers import ATOMICS, SHARED, PointerCode
from opweave.runtime.gpu.target import Target

_SHARED_NAME = "workgroup_memory"
_CONSTRAINTS = {"i16": "h", "i32": "r", "i64": "l", "f32": "f"}
_INTRINSICS = {"math.absf": "fabs"}
# The PTX version that each architecture came with, or 7.0. A later GPU runs an earlier one's PTX.
_VERSIONS = {70: 70, 75: 70, 80: 70, 90: 80}
_TO_NVVM = (
    "builtin.module(gpu.module(convert-scf-to-cf,convert-vector-to-llvm,convert-gpu-to-nvvm,"
    "reconcile-unrealized-casts))"
)


class CudaCode(PointerCode):
    def __init__(self, module: Any, name: str, threads: int, target: Target) -> None:
        super().__init__(module, name, threads, target, ["i64"] * 3)
        self.parameters = self.args

    @staticmethod
    def images(module: Any, target: Target) -> Iterable[bytes]:
        to_nvvm(module)
        texts = [*map(mlir.to_llvm_ir, module.body.operations)]
        return (to_ptx(text, target) for text in texts)

    def favour_registers(self) -> None:
        self.function.attributes["nvvm.minctasm"] = mlir.integer(1, 32)

    def assembly(
        self, text: str, inputs: Sequence[Reg] = (), results: Sequence[str] = (), tied: bool = False
    ) -> list[Reg]:
        """PTX whose `$0`, `$1`... are its results and then its inputs.

        If `tied`, the results start as the first inputs.
        """
        constraints = [f"={_CONSTRAINTS[element]}" for element in results]
        constraints += [
            str(i) if tied and i < len(results) else _CONSTRAINTS[x.element]
            for i, x in enumerate(inputs)
        ]
        several = len(results) > 1
        made = self.effect(
            "llvm.inline_asm",
            inputs,
            f"!llvm.struct<({', '.join(results)})>" if several else "".join(results),
            asm_string=ir.StringAttr.get(text),
            constraints=ir.StringAttr.get(",".join([*constraints, "~{memory}"])),
            has_side_effects=ir.UnitAttr.get(),
        )
        return [self.field(made, i, x) if several else made for i, x in enumerate(results)]

    def math(self, name: str, *operands: Reg) -> Reg:
        # As `math` ops they would become calls to libdevice, which only the toolkit has.
        intrinsic = f"llvm.{_INTRINSICS.get(name, name.removeprefix('math.'))}"
        attributes = intrinsic_attributes(intrinsic, operands)
        return self.apply("llvm.call_intrinsic", *operands, **attributes)

    def multiply_add(self, a: Reg, b: Reg, total: Reg) -> Reg:
        return self.math("math.fma", a, b, total) if total.element[0] == "f" else a * b + total

    from_half = Arithmetic.from_half

    def to_half(self, x: Reg, dtype: DType) -> Reg:
        if dtype is DType.bfloat16 and self.target.architecture >= 80:
            return x.to("bf16", "arith.truncf").to("i16", "arith.bitcast")
        return Arithmetic.to_half(self, x, dtype)

    def _shared(self, element: str, count: int, start: int) -> Reg:
        """A byte offset in the one array whose size each launch gives."""
        return self.constant(start, "i32")

    @functools.cached_property
    def _workgroup_memory(self) -> Reg:
        attributes = {
            "sym_name": ir.StringAttr.get(_SHARED_NAME),
            "global_type": mlir.attribute("!llvm.array<0 x i8>"),
            "linkage": mlir.attribute("#llvm.linkage<external>"),
            "addr_space": mlir.integer(3, 32),
            "alignment": mlir.integer(1024),  # The period of the tensor cores' swizzle.
        }
        where = ir.InsertionPoint(self.function)
        ir.Operation.create("llvm.mlir.global", attributes=attributes, regions=1, ip=where)
        name = ir.FlatSymbolRefAttr.get(_SHARED_NAME)
        pointer = self.pure("llvm.mlir.addressof", SHARED, 0, [], global_name=name)
        return self.pure("llvm.ptrtoint", "i32", 0, [pointer])

    def address(self, place: Place, index: Word, fixed: int = 0) -> Reg:
        if not place.is_shared:
            return super().address(place, index, fixed)
        size = bytes_of(place.element)
        return self._workgroup_memory + place.start + index * size + fixed * size

    def has_atomic(self, how: str, element: str) -> bool:
        return how in ATOMICS and bytes_of(element) >= 4

    def compare_exchange(self, address: Reg, expected: Reg, new: Reg) -> Reg:
        text = f"atom.global.cas.b{new.element[1:]} $0, [$1], $2, $3;"
        return self.assembly(text, [address, expected, new], [new.element])[0]


def to_nvvm(module: Any) -> None:
    mlir.run_pipeline(module, _TO_NVVM)


@functools.lru_cache(maxsize=64)
def _target_machine(architecture: int, thread: int) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    known = max(each for each in _VERSIONS if each <= architecture)
    # The suffix unlocks the warpgroup instructions, which no other architecture has.
    name = "sm_90a" if architecture == 90 else f"sm_{known}"
    target = llvm.Target.from_triple("nvptx64-nvidia-cuda")
    return target.create_target_machine(name, f"+ptx{_VERSIONS[known]}", opt=2)


def to_ptx(llvm_ir: str, target: Target) -> bytes:
    """The driver optimises PTX, so LLVM only has to put variables in registers."""
    machine = _target_machine(target.architecture, threading.get_ident())
    with llvm.create_context() as context, llvm.parse_assembly(llvm_ir, context) as module:
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        builder = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(0))
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_simplify_cfg_pass()
        passes.add_loop_rotate_pass()
        passes.run(module, builder)
        return str(machine.emit_assembly(module)).encode()
