"""Seeded random programs, as Python source that runs both on opweave and on a NumPy reference.

`python tests/random_programs.py FIRST LAST` checks a range of seeds, and prints each program
that fails, shrunk.
"""

import functools
import random
import re
import sys
import types
from dataclasses import dataclass, replace

import ml_dtypes
import numpy as np

from opweave import dsl

FLOATS = {"f32": np.float32, "f64": np.float64, "f16": np.float16, "bf16": ml_dtypes.bfloat16}
INTEGERS = {f"{s[0]}{n}": np.dtype(f"{s}{n}") for s in ("int", "uint") for n in (8, 16, 32, 64)}
DTYPES = {name: np.dtype(dtype) for name, dtype in (FLOATS | INTEGERS).items()}
MOST_ELEMENTS = 150_000


def _softmax(x, axis):
    weights = np.exp(x - x.max(axis, keepdims=True, initial=-np.inf))
    return weights / weights.sum(axis, keepdims=True)


def _cumsum(x, axis, exclusive, reverse):
    if reverse:
        return np.flip(_cumsum(np.flip(x, axis), axis, exclusive, False), axis)
    return np.cumsum(x, axis) - (x if exclusive else 0)


def _mean(x, axis):
    return x.sum(axis, keepdims=True) / np.ones_like(x).sum(axis, keepdims=True)


def _rms_norm(x, weight, epsilon):
    assert weight.shape == x.shape[-1:]
    return x / np.sqrt(_mean(x * x, -1) + epsilon) * weight


def _attention(q, k, v, mask=None, is_causal=False):
    scores = q @ k.swapaxes(-1, -2) / np.sqrt(q.shape[-1])
    rows, columns = scores.shape[-2:]
    if mask is not None:
        mask = np.broadcast_to(mask, scores.shape)
        scores = np.where(mask, scores, -np.inf) if mask.dtype == bool else scores + mask
    if is_causal:
        scores = np.where(np.tri(rows, columns, columns - rows, bool), scores, -np.inf)
    return np.where((scores == -np.inf).all(-1, keepdims=True), 0, _softmax(scores, -1)) @ v


def _extreme(pair, whole):
    return lambda x, y=None, axis=None: whole(x, axis, keepdims=True) if y is None else pair(x, y)


_ROUNDED = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "tanh": np.tanh,
    "sin": np.sin,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "matmul": np.matmul,
    "sum": lambda x, axis: x.sum(axis, keepdims=True),
    "mean": _mean,
    "cumsum": _cumsum,
    "softmax": _softmax,
    "rms_norm": _rms_norm,
    "layer_norm": lambda x, gamma, beta, eps: _rms_norm(x - _mean(x, -1), gamma, eps) + beta,
    "attention": _attention,
    "floor_divide": np.floor_divide,
    "mod": np.mod,
    "bitwise_xor": np.bitwise_xor,
}


def _store_slice(buffer, value, indices):
    assert buffer[tuple(indices)].shape == value.shape
    buffer[tuple(indices)] = value


def _while_loop(state, test, body):
    while test(*state):
        state = body(*state)
    return state


def reference_ops(noise=None):
    """The ops in NumPy. Floats are computed in f64, disturbed by `noise` if given, and rounded."""

    def rounded(function, *args, **kwargs):
        dtype = args[0].dtype
        if dtype.kind in "iu":
            return np.asarray(function(*args, **kwargs)).astype(dtype)
        wide = [x.astype(float) if getattr(x, "dtype", "?") == dtype else x for x in args]
        result = np.asarray(function(*wide, **kwargs))
        if noise is not None:
            scale = np.abs(result) + np.abs(result).sum() / max(result.size, 1) / 4
            # Terms that cancel in a sum leave their errors behind.
            scale += np.abs(wide[0]).max(initial=0) * (dtype.itemsize > 2)
            result = result + scale * ml_dtypes.finfo(dtype).eps * noise.normal(size=result.shape)
        return np.asarray(result).astype(dtype)

    return types.SimpleNamespace(
        **{name: functools.partial(rounded, function) for name, function in _ROUNDED.items()},
        negate=np.negative,
        abs=np.abs,
        relu=lambda x: np.maximum(x, np.zeros_like(x)),
        max=_extreme(np.maximum, np.max),
        min=_extreme(np.minimum, np.min),
        argmax=lambda x, axis: np.argmax(x, axis, keepdims=True),
        where=np.where,
        cast=lambda x, dtype: x.astype(dtype),
        permute=np.transpose,
        transpose=np.swapaxes,
        reshape=np.reshape,
        broadcast_to=np.broadcast_to,
        concat=np.concatenate,
        stack=np.stack,
        gather=np.take,
        range=lambda start, stop: np.arange(start, stop),
        pad=lambda x, p, value: np.pad(x, np.reshape(p, (-1, 2)), constant_values=value),
        buffer_load=np.copy,
        buffer_store=lambda buffer, value: _store_slice(buffer, value, [...]),
        buffer_store_slice=_store_slice,
        cond=lambda which, _, then, otherwise: then() if which else otherwise(),
        while_loop=_while_loop,
    )


