"""Writes a program a statement at a time, and keeps those that the reference accepts."""

import itertools
import re
from dataclasses import dataclass

import numpy as np
from hypothesis import strategies as st

from fuzz.program import COMPLEX, DTYPES, FLOATS, NAMES, Input, namespace
from fuzz.reference import Reference
from fuzz.rounding import UnfitError, require

LENGTHS = [2, 3, 1, 4, 5, 7, 8, 16, 17, 31, 33, 64, 67, 100, 129, 260]
MOST_ELEMENTS = 40_000
MOST_RANK = 5
ATTEMPTS = 12  # For each statement.
# NumPy and PyTorch refuse operands with the last four.
REFUSALS = (UnfitError, ValueError, IndexError, RuntimeError, ZeroDivisionError)


@dataclass(frozen=True)
class Tensor:
    """A variable of the program. A size is a number, or a tuple of its value in each call."""

    name: str
    dtype: str
    shape: tuple

    def __str__(self):
        return self.name

    @property
    def rank(self):
        return len(self.shape)

    def static(self, axis):
        require(isinstance(self.shape[axis], int))
        return self.shape[axis]


class Writer:
    """One block of a program. `kinds` are the functions that write its statements."""

    def __init__(self, draw, program, kinds, dtypes, tame=False):
        self.draw, self.program, self.dtypes = draw, program, dtypes
        self.fills = ["normal"] * 3 + ["ties", "special"] * (not tame)
        self.scopes = [namespace(Reference(strict=True)) for _ in program.calls]
        self.lines, self.variables, self.depth = [], {}, 0
        self.serials = itertools.count()
        # As a strategy, so that Hypothesis can delete all that a statement drew in one step.
        self._statement = st.sampled_from(kinds).map(self._attempt)
        self.dims = {name: tuple(call[name] for call in program.calls) for name in program.calls[0]}
        self.lengths = [self.choose(LENGTHS), self.choose(LENGTHS), *self.dims.values()]
        self.lengths += [0] * self.chance(0.08) + [1031] * self.chance(0.08)

    def integer(self, low, high):
        require(low <= high)
        # From 0, because Hypothesis draws evenly only from there.
        return low + self.draw(st.integers(0, high - low))

    def choose(self, options):
        return options[self.integer(0, len(options) - 1)]

    def chance(self, p):
        return self.integer(0, 63) >= 64 * (1 - p)

    def shuffled(self, items):
        items = list(items)
        return [items.pop(self.integer(0, len(items) - 1)) for _ in range(len(items))]

    def axis(self, x):
        return self.integer(0, x.rank - 1)

    def length(self):
        return self.choose(self.lengths)

    def dtype(self, among=DTYPES):
        return self.choose([name for name in self.dtypes if name in among] or ["i32"])

    def fresh(self, prefix="v"):
        return f"{prefix}{next(self.serials)}"

    def variable(self, name):
        values = [scope[name] for scope in self.scopes]
        sizes = zip(*(x.shape for x in values), strict=True)
        shape = tuple(each[0] if len(set(each)) == 1 else each for each in sizes)
        return Tensor(name, NAMES[values[0].dtype], shape)

    def holds(self, x, test):
        """Whether every element of `x` passes `test`, in every call."""
        return all(test(scope[x.name]).all() for scope in self.scopes)

    def new(self, dtype, shape, fill=None, bound=0, kind=None):
        """A new argument, buffer or weight."""
        names = {sizes: name for name, sizes in self.dims.items()}
        require(all(isinstance(n, int) or n in names for n in (*shape, bound)))
        require(_is_small(shape))
        static = all(isinstance(n, int) for n in (*shape, bound))
        require(static or kind != "w")
        name = self.fresh(kind or ("w" if static and self.variables and self.chance(0.3) else "x"))
        self.program.inputs[name] = Input(
            dtype,
            tuple(names.get(n, n) for n in shape),
            fill or self.choose(self.fills),
            names.get(bound, bound),
            shared=name[0] == "x" and self.chance(0.2),
        )
        for call, scope in enumerate(self.scopes):
            scope[name] = self.program.array(name, call)
        self.variables[name] = self.variable(name)
        return self.variables[name]

    def indices(self, bound, shape):
        return self.new(self.choose(["i64", "i32"]), shape, "index", bound)

    def find(self, test=lambda x: True, prefixes="xv"):
        """A variable that passes `test`, most often a recent one, or None."""
        found = [x for x in reversed(self.variables.values()) if x.name[0] in prefixes and test(x)]
        return found and self.choose(found if self.chance(0.3) else found[:1] * 3 + found[1:2])

    def pick(self, among=DTYPES, ranks=range(MOST_RANK + 1)):
        """A tensor with one of these dtypes and ranks, which is made if there is none."""
        if x := self.find(lambda x: x.dtype in among and x.rank in ranks):
            return x
        dtype = self.dtype(among) if among != ["bool"] else "bool"
        require(dtype in among)
        if x := self.find(lambda x: x.rank in ranks):
            return self.let(self.cast(x, dtype))
        rank = self.choose([rank for rank in (2, 1, 2, 3, 3, 4, 0, 2) if rank in ranks] or ranks)
        return self.new(dtype, [self.length() for _ in range(rank)])

    def cast(self, x, dtype):
        """An expression for `x` as `dtype`, or for one of its parts if that cannot hold both."""
        if x.dtype in COMPLEX and dtype not in (*COMPLEX, "bool"):
            x = f"ops.{self.choose(['real', 'imag'])}({x})"
        return f"ops.cast({x}, {dtype})"

    def like(self, dtype, shape, kind=None):
        """A tensor of exactly this type."""
        x = self.find(lambda x: (x.dtype, x.shape) == (dtype, tuple(shape)))
        return x if x and not kind and not self.chance(0.2) else self.new(dtype, shape, kind=kind)

    def partner(self, x, dtype=None):
        """A tensor that broadcasts with `x`."""
        dtype = dtype or x.dtype

        def fits(y):
            pairs = zip(reversed(x.shape), reversed(y.shape), strict=False)
            return y != x and y.dtype == dtype and all(a == b or 1 in (a, b) for a, b in pairs)

        if (y := self.find(fits)) and not self.chance(0.25):
            return y
        shape = [1 if self.chance(0.25) else n for n in x.shape]
        return self.new(dtype, shape[self.choose([0, 0, 1]) :])

    def scalar(self, dtype):
        if dtype in COMPLEX:
            return self.choose([2, 0.5, 1, 0, -1, "1j", "(0.1-3j)"])
        if dtype in FLOATS:
            return self.choose([2, 0.5, 1, 0, -1, 3, 0.1, "-0.0"])
        return self.choose([False, True] if dtype == "bool" else [2, 1, 0, 3, 7, 100])

    def emit(self, *lines):
        code = compile("\n".join(lines), "<statement>", "exec")
        self.scopes = [_copied(scope) for scope in self.scopes]
        for scope in self.scopes:
            exec(code, scope)
        self.lines = [*self.lines, *lines]

    def let(self, expression, prefix="v", count=1, before=()):
        """Names the value of an expression, or with `count` each of its values."""
        names = [self.fresh(prefix) for _ in range(count)]
        self.emit(*before, f"{', '.join(names)} = {expression}")
        return self.declare(names)

    def declare(self, names):
        for name in names:
            require(all(_is_small(np.shape(scope[name])) for scope in self.scopes))
            self.variables[name] = self.variable(name)
            require(self.variables[name].rank <= MOST_RANK)
        return self.variables[names[0]]

    def _attempt(self, kind):
        before = [*map(dict, self.scopes)], self.lines, dict(self.variables)
        try:
            kind(self)
        except REFUSALS:
            self.scopes, self.lines, self.variables = before
            return False
        return True

    def write(self, count):
        for _ in range(count):
            any(self.draw(self._statement) for _ in range(ATTEMPTS))

    def region(self, state, types, counter=None):
        """The name and lines of a function of `state`, which gives tensors like `types`."""
        require(self.depth < 2)
        outer = self.scopes, self.lines, dict(self.variables)
        self.depth += 1
        try:
            args = [self.let(str(x)).name for x in state]
            self.lines = []
            self.write(self.integer(1, 2))
            results = [str(self._made_like(x)) for x in types]
            body = self.lines
        finally:
            self.depth -= 1
            made = {x: y for x, y in self.variables.items() if x in self.program.inputs}
            self.scopes, self.lines, self.variables = outer
        # Inputs that the region asked for are the whole program's.
        for name in made.keys() - self.variables.keys():
            for call, scope in enumerate(self.scopes):
                scope[name] = self.program.array(name, call)
        self.variables = made | self.variables
        name = self.fresh("region")
        results = [f"{counter} + 1"] * bool(counter) + results
        head = f"def {name}({', '.join([counter] * bool(counter) + args)}):"
        return name, [head, *(f"    {line}" for line in [*body, f"return {', '.join(results)},"])]

    def _made_like(self, x):
        """A tensor of the type of `x`, which depends on the last one that was made."""
        last = self.find(lambda y: y.shape == x.shape)
        if last.name == list(self.variables)[-1] or x.dtype == "bool":
            return last if last.dtype == x.dtype else self.let(self.cast(last, x.dtype))
        other = self.find(prefixes="v") or last
        total = f"ops.sum(ops.reshape({self.cast(other, x.dtype)}, [-1]), 0)[0]"
        return self.let(f"ops.add({x}, {total})") if self.chance(0.5) else x

    def unused(self):
        text = "\n".join(self.lines)
        made = [name for name in self.variables if name[0] in "vr"]
        return [name for name in made if len(re.findall(rf"\b{name}\b", text)) == 1]


def _is_small(shape):
    """An empty axis counts as 1, since a sum along it leaves the others whole."""
    return np.prod([np.max(n, initial=1) for n in shape]) <= MOST_ELEMENTS


def _copied(scope):
    """With buffers of its own. Regions are defined and called in one statement, so see them."""
    return {name: x.copy() if re.fullmatch(r"b\d+", name) else x for name, x in scope.items()}
