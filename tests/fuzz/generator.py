"""The Hypothesis strategy for programs."""

import re
from dataclasses import replace

from hypothesis import assume
from hypothesis import strategies as st

from fuzz import control, layers, library, matrices, statements
from fuzz.program import COMPLEX, FLOATS, INTEGERS, Program
from fuzz.writer import Writer


def _kinds(module, names):
    return [getattr(module, name) for name in names.split()]


# A program draws on a few families only, so that the ops of each meet one another often.
FAMILIES = {
    "elementwise": _kinds(statements, "binary unary function compare select cast create pair"),
    "views": _kinds(statements, "permute reshape broadcast subscript pad join"),
    "layout": _kinds(statements, "permute reshape repeat subscript window band split roll join"),
    "indices": _kinds(statements, "gather gather scatter scatter ragged"),
    "reductions": _kinds(statements, "reduce reduce reduce cumsum rank"),
    "rows": _kinds(layers, "softmax normalize") + _kinds(statements, "reduce"),
    "products": _kinds(layers, "matmul matmul matmul attention"),
    "images": _kinds(layers, "convolution convolution convolution pool pool fold resize"),
    "others": _kinds(layers, "quantized fourier loss")
    + _kinds(statements, "random custom collective")
    + _kinds(matrices, "factorize"),
    "library": _kinds(library, "function move reduce layer"),
    "buffers": _kinds(control, "load store store_slice store_slice update"),
    "control": _kinds(control, "cond cond loop loop scan call"),
}
EVERYWHERE = _kinds(statements, "binary binary binary function permute subscript reshape")
# For each call, the sizes of two symbolic dims. The last are as small as the program allows.
SIZES = [[(11, 6), (20, 37), (13, 16)], [(64, 9), (35, 70), (18, 131)], [(1, 2), (2, 1), (0, 3)]]


@st.composite
def programs(draw, size=4, static=False, tame=False, without=()):
    """Programs of about `size` statements, which a derivative suits if they are `tame`."""

    def choose(options):
        return draw(st.sampled_from(options))

    calls = [{}, {}]
    if not static and choose([False, False, True]):
        calls = [dict(zip("nm", choose(sizes), strict=True)) for sizes in SIZES]
    kinds = list(EVERYWHERE)
    for _ in range(choose([1, 2, 2, 3])):
        family = [kind for kind in FAMILIES[choose([*FAMILIES])] if kind.__name__ not in without]
        kinds += family * (12 // len(family))
    common = ["f64"] if tame else [*FLOATS, *["f32"] * 4]
    main = choose(common * 3 + (["c128"] if tame else [*INTEGERS, *COMPLEX, *COMPLEX]))
    dtypes = [main] * 4 + [choose(common), choose([*INTEGERS, "bool"])]
    program = Program({}, calls, [], [], seed=draw(st.integers(0, 255)))
    writer = Writer(draw, program, kinds, dtypes, tame)
    writer.write(draw(st.integers(1, 2 * size - 1)))
    outputs = writer.unused()
    if extra := writer.chance(0.3) and writer.find(prefixes="xv"):
        outputs.append(extra.name)
    assume(writer.lines)
    used = set(re.findall(r"\w+", " ".join([*writer.lines, *outputs])))
    inputs = {name: x for name, x in program.inputs.items() if name in used}
    return replace(program, inputs=inputs, lines=writer.lines, outputs=outputs)
