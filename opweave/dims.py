"""Symbolic sizes and indices: integer polynomials in one canonical form.

A size that is known is a plain `int`; arithmetic returns one whenever the symbols cancel. There
is no remainder atom: `a % b` is `a - b * (a // b)`, so splitting an index and joining it again
cancels by itself.
"""

from __future__ import annotations

import functools
import itertools
import math
import numbers
import operator
import re
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Self, SupportsIndex, TypeAlias, cast

import numpy as np

from opweave import grammar
from opweave.errors import ArgumentError, ShapeError, TraceError
from opweave.size_questions import is_tracing, user_asks

Monomial: TypeAlias = "tuple[Atom, ...]"

MOST_TERMS = 2**12  # Multiplied out, a product of sums grows exponentially.
_NAME_IT = "Use fixed sizes, or give a part of it a name of its own with ops.rebind."


class Atom:
    """A factor that polynomial arithmetic cannot see into. Equal atoms are one object."""

    _interned: ClassVar[weakref.WeakValueDictionary[str, Any]] = weakref.WeakValueDictionary()
    text: str
    leaves: frozenset[Atom]  # The atoms inside, at any depth, that have no parts themselves.
    varies = False  # Whether it changes within a kernel, as a loop index does and a size does not.
    nonnegative = True

    @classmethod
    def intern(cls, text: str, parts: Sequence[Size] = (), **fields: Any) -> Self:
        atom: Self | None = cls._interned.get(text)
        if atom is None:
            atom = object.__new__(cls)
            inside = frozenset().union(*map(leaves, parts)) if parts else frozenset({atom})
            vars(atom).update(fields, text=text, leaves=inside)
            atom.varies = cls.varies or any(leaf.varies for leaf in inside)
            atom = cast(Self, cls._interned.setdefault(text, atom))
        return atom

    @functools.cached_property
    def dim(self) -> Dim:
        return Dim.of_terms({(self,): 1})  # type: ignore[return-value]

    def bound(self, upper: bool) -> Size | None:
        """A limit that does not vary, or None if none is known."""
        return None

    def substitute(self, replace: Callable[[Atom], Size | None]) -> Size:
        found = replace(self)
        return self.dim if found is None else found


class Symbol(Atom):
    """A named size, which is never negative."""


class Quotient(Atom):
    """A division rounded down. The divisor is a size, and counts as 1 if it is 0."""

    dividend: Size
    divisor: Size

    def bound(self, upper: bool) -> Size | None:
        limit = bound(self.dividend, upper)
        return None if limit is None else quotient(limit, self.divisor)

    def substitute(self, replace: Callable[[Atom], Size | None]) -> Size:
        return quotient(substitute(self.dividend, replace), substitute(self.divisor, replace))


class Clamp(Atom):
    """The larger of a value and 0."""

    value: Dim

    def bound(self, upper: bool) -> Size | None:
        limit = bound(self.value, upper)
        return None if limit is None else maximum(limit, 0)

    def substitute(self, replace: Callable[[Atom], Size | None]) -> Size:
        return maximum(substitute(self.value, replace), 0)


def _arithmetic(
    exact: Callable[[Size, Size], Size] | None, name: str, swap: bool = False
) -> Callable[[Dim, Any], Any]:
    """An operator that stays symbolic between integers, and is otherwise traced."""

    def method(self: Dim, other: Any) -> Any:
        divisor = (self if swap else other) if name in ("floordiv", "mod") else 0
        if isinstance(divisor, Dim) and not is_nonnegative(divisor):
            pass  # A quotient of dims has a size for its divisor.
        elif exact and isinstance(other, int | Dim):
            return exact(other, self) if swap else exact(self, other)
        elif exact and hasattr(other, "__index__") and getattr(other, "shape", ()) == ():
            if not hasattr(other, "type"):
                return method(self, operator.index(other))
        return getattr(Dim.trace(self), f"__{'r' * swap}{name}__")(other)

    return method


