"""Emits `Updates`: scatters whose updates may meet, and sequences."""

from collections.abc import Iterator
from contextlib import contextmanager

from opweave import dims
from opweave.dialect.core import scalar
from opweave.dialect.core.scalar import TRUE, Memory
from opweave.dims import Size
from opweave.dtypes import DType
from opweave.kernel.stages import Kernel, Stage, extent_of, offset_of
from opweave.lowering.codegen.arithmetic import combine
from opweave.lowering.codegen.builder import Reg, bytes_of
from opweave.lowering.gpu.codegen.evaluator import width_of
from opweave.lowering.gpu.codegen.frame import Frame, Phases
from opweave.lowering.gpu.codegen.sites import Site
from opweave.lowering.gpu.schedules import accesses
from opweave.lowering.gpu.schedules.ordered import Updates
from opweave.lowering.gpu.targets.code import bits_of, resize
from opweave.lowering.schedules import power_of_two

THREADS = 128


@contextmanager
def _each_update(phases: Phases, stage: Stage, serial: bool) -> Iterator[tuple[Frame, Site, Size]]:
    """A phase that runs the block for every update, with its offset in the target."""
    inner = stage.inner if serial else ()
    loops = [loop for loop in stage.loops if loop not in inner]
    threads = min(THREADS, power_of_two(accesses.typical(extent_of(loops))))
    with (
        phases.phase(threads) as frame,
        frame.tasks([dims.ceil_divide(extent_of(loops), threads)]) as (task,),
    ):
        (place,) = frame.along(loops, task * threads + frame.thread)
        with frame.when(place.inside(loops)), frame.loop(extent_of(inner)) as turn:
            site = Site(place.loops) | frame.along(inner, turn)[0]
            frame.check([stage], [site])
            yield frame, site, site.index(stage.offset)


def _address(frame: Frame, memory: Memory, offset: Size) -> Reg:
    return frame.code.address(frame.places[memory], *frame.offset(memory, offset, 0, TRUE))


def _combine_atomically(frame: Frame, how: str, address: Reg, value: Reg) -> None:
    code, size = frame.code, bytes_of(value.element)
    if code.has_atomic(how, value.element):
        return code.atomic(how, address, value)
    # The whole word around the element is swapped, until no other thread has come between.
    word = "i64" if size == 8 else "i32"
    start = address & -bytes_of(word)
    shift = resize(address - start, word) * 8
    mask = code.constant(256**size - 1, word) << shift
    # The first guess is 0, since a plain load would race with other threads' swaps.
    seen, is_pending = code.variable(0, word), code.variable(1, "i1")
    with code.repeat_while(is_pending.get):
        before = seen.get()
        old = resize(before >> shift, f"i{8 * size}").to(value.element, "arith.bitcast")
        new = bits_of(combine(how, old, value)).to(word, "arith.extui") << shift
        seen.set(found := code.compare_exchange(start, before, (before & ~mask) | new))
        is_pending.set(found.ne(before))


def emit_updates(phases: Phases, kernel: Kernel, schedule: Updates) -> None:
    (stage,) = kernel.stages
    if schedule.method == "in order":
        with _each_update(phases, stage, serial=True) as (frame, site, offset):
            value = frame.scalar(site(stage.value))
            if stage.combine:
                value = combine(stage.combine, frame.read(stage.target, [offset])[0], value)
            frame.write(stage.target, {offset: value})
    elif schedule.method == "atomics":
        with _each_update(phases, stage, serial=False) as (frame, site, offset):
            address = _address(frame, stage.target, offset)
            _combine_atomically(frame, stage.combine, address, frame.scalar(site(stage.value)))
    else:
        _emit_bids(phases, stage)


def _emit_bids(phases: Phases, stage: Stage) -> None:
    """Updates clear their element's entry, bid their turn for it, and write if they have won."""
    is_wide = width_of(extent_of(stage.inner)) == "i64" and phases.target.has_wide_atomics
    dtype = DType.int64 if is_wide else DType.int32
    winners = phases.temporary(dtype, dims.product(stage.target.shape))
    turn = scalar.index(offset_of(stage.inner)).convert(dtype)
    with _each_update(phases, stage, serial=False) as (frame, site, offset):
        frame.write(winners, {offset: frame.scalar(turn.like(0))})
    with _each_update(phases, stage, serial=False) as (frame, site, offset):
        frame.code.atomic("arith.maxsi", _address(frame, winners, offset), frame.scalar(site(turn)))
    with _each_update(phases, stage, serial=False) as (frame, site, offset):
        with frame.code.when(frame.read(winners, [offset])[0].eq(frame.scalar(site(turn)))):
            frame.write(stage.target, {offset: frame.scalar(site(stage.value))})
