"""Evaluates scalar expressions in one thread. Accesses to neighbouring elements become vectors."""

import functools
import itertools
import math
import operator
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from opweave import dims
from opweave.dialect import scalar
from opweave.dialect.scalar import TRUE, Computed, Loop, Memory, Scalar
from opweave.dims import Atom, Clamp, Quotient, Size
from opweave.dtypes import DType
from opweave.lowering.arithmetic import floor_divide, register_type
from opweave.lowering.builder import Reg, Word, bytes_of, total
from opweave.lowering.gpu.code import WIDEST, Code, Place, resize

NARROW = 2**30  # Indices below this are computed in 32 bits, with room for a tile's overhang.


@functools.lru_cache(maxsize=4096)
def width_of(*sizes: Size) -> str:
    bounds = (dims.bound(size, upper) for size in sizes for upper in (False, True))
    return "i32" if all(isinstance(x, int) and abs(x) < NARROW for x in bounds) else "i64"


def windows(offsets: Iterable[Size], element: str) -> Iterator[tuple[Size, int, int]]:
    """Covers `offsets` with aligned accesses: each is a base, a number to add, and a count."""
    groups: dict[Size, set[int]] = defaultdict(set)
    for offset in offsets:
        fixed = dims.terms(offset).get((), 0)
        groups[offset - fixed].add(fixed)
    for base, wanted in groups.items():
        longest = math.gcd(WIDEST // bytes_of(element), *dims.terms(base).values())
        while wanted:
            first, count = min(wanted), longest
            while first % count or not wanted.issuperset(range(first, first + count)):
                count //= 2
            wanted.difference_update(range(first, first + count))
            yield base, first, count


def _guard(load: Scalar) -> Scalar:
    return load.args[0] if load.args else TRUE


class Evaluator:
    """What has been computed is used again for as long as its scope is open."""

    def __init__(self, code: Code) -> None:
        self.code = code
        self.places: dict[Memory, Place] = {}
        self.atoms: dict[Atom, Reg | Size] = {}  # A register, or what the atom is short for.
        self._known: dict[Any, Reg] = {}
        self._names: dict[Reg | Size, Size] = {}
        self._serials = itertools.count(1000)  # Above the numbers of a kernel's own loops.

    def name(self, value: Reg | Size, extent: Size) -> Size:
        """A term for indices that stands for `value`, which lies in `range(extent)`."""
        if value not in self._names:
            atom = Loop.new(next(self._serials), extent)
            self.atoms[atom], self._names[value] = value, atom.dim
        return self._names[value]

    def held(self, value: Reg, dtype: DType) -> Scalar:
        """An expression that stands for a register."""
        node = Scalar.make("register", dtype, detail=value)
        self._known[node] = value
        return node

    def _has(self, key: Any) -> bool:
        return key in self._known and self._known[key].scope.is_open

    def index(self, size: Size, element: str = "") -> Any:
        """An int or a register. Sums wrap, so only the result has to fit in `element`."""
        if isinstance(size, int):
            return size
        key = size, element or width_of(size)
        if not self._has(key):
            self._known[key] = total(
                [
                    functools.reduce(operator.mul, (resize(self._atom(a), key[1]) for a in term), c)
                    for term, c in dims.ordered_terms(size)
                ]
            )
        return self._known[key]

    def _atom(self, atom: Atom) -> Word:
        code = self.code
        if isinstance(atom, Computed):
            return self.scalar(atom.scalar)
        if isinstance(atom, Clamp):
            return code.maximum(self.index(atom.value), 0)  # type: ignore[no-any-return]
        if isinstance(atom, Quotient):
            element = width_of(atom.dividend, atom.divisor)
            dividend = code.word(self.index(atom.dividend, element), element)
            divisor = code.maximum(self.index(atom.divisor, element), 1)
            return dividend // divisor if atom.nonnegative else floor_divide(dividend, divisor)
        value = self.atoms[atom]
        return value if isinstance(value, Reg) else self.index(value, width_of(atom.dim))

    def scalar(self, root: Scalar) -> Reg:
        return self._known[root] if self._has(root) else self.scalars([root])[0]

    def scalars(self, roots: Sequence[Scalar]) -> list[Reg]:
        """All the loads come first, so that they wait for memory together."""

        def eager(node: Scalar) -> tuple[Scalar, ...]:
            return (
                () if self._has(node) else node.args[::2] if node.op == "rarely" else node.children
            )

        nodes = [node for node in scalar.walk(roots, eager) if not self._has(node)]
        groups: dict[tuple[Memory, Scalar, Any], dict[Size, Scalar]] = defaultdict(dict)
        for node in nodes:
            if node.op == "load":
                groups[node.detail, _guard(node), node.children][node.indices[0]] = node
        for (memory, guard, _), loads in groups.items():
            if loads := {offset: node for offset, node in loads.items() if not self._has(node)}:
                values = self.read(memory, list(loads), guard)
                self._known.update(zip(loads.values(), values, strict=True))
        for node in nodes:
            if not self._has(node):
                self._known[node] = self._node(node)
        return [self._known[root] for root in roots]

    def _node(self, node: Scalar) -> Reg:
        code, element = self.code, register_type(node.dtype)
        if node.op == "constant":
            return code.constant(node.detail, element)
        if node.op == "index":
            return code.word(resize(self.index(node.indices[0]), "i64"))
        if node.op == "nonnegative":
            return code.word(self.index(node.indices[0])) >= 0
        if node.op == "rarely":
            condition, slow, fast = node.args
            result = code.variable(self._known[fast])
            with code.when(self._known[condition]):
                result.set(self.scalar(slow))
            return result.get()
        args = [self._known[arg] for arg in node.args]
        if node.detail:
            return code.compare(node.op, node.detail, *args)
        if node.op == "arith.extf" and node.args[0].dtype.is_half():
            return code.from_half(args[0], node.args[0].dtype)
        if node.op == "arith.truncf" and node.dtype.is_half():
            return code.to_half(args[0], node.dtype)
        if node.op == "arith.bitcast":
            return args[0].to(element, node.op)
        if node.op.startswith("math."):
            return code.math(node.op, *args)
        return code.apply(node.op, *args, element=element)

    def offset(self, memory: Memory, base: Size, fixed: int, guard: Scalar) -> tuple[Word, int]:
        """Where the guard is false it is 0: even an empty tensor has room for one access."""
        is_narrow = width_of(dims.product(memory.shape), fixed) == "i32"
        element = "i32" if is_narrow else width_of(base, base + fixed)
        if guard is TRUE:
            return self.index(base, element), fixed
        index = self.code.word(self.index(base, element) + fixed, element)
        return self.code.select(self.scalar(guard), index, 0), 0

    def read(self, memory: Memory, offsets: Sequence[Size], guard: Scalar = TRUE) -> list[Reg]:
        place, found = self.places[memory], dict[Size, Reg]()
        for base, first, count in windows(offsets, place.element):
            values = self.code.load(place, *self.offset(memory, base, first, guard), count)
            found |= {base + first + i: value for i, value in enumerate(values)}
        return [found[x].ne(0) if memory.dtype is DType.bool else found[x] for x in offsets]

    def write(self, memory: Memory, values: Mapping[Size, Reg]) -> None:
        place = self.places[memory]
        how = "arith.extui" if memory.dtype is DType.bool else "arith.bitcast"
        for base, first, count in windows(values, place.element):
            run = [values[base + first + i].to(place.element, how) for i in range(count)]
            self.code.store(place, *self.offset(memory, base, first, TRUE), run)