def _ordering(name: str, sign: int, strict: bool) -> Callable[[Dim, Any], Any]:
    """A comparison: its answer if that holds for every size, and otherwise a traced one."""

    def method(self: Dim, other: Any) -> Any:
        if isinstance(other, int | np.integer | Dim):
            margin = _multiply(_subtract(self, as_size(other)), sign) - strict
            if is_nonnegative(margin) or is_nonnegative(-1 - margin):
                return np.bool_(is_nonnegative(margin))  # Unlike Python's, it has a logical `~`.
        return getattr(Dim.trace(self), f"__{name}__")(other)

    return method


def equals(a: Size, b: Any) -> Any:
    """Whether a size equals `b`: the answer if that holds for every size, or else a traced one."""
    if not isinstance(b, int | np.integer | Dim):
        return Dim.trace(a) == b if isinstance(a, Dim) else a == b
    gap = _subtract(a, as_size(b))
    if isinstance(gap, int):
        return np.bool_(gap == 0)
    step = math.gcd(*(coefficient for monomial, coefficient in gap.terms.items() if monomial))
    if gap.terms.get((), 0) % step or is_nonnegative(gap - 1) or is_nonnegative(-1 - gap):
        return np.False_
    return Dim.trace(gap) == 0


def _check_terms(count: int) -> None:
    if count > MOST_TERMS:
        raise ShapeError(f"a symbolic size may have {MOST_TERMS:,} terms at most", _NAME_IT)


def _add(a: Size, b: Size) -> Size:
    if a == 0 or b == 0:
        return b if a == 0 else a
    total = dict(terms(a))
    for monomial, coefficient in terms(b).items():
        total[monomial] = total.get(monomial, 0) + coefficient
    return Dim.of_terms(total)


def _multiply(a: Size, b: Size) -> Size:
    a, b = (b, a) if isinstance(a, int) else (a, b)
    if isinstance(b, int):
        return a if b == 1 else Dim.of_terms({m: c * b for m, c in terms(a).items()})
    _check_terms(len(terms(a)) * len(b.terms))
    total: dict[Monomial, int] = {}
    for left, left_coefficient in terms(a).items():
        for right, right_coefficient in b.terms.items():
            monomial = tuple(sorted(left + right, key=_text))
            total[monomial] = total.get(monomial, 0) + left_coefficient * right_coefficient
    return Dim.of_terms(total)


def _subtract(a: Size, b: Size) -> Size:
    return _add(a, -b)


def _floor_divide(a: Size, b: Size) -> Size:
    if isinstance(b, int) and b <= 0:
        if b == 0:
            raise ZeroDivisionError(f"the dim {a} was divided by zero")
        return quotient(-a, -b)
    return quotient(a, b)


def _remainder(a: Size, b: Size) -> Size:
    return _subtract(a, _multiply(_floor_divide(a, b), b))


_text = operator.attrgetter("text")


