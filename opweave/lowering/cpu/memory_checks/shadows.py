"""For the checking mode: which bytes of a plan's memory are written, and runs of watched kernels.

The *state* of a tensor is `_WRITTEN`, `_UNSET`, or the address of a shadow for each of its bytes.
"""

from typing import Any

from opweave.kernel.stages import Kernel
from opweave.lowering.codegen.builder import POINTER, Reg, Word
from opweave.lowering.cpu.codegen.code import LINE, Code
from opweave.lowering.cpu.codegen.frame import KERNEL_INPUTS
from opweave.lowering.cpu.host.entry import Host
from opweave.lowering.cpu.memory_checks.watched_kernels import DISTANCE, GAP, VERDICT
from opweave.lowering.cpu.support.allocator import is_null
from opweave.runtime import plan
from opweave.runtime.abi import OUT_OF_MEMORY

_WRITTEN, _UNSET = 0, 1  # They are the values of shadow bytes too.
_SET_STATE, _RUN_WATCHED = "opweave_set_state", "opweave_run_watched"


def _address(state: Reg) -> Reg:
    return state.to(POINTER, "llvm.inttoptr")


def _fill(code: Code, shadow: Reg, state: Word, size: Word) -> None:
    code.call("memset", shadow, code.word(state).to("i32", "arith.trunci"), size, returns=POINTER)


def _emit_set_state(module: Any) -> None:
    """`void set_state(i64 *slot, state, size)` keeps a copy of a shadow that has unset bytes."""
    code = Code(module, _SET_STATE, [POINTER, "i64", "i64"], lift=False)
    slot, state, size = code.args
    before = code.load(slot)
    code.store(code.select(state > _UNSET, _WRITTEN, state), slot)
    with code.when(state > _UNSET):
        shadow = _address(state)
        unset = code.call("memchr", shadow, code.word(_UNSET, "i32"), size, returns=POINTER)
        with code.when(~is_null(unset)):
            copy = code.call("malloc", size, returns=POINTER)
            with code.when(~is_null(copy)):
                code.store(code.call("memcpy", copy, shadow, size, returns=POINTER), slot)
    with code.when(before > _UNSET):
        code.call("free", _address(before))
    code.finish()


def _emit_run_watched(module: Any) -> None:
    """`i64 run_watched(watched, args, words, tasks, i64 *lengths, i64 **states, inputs, tensors)`.

    It runs the kernel on copies of the tensors, and updates the states of the outputs. After the
    tensors' lengths comes that of the scratch memory. It gives the verdict, or `OUT_OF_MEMORY`.
    """
    inputs = [POINTER, POINTER, "i64", "i64", POINTER, POINTER, "i64", "i64"]
    code = Code(module, _RUN_WATCHED, inputs, "i64", lift=False)
    watched, args, words, tasks, lengths, states, first_output, tensors = code.args
    copies = code.offset(code.stack(words - VERDICT), -VERDICT)
    starts, end = code.stack(tensors + 1), code.variable(GAP)
    with code.loop(0, tensors + 1) as i:
        code.set_field(starts, i, end.get())
        end.set((end.get() + code.field(lengths, i) + GAP + LINE - 1) & -LINE)
    distance = end.get()
    memory = code.call("calloc", distance, 2, returns=POINTER)
    shadows = code.offset(memory, distance, "i8")

    def part(whole: Reg, i: Reg) -> Reg:
        return code.offset(whole, code.field(starts, i), "i8")

    code.call("memcpy", copies, args, words * 8, returns=POINTER)
    code.set_field(copies, DISTANCE, distance)
    code.set_field(copies, VERDICT, code.select(is_null(memory), OUT_OF_MEMORY, 0))
    with code.when(~is_null(memory)):
        _fill(code, shadows, _UNSET, distance)
        with code.loop(0, tensors) as i:
            length, state = code.field(lengths, i), code.load(code.field(states, i, POINTER))
            original = code.field(args, i + 1, POINTER)
            code.call("memcpy", part(memory, i), original, length, returns=POINTER)
            code.set_field(copies, i + 1, part(memory, i))
            with code.when(state > _UNSET) as otherwise:
                code.call("memcpy", part(shadows, i), _address(state), length, returns=POINTER)
            with otherwise():
                _fill(code, part(shadows, i), state, length)
        with code.loop(0, tasks) as task:  # Any task may be the first of its thread.
            _fill(code, part(shadows, tensors), _UNSET, code.field(lengths, tensors))
            code.call(watched, copies, task, task + 1, part(memory, tensors))
        with code.loop(first_output, tensors) as i:
            state = part(shadows, i).to("i64", "llvm.ptrtoint")
            code.call(_SET_STATE, code.field(states, i, POINTER), state, code.field(lengths, i))
        code.call("free", memory)
    code.finish(code.field(copies, VERDICT))


def emit_shadows(module: Any) -> None:
    _emit_set_state(module)
    _emit_run_watched(module)


class Shadows:
    """The state of each memory of a host's plan. Temporaries and results start unset."""

    def __init__(self, host: Host) -> None:
        self.host, self.code = host, host.code
        self.count = len(host.plan.memories)
        self.states = self.code.stack(self.count + 1)
        for number, memory in enumerate(host.plan.memories):
            is_given = memory.kind in ("argument", "weight", "constant")
            self.code.set_field(self.states, number, _WRITTEN if is_given else _UNSET)

    def _set(self, number: Word, state: Word, size: Word = 0) -> None:
        self.code.call(_SET_STATE, self.code.offset(self.states, number), state, size)

    def follow(self, step: plan.Step) -> None:
        """Notes what a step other than a launch does to memory."""
        match step:
            case plan.Allocate(number):
                self._set(number, _UNSET)
            case plan.Copy(int(source), target, layout):
                self._set(target, self.code.field(self.states, source), self.host.bytes_of(layout))
            case plan.Copy(target=target) | plan.Collective(target=target):
                self._set(target, _WRITTEN)
            case plan.Callback(function, memories):
                for number in memories[len(self.host.plan.functions[function].inputs) :]:
                    self._set(number, _WRITTEN)

    def try_out(self, step: plan.Launch, kernel: Kernel, words: int, lengths: Reg) -> Reg:
        """Runs the watched kernel of a launch whose arguments are in place, and gives a status."""
        code, host, watched = self.code, self.host, self.host.kernels[step.kernel].watched
        assert watched is not None
        inputs, tensors = len(kernel.inputs), len(step.memories)
        states = code.stack(tensors)
        for i, number in enumerate(step.memories):
            code.set_field(states, i, code.offset(self.states, number))
            if i >= inputs and not kernel.is_in_place and number not in step.memories[:inputs]:
                self._set(number, _UNSET)
        code.set_field(lengths, tensors, host.size(watched.scratch_bytes))
        function = code.function_address(watched.symbol, KERNEL_INPUTS)
        arguments = (host.args, words, host.size(watched.tasks), lengths, states, inputs, tensors)
        verdict = code.call(_RUN_WATCHED, function, *arguments, returns="i64")
        return code.select(verdict > 0, step.failures[-1] + 1, verdict)

    def release(self) -> None:
        with self.code.loop(0, self.count) as number:
            self._set(number, _UNSET)
