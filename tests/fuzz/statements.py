"""Statements on tensors of any shape. Each function writes one, or is refused and undone."""

from fuzz.program import COMPLEX, FLOATS, INEXACT, INTEGERS, NUMBERS, PARTS, REALS
from fuzz.rounding import require
from opweave import dsl
from opweave.dsl import ops

WITH_AXES, MATRICES = range(1, 6), range(2, 6)


@dsl.register_kernel("fuzz.mirror")
def _mirror(at, x, y):
    mirrored = x[x.shape[0] - 1 - at[0], *at[1:]]
    return ops.where(mirrored > y[at], mirrored, -y[at])


def unary(w):
    x = w.pick()
    if x.dtype == "bool":
        return w.let(f"ops.logical_not({x})")
    names = "negate abs sign " + ("conj real imag angle" if x.dtype in COMPLEX else "relu")
    names += " round is_nan is_inf stop_gradient" if x.dtype in INEXACT else " bitwise_not"
    names += " floor trunc" * (x.dtype in FLOATS)
    return w.let(f"ops.{w.choose(names.split())}({x})")


def function(w):
    x = w.pick(INEXACT)
    names = "tanh exp sin cos expm1 sqrt rsqrt log log1p acos atanh"
    names += " sigmoid erf erfc silu gelu" * (x.dtype in FLOATS)
    name = w.choose(names.split())
    if name in ("sqrt", "rsqrt", "log", "log1p") and x.dtype in FLOATS and not w.chance(0.2):
        x = f"ops.abs({x})"
    mode = f", '{w.choose(['none', 'tanh', 'quick'])}'" * (name == "gelu")
    w.let(f"ops.{name}({x}{mode})")


def _operands(w, x):
    if x.dtype != "bool" and w.chance(0.15):
        return w.shuffled([x, w.scalar(x.dtype)])
    if w.chance(0.05):
        return x, x
    return w.shuffled([x, w.partner(x, w.dtype() if w.chance(0.15) else None)])


def _are_real(*operands):
    return not any(getattr(x, "dtype", None) in COMPLEX for x in operands)


def binary(w):
    x = w.pick()
    if x.dtype == "bool":
        return w.let(f"ops.logical_{w.choose(['and', 'or', 'xor'])}({x}, {w.partner(x)})")
    a, b = _operands(w, x)
    names = "add add add sub sub mul mul mul div pow".split()
    names += "max min mod floor_divide".split() * _are_real(a, b)
    if all(getattr(y, "dtype", x.dtype) in INTEGERS for y in (a, b)):
        names += [f"bitwise_{name}" for name in "and or xor left_shift right_shift".split()]
    return w.let(f"ops.{w.choose(names)}({a}, {b})")


def compare(w):
    a, b = _operands(w, w.pick(NUMBERS))
    names = ["equal", "not_equal"] + ["greater", "greater_equal"] * _are_real(a, b)
    return w.let(f"ops.{w.choose(names)}({a}, {b})")


def _positions(w, x):
    axis = w.axis(x)
    return f"ops.range(0, {x}.shape[{axis}])[{', '.join([':'] + ['None'] * (x.rank - axis - 1))}]"


def select(w):
    x = w.pick()
    match w.integer(0, 3):
        case 0:
            test = w.partner(x, "bool")
        case 1:
            test = compare(w)
        case 2:
            test = f"{_positions(w, x)} + {w.integer(-2, 2)} >= {_positions(w, x)}"
        case _:
            test = f"{_positions(w, x)} {w.choose(['% 3', '// 2', '* -2 + 9'])} < {w.integer(0, 3)}"
    w.let("ops.where({}, {}, {})".format(test, *_operands(w, x)))


def cast(w):
    w.let(w.cast(w.pick(), w.choose(w.dtypes)))


def pair(w):
    x = w.pick(PARTS.values())
    w.let("ops.complex({}, {})".format(*w.shuffled([x, w.partner(x)])))


def create(w):
    x = w.pick()
    choices = [
        f"ops.full({x}.shape, {w.scalar(x.dtype)}, {x.dtype})",
        f"ops.zeros_like({x})",
        f"ops.cast(ops.shape_to_tensor([*{x}.shape, 3]), {x.dtype})",
    ]
    w.let(w.choose(choices) if w.chance(0.5) else f"ops.cast({_positions(w, x)}, {x.dtype})")


def permute(w):
    x = w.pick(ranks=MATRICES)
    if w.chance(0.5):
        return w.let(f"ops.transpose({x}, -1, {w.integer(0, x.rank - 2)})")
    return w.let(f"ops.permute({x}, {w.shuffled(range(x.rank))})")