class Dim:
    """A size that is known only at run time: `Dim("batch")`, or `Dim("seq") * 2 + 1`.

    `Dim(3)` is the int 3. Arithmetic with floats or tensors gives a traced scalar.
    """

    trace: ClassVar[Callable[[Dim], Any]]  # Makes the traced scalar; the dialect provides it.
    terms: dict[Monomial, int]
    __array_ufunc__ = None

    def __new__(cls, value: Any) -> Any:
        return as_size(value)

    @staticmethod
    def of_terms(terms: Mapping[Monomial, int]) -> Size:
        kept = {monomial: coefficient for monomial, coefficient in terms.items() if coefficient}
        if not any(kept):
            return kept.get((), 0)
        dim = object.__new__(Dim)
        dim.terms = kept
        return dim

    @functools.cached_property
    def leaves(self) -> frozenset[Atom]:
        return frozenset().union(*(atom.leaves for monomial in self.terms for atom in monomial))

    @functools.cached_property
    def ordered(self) -> list[tuple[Monomial, int]]:
        """The terms in canonical order: added ones first, constants last among each."""
        return sorted(self.terms.items(), key=lambda t: (t[1] < 0, not t[0], [*map(_text, t[0])]))

    @functools.cached_property
    def _spelling(self) -> str:
        def spell(monomial: Monomial, coefficient: int) -> str:
            factors = [str(abs(coefficient))] * (abs(coefficient) != 1 or not monomial)
            alone = len(monomial) == 1 and not factors and (coefficient > 0 or len(self.terms) > 1)
            for atom in monomial:
                bare = alone or not isinstance(atom, Quotient)
                factors.append(atom.text if bare else f"({atom.text})")
            return (" - " if coefficient < 0 else " + ") + " * ".join(factors)

        text = "".join(spell(*term) for term in ordered_terms(self))
        return text[3:] if text[1] == "+" else f"0{text}"

    @property
    def name(self) -> str:
        if (name := symbol_name(self)) is None:
            raise AttributeError(f"the dim {self} is an expression, so it has no name")
        return name

    def __str__(self) -> str:
        return self._spelling

    def __repr__(self) -> str:
        return f"Dim({self._spelling!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return as_size, (str(self),)

    @functools.cached_property
    def _hash(self) -> int:
        name = symbol_name(self)  # A name equals its string, and so must hash as that does.
        return hash(name or frozenset(self.terms.items()))

    def __hash__(self) -> int:
        if is_tracing.get() and user_asks():
            raise TraceError(
                f"the dim {self} is symbolic, so it cannot be looked up in a set or a dict",
                "Compare it with ==, which gives a run-time predicate, or use its str() as a key.",
            )
        return self._hash

    def __eq__(self, other: object) -> Any:
        """For a traced program, a question about the sizes of a call. Otherwise, about spelling."""
        if is_tracing.get() and isinstance(other, _COMPARABLE) and user_asks():
            return equals(self, other)
        if isinstance(other, int):
            return False
        if isinstance(other, Dim):
            return self.terms == other.terms
        return self._spelling == other if isinstance(other, str) else NotImplemented

    def __ne__(self, other: object) -> Any:
        if is_tracing.get() and isinstance(other, _COMPARABLE) and user_asks():
            return ~equals(self, other)
        same = self.__eq__(other)
        return same if same is NotImplemented else not same

    def __int__(self) -> int:
        raise TraceError(
            f"the dim {self} is symbolic, so it has no value while tracing",
            "Pass it to ops as it is, or give this axis a fixed size.",
        )

    __index__ = __int__

    def __bool__(self) -> bool:
        return bool(int(self))

    def __neg__(self) -> Size:
        return _multiply(self, -1)

    __add__, __radd__ = _arithmetic(_add, "add"), _arithmetic(_add, "add", True)
    __sub__, __rsub__ = _arithmetic(_subtract, "sub"), _arithmetic(_subtract, "sub", True)
    __mul__, __rmul__ = _arithmetic(_multiply, "mul"), _arithmetic(_multiply, "mul", True)
    __mod__, __rmod__ = _arithmetic(_remainder, "mod"), _arithmetic(_remainder, "mod", True)
    __floordiv__ = _arithmetic(_floor_divide, "floordiv")
    __rfloordiv__ = _arithmetic(_floor_divide, "floordiv", True)
    __truediv__, __rtruediv__ = _arithmetic(None, "truediv"), _arithmetic(None, "truediv", True)
    __pow__, __rpow__ = _arithmetic(None, "pow"), _arithmetic(None, "pow", True)
    __lt__, __le__ = _ordering("lt", -1, strict=True), _ordering("le", -1, strict=False)
    __gt__, __ge__ = _ordering("gt", 1, strict=True), _ordering("ge", 1, strict=False)


_COMPARABLE = (numbers.Real, Dim, np.generic, np.ndarray)

