"""Case format, seeded inputs, PyTorch evaluation and the comparison rule."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np
import torch

from opweave.dsl import ops

f16, f32, f64 = np.float16, np.float32, np.float64
i8, i16, i32, i64, u8 = np.int8, np.int16, np.int32, np.int64, np.uint8
inf, nan = float("inf"), float("nan")

TOLERANCE = {"float16": 4e-3, "float32": 2e-5, "float64": 1e-11}
GRADIENT_SLACK = 5
# A case with symbolic dims is compiled once and run at each of these sizes.
SIZES = ({"n": 19, "k": 5}, {"n": 3, "k": 33})


@dataclass(frozen=True)
class Input:
    """One argument. A string in `shape` is a symbolic dim, a key of SIZES."""

    shape: tuple
    dtype: type
    fill: Callable  # (rng, concrete shape) -> array
    mutable: bool = False
    shared: bool = False

    def draw(self, rng, sizes):
        shape = tuple(sizes.get(d, d) for d in self.shape)
        return np.array(self.fill(rng, shape), self.dtype, order="C").reshape(shape)

    def signature(self):
        t = np.dtype(self.dtype)
        name = "bool" if t.kind == "b" else f"{t.kind}{8 * t.itemsize}"
        return f"{name}[{', '.join(map(str, self.shape))}]"


def normal(*shape, scale=1.0, shift=0.0, dtype=f32):
    return Input(shape, dtype, lambda rng, s: rng.standard_normal(s) * scale + shift)


def uniform(lo, hi, *shape, dtype=f32):
    return Input(shape, dtype, lambda rng, s: rng.uniform(lo, hi, s))


def ints(lo, hi, *shape, dtype=i64):
    """Whole numbers in [lo, hi). With a float dtype, an easy source of ties."""
    return Input(shape, dtype, lambda rng, s: rng.integers(lo, hi, s))


def bools(*shape):
    return Input(shape, np.bool_, lambda rng, s: rng.random(s) < 0.5)


def given(values, dtype=f32):
    return Input(np.shape(values), dtype, lambda rng, s: values)


def distinct(n, *shape, axis=-1, dtype=i64):
    """Indices in [0, n) that never repeat along `axis`."""

    def fill(rng, s):
        full = list(s)
        full[axis] = n
        return rng.random(full).argsort(axis).take(range(s[axis]), axis)

    return Input(shape, dtype, fill)


def mutable(spec):
    """Passed as a buffer. The reference returns its final contents after the outputs."""
    return replace(spec, mutable=True)


def shared(spec):
    """The same in every lane under `vmap`, because its contents decide a shape."""
    return replace(spec, shared=True)


def op(name, *args, **kwargs):
    """The builder `lambda *xs: ops.<name>(*xs, *args, **kwargs)`."""
    return lambda *xs: getattr(ops, name)(*xs, *args, **kwargs)


@dataclass
class Case:
    """One use of an op. Its id is `<op>.<variant>`."""

    id: str
    inputs: list
    build: Callable  # (*graph values) -> value or sequence of values
    ref: Callable  # (*torch tensors) -> tensor or sequence of tensors
    grad: bool = True  # differentiate every float output by every float input
    tol: float | None = None  # replaces TOLERANCE
    relative: bool = False  # values get no absolute tolerance
    dynamic: bool = False  # an output's shape depends on the data
    slow: bool = False  # it takes seconds to compile, so a short run checks only its values
    weights: dict = field(default_factory=dict)  # arrays for constant_external

    @property
    def op_name(self):
        return self.id.split(".")[0]

    @property
    def batchable(self):
        """Whether `vmap` has something to map, and gives every lane one shape."""
        mapped = [spec for spec in self.inputs if not spec.shared]
        return bool(mapped) and not self.dynamic and not any(spec.mutable for spec in mapped)

    @property
    def symbolic(self):
        return any(isinstance(d, str) for spec in self.inputs for d in spec.shape)

    @property
    def wrt(self):
        floats = [i for i, s in enumerate(self.inputs) if np.dtype(s.dtype).kind == "f"]
        return floats if self.grad else []

    def rng(self, purpose):
        return np.random.default_rng(zlib.crc32(f"{self.id}/{purpose}".encode()))

    def samples(self):
        """One list of input arrays per run."""
        rng = self.rng("inputs")
        runs = SIZES if self.symbolic else SIZES[:1]
        return [[spec.draw(rng, sizes) for spec in self.inputs] for sizes in runs]

    def expected(self, arrays):
        """Dtypes come from `ref` on the inputs as given, floats from `ref` in float64."""
        native = as_list(self.ref(*[torch.tensor(a) for a in arrays]))
        precise = as_list(self.ref(*map(widen, arrays)))
        pairs = zip(native, precise, strict=True)
        return [(p.to(n.dtype) if n.is_floating_point() else n).numpy() for n, p in pairs]


class Table(dict):
    """Cases by id. Calling the table adds one."""

    def __call__(self, id, *args, **kwargs):
        if id in self:
            raise ValueError(f"duplicate case id {id}")
        self[id] = Case(id, *args, **kwargs)


def as_list(x):
    return list(x) if isinstance(x, (tuple, list)) else [x]


def widen(array):
    t = torch.tensor(array)
    return t.double() if t.is_floating_point() else t


def mismatch(case, got, want, gradient=False):
    """None if the arrays `got` match the arrays `want`, else a line saying how they differ.

    Integers and booleans must be equal, and NaN and infinities must sit where the
    reference has them. Other floats must be within tol * (|want| + typical), where
    `typical` is the magnitude of an ordinary element of the reference.
    """
    if len(got) != len(want):
        return f"{len(got)} outputs, expected {len(want)}"
    for i, (g, w) in enumerate(zip(map(np.asarray, got), want, strict=True)):
        if g.shape != w.shape:
            return f"output {i}: shape {g.shape}, expected {w.shape}"
        if g.dtype != w.dtype:
            return f"output {i}: dtype {g.dtype}, expected {w.dtype}"
        ok = g == w
        if w.dtype.kind == "f" and w.size:
            tol = case.tol if case.tol is not None else _default_tolerance(case, w, gradient)
            finite = np.isfinite(w)
            size = np.where(finite, np.abs(w), 0).astype(f64)
            typical = max(np.median(size), min(1.0, size.max()))
            if gradient:
                tol, typical = tol * GRADIENT_SLACK, max(typical, 0.01)
            elif case.relative:
                typical = 0.0
            with np.errstate(invalid="ignore"):
                close = np.abs(g.astype(f64) - w) <= tol * (size + typical)
            ok = ok | (finite & close) | (np.isnan(g) & np.isnan(w))
        if not np.all(ok):
            at = tuple(int(j) for j in np.argwhere(~ok)[0])
            count = f"{np.count_nonzero(~ok)} of {w.size} differ"
            return f"output {i}: {count}, first at {at}: {g[at]}, expected {w[at]}"
    return None


def _default_tolerance(case, want, gradient):
    """A derivative is only as precise as the narrowest float it passed through."""
    dtypes = [want.dtype] + [np.dtype(case.inputs[i].dtype) for i in case.wrt if gradient]
    return max(TOLERANCE[t.name] for t in dtypes)
