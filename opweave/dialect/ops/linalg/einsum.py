"""Einstein's notation, for any number of operands."""

import collections
import re
import string
from collections.abc import Sequence
from typing import Any, NamedTuple

from opweave.dialect.core import promotion
from opweave.dialect.core.definition import wrapper
from opweave.dialect.core.nodes import Value
from opweave.dialect.ops.indexing.gathers import take
from opweave.dialect.ops.linalg.contractions import contract
from opweave.dialect.ops.math.arithmetic import convert, widen
from opweave.dialect.ops.reduce import reductions
from opweave.dialect.ops.shape.literals import iota
from opweave.dialect.ops.shape.views import permute, reshape
from opweave.dims import Size
from opweave.dtypes import DType
from opweave.errors import ArgumentError, ShapeError

__all__ = ["Equation", "einsum"]

LIKELY_SIZE = 256  # What a symbolic size counts as, when the order is chosen.
_TERM = r"[a-zA-Z]*(?:\.\.\.)?[a-zA-Z]*"


class Equation(NamedTuple):
    """Subscripts with a letter for every axis, and the size of each letter."""

    inputs: list[str]
    output: str
    sizes: dict[str, Size]

    @staticmethod
    def parse(subscripts: str, shapes: Sequence[Sequence[Size]]) -> "Equation":
        text = subscripts.replace(" ", "") if isinstance(subscripts, str) else "?"
        if not re.fullmatch(f"{_TERM}(,{_TERM})*(->{_TERM})?", text):
            raise ArgumentError(f'subscripts look like "...ij,jk->...ik", not {subscripts!r}')
        left, arrow, output = text.partition("->")
        if len(terms := left.split(",")) != len(shapes):
            raise ArgumentError(f"{subscripts!r} is for {len(terms)} operands, not {len(shapes)}")
        spans = [len(x) - len(t.replace("...", "")) for t, x in zip(terms, shapes, strict=True)]
        unused = "".join(c for c in string.ascii_letters if c not in text)
        for term, span, shape in zip(terms, spans, shapes, strict=True):
            if not 0 <= span <= len(unused) * ("..." in term):
                raise ShapeError(
                    f"the subscripts {term!r} do not fit an operand of rank {len(shape)}"
                )
        dots = unused[: max(spans)]
        inputs = [
            t.replace("...", dots[len(dots) - n :]) for t, n in zip(terms, spans, strict=True)
        ]
        if not arrow:
            output = "..." + "".join(sorted(c for c in left if c.isalpha() and left.count(c) == 1))
        elif dots and "..." not in output:
            raise ShapeError(f"the result of {subscripts!r} needs a ... for the operands' own")
        output = output.replace("...", dots)
        if wrong := [c for c in output if output.count(c) > 1 or c not in "".join(inputs)]:
            raise ArgumentError(f"the result's {wrong[0]!r} is repeated, or is in no operand")
        return Equation(inputs, output, _sizes(inputs, shapes, dots))

    def best_order(self) -> list[tuple[int, ...]]:
        """Which operands each step takes off the list. Its result goes to the end."""
        if len(self.inputs) < 3:
            return [tuple(range(len(self.inputs)))]
        import opt_einsum  # Late, since few programs need it.

        likely = {c: n if isinstance(n, int) else LIKELY_SIZE for c, n in self.sizes.items()}
        shapes = [[max(likely[c], 1) for c in term] for term in self.inputs]
        text = f"{','.join(self.inputs)}->{self.output}"
        return list(opt_einsum.contract_path(text, *map(tuple, shapes), shapes=True)[0])


def _sizes(inputs: Sequence[str], shapes: Sequence[Sequence[Size]], dots: str) -> dict[str, Size]:
    """An axis of size 1 broadcasts, but not against another axis of its own operand."""
    sizes: dict[str, Size] = {}
    for term, shape in zip(inputs, shapes, strict=True):
        for letter, size in zip(term, shape, strict=True):
            others = [shape[term.index(letter)], *[sizes.get(letter, 1)] * (size != 1)]
            if others[0] != size or others[-1] not in (1, size):
                other = others[0] if others[0] != size else others[-1]
                what = "an axis of ..." if letter in dots else f"the subscript {letter!r}"
                raise ShapeError(f"{what} has the sizes {other} and {size}")
            sizes[letter] = sizes.get(letter, 1) if size == 1 else size
    return sizes


class _Term(NamedTuple):
    value: Value
    letters: str

    def diagonal(self) -> "_Term":
        """With one axis for each letter."""
        x, letters = self
        if (distinct := "".join(dict.fromkeys(letters))) == letters:
            return self
        shape = [x.shape[letters.index(c)] for c in distinct]
        return _Term(take(x, [iota(shape, distinct.index(c)) for c in letters]), distinct)

    def keeping(self, wanted: str) -> "_Term":
        """Summed over its other letters."""
        x, letters = self
        if not (summed := [i for i, c in enumerate(letters) if c not in wanted]):
            return self
        shape = [n for n, c in zip(x.shape, letters, strict=True) if c in wanted]
        kept = "".join(c for c in letters if c in wanted)
        return _Term(reshape(reductions.sum(x, summed), shape), kept)


def _product(a: _Term, b: _Term, wanted: str) -> _Term:
    a, b = a.keeping(wanted + b.letters), b.keeping(wanted + a.letters)
    out = "".join(c for c in dict.fromkeys(wanted) if c in a.letters + b.letters)
    return _Term(contract(a.value, b.value, f"{a.letters},{b.letters}->{out}"), out)


@wrapper
def einsum(subscripts: str, *operands: Any, order: Sequence[Any] | None = None) -> Value:
    """The sum of products that `subscripts` such as `"...ij,jk->...ik"` spell, as `np.einsum`.

    Operands are multiplied two at a time, in the order that `opt_einsum` finds cheapest for their
    sizes. `order` gives another, as a path of `np.einsum_path` does.
    """
    if any(isinstance(x, list | tuple) and x and isinstance(x[0], Value) for x in operands):
        raise ArgumentError("each operand is an argument of its own", "Unpack the list with *.")
    values = promotion.promote(*operands)
    equation = Equation.parse(subscripts, [x.shape for x in values])
    dtype, terms = values[0].dtype, list[_Term]()
    for x, letters in zip(values, equation.inputs, strict=True):
        term = _Term(
            convert(x, DType.int64) if dtype is DType.bool else widen(x), letters
        ).diagonal()
        sizes = zip(term.letters, term.value.shape, strict=True)
        terms.append(term.keeping("".join(c for c, n in sizes if n == equation.sizes[c])))
    steps = equation.best_order() if order is None else [x for x in order if x != "einsum_path"]
    for step in steps:
        if not isinstance(step, tuple | list):
            raise ArgumentError(f"each step of the order is a tuple of positions, not {step!r}")
        if not step or collections.Counter(step) - collections.Counter(range(len(terms))):
            raise ArgumentError(f"the step {step} of the order does not fit {len(terms)} operands")
        found, *taken = (terms.pop(i) for i in sorted(step, reverse=True))
        while taken:
            other = taken.pop(0)
            rest = "".join(term.letters for term in (*terms, *taken))
            found = _product(other, found, equation.output + rest)
        terms.append(found)
    if len(terms) > 1:
        raise ArgumentError(f"the order {order} leaves {len(terms)} operands")
    x, letters = terms[0].keeping(equation.output)
    return convert(permute(x, [*map(letters.index, equation.output)]), dtype)