Size: TypeAlias = int | Dim
DimLike: TypeAlias = int | str | Dim


def symbol(name: str) -> Dim:
    return Symbol.intern(name).dim


def as_size(value: DimLike | SupportsIndex) -> Size:
    """A size from an integer, a `Dim` or an expression such as `"seq + 1"`."""
    if isinstance(value, Dim):
        return value
    if isinstance(value, str):
        return symbol(value) if value.isidentifier() else from_tree(grammar.parse(value, "dim"))
    try:
        return operator.index(value)
    except TypeError:
        raise ArgumentError(f"a dim is an int, a name or a Dim, not {value!r}") from None


def from_tree(tree: Any) -> Size:
    """The size that a parsed expression stands for."""
    sizes: dict[int, Size] = {}
    for node in tree.iter_subtrees():  # From the leaves up, because a long sum is a deep tree.
        sizes[id(node)] = _from_node(node.data, *(sizes.get(id(x), x) for x in node.children))
        check_spelling(sizes[id(node)])
    return sizes[id(tree)]


def _from_node(kind: str, *parts: Any) -> Size:
    if kind == "name":
        if not parts[0].isidentifier():
            raise ArgumentError(f"a dim is named by a Python identifier, not {str(parts[0])!r}")
        return symbol(str(parts[0]))
    if kind in ("number", "negative"):
        return int(parts[0]) if kind == "number" else -int(parts[0])
    if kind == "divide" and isinstance(parts[1], int) and parts[1] <= 0:
        raise ShapeError(f"the dim {parts[0]} cannot be divided by {parts[1]}")
    combine: dict[str, Callable[..., Size]] = {
        "add": operator.add,
        "subtract": operator.sub,
        "multiply": operator.mul,
        "divide": quotient,
        "maximum": maximum,
    }
    return combine[kind](*parts)


@functools.lru_cache(maxsize=4096)
def check_spelling(size: Size) -> None:
    """Raises unless `size` can be read back from IR, and its numbers fit in a register."""
    if len(text := str(size)) > grammar.MAX_LENGTH:
        raise ShapeError(
            f"the size {text:.40}... takes more than {grammar.MAX_LENGTH:,} characters to write",
            _NAME_IT,
        )
    if any(int(number) > 2**63 for number in re.findall(r"\b[0-9]{19,}", text)):
        raise ShapeError(f"the size {text:.100} has a number beyond 2**63")


def terms(size: Size) -> Mapping[Monomial, int]:
    return size.terms if isinstance(size, Dim) else {(): size}


def ordered_terms(size: Size) -> list[tuple[Monomial, int]]:
    return size.ordered if isinstance(size, Dim) else [((), size)]


def leaves(size: Size) -> frozenset[Atom]:
    return size.leaves if isinstance(size, Dim) else frozenset()


def symbols(*sizes: Size) -> set[str]:
    """The names that `sizes` depend on."""
    return {leaf.text for size in sizes for leaf in leaves(size) if isinstance(leaf, Symbol)}


def symbol_name(size: Size) -> str | None:
    """The name, if `size` is nothing but one."""
    match list(terms(size).items()):
        case [((Symbol() as only,), 1)]:
            return only.text
    return None


def atoms(size: Size) -> Iterator[Atom]:
    return (atom for monomial in terms(size) for atom in monomial)


def product(sizes: Iterable[Size]) -> Size:
    return functools.reduce(operator.mul, sizes, 1)


def total(sizes: Iterable[Size]) -> Size:
    return functools.reduce(operator.add, sizes, 0)


def substitute(size: Size, replace: Callable[[Atom], Size | None]) -> Size:
    """`size` with each leaf for which `replace` gives a value replaced by it."""
    if isinstance(size, int):
        return size
    return total(
        product(atom.substitute(replace) for atom in monomial) * coefficient
        for monomial, coefficient in size.terms.items()
    )