def _names(ops, seed, dtype):
    """What a program's source may use."""

    @functools.cache
    def weight(number, *shape):
        return _random(np.random.default_rng([seed, number]), shape, dtype)

    @functools.cache
    def indices(number, size, *shape):
        return np.random.default_rng([seed, number]).integers(-size, size, shape)

    convert = dsl.DType.from_numpy if ops is dsl.ops else np.dtype
    constant = ops.constant if ops is dsl.ops else np.asarray
    return {name: convert(each) for name, each in DTYPES.items()} | {
        "ops": ops,
        "weight": lambda *args: constant(weight(*args)),
        "indices": lambda *args: constant(indices(*args)),
        "zero": lambda: constant(np.array(0)),
    }


def _random(rng, shape, dtype):
    if dtype in INTEGERS:
        return rng.integers(-100, 100, shape).astype(DTYPES[dtype])
    return np.asarray(rng.normal(size=shape)).astype(DTYPES[dtype])


@dataclass(frozen=True)
class Program:
    seed: int
    dtype: str
    inputs: dict  # Shapes by name. Names that start with "b" are buffers.
    sizes: list  # For each call, the values of the symbolic dims.
    lines: list
    outputs: list

    def __str__(self):
        body = [*self.lines, f"return [{', '.join(self.outputs)}]"]
        head = f"# {self.dtype}, seed {self.seed}, {self.inputs}, {self.sizes}"
        return "\n    ".join([f"{head}\ndef f({', '.join(self.inputs)}, flag, at):", *body])

    def function(self, ops):
        names = _names(ops, self.seed, self.dtype)
        exec(compile(str(self), f"<seed {self.seed}>", "exec"), names)
        return names["f"]

    def graph(self):
        spelled = [f"{self.dtype}[{', '.join(map(str, s))}]" for s in self.inputs.values()]
        return dsl.graph(self.function(dsl.ops), inputs=[*spelled, None, None])

    def arguments(self, call):
        rng, sizes = np.random.default_rng([self.seed, call]), self.sizes[call]
        arrays = [
            _random(rng, [sizes.get(n, n) for n in s], self.dtype) for s in self.inputs.values()
        ]
        return [*arrays, np.array(call % 2 == 0), np.array(1 - call % 2)]

    def expected(self, call, noise=None):
        """The results, and then every argument as the call leaves it."""
        args = self.arguments(call)
        return [*map(np.asarray, self.function(reference_ops(noise))(*args)), *args]


