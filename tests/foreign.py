"""MLIR that opweave did not write, with the same computation in PyTorch.

In the text, `[3x4xf32]` is short for `tensor<3x4xf32>`. An open size is 5 and then 1.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch.nn import functional

from opweave import dsl

DTYPES = {"f32": "f4", "f64": "f8", "f16": "f2", "i1": "?", "i8": "i1", "i32": "i4", "i64": "i8"}
TENSOR = r"(?<![\w%#])\[((?:[\d?]+x)*(?:[fi]\d+|index))\]"
CASES = {}


@dataclass
class Case:
    arguments: str
    body: str
    reference: Callable

    @property
    def text(self):
        results = self.body.rpartition(" : ")[2]
        text = f"func.func @main({self.arguments}) -> ({results}) {{\n{self.body}\n}}"
        return re.sub(TENSOR, r"tensor<\1>", text)

    def calls(self):
        for size in (5, 1) if "?" in self.arguments else (None,):
            rng = np.random.default_rng(0)
            yield [_drawn(x, size, rng) for x in re.findall(TENSOR, self.arguments)]

    def check(self, device="cpu"):
        graph = dsl.from_mlir(self.text, device=device)
        for args in self.calls():
            agree(graph(*args), self.reference(*map(torch.tensor, args)))


def _drawn(kind, size, rng):
    *shape, dtype = re.split(r"(?<=[\d?])x", kind)
    shape = [size if n == "?" else int(n) for n in shape]
    if dtype[0] == "f":
        return rng.normal(size=shape).astype(DTYPES[dtype])
    return rng.integers(*{"i1": (0, 2), "i64": (0, 3)}.get(dtype, (-128, 128)), shape).astype(
        DTYPES[dtype]
    )


def listed(x):
    return list(x) if isinstance(x, tuple | list) else [x]


def agree(got, want):
    for x, y in zip(listed(got), listed(want), strict=True):
        y = y.detach().numpy()
        tolerance = {"f": 2e-3 if y.itemsize == 2 else 3e-5}.get(y.dtype.kind, 0)
        np.testing.assert_allclose(np.asarray(x), y, tolerance, tolerance, strict=True)


def case(name, arguments, body, reference):
    CASES[name] = Case(arguments, body.strip(), reference)


def generic(name, arguments, result, maps, body, reference, reduced=""):
    """One `linalg.generic`, from the scalars %a, %b, ... to %r. Its initial value is an input."""
    loops, *indices = (x.strip() for x in maps.split("|"))
    kinds = [f'"{"reduction" if x in reduced else "parallel"}"' for x in loops.split(", ")]
    *ins, out = types = [*arguments.split(), result]
    scalars = ", ".join(
        f"%{x}: {t[1:-1].rpartition('x')[2]}" for x, t in zip("abc", types, strict=False)
    )
    names = [f"%t{i}" for i in range(len(types))]
    given = f"ins({', '.join(names[:-1])} : {', '.join(ins)})" if ins else ""
    text = f"""
    %y = linalg.generic {{
      indexing_maps = [{", ".join(f"affine_map<({loops}) -> ({x})>" for x in indices)}],
      iterator_types = [{", ".join(kinds)}]}}
      {given} outs({names[-1]} : {out}) {{
    ^bb0({scalars}):
      {body}
      linalg.yield %r : {out[1:-1].rpartition("x")[2]}
    }} -> {out}
    return %y : {out}"""
    case(name, ", ".join(f"{x}: {t}" for x, t in zip(names, types, strict=True)), text, reference)


def named(name, op, arguments, result, reference, attributes=""):
    types = arguments.split()
    names = ", ".join(f"%t{i}" for i in range(len(types)))
    signature = ", ".join([*(f"%t{i}: {t}" for i, t in enumerate(types)), f"%out: {result}"])
    body = f"""
    %y = linalg.{op} {attributes}
        ins({names} : {", ".join(types)}) outs(%out : {result}) -> {result}
    return %y : {result}"""
    case(name, signature, body, reference)


def tosa(name, op, arguments, result, reference, attributes="", constants=()):
    """Each of `constants` is a further operand: a list for a shape, or a value and its type."""
    types, lines = arguments.split(), []
    signature = ", ".join(f"%t{i}: {t}" for i, t in enumerate(types))
    for x in constants:
        if isinstance(x, list):
            kind, held = f"!tosa.shape<{len(x)}>", f"dense<{x}> : tensor<{len(x)}xindex>"
        else:
            kind, held = x[1], f"dense<{x[0]}> : {x[1]}"
        maker = "const_shape" if isinstance(x, list) else "const"
        lines.append(f'%t{len(types)} = "tosa.{maker}"() {{values = {held}}} : () -> {kind}')
        types.append(kind)
    names = ", ".join(f"%t{i}" for i in range(len(types)))
    lines.append(f'%y = "tosa.{op}"({names}) {{{attributes}}} : ({", ".join(types)}) -> {result}')
    case(f"tosa.{name}", signature, "\n".join([*lines, f"return %y : {result}"]), reference)


def nchw(x):
    return x.permute(0, 3, 1, 2)


def nhwc(x):
    return x.permute(0, 2, 3, 1)


NEGATE = "%r = arith.negf %a : f32"
ADD = "%r = arith.addf %b, %a : f32"
MULTIPLY_ADD = "%p = arith.mulf %a, %b : f32\n%r = arith.addf %p, %c : f32"

# Maps.
generic("swapped", "[?x4xf32]", "[4x?xf32]", "i, j | j, i | i, j", NEGATE, lambda x, _: -x.T)
generic("swapped_result", "[3x4xf32]", "[4x3xf32]", "i, j | i, j | j, i", NEGATE, lambda x, _: -x.T)
generic(
    "reversed_and_strided",
    "[3x8xf32]",
    "[3x3xf32]",
    "i, j | 2 - i, 3 * j + 1 | i, j",
    NEGATE,
    lambda x, _: -x.flip(0)[:, 1::3],
)
generic("diagonal", "[4x4xf32]", "[4xf32]", "i | i, i | i", NEGATE, lambda x, _: -x.diag())
generic(
    "onto_a_diagonal",
    "[4xf32]",
    "[4x4xf32]",
    "i | i | i, i",
    NEGATE,
    lambda x, out: out.diagonal_scatter(-x),
)
generic(
    "divided",
    "[3x4xf32]",
    "[11xf32]",
    "i | i floordiv 4, i mod 4 | i",
    NEGATE,
    lambda x, _: -x.flatten()[:11],
)
generic("rotated", "[7xf32]", "[7xf32]", "i | (i + 3) mod 7 | i", NEGATE, lambda x, _: -x.roll(-3))
generic(
    "hankel", "[6xf32]", "[3x4xf32]", "i, j | i + j | i, j", NEGATE, lambda x, _: -x.unfold(0, 4, 1)
)
generic(
    "positions",
    "",
    "[?x4xf32]",
    "i, j | i, j",
    """%i = linalg.index 0 : index
    %j = linalg.index 1 : index
    %below = arith.cmpi ult, %j, %i : index
    %n = arith.index_cast %i : index to i32
    %f = arith.sitofp %n : i32 to f32
    %r = arith.select %below, %f, %a : f32""",
    lambda x: x.triu() + (torch.arange(len(x))[:, None] * torch.ones(4)).tril(-1),
)

# Reductions.
generic("sum", "[?x4xf32]", "[4xf32]", "i, j | i, j | j", ADD, lambda x, s: s + x.sum(0), "i")
generic("total", "[3x?xf32]", "[f32]", "i, j | i, j | ", ADD, lambda x, s: s + x.sum(), "ij")
generic(
    "product",
    "[3x4xf32]",
    "[3xf32]",
    "i, j | i, j | i",
    "%r = arith.mulf %a, %b : f32",
    lambda x, s: s * x.prod(1),
    "j",
)
generic(
    "difference",
    "[3x4xf32]",
    "[3xf32]",
    "i, j | i, j | i",
    "%r = arith.subf %b, %a : f32",
    lambda x, s: s - x.sum(1),
    "j",
)
generic(
    "alternating",
    "[3x2xf32]",
    "[3xf32]",
    "i, j | i, j | i",
    "%r = arith.subf %a, %b : f32",
    lambda x, s: x[:, 1] - (x[:, 0] - s),
    "j",
)
generic(
    "horner",
    "[3x4xf32] [3xf32]",
    "[3xf32]",
    "i, j | i, j | i | i",
    "%r = math.fma %c, %b, %a : f32",
    lambda x, t, s: (((s * t + x[:, 0]) * t + x[:, 1]) * t + x[:, 2]) * t + x[:, 3],
    "j",
)
generic("last_wins", "[3x4xf32]", "[3xf32]", "i, j | i, j | i", NEGATE, lambda x, _: -x[:, -1], "j")
generic(
    "largest",
    "[3x?xf32]",
    "[3xf32]",
    "i, j | i, j | i",
    "%r = arith.maxnumf %a, %b : f32",
    lambda x, s: torch.maximum(s, x.amax(1)),
    "j",
)
generic(
    "largest_unsigned",
    "[3x4xi8]",
    "[3xi8]",
    "i, j | i, j | i",
    "%r = arith.maxui %a, %b : i8",
    lambda x, s: torch.maximum(s.byte(), x.byte().amax(1)).char(),
    "j",
)
generic(
    "parity",
    "[6x5xi1]",
    "[6xi1]",
    "i, j | i, j | i",
    "%r = arith.xori %a, %b : i1",
    lambda x, s: (x.sum(1) + s) % 2 == 1,
    "j",
)
generic(
    "transposed_product",
    "[4x?xf32] [3x4xf32]",
    "[3x?xf32]",
    "k, i, j | k, i | j, k | j, i",
    MULTIPLY_ADD,
    lambda a, b, s: s + b @ a,
    "k",
)
generic(
    "polynomial_product",
    "[3xf32] [4xf32]",
    "[6xf32]",
    "i, j | i | j | i + j",
    MULTIPLY_ADD,
    lambda a, b, s: s + functional.conv_transpose1d(a[None], b[None, None])[0],
    "ij",
)
case(
    "argmax",
    "%x: [3x?xf32]",
    """%low = arith.constant dense<0xFF800000> : [3xf32]
    %zero = arith.constant dense<0> : [3xi64]
    %y:2 = linalg.generic {iterator_types = ["parallel", "reduction"], indexing_maps = [
        affine_map<(i, j) -> (i, j)>, affine_map<(i, j) -> (i)>, affine_map<(i, j) -> (i)>]}
        ins(%x : [3x?xf32]) outs(%low, %zero : [3xf32], [3xi64]) {
    ^bb0(%a: f32, %best: f32, %at: i64):
      %j = linalg.index 1 : index
      %n = arith.index_cast %j : index to i64
      %wins = arith.cmpf ogt, %a, %best : f32
      %b = arith.select %wins, %a, %best : f32
      %c = arith.select %wins, %n, %at : i64
      linalg.yield %b, %c : f32, i64
    } -> ([3xf32], [3xi64])
    return %y#0, %y#1 : [3xf32], [3xi64]""",
    lambda x: tuple(x.max(1)),
)