def bind(size: Size, values: Mapping[str, Size]) -> Size:
    """`size` with symbols replaced by name."""
    return substitute(size, lambda atom: values.get(atom.text))


def bound(size: Size, upper: bool) -> Size | None:
    """The highest or lowest value of `size` over all loop indices in it, if known."""
    limit: Size = 0
    for monomial, coefficient in terms(size).items():
        term: Size = coefficient
        if len(monomial) > 1 and any(atom.varies for atom in monomial):
            if not all(atom.nonnegative for atom in monomial):
                return None
        for atom in monomial:
            factor = atom.bound(upper == (coefficient > 0)) if atom.varies else atom.dim
            if factor is None:
                return None
            term *= factor
        limit += term
    return limit


@functools.lru_cache(maxsize=4096)
def is_nonnegative(size: Size) -> bool:
    """Whether `size >= 0` can be proved."""

    def plainly(value: Size) -> bool:
        return all(c >= 0 and all(a.nonnegative for a in m) for m, c in terms(value).items())

    if plainly(size):
        return True
    if line := _BrokenLine.of(size):
        return line.is_nonnegative()
    lowest = bound(size, upper=False)
    return lowest is not None and plainly(lowest)


def maximum(a: Size, b: Size) -> Size:
    if is_nonnegative(a - b):
        return a
    if is_nonnegative(b - a):
        return b
    if line := _BrokenLine.of(a - b):  # Or a chain of slices would nest its clamps without end.
        return b + line.clamped()
    return _add(b, Clamp.intern(f"max({a - b}, 0)", [a - b], value=a - b).dim)