class _Writer:
    """Proposes statements, and keeps those that the reference accepts at every size."""

    def __init__(self, rng, program, scopes, kinds, depth=0):
        self.rng, self.program, self.scopes, self.kinds = rng, program, scopes, kinds
        self.depth, self.lines = depth, []
        self.is_float = program.dtype in FLOATS

    def shape(self, name):
        return tuple(zip(*(np.shape(scope[name]) for scope in self.scopes), strict=True))

    def static(self, name, axis):
        (size,) = set(self.shape(name)[axis])
        return size

    def tensors(self):
        return [name for name in self.scopes[0] if re.fullmatch(r"[xv]\d+", name)]

    def pick(self, shape=None):
        names = [x for x in self.tensors() if shape is None or self.shape(x) == shape]
        return self.rng.choice(names[-2:] if self.rng.random() < 0.5 else names)

    def fresh(self, prefix="v"):
        return f"{prefix}{next(self.scopes[0]['counter'])}"

    def axis(self, x):
        return self.rng.randrange(len(self.shape(x)))

    def axes(self, x):
        rank = len(self.shape(x))
        return tuple(sorted(self.rng.sample(range(rank), min(rank, self.rng.choice([1, 1, 2, 3])))))

    def emit(self, *lines):
        trials = [dict(scope) for scope in self.scopes]
        for trial in trials:
            exec("\n".join(lines), trial)
            assert all(np.size(x) <= MOST_ELEMENTS for x in trial.values() if hasattr(x, "shape"))
        self.scopes[:] = trials
        self.lines += lines

    def let(self, expression):
        self.emit(f"{(name := self.fresh())} = {expression}")
        return name

    def write(self, count):
        while count:
            kind = self.rng.choice(self.kinds)
            try:
                getattr(self, kind)(self.pick())
            except (ValueError, IndexError, AssertionError, ZeroDivisionError):
                continue
            count -= 1

    def unary(self, x):
        names = ["tanh", "sin", "sigmoid"] if self.is_float else []
        self.let(f"ops.{self.rng.choice([*names, 'negate', 'abs', 'relu'])}({x})")

    def binary(self, x):
        names = [] if self.is_float else ["floor_divide", "mod", "bitwise_xor"]
        name = self.rng.choice([*names, "add", "add", "sub", "mul", "max", "min"])
        other = self.pick() if self.rng.random() < 0.85 else self.rng.choice([1, 2, 3])
        assert isinstance(other, str) or name not in ("max", "min")
        self.let(f"ops.{name}({x}, {other})")

    def bias(self, x):
        self.let(f"ops.add({x}, weight({self.rng.randrange(99)}, {self.static(x, -1)}))")

    def iota(self, x):
        axis = self.axis(x)
        index = ", ".join([":"] + ["None"] * (len(self.shape(x)) - axis - 1))
        return f"ops.range(0, {x}.shape[{axis}])[{index}]"

    def select(self, x):
        tests = [f"{self.iota(x)} + {self.rng.randint(-2, 2)} >= {self.iota(x)}", "flag"]
        tests += [f"{self.iota(x)} % 3 == 1", f"{self.iota(x)} // 2 < {self.iota(x)} - at"]
        tests += [] if self.is_float else [f"{x} > {self.pick()}"] * 2
        self.let(f"ops.where({self.rng.choice(tests)}, {x}, {self.pick()})")

    def cast(self, x):
        assert not self.is_float
        through = self.rng.choice(list(INTEGERS))
        x = self.rng.choice([x, x, f"ops.argmax({x}, {self.axis(x)})"])
        self.let(f"ops.cast(ops.cast({x}, {through}), {self.program.dtype})")

    def permute(self, x):
        rank = len(self.shape(x))
        assert rank > 1
        self.let(f"ops.permute({x}, {self.rng.sample(range(rank), rank)})")

    def reshape(self, x):
        sizes, axis = [f"{x}.shape[{i}]" for i in range(len(self.shape(x)))], self.axis(x)
        match self.rng.randrange(4):
            case 0:
                sizes[axis : axis + 2] = [" * ".join(sizes[axis : axis + 2])]
            case 1:
                size = self.static(x, axis)
                factor = self.rng.choice([n for n in range(1, size + 1) if size % n == 0])
                sizes[axis : axis + 1] = [str(factor), str(size // factor)]
            case 2:
                self.rng.shuffle(sizes)
            case 3:
                sizes.insert(axis, "1")
        assert len(sizes) <= 5
        self.let(f"ops.reshape({x}, [{', '.join(sizes)}])")

    def broadcast(self, x):
        assert len(self.shape(x)) < 4
        self.let(f"ops.broadcast_to({x}, [{self.rng.choice([1, 2, 3, 17])}, *{x}.shape])")

    def flip(self, x):
        self.let(f"{x}[{':, ' * self.axis(x)}::-1]")

    def slice(self, x):
        anywhere = ": : 1: :-1 ::2 1::3 ::-1 ::-2 0 at".split()
        # On a symbolic axis, a slice of fixed length is not clamped as NumPy's is.
        parts = [
            self.rng.choice(anywhere + [":3", "-2:", "2:5"] * (len(set(sizes)) == 1))
            for sizes in self.shape(x)[: self.axis(x) + 1]
        ]
        self.let(f"{x}[{', '.join(parts)}]")

    def roll(self, x):
        skipped = ":, " * (axis := self.axis(x))
        self.static(x, axis)
        self.let(f"ops.concat([{x}[{skipped}1:], {self.pick()}[{skipped}:1]], {axis})")

    def pad(self, x):
        paddings = [self.rng.choice([0, 0, 1, 2, 9]) for _ in range(2 * len(self.shape(x)))]
        assert paddings
        self.let(f"ops.pad({x}, {paddings}, value={self.rng.choice([0, 1])})")

    def concat(self, x):
        parts = ", ".join([x, *(self.pick() for _ in range(self.rng.randint(1, 3)))])
        assert len(self.shape(x)) < 5
        self.let(f"ops.{self.rng.choice(['concat', 'concat', 'stack'])}([{parts}], {self.axis(x)})")

    def gather(self, x):
        size = self.static(x, axis := self.axis(x))
        shape = self.rng.choice([size, size, 1, 5, 19, "2, 3"])
        self.let(f"ops.gather({x}, indices({self.rng.randrange(99)}, {size}, {shape}), {axis})")

    def reduce(self, x):
        axes = self.axes(x)
        assert axes
        for _ in range(self.rng.choice([1, 1, 2, 3])):
            name = self.rng.choice(["sum", "sum", "max", "min", "mean" if self.is_float else "sum"])
            total = self.let(f"ops.{name}({self.pick(self.shape(x))}, axis={axes})")
        if self.rng.random() < 0.5:
            self.let(f"ops.sub({x}, {total})")

    def cumsum(self, x):
        flags = [self.rng.random() < 0.3 for _ in range(2)]
        self.let(f"ops.cumsum({x}, {self.axis(x)}, {flags[0]}, {flags[1]})")

    def normalize(self, x):
        assert self.is_float and self.shape(x)
        if self.rng.random() < 0.5:
            return self.let(f"ops.softmax({x}, {self.axis(x)})")
        gamma, beta = (f"weight({i}, {self.static(x, -1)})" for i in range(2))
        calls = [f"layer_norm({x}, {gamma}, {beta}, 0.01)", f"rms_norm({x}, {gamma}, 0.01)"]
        return self.let(f"ops.{self.rng.choice(calls)}")

    def matmul(self, x):
        y = self.rng.choice([self.pick(), f"ops.transpose({self.pick()}, -1, -2)"])
        self.let(f"ops.matmul({x}, {y})")

    def linear(self, x):
        width, number = self.rng.choice([1, 3, 16, 17, 48, 65, 130]), self.rng.randrange(3)
        match self.rng.randrange(4):
            case 0:
                self.let(f"ops.matmul(weight({number}, {width}, {self.static(x, -2)}), {x})")
            case 1:
                self.let(f"ops.matmul({x}, weight({number}, {width}, {self.static(x, -1)}).T)")
            case _:
                self.let(f"ops.matmul({x}, weight({number}, {self.static(x, -1)}, {width}))")

    def attend(self, q):
        k = self.pick()
        v = self.pick(self.shape(k))
        assert self.is_float and min(len(self.shape(x)) for x in (q, k)) > 1
        assert self.static(q, -1) == self.static(k, -1) > 0
        assert max(self.shape(q)[-2]) * max(self.shape(k)[-2]) <= MOST_ELEMENTS
        rows, keys = f"ops.range(0, {q}.shape[-2])[:, None]", f"ops.range(0, {k}.shape[-2])[None]"
        masks = [f"{rows} + {self.rng.randrange(3)} >= {keys}", f"({rows} * {keys}) % 3 == 0"]
        if self.rng.random() < 0.5:
            mask = self.rng.choice(["None", "None", f"{keys} % 2 == 1", *masks])
            return self.let(f"ops.attention({q}, {k}, {v}, {mask}, {self.rng.random() < 0.5})")
        scores = self.let(f"ops.mul(ops.matmul({q}, ops.transpose({k}, -1, -2)), 0.25)")
        for mask in self.rng.sample(masks, self.rng.randrange(3)):
            scores = f"ops.where({mask}, {scores}, -float('inf'))"
        return self.let(f"ops.matmul(ops.softmax({scores}, -1), {v})")

    def buffer(self):
        return self.rng.choice([name for name in self.program.inputs if name[0] == "b"])

    def load(self, _):
        self.let(f"ops.buffer_load({self.buffer()})")

    def store(self, _):
        buffer = self.buffer()
        self.emit(f"ops.buffer_store({buffer}, {self.pick(self.shape(buffer))})")

    def store_slice(self, _):
        buffer = self.buffer()
        pairs = [(":", "::-1"), ("at", "0"), ("0", "at"), ("-1", "0")]
        sliced = [("1:", ":-1"), (":-1", "1:"), ("::2", "::2"), ("::-1", ":")]
        parts = [
            self.rng.choice(pairs + sliced * (len(set(sizes)) == 1))
            for sizes in self.shape(buffer)[: self.axis(buffer) + 1]
        ]
        to, source = (", ".join(side) for side in zip(*parts, strict=True))
        self.emit(f"{buffer}[{to}] = {self.pick(self.shape(buffer))}[{source}]")

    def region(self, state, shapes, counter=None):
        """The name and the lines of a function of `state` that gives values of `shapes`."""
        assert self.depth < 2
        scopes = [dict(scope) for scope in self.scopes]
        inner = _Writer(self.rng, self.program, scopes, self.kinds, self.depth + 1)
        args = [inner.let(x) for x in state]
        inner.write(self.rng.randint(0, 4))
        results = [f"{counter} + 1"] * bool(counter) + [inner.pick(shape) for shape in shapes]
        name, body = self.fresh("region"), inner.lines[len(state) :]
        head = f"def {name}({', '.join([counter] * bool(counter) + args)}):"
        return name, [head, *(f"    {line}" for line in [*body, f"return [{', '.join(results)}]"])]

    def cond(self, _):
        shapes = [self.shape(self.pick()) for _ in range(self.rng.randint(1, 3))]
        (then, first), (otherwise, second) = (self.region([], shapes) for _ in range(2))
        results, which = ", ".join(self.fresh() for _ in shapes), self.rng.choice(["flag", "~flag"])
        self.emit(*first, *second, f"[{results}] = ops.cond({which}, None, {then}, {otherwise})")

    def loop(self, _):
        state = [self.pick() for _ in range(self.rng.randint(1, 3))]
        body, lines = self.region(state, [*map(self.shape, state)], self.fresh("i"))
        results = ", ".join(self.fresh() for _ in state)
        test = f"lambda i, *_: i < at + {self.rng.randrange(3)}"
        call = f"ops.while_loop([zero(), {', '.join(state)}], {test}, {body})"
        self.emit(*lines, f"[_, {results}] = {call}")


_VIEWS = "permute reshape broadcast slice pad concat gather flip"
_MEMORY = "load load store store store_slice store_slice"
FAMILIES = {
    "views": f"{_VIEWS} {_VIEWS} unary binary binary select cast reduce",
    "rows": f"{_VIEWS} unary binary binary binary reduce reduce reduce normalize normalize cumsum",
    "products": f"{_VIEWS} unary binary binary bias reduce normalize" + " matmul linear attend" * 4,
    "buffers": f"{_MEMORY} {_MEMORY} unary binary binary binary permute flip roll gather reshape"
    " matmul cumsum reduce",
    "control": f"{_MEMORY} cond cond loop loop unary binary binary binary permute flip roll matmul"
    " cumsum reduce select",
}


@np.errstate(all="ignore")
def generate(seed):
    rng, family = random.Random(seed), list(FAMILIES)[seed % len(FAMILIES)]
    stateful = family in ("buffers", "control")
    exact = rng.random() < {"products": 0.2, "rows": 0.35}.get(family, 0.7)
    dtype = rng.choice([*INTEGERS, "i32", "i64"] if exact else [*FLOATS, "f32", "f32", "f32"])
    lengths = [2, 3, 4, 5, 7, 8, 16, 17, 31, 33, 64, 67, 100, 129, 260] + [0, 1, 1] * (not stateful)
    while True:
        pool = [rng.choice(["n", "m"] if rng.random() < 0.25 else lengths) for _ in range(3)]
        shape = rng.choices(pool[: 2 if stateful else 3], k=rng.choice([1, 2, 2, 2, 3, 3, 4]))
        # Coprime and far apart, so that sizes which agree in both calls agree as symbols.
        sizes = [{"n": 11, "m": 23}, {"n": rng.choice([37, 71, 149]), "m": rng.choice([13, 53])}]
        if np.prod([max(s.get(n, n) for s in sizes) or 1 for n in shape]) <= MOST_ELEMENTS / 2:
            break
    sizes.append({name: rng.choice([2] if stateful else [0, 1, 1, 2, 16]) for name in "nm"})
    inputs = {"x0": shape, "x1": shape, "x2": [rng.choice([n, n, 1]) for n in shape][1:]}
    inputs |= {"b0": shape, "b1": shape} if stateful else {}
    program = Program(seed, dtype, inputs, sizes, [], [])
    names = _names(reference_ops(), seed, dtype) | {"counter": iter(range(10**6))}
    scopes = [
        names | dict(zip([*inputs, "flag", "at"], program.arguments(call), strict=True))
        for call in range(2)
    ]
    writer = _Writer(rng, program, scopes, FAMILIES[family].split())
    writer.write(rng.randint(3, 14))
    text, made = "\n".join(writer.lines), writer.tensors()
    unused = [x for x in made[3:] if len(re.findall(rf"\b{x}\b", text)) == 1]
    outputs = unused[-4:] + rng.choices(made, k=rng.choice([0, 0, 1, 2]))
    return replace(program, lines=writer.lines, outputs=outputs)


def _difference(found, expected, disturbed):
    if (found.shape, found.dtype) != (expected.shape, expected.dtype):
        return f"is {found.dtype}{found.shape}, not {expected.dtype}{expected.shape}"
    if expected.dtype.kind in "iub":
        wrong = found != expected
    else:
        # The tolerance is what rounding errors in every op do to this very program.
        least = float(ml_dtypes.finfo(expected.dtype).eps) * (1 if found.itemsize == 2 else 32)
        found, expected, disturbed = (x.astype(float) for x in (found, expected, disturbed))
        tolerance = (12 * np.abs(disturbed - expected) + least * np.abs(expected)).max(initial=0)
        wrong = ~(np.abs(found - expected) <= tolerance) & np.isfinite(expected + tolerance)
    if wrong.any():
        where = f"{wrong.sum()} of {wrong.size} places, first {np.argwhere(wrong)[0]}"
        return f"differs in {where}: {found[wrong][:3]}, not {expected[wrong][:3]}"
    return None


@np.errstate(all="ignore")
def check(program):
    """Raises AssertionError if opweave and the reference disagree."""
    graph = program.graph()
    for call in range(len(program.sizes)):
        try:
            expected = program.expected(call)
        except (ValueError, IndexError):
            continue  # At the smallest sizes, an index may be out of range.
        noisy = [program.expected(call, np.random.default_rng(i)) for i in range(3)]
        disturbed = map(np.stack, zip(*noisy, strict=True))
        named = zip([*program.inputs, "flag", "at"], program.arguments(call), strict=True)
        args = [dsl.Buffer(x) if name[0] == "b" else x for name, x in named]
        found = [np.asarray(x) for x in (*graph(*args), *args)]
        for i, values in enumerate(zip(found, expected, disturbed, strict=True)):
            difference = _difference(*values)
            assert not difference, f"in call {call}, value {i} {difference}"


def _failure(program):
    try:
        check(program)
    except Exception as error:
        return error
    return None


def _smaller(program):
    lines, outputs = program.lines, program.outputs
    for i in range(len(outputs)):
        yield replace(program, outputs=outputs[:i] + outputs[i + 1 :])
    for i in reversed(range(len(lines))):
        depth, end = len(lines[i]) - len(lines[i].lstrip()), i + 1
        while end < len(lines) and lines[end].startswith(" " * (depth + 1)):
            end += 1
        if "return" not in lines[i]:
            yield replace(program, lines=lines[:i] + lines[end:])
        if found := re.match(r" *\[?(?:_, )?(v\d+)", lines[i]):
            for other in dict.fromkeys([*re.findall(r"\b[xv]\d+", lines[i])[1:3], "x0"]):
                swap = functools.partial(re.sub, rf"\b{found[1]}\b", other)
                rest = [*lines[:i], *map(swap, lines[end:])]
                yield replace(program, lines=rest, outputs=[*map(swap, outputs)])


@np.errstate(all="ignore")
def shrink(program, error):
    """A program that fails in the same way, and from which no line can go."""
    for candidate in _smaller(program):
        try:
            for call in range(2):
                candidate.expected(call)
        except Exception:
            continue
        if type(found := _failure(candidate)) is type(error):
            return shrink(candidate, found)
    return program, error


if __name__ == "__main__":
    for number in range(int(sys.argv[1]), int(sys.argv[2])):
        print(number, end="\r", file=sys.stderr, flush=True)
        if failure := _failure(sample := generate(number)):
            sample, failure = shrink(sample, failure)
            print(f"{sample}\n# {type(failure).__name__}: {failure}\n", flush=True)
