"""A graph as Python source, which runs on opweave's ops or on the reference's, and its data."""

import functools
import zlib
from dataclasses import dataclass, replace

import ml_dtypes
import numpy as np
from table import references

from opweave import dsl

FLOATS = {"f16": np.float16, "bf16": ml_dtypes.bfloat16, "f32": np.float32, "f64": np.float64}
INTEGERS = {f"{sign[0]}{n}": f"{sign}{n}" for sign in ("int", "uint") for n in (8, 16, 32, 64)}
COMPLEX = {"c64": np.complex64, "c128": np.complex128}
REALS, INEXACT = FLOATS | INTEGERS, FLOATS | COMPLEX
NUMBERS = REALS | COMPLEX
DTYPES = {name: np.dtype(dtype) for name, dtype in (NUMBERS | {"bool": bool}).items()}
PARTS = {"c64": "f32", "c128": "f64"}
NAMES = {dtype: name for name, dtype in DTYPES.items()}
ENCODINGS = [encoding.name for encoding in dsl.QuantizationEncoding if encoding.is_gguf]
SPECIAL = [np.nan, np.inf, -np.inf, 0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 1e-7, 300.0, -7e4, 3e9]


def paired(real, imag):
    """Not `real + 1j * imag`, in which an infinite part would make the other a NaN."""
    pairs = np.stack(np.broadcast_arrays(real, imag), -1).copy()
    return pairs.view(np.result_type(pairs, np.complex64))[..., 0]


@dataclass(frozen=True)
class Input:
    """An array. Its name starts with x for an argument, b for a buffer or w for a weight."""

    dtype: str
    shape: tuple  # Numbers, and the names of symbolic dims.
    fill: str = "normal"  # Or "special", "ties", "index", or a quantisation encoding.
    bound: int | str = 0  # The length of the axis that indices are for.
    shared: bool = False  # It is the same in every call that has the same sizes.

    def __str__(self):
        return f"{self.dtype}[{', '.join(map(str, self.shape))}]"

    def array(self, rng, sizes):
        if self.dtype in COMPLEX:
            part = replace(self, dtype=PARTS[self.dtype])
            return paired(part.array(rng, sizes), part.array(rng, sizes))
        shape, dtype = [sizes.get(n, n) for n in self.shape], DTYPES[self.dtype]
        if self.fill == "index":
            bound = sizes.get(self.bound, self.bound)
            values = rng.integers(-bound * (dtype.kind == "i"), bound, shape)
        elif self.fill in ENCODINGS:
            return references.moderate_blocks(rng, self.fill, shape[0], self.bound)
        elif self.dtype == "bool":
            values = rng.random(shape) < 0.5
        elif self.fill == "ties":
            values = rng.integers(-2, 3, shape)
        elif self.dtype in FLOATS:
            values = rng.normal(size=shape)
        else:
            values = rng.integers(-100, 100, shape)
        array = np.asarray(values).astype(dtype)
        if self.fill == "special" and self.dtype != "bool":
            pool = SPECIAL
            if self.dtype in INTEGERS:
                limits = np.iinfo(dtype)
                pool = [limits.min, limits.max, limits.max // 2 + 1, 0, 1, -(limits.min < 0)]
            chosen = rng.random(shape) < rng.choice([0.01, 0.1, 0.5])
            array[chosen] = rng.choice(np.array(pool, dtype), chosen.sum())
        return array


@dataclass(frozen=True)
class Program:
    inputs: dict  # By name.
    calls: list  # For each call, the size of each symbolic dim.
    lines: list
    outputs: list
    seed: int = 0

    def __str__(self):
        inputs = [
            f"# {name}: {x}, {x.fill} {x.bound or ''}{', shared' * x.shared}"
            for name, x in self.inputs.items()
        ]
        head = f"def f({', '.join(self.parameters)}):"
        body = [f"    {line}" for line in [*self.lines, f"return [{', '.join(self.outputs)}]"]]
        return "\n".join([f"# seed {self.seed}, sizes {self.calls}", *inputs, head, *body])

    @property
    def parameters(self):
        return [name for name in self.inputs if name[0] != "w"]

    @functools.cached_property
    def _code(self):
        return compile(str(self), "<program>", "exec")

    def array(self, name, call):
        spec = self.inputs[name]
        fixed = spec.shared or name[0] == "w"
        rng = np.random.default_rng([self.seed, zlib.crc32(name.encode()), 0 if fixed else call])
        return spec.array(rng, self.calls[call])

    def arguments(self, call):
        return [self.array(name, call) for name in self.parameters]

    def function(self, ops):
        weights = {x: self.array(x, 0) for x in self.inputs if x[0] == "w"}

        def run(*args):
            names = namespace(ops) | {name: ops.constant(x) for name, x in weights.items()}
            exec(self._code, names)
            return names["f"](*args)

        return run

    def graph(self, device="cpu", passes=()):
        types = [str(self.inputs[name]) for name in self.parameters]
        return dsl.graph(self.function(dsl.ops), inputs=types, device=device, passes=passes)

    def at_first_sizes(self):
        """The same program with static shapes."""
        sizes = self.calls[0]
        inputs = {
            name: replace(
                x, shape=tuple(sizes.get(n, n) for n in x.shape), bound=sizes.get(x.bound, x.bound)
            )
            for name, x in self.inputs.items()
        }
        return replace(self, inputs=inputs, calls=[{}])


def namespace(ops):
    """What a program's source may use."""
    convert = dsl.DType.from_numpy if ops is dsl.ops else np.dtype
    return {name: convert(dtype) for name, dtype in DTYPES.items()} | {
        "ops": ops,
        "inf": np.inf,
        "nan": np.nan,
        "cpus": [dsl.DeviceRef.CPU(1), dsl.DeviceRef.CPU(2)],
        "BufferType": dsl.BufferType if ops is dsl.ops else lambda dtype, shape, _: (shape, dtype),
        "like": lambda x: x.type if ops is dsl.ops else None,
        "checkpoint": dsl.checkpoint if ops is dsl.ops else lambda f: f,
        "subgraph": dsl.graph if ops is dsl.ops else lambda f: f,
        "Mode": dsl.InterpolationMode,
        "Encoding": dsl.QuantizationEncoding,
    }