class _BrokenLine(NamedTuple):
    """A size with clamps that is a function of one size `base`, and is linear between `corners`."""

    base: Size
    at: Callable[[int], int]
    corners: list[int]

    @staticmethod
    def of(size: Size) -> _BrokenLine | None:
        clamps = {
            m[0]: c for m, c in terms(size).items() if len(m) == 1 and isinstance(m[0], Clamp)
        }
        if not clamps or any(leaf.varies for leaf in leaves(size)):
            return None
        rest = size - total(clamp.dim * scale for clamp, scale in clamps.items())
        first = next(iter(clamps)).value
        base = first - terms(first).get((), 0)
        base = base if ordered_terms(base)[0][1] > 0 else -base
        slope, start = divide(rest, base)
        parts = [(*divide(clamp.value, base), scale) for clamp, scale in clamps.items()]
        numbers = [slope, start, *(shift for _, shift, _ in parts)]
        if not all(isinstance(x, int) for x in numbers) or any(x[0] not in (1, -1) for x in parts):
            return None

        def at(x: int) -> int:
            return int(slope * x + start + sum(c * max(a * x + b, 0) for a, b, c in parts))

        return _BrokenLine(base, at, sorted({int(-a * b) for a, b, _ in parts}))

    def is_nonnegative(self) -> bool:
        first, last, at = self.corners[0], self.corners[-1], self.at
        if at(last + 1) < at(last):
            return False
        if is_nonnegative(self.base):
            return all(at(max(x, 0)) >= 0 for x in (0, *self.corners))
        return at(first - 1) >= at(first) and all(at(x) >= 0 for x in self.corners)

    def clamped(self) -> Size:
        """The larger of it and 0, with a clamp for each change of its slope."""
        corners = set(self.corners)
        for x, step in itertools.product(self.corners, (-1, 1)):
            if slope := (self.at(x + step) - self.at(x)) * step:
                corners |= {(zero := x - self.at(x) // slope) - 1, zero}

        def at(x: int) -> int:
            return max(self.at(x), 0)

        low = min(corners) - 1
        line = at(low) + (at(low) - at(low - 1)) * (self.base - low)
        bends = {x: at(x + 1) - 2 * at(x) + at(x - 1) for x in corners}
        return line + total(c * maximum(self.base - x, 0) for x, c in bends.items() if c)


def minimum(a: Size, b: Size) -> Size:
    return a - maximum(a - b, 0)


def unclamped(size: Size) -> Size:
    """`size` for large values of its symbols: `max(n - 1, 0)` gives `n - 1`, and `min(n, 3)` 3."""

    def resolve(atom: Atom) -> Size:
        if isinstance(atom, Quotient):
            return quotient(unclamped(atom.dividend), unclamped(atom.divisor))
        if not isinstance(atom, Clamp):
            return atom.dim
        value = unclamped(atom.value)
        leading = (c for monomial, c in terms(value).items() if monomial or isinstance(value, int))
        return 0 if all(c < 0 for c in leading) else value

    return total(product(map(resolve, monomial)) * c for monomial, c in terms(size).items())


def ceil_divide(a: Size, b: Size) -> Size:
    return quotient(a + b - 1, b)


def divide(a: Size, b: Size) -> tuple[Size, Size]:
    """Polynomial division: `(q, r)` with `a == q * b + r`, where `r` is what `b` cannot divide."""
    lead, scale = max(ordered_terms(b), key=lambda term: (len(term[0]), [*map(_text, term[0])]))
    whole: Size = 0
    while True:
        for monomial, coefficient in terms(a).items():
            rest = _without(monomial, lead)
            if coefficient and rest is not None and coefficient % scale == 0:
                _check_terms(len(terms(whole)) * len(terms(b)))
                step = Dim.of_terms({rest: coefficient // scale})
                whole, a = whole + step, a - step * b
                break
        else:
            return whole, a


def _without(monomial: Monomial, factors: Monomial) -> Monomial | None:
    rest = list(monomial)
    for atom in factors:
        if atom not in rest:
            return None
        rest.remove(atom)
    return tuple(rest)


@functools.lru_cache(maxsize=4096)
def quotient(a: Size, b: Size) -> Size:
    """`a // b` for `b >= 0`, simplified by the ranges of the loop indices in `a`."""
    if b == 0 or b == 1:
        return a
    if isinstance(a, int) and isinstance(b, int):
        return a // b
    whole, rest = divide(a, b)
    if isinstance(b, int):
        carry = terms(rest).get((), 0) // b
        whole, rest = whole + carry, rest - carry * b
    if rest == 0 or (is_nonnegative(rest) and is_nonnegative(b - 1 - rest)):
        return whole
    if isinstance(b, int):
        # (64 * i + j) // 128 is i // 2 when j < 64.
        common = {math.gcd(b, c) for monomial, c in terms(rest).items() if monomial} - {1}
        for factor in sorted(common, reverse=True):
            coarse, fine = divide(rest, factor)
            if is_nonnegative(fine) and is_nonnegative(factor - 1 - fine):
                return whole + quotient(coarse, b // factor)
    text = " // ".join(str(x) if str(x).isalnum() else f"({x})" for x in (rest, b))
    fields = {"dividend": rest, "divisor": b, "nonnegative": is_nonnegative(rest)}
    return _add(whole, Quotient.intern(text, [rest, b], **fields).dim)


def flatten(index: Sequence[Size], shape: Sequence[Size]) -> Size:
    """The row-major offset of `index`."""
    return _flatten(tuple(index), tuple(shape))


@functools.lru_cache(maxsize=4096)
def _flatten(index: tuple[Size, ...], shape: tuple[Size, ...]) -> Size:
    offset: Size = 0
    for position, size in zip(index, shape, strict=True):
        offset = offset * size + position
    return offset


def unflatten(offset: Size, shape: Sequence[Size]) -> tuple[Size, ...]:
    """The index at a row-major `offset` that lies within `shape`."""
    index: list[Size] = []
    above: Size = 0
    for axis, size in enumerate(shape):
        here = above if size == 1 else quotient(offset, product(shape[axis + 1 :]))
        index.append(here - above * size)
        above = here
    return tuple(index)
