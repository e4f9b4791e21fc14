"""Reductions within a thread, and across the threads of a workgroup."""

from collections.abc import Sequence

from opweave.dialect.core import scalar
from opweave.dtypes import DType
from opweave.lowering.codegen.arithmetic import combine
from opweave.lowering.codegen.builder import Reg
from opweave.lowering.gpu.codegen.frame import Frame

EXACT_TERMS = 64  # How many f32 terms may be added in a row before their error shows.
MOST_PEERS = 8  # That a thread reads between two barriers.


def tree(how: str, values: Sequence[Reg]) -> Reg:
    middle = len(values) // 2
    return (
        combine(how, tree(how, values[:middle]), tree(how, values[middle:]))
        if middle
        else values[0]
    )


class Total:
    """A running reduction. A long f32 sum carries what it has rounded away, as Kahan's does."""

    def __init__(self, frame: Frame, how: str, initial: Reg, is_long: bool) -> None:
        self.frame, self.how, self.variable = frame, how, frame.code.variable(initial)
        is_compensated = is_long and how == "arith.addf" and initial.element == "f32"
        self._excess = frame.code.variable(0, "f32") if is_compensated else None

    def get(self) -> Reg:
        return self.variable.get()

    def scale(self, factor: Reg) -> None:
        for part in filter(None, [self.variable, self._excess]):
            part.set(self.frame.code.apply("arith.mulf", part.get(), factor))

    def add(self, value: Reg) -> None:
        if self._excess is None:
            return self.variable.set(combine(self.how, self.get(), value))
        before, term, excess = (
            self.frame.held(x, DType.float32) for x in (self.get(), value, self._excess.get())
        )
        after = before + (term - excess)
        excess = scalar.select(abs(after) < float("inf"), (after - before) - (term - excess), 0.0)
        self.variable.set(self.frame.scalar(after))
        self._excess.set(self.frame.scalar(excess))


def butterfly(
    frame: Frame, how: str, value: Reg, dtype: DType, lanes: int, stride: int = 1
) -> tuple[Reg, dict[int, Reg]]:
    """Combines the values of `lanes` threads that are `stride` apart. All get the same bits.

    It also gives what was taken in from each distance, from which a scan makes its prefix.
    """
    code, distance, taken = frame.code, stride, dict[int, Reg]()
    while distance < lanes * stride:
        if distance < frame.target.subgroup:
            peers = [value, code.exchange(value, distance)]
        else:
            count = min(lanes * stride // distance, MOST_PEERS)
            shared, own = frame.shared("fold", dtype, frame.threads), frame.index(frame.thread)
            code.barrier()
            frame.write(shared, {frame.thread: value})
            code.barrier()
            others = [frame.name(own ^ i * distance, frame.threads) for i in range(1, count)]
            peers = [value, *frame.read(shared, others)]
        for level in range(len(peers).bit_length() - 1):
            taken[distance] = tree(how, peers[1 << level : 2 << level])
            value, distance = combine(how, value, taken[distance]), 2 * distance
    return value, taken