# Bodies.
generic(
    "wrapped_scalars",
    "[3x4xf32]",
    "[3xf32]",
    "i, j | i, j | i",
    """%w = tensor.from_elements %b : [f32]
    %u = tensor.extract %w[] : [f32]
    %r = arith.addf %u, %a : f32""",
    lambda x, s: s + x.sum(1),
    "j",
)
for _op, _reference in {
    "divui": lambda a, b: (a.byte() // b.byte()).char(),
    "divsi": lambda a, b: torch.div(a, b, rounding_mode="trunc"),
    "ceildivsi": lambda a, b: -(-a.int() // b).char(),
    "remsi": torch.fmod,
    "minui": lambda a, b: torch.minimum(a.byte(), b.byte()).char(),
}.items():
    generic(
        _op,
        "[40xi8]",
        "[40xi8]",
        "i | i | i",
        f"""%one = arith.constant 1 : i8
        %odd = arith.ori %b, %one : i8
        %r = arith.{_op} %a, %odd : i8""",
        lambda a, b, f=_reference: f(a, b | 1),
    )
generic(
    "collatz",
    "[40xi32]",
    "[40xi32]",
    "i | i | i",
    """%c0 = arith.constant 0 : i32
    %c1 = arith.constant 1 : i32
    %start = math.absi %a : i32
    %end:2 = scf.while (%n = %start, %count = %c0) : (i32, i32) -> (i32, i32) {
      %more = arith.cmpi sgt, %n, %c1 : i32
      scf.condition(%more) %n, %count : i32, i32
    } do {
    ^bb0(%n: i32, %count: i32):
      %odd = arith.trunci %n : i32 to i1
      %next = scf.if %odd -> i32 {
        %c3 = arith.constant 3 : i32
        %triple = arith.muli %n, %c3 : i32
        %up = arith.addi %triple, %c1 : i32
        scf.yield %up : i32
      } else {
        %down = arith.shrui %n, %c1 : i32
        scf.yield %down : i32
      }
      %later = arith.addi %count, %c1 : i32
      scf.yield %next, %later : i32, i32
    }
    %r = arith.addi %end#1, %c0 : i32""",
    lambda x, _: torch.tensor([_collatz(abs(n)) for n in x.tolist()]).int(),
)
generic(
    "guarded_read",
    "[6xf32]",
    "[6xf32]",
    "i | i | i",
    """%i = linalg.index 0 : index
    %c2 = arith.constant 2 : index
    %inside = arith.cmpi sge, %i, %c2 : index
    %r = scf.if %inside -> f32 {
      %j = arith.subi %i, %c2 : index
      %e = tensor.extract %t0[%j] : [6xf32]
      scf.yield %e : f32
    } else {
      scf.yield %b : f32
    }""",
    lambda x, out: torch.cat([out[:2], x[:4]]),
)
generic(
    "lookup",
    "[7xi64] [7xf32]",
    "[7xf32]",
    "i | i | i | i",
    """%at = arith.index_cast %a : i64 to index
    %e = tensor.extract %t1[%at] : [7xf32]
    %r = arith.mulf %e, %b : f32""",
    lambda at, x, _: x[at] * x,
)


def _collatz(n):
    return 0 if n <= 1 else 1 + _collatz(3 * n + 1 if n % 2 else n // 2)


# Named ops.
WINDOW = "{strides = dense<2> : [2xi64], dilations = dense<[1, 2]> : [2xi64]}"
named(
    "batch_matmul",
    "batch_matmul",
    "[?x3x4xf32] [?x4x2xf32]",
    "[?x3x2xf32]",
    lambda a, b, c: c + a @ b,
)
named("matvec", "matvec", "[3x?xf64] [?xf64]", "[3xf64]", lambda a, b, c: c + a @ b)
named(
    "integer_matmul",
    "matmul",
    "[3x40xi8] [40x5xi8]",
    "[3x5xi32]",
    lambda a, b, c: c + a.int() @ b.int(),
)
named(
    "half_matmul",
    "matmul",
    "[3x40xf16] [40x5xf16]",
    "[3x5xf32]",
    lambda a, b, c: c + a.float() @ b.float(),
)
named(
    "conv_nchw",
    "conv_2d_nchw_fchw",
    "[?x3x9x10xf32] [4x3x3x2xf32]",
    "[?x4x4x4xf32]",
    lambda x, w, c: c + functional.conv2d(x, w, None, 2, 0, (1, 2)),
    WINDOW,
)
named(
    "depthwise",
    "depthwise_conv_2d_nhwc_hwc",
    "[2x9x10x3xf32] [3x2x3xf32]",
    "[2x4x4x3xf32]",
    lambda x, w, c: (
        c + nhwc(functional.conv2d(nchw(x), w.permute(2, 0, 1)[:, None], None, 2, 0, (1, 2), 3))
    ),
    WINDOW,
)
named(
    "max_pool",
    "pooling_nchw_max",
    "[2x3x9x10xf32] [3x2xf32]",
    "[2x3x4x4xf32]",
    lambda x, _, c: torch.maximum(c, functional.max_pool2d(x, (3, 2), 2, 0, (1, 2))),
    WINDOW,
)
case(
    "whole_ops",
    "%x: [5x6xf32], %e: [6x5xf32], %s: [5xf32]",
    """%t = linalg.transpose ins(%x : [5x6xf32]) outs(%e : [6x5xf32]) permutation = [1, 0]
    %p = linalg.softmax dimension(0) ins(%t : [6x5xf32]) outs(%e : [6x5xf32]) -> [6x5xf32]
    %b = linalg.broadcast ins(%s : [5xf32]) outs(%e : [6x5xf32]) dimensions = [0]
    %m = linalg.map { arith.mulf } ins(%p, %b : [6x5xf32], [6x5xf32]) outs(%e : [6x5xf32])
    %r = linalg.reduce { arith.maximumf } ins(%m : [6x5xf32]) outs(%s : [5xf32]) dimensions = [0]
    return %m, %r : [6x5xf32], [5xf32]""",
    lambda x, _, s: (m := x.T.softmax(0) * s, torch.maximum(s, m.amax(0))),
)
case(
    "pack",
    "%x: [5x6xf32], %e: [2x3x3x2xf32]",
    """%one = arith.constant 1.0 : f32
    %p = linalg.pack %x padding_value(%one : f32) outer_dims_perm = [1, 0] inner_dims_pos = [1, 0]
        inner_tiles = [3, 2] into %e : [5x6xf32] -> [2x3x3x2xf32]
    %u = linalg.unpack %e outer_dims_perm = [1, 0] inner_dims_pos = [1, 0] inner_tiles = [3, 2]
        into %x : [2x3x3x2xf32] -> [5x6xf32]
    return %p, %u : [2x3x3x2xf32], [5x6xf32]""",
    lambda x, e: (
        functional.pad(x, (0, 0, 0, 1), value=1).view(3, 2, 2, 3).permute(2, 0, 3, 1),
        e.permute(1, 3, 0, 2).reshape(6, 6)[:5],
    ),
)

# Tensors, and control flow among them.
case(
    "slices",
    "%x: [6x8xf32], %at: [i64]",
    """%n = tensor.extract %at[] : [i64]
    %i = arith.index_cast %n : i64 to index
    %row = tensor.extract_slice %x[%i, 1] [1, 3] [1, 2] : [6x8xf32] to [3xf32]
    %y = tensor.insert_slice %row into %x[0, %i] [3, 1] [2, 1] : [3xf32] into [6x8xf32]
    return %y : [6x8xf32]""",
    lambda x, i: x.index_put((torch.tensor([0, 2, 4]), i), x[i, 1:7:2]),
)
case(
    "reshapes",
    "%x: [?x6xf32], %fill: [f32]",
    """%c0 = arith.constant 0 : index
    %n = tensor.dim %x, %c0 : [?x6xf32]
    %e = tensor.expand_shape %x [[0], [1, 2]] output_shape [%n, 2, 3] : [?x6xf32] into [?x2x3xf32]
    %c = tensor.collapse_shape %e [[0, 1], [2]] : [?x2x3xf32] into [?x3xf32]
    %v = tensor.extract %fill[] : [f32]
    %p = tensor.pad %c low[%n, 1] high[0, 2] {
    ^bb0(%i: index, %j: index):
      tensor.yield %v : f32
    } : [?x3xf32] to [?x6xf32]
    %y = tensor.concat dim(0) %p, %x : ([?x6xf32], [?x6xf32]) -> [?x6xf32]
    return %y : [?x6xf32]""",
    lambda x, v: torch.cat([functional.pad(x.view(-1, 3) - v, (1, 2, len(x), 0)) + v, x]),
)
case(
    "for_loop",
    "%x: [?x3xf32], %h: [3xf32]",
    """%c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %n = tensor.dim %x, %c0 : [?x3xf32]
    %y = scf.for %i = %c0 to %n step %c1 iter_args(%s = %h) -> [3xf32] {
      %row = tensor.extract_slice %x[%i, 0] [1, 3] [1, 1] : [?x3xf32] to [3xf32]
      %sum = arith.addf %s, %row : [3xf32]
      %next = math.tanh %sum : [3xf32]
      scf.yield %next : [3xf32]
    }
    return %y : [3xf32]""",
    lambda x, h: [h := torch.tanh(h + row) for row in x][-1],
)
case(
    "branch",
    "%x: [?xf32]",
    """%c0 = arith.constant 0 : index
    %c2 = arith.constant 2 : index
    %n = tensor.dim %x, %c0 : [?xf32]
    %long = arith.cmpi ugt, %n, %c2 : index
    %y = scf.if %long -> [?xf32] {
      %e = math.exp %x : [?xf32]
      scf.yield %e : [?xf32]
    } else {
      %s = math.sin %x : [?xf32]
      scf.yield %s : [?xf32]
    }
    return %y : [?xf32]""",
    lambda x: x.exp() if len(x) > 2 else x.sin(),
)
case(
    "tiled_by_forall",
    "%x: [6x4xf32], %out: [6x4xf32]",
    """%y = scf.forall (%i) = (0) to (4) step (2) shared_outs(%o = %out) -> [6x4xf32] {
      %t = tensor.extract_slice %x[%i, 0] [2, 4] [1, 1] : [6x4xf32] to [2x4xf32]
      %e = math.exp %t : [2x4xf32]
      scf.forall.in_parallel {
        tensor.parallel_insert_slice %e into %o[%i, 0] [2, 4] [1, 1] : [2x4xf32] into [6x4xf32]
      }
    }
    return %y : [6x4xf32]""",
    lambda x, out: torch.cat([x[:4].exp(), out[4:]]),
)

# TOSA.
ZERO, SHIFT = (0.0, "[1xf32]"), (0, "[1xi8]")
STEPS = "stride = array<i64: 2, 1>, pad = array<i64: 1, 0, 1, 1>"
CONVOLUTION = f"{STEPS}, dilation = array<i64: 1, 1>, acc_type = f32"


def _padded(x, value=0):
    return functional.pad(nchw(x), (1, 1, 1, 0), value=value)


tosa("add", "add", "[?x1x4xf32] [1x3x4xf32]", "[?x3x4xf32]", torch.add)
tosa("open_sizes", "sub", "[?x4xf32] [?x4xf32]", "[?x4xf32]", torch.sub)
tosa("mul", "mul", "[3x4xi32] [3x1xi32]", "[3x4xi32]", torch.mul, "", [SHIFT])
tosa("sigmoid", "sigmoid", "[3x4xf32]", "[3x4xf32]", torch.sigmoid)
tosa("erf", "erf", "[3x4xf32]", "[3x4xf32]", torch.erf)
tosa("select", "select", "[3x4xi1] [3x4xf32] [1x4xf32]", "[3x4xf32]", torch.where)
tosa(
    "clamp",
    "clamp",
    "[3x4xf32]",
    "[3x4xf32]",
    lambda x: x.clamp(0, 0.5),
    "min_val = 0.0 : f32, max_val = 0.5 : f32",
)
tosa("cast", "cast", "[30xf32]", "[30xi8]", lambda x: x.round().char())
tosa("matmul", "matmul", "[2x3x4xf32] [2x4x5xf32]", "[2x3x5xf32]", torch.bmm, "", [ZERO, ZERO])
tosa("argmax", "argmax", "[3x9xf32]", "[3xi32]", lambda x: x.argmax(1).int(), "axis = 1 : i32")
tosa("max", "reduce_max", "[?x9xf32]", "[1x9xf32]", lambda x: x.amax(0, True), "axis = 0 : i32")
tosa("any", "reduce_any", "[9x2xi1]", "[9x1xi1]", lambda x: x.any(1, True), "axis = 1 : i32")
tosa("reverse", "reverse", "[?x4xf32]", "[?x4xf32]", lambda x: x.flip(0), "axis = 0 : i32")
tosa(
    "transpose",
    "transpose",
    "[2x3x4xf32]",
    "[4x2x3xf32]",
    lambda x: x.permute(2, 0, 1),
    "perms = array<i32: 2, 0, 1>",
)
tosa("reshape", "reshape", "[?x6xf32]", "[?x3xf32]", lambda x: x.view(-1, 3), "", [[-1, 3]])
tosa("slice", "slice", "[5x6xf32]", "[2x3xf32]", lambda x: x[1:3, 2:5], "", [[1, 2], [2, 3]])
tosa("tile", "tile", "[2x3xf32]", "[4x9xf32]", lambda x: x.repeat(2, 3), "", [[2, 3]])
tosa(
    "pad",
    "pad",
    "[2x3xf32]",
    "[3x8xf32]",
    lambda x: functional.pad(x, (2, 3, 1, 0), value=7),
    "",
    [[1, 0, 2, 3], (7.0, "[1xf32]")],
)
tosa(
    "concat",
    "concat",
    "[2x3xf32] [2x1xf32]",
    "[2x4xf32]",
    lambda *xs: torch.cat(xs, 1),
    "axis = 1 : i32",
)
tosa(
    "gather",
    "gather",
    "[1x4x3xf32]",
    "[1x2x3xf32]",
    lambda x: x[:, [3, 1]],
    "",
    [([[3, 1]], "[1x2xi32]")],
)
tosa(
    "conv2d",
    "conv2d",
    "[2x6x5x3xf32] [4x3x3x3xf32] [4xf32]",
    "[2x3x5x4xf32]",
    lambda x, w, b: nhwc(functional.conv2d(_padded(x), nchw(w), b, (2, 1))),
    CONVOLUTION,
    [ZERO, ZERO],
)
tosa(
    "quantized_conv2d",
    "conv2d",
    "[2x6x5x3xi8] [4x3x3x3xi8] [4xi32]",
    "[2x3x5x4xi32]",
    lambda x, w, b: nhwc(functional.conv2d(_padded(x.int() - 3), nchw(w.int() + 2), b, (2, 1))),
    CONVOLUTION.replace("f32", "i32"),
    [(3, "[1xi8]"), (-2, "[1xi8]")],
)
tosa(
    "depthwise_conv2d",
    "depthwise_conv2d",
    "[2x6x5x3xf32] [3x3x3x2xf32] [6xf32]",
    "[2x3x5x6xf32]",
    lambda x, w, b: nhwc(
        functional.conv2d(
            _padded(x), w.permute(2, 3, 0, 1).reshape(6, 1, 3, 3), b, (2, 1), groups=3
        )
    ),
    CONVOLUTION,
    [ZERO, ZERO],
)
tosa(
    "transpose_conv2d",
    "transpose_conv2d",
    "[1x4x5x3xf32] [2x3x3x3xf32] [2xf32]",
    "[1x9x7x2xf32]",
    lambda x, w, b: nhwc(functional.conv_transpose2d(nchw(x), w.permute(3, 0, 1, 2), b, (2, 1))),
    "stride = array<i64: 2, 1>, out_pad = array<i64: 0, 0, 0, 0>, acc_type = f32",
    [ZERO, ZERO],
)
tosa(
    "max_pool2d",
    "max_pool2d",
    "[2x6x5x3xf32]",
    "[2x3x5x3xf32]",
    lambda x: nhwc(functional.max_pool2d(_padded(x, -np.inf), 3, (2, 1))),
    f"{STEPS}, kernel = array<i64: 3, 3>",
)
tosa(
    "avg_pool2d",
    "avg_pool2d",
    "[2x6x5x3xf32]",
    "[2x3x5x3xf32]",
    lambda x: nhwc(functional.avg_pool2d(nchw(x), 3, (2, 1), 1, count_include_pad=False)),
    f"{STEPS}, kernel = array<i64: 3, 3>, acc_type = f32",
    [ZERO, ZERO],
)
tosa(
    "resize",
    "resize",
    "[1x3x4x2xf32]",
    "[1x5x7x2xf32]",
    lambda x: nhwc(functional.interpolate(nchw(x), (5, 7), mode="bilinear", align_corners=True)),
    "mode = #tosa.resize_mode<BILINEAR>",
    [[2, 1, 2, 1], [0, 0], [0, 0]],
)
tosa(
    "rescale",
    "rescale",
    "[40xi32]",
    "[40xi8]",
    lambda x: ((3 * x + 2) // 4 + 5).char(),
    "scale32 = true, rounding_mode = #tosa.rounding_mode<SINGLE_ROUND>, per_channel = false, "
    "input_unsigned = false, output_unsigned = false",
    [(3 << 29, "[1xi32]"), (31, "[1xi8]"), (0, "[1xi32]"), (5, "[1xi8]")],
)
tosa("table", "table", "[9xi8] [256xi8]", "[9xi8]", lambda x, table: table[x.long() + 128])
case(
    "tosa.while_loop",
    "%x: [3xf32]",
    """%one = "tosa.const"() {values = dense<1> : [i32]} : () -> [i32]
    %four = "tosa.const"() {values = dense<4> : [i32]} : () -> [i32]
    %y:2 = "tosa.while_loop"(%one, %x) ({
    ^bb0(%i: [i32], %s: [3xf32]):
      %more = tosa.greater %four, %i : ([i32], [i32]) -> [i1]
      tosa.yield %more : [i1]
    }, {
    ^bb0(%i: [i32], %s: [3xf32]):
      %j = tosa.add %i, %one : ([i32], [i32]) -> [i32]
      %t = tosa.tanh %s : ([3xf32]) -> [3xf32]
      tosa.yield %j, %t : [i32], [3xf32]
    }) : ([i32], [3xf32]) -> ([i32], [3xf32])
    return %y#1 : [3xf32]""",
    lambda x: x.tanh().tanh().tanh(),
)