def reshape(w):
    x = w.pick(ranks=WITH_AXES)
    sizes, axis = [f"{x}.shape[{i}]" for i in range(x.rank)], w.axis(x)
    match w.integer(0, 4):
        case 0:
            sizes[axis : axis + 2] = [" * ".join(sizes[axis : axis + 2])]
        case 1:
            size = x.static(axis)
            factor = w.choose([n for n in range(1, size + 1) if size % n == 0])
            sizes[axis : axis + 1] = [str(factor), str(size // factor)]
        case 2:
            sizes = w.shuffled(sizes)
        case 3:
            return w.let(f"ops.unsqueeze({x}, {axis})")
        case _:
            return w.let(f"ops.squeeze({x}, {x.shape.index(1)})")
    return w.let(f"ops.reshape({x}, [{', '.join(sizes)}])")


def broadcast(w):
    x = w.pick()
    sizes = [w.choose([3, 17]) if n == 1 else f"{x}.shape[{i}]" for i, n in enumerate(x.shape)]
    sizes = [w.choose([2, 1, 5])] * (1 not in x.shape) + sizes
    w.let(f"ops.broadcast_to({x}, [{', '.join(map(str, sizes))}])")


def repeat(w):
    x = w.pick(ranks=WITH_AXES)
    if w.chance(0.5):
        return w.let(f"ops.tile({x}, {[w.choose([1, 2, 3]) for _ in x.shape]})")
    return w.let(f"ops.repeat_interleave({x}, {w.integer(1, 3)}, {w.axis(x)})")


def subscript(w):
    x = w.pick(ranks=WITH_AXES)
    choices = ": : : ::-1 1: :-1 ::2 1::3 ::-2 :3 -2: 2:5 0 -1 at".split()
    parts = [w.choose(choices) for _ in range(w.axis(x) + 1)]
    parts = [str(w.indices(x.shape[i], [])) if p == "at" else p for i, p in enumerate(parts)]
    # NumPy takes a rank-0 array for an index array, which moves axes.
    w.let(f"ops.slice_tensor({x}, [{parts[0]}])" if parts[0][0] in "xw" else _indexed(x, parts))


def _indexed(x, parts):
    return f"{x}[{', '.join(parts)}]"


def window(w):
    """A slice that starts where the data says."""
    x = w.pick(ranks=WITH_AXES)
    axis = w.axis(x)
    size = w.integer(1, min(x.static(axis), 9))
    start = w.new("u8", [], "index", min(x.shape[axis] - size + 1, 99))
    start = w.let(f"ops.cast({start}, i64)", prefix="s")
    part = f"(slice({start}, {start} + {size}), {size})"
    w.let(f"ops.slice_tensor({x}, [{'slice(None), ' * axis}{part}])")


def pad(w):
    x = w.pick(ranks=WITH_AXES)
    paddings = [w.choose([0, 0, 1, 2, 9]) for _ in range(2 * x.rank)]
    w.let(f"ops.pad({x}, {paddings}, value={w.scalar(PARTS.get(x.dtype, x.dtype))})")


def band(w):
    x, widths = w.pick(ranks=MATRICES), [w.choose([None, 0, 1]) for _ in range(2)]
    require(all(isinstance(n, tuple) or n > 1 for n in x.shape[-2:]))
    w.let(f"ops.band_part({x}, {widths[0]}, {widths[1]}, {w.chance(0.3)})")


def join(w):
    x = w.pick(ranks=WITH_AXES)
    axis, name = w.axis(x), w.choose(["concat", "concat", "stack"])
    parts = [x]
    for _ in range(w.choose([1, 1, 2, 3])):
        size = w.length() if name == "concat" and w.chance(0.3) else x.shape[axis]
        parts.append(w.like(x.dtype, [*x.shape[:axis], size, *x.shape[axis + 1 :]]))
    w.let(f"ops.{name}([{', '.join(map(str, w.shuffled(parts)))}], {axis})")


def split(w):
    x = w.pick(ranks=WITH_AXES)
    axis = w.axis(x)
    require(x.static(axis))
    w.let(f"ops.chunk({x}, 2, {axis})", count=2)


def roll(w):
    x = w.pick(ranks=WITH_AXES)
    axis = w.axis(x)
    ends = [_indexed(x, [":"] * axis + [part]) for part in ("1:", ":1")]
    require(x.static(axis))
    w.let(f"ops.concat([{', '.join(ends)}], {axis})")


def _index_shape(w, x, axis):
    return [*x.shape[:axis], w.choose([x.shape[axis], 1, 5, 19]), *x.shape[axis + 1 :]]


def gather(w):
    x = w.pick(ranks=WITH_AXES)
    axis = w.axis(x)
    match w.integer(0, 3):
        case 0:
            at = w.indices(x.shape[axis], _index_shape(w, x, axis))
            return w.let(f"ops.take_along_axis({x}, {at}, {axis})")
        case 1:
            return w.let(f"ops.gather_nd({x}, {_tuples(w, x)})")
        case 2:
            y = w.like(w.dtype(REALS), x.shape)
            at = f"ops.{w.choose(['argmax', 'argmin'])}({y}, {axis})"
            return w.let(f"ops.take_along_axis({x}, {at}, {axis})")
    at = w.indices(x.shape[axis], w.choose([[w.length()], [x.shape[axis]], [2, 3], []]))
    return w.let(f"ops.gather({x}, {at}, {axis})")


def _tuples(w, x):
    depth = w.integer(1, min(x.rank, 2))
    bound = x.shape[0] if depth == 1 else min(x.static(0), x.static(1))
    return w.indices(bound, [w.length(), depth])


def scatter(w):
    x = w.pick(NUMBERS, WITH_AXES)
    if w.chance(0.25):
        at = _tuples(w, x)
        updates = w.like(x.dtype, [at.shape[0], *x.shape[at.shape[1] :]])
        return w.let(f"ops.scatter_nd({x}, {updates}, {at})")
    shape = _index_shape(w, x, axis := w.axis(x))
    updates, at = w.like(x.dtype, shape), w.indices(x.shape[axis], shape)
    return w.let(f"ops.{w.choose(['scatter', 'scatter_add'])}({x}, {updates}, {at}, {axis})")


def ragged(w):
    """Sizes that depend on the data. A tensor of such a size is named r, and is only summed."""
    x = w.pick(NUMBERS, WITH_AXES)
    size = w.fresh("count")
    match w.integer(0, 3):
        case 0:
            mask = w.like("bool", x.shape)
            return w.let(f"ops.masked_scatter({x}, {mask}, {w.like(x.dtype, x.shape)}, '{size}')")
        case 1:
            found = w.let(f"ops.nonzero({x}, '{size}')", prefix="r")
        case 2:
            found = w.let(f"{x}[{w.like('bool', x.shape[: w.axis(x) + 1])}]", prefix="r")
        case _:
            counts = f"ops.cast({w.new('u8', x.shape[:1], 'index', 4)}, i64)"
            found = w.let(f"ops.repeat_interleave({x}, {counts}, 0, '{size}')", prefix="r")
    return w.chance(0.5) and w.let(f"ops.sum({found}, 0)")


def reduce(w):
    x = w.pick(NUMBERS, WITH_AXES)
    axes = tuple(sorted(w.shuffled(range(x.rank))[: w.choose([1, 1, 1, 2, 3])]))
    for y in [x] + [w.like(x.dtype, x.shape)] * w.chance(0.25):
        name = w.choose(["sum", "sum", "mean"] + ["max", "min", "var"] * _are_real(x))
        total = w.let(f"ops.{name}({y}, axis={axes}{', correction=0' * (name == 'var')})")
    if w.chance(0.4):
        w.let(f"ops.{w.choose(['sub', 'mul', 'equal'])}({x}, {total})")


def cumsum(w):
    x = w.pick(NUMBERS, WITH_AXES)
    w.let(f"ops.cumsum({x}, {w.axis(x)}, {w.chance(0.3)}, {w.chance(0.3)})")


def rank(w):
    x = w.pick(REALS, WITH_AXES)
    axis = w.axis(x)
    match w.integer(0, 2):
        case 0:
            w.let(f"ops.{w.choose(['argmax', 'argmin'])}({x}, {axis})")
        case 1:
            w.let(f"ops.top_k({x}, {w.choose([1, 2, 5])}, {axis})", count=2)
        case _:
            w.let(f"ops.sort({x}, {axis}, {w.chance(0.5)})", count=2)


def random(w):
    x, key = w.pick(), w.new("i64", [])
    if x.dtype in FLOATS:
        return w.let(f"ops.dropout({x}, {key}, 0.25)")
    return w.let(f"ops.random_bits({key}, {x}.shape, {w.dtype(INTEGERS)})")


def custom(w):
    x = w.pick(REALS, WITH_AXES)
    y = w.like(x.dtype, x.shape)
    w.let(f"ops.custom('fuzz.mirror', None, [{x}, {y}], [like({x})])[0]")


def collective(w):
    x = w.pick(REALS, WITH_AXES)
    parts = [
        f"ops.transfer_to({y}, cpus[{i}])" for i, y in enumerate([x, w.like(x.dtype, x.shape)])
    ]
    call = w.choose(["allreduce([{}, {}], cpus)", f"allgather([{{}}, {{}}], cpus, {w.axis(x)})"])
    w.let(f"ops.transfer_to(ops.{call.format(*parts)}[1], {x}.device)")
