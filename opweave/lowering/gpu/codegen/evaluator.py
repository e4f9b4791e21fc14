"""Evaluates scalar expressions in one thread. Accesses to neighbouring elements become vectors."""

import functools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from opweave import dims
from opweave.dialect.core.scalar import TRUE, Computed, Loop, Memory, Scalar
from opweave.dims import Atom, Clamp, Quotient, Size
from opweave.dtypes import DType
from opweave.lowering.codegen.builder import Reg, Word, bytes_of, total
from opweave.lowering.codegen.evaluator import BaseEvaluator, terms_of
from opweave.lowering.gpu.targets.code import Code, Place, resize
from opweave.runtime.gpu.target import WIDEST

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


class Evaluator(BaseEvaluator[Code]):
    def __init__(self, code: Code) -> None:
        super().__init__(code)
        self.places: dict[Memory, Place] = {}
        self.atoms: dict[Atom, Reg | Size] = {}  # A register, or what the atom is short for.
        self._names: dict[Reg | Size, Size] = {}

    def name(self, value: Reg | Size, extent: Size) -> Size:
        """A term for indices that stands for `value`, which lies in `range(extent)`."""
        if value not in self._names:
            atom = Loop.named(f"t{len(self._names):04}", extent)
            self.atoms[atom], self._names[value] = value, atom.dim
        return self._names[value]

    def held(self, value: Reg, dtype: DType) -> Scalar:
        """An expression that stands for a register."""
        node = Scalar.make("register", dtype, detail=value)
        self.known[node] = value
        return node

    def index(self, size: Size, element: str = "") -> Any:
        """An int or a register. Sums wrap, so only the result has to fit in `element`."""
        if isinstance(size, int):
            return size
        key = size, element or width_of(size)
        if not self.has(key):
            self.known[key] = total(terms_of(size, lambda atom: resize(self._atom(atom), key[1])))
        return self.known[key]

    def _atom(self, atom: Atom) -> Any:
        if isinstance(atom, Computed):
            return self.scalar(atom.scalar)
        if isinstance(atom, Clamp | Quotient):
            parts = [atom.value] if isinstance(atom, Clamp) else [atom.dividend, atom.divisor]
            element = width_of(*parts)
            return self.compound(atom, lambda size: self.index(size, element), element)
        value = self.atoms[atom]
        return value if isinstance(value, Reg) else self.index(value, width_of(atom.dim))

    def position(self, size: Size) -> Reg:
        return self.code.word(self.index(size))

    def load(self, node: Scalar) -> Reg:
        return self.read(node.detail, node.indices, _guard(node))[0]

    def scalars(self, roots: Sequence[Scalar]) -> list[Reg]:
        self.compute_all(self.missing(roots))
        return [self.known[root] for root in roots]

    def compute_all(self, nodes: list[Scalar]) -> None:
        """All the loads come first, so that they wait for memory together."""
        groups: dict[tuple[Memory, Scalar, Any], dict[Size, Scalar]] = defaultdict(dict)
        for node in nodes:
            if node.op == "load":
                groups[node.detail, _guard(node), node.children][node.indices[0]] = node
        for (memory, guard, _), loads in groups.items():
            if loads := {offset: node for offset, node in loads.items() if not self.has(node)}:
                values = self.read(memory, list(loads), guard)
                self.known.update(zip(loads.values(), values, strict=True))
        super().compute_all(nodes)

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
        place = place if guard is TRUE else self.code.guarded(place, self.scalar(guard))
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
