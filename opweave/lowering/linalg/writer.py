"""Writes a kernel as a function of linalg ops.

A stage is a `linalg.generic`, in which an access that is no plain indexing map is a
`tensor.extract`. A sequence is an `scf.for` around a generic. A scan, a scatter or a sort is one of
our own ops after its generic or, where only upstream dialects will do, such a loop as well.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from opweave import dims
from opweave.dialect import mlir
from opweave.dialect.core import scalar
from opweave.dialect.core.combiners import Combiner
from opweave.dialect.core.scalar import Loop, Memory, Rewriter, Scalar
from opweave.dialect.mlir import create, ir
from opweave.dialect.text.attributes import encode
from opweave.dims import Size
from opweave.dtypes import DType
from opweave.kernel.loops import new_loop
from opweave.kernel.stages import Kernel, Stage, extent_of, offset_of
from opweave.lowering.linalg.body import Body, constant, for_loop, tensor_type
from opweave.lowering.linalg.sequences import as_sequence, slice_loops

_WIDENINGS = ("arith.extf", "arith.extsi", "arith.extui")


def _beneath_unary_ops(x: Scalar) -> Scalar:
    while len(x.args) == 1 and x.op != "load":
        x = x.args[0]
    return x


def _is_nearly_a_matmul(stage: Stage) -> bool:
    """Whether it is a sum of products of two loads, but for unary ops that a matmul lacks.

    MLIR overlooks such ops in a generic whose operands are the two, and drops them.
    """
    product = _beneath_unary_ops(stage.value)
    if stage.kind != "reduce" or len(product.args) != 2:
        return False
    factors = [x.args[0] if x.op in _WIDENINGS else x for x in product.args]
    loads = [*map(_beneath_unary_ops, factors)]
    return all(x.op == "load" for x in loads) and (product is not stage.value or factors != loads)


class _Writer:
    def __init__(
        self, kernel: Kernel, tensors: dict[Memory, Any], sizes: dict[Any, Any], only_upstream: bool
    ) -> None:
        self.kernel, self.only_upstream = kernel, only_upstream
        self.tensors, self.sizes, self.top = tensors, sizes, Body(tensors, sizes)

    def _blank(self, dtype: DType, shape: Sequence[Size], initial: Scalar | None = None) -> Any:
        type_, sizes = tensor_type(dtype, shape), self.top.open_sizes(shape)
        empty = create("tensor.empty", type_, sizes)
        if initial is None:
            return empty
        value = constant(initial)
        parts = {"operandSegmentSizes": ir.DenseI32ArrayAttr.get([1, 1])}
        fill = ir.Operation.create("linalg.fill", [type_], [value, empty], parts, regions=1)
        with ir.InsertionPoint(block := fill.regions[0].blocks.append(value.type, value.type)):
            ir.Operation.create("linalg.yield", [], [block.arguments[0]])
        return fill.result

    def _checks(self, body: Body, stage: Stage) -> None:
        for holds, number in stage.checks:
            body.check(holds, self.kernel.messages[number])

    def _generic(self, stage: Stage, values: Sequence[Scalar]) -> list[Any]:
        """A generic that gives `values` at each point, or for a reduction combines them."""
        loops, reduced = stage.loops, stage.inner if stage.kind == "reduce" else ()
        kept = [loop.dim for loop in loops if loop not in reduced]
        axes: dict[Size, Any] = {loop.dim: ir.AffineDimExpr.get(i) for i, loop in enumerate(loops)}
        extents: dict[Size, Size] = {loop.dim: loop.extent for loop in loops}

        def is_plain(load: Scalar) -> bool:
            pairs = zip(load.indices, load.detail.shape, strict=True)
            return not load.args and all(extents.get(i) == n or (i, n) == (0, 1) for i, n in pairs)

        plain = [] if _is_nearly_a_matmul(stage) else [*filter(is_plain, stage.loads())]
        ins, indices = [self.tensors[load.detail] for load in plain], [x.indices for x in plain]
        if any(all(loop.dim not in at for at in indices) for loop in reduced):
            # linalg takes each loop's extent from an operand.
            ins.append(self._blank(DType.bool, [loop.extent for loop in reduced]))
            indices.append(tuple(loop.dim for loop in reduced))
        shape, initial = [extents[i] for i in kept], stage.neutral if reduced else None
        outs = [self._blank(value.dtype, shape, initial) for value in values]
        axes[0] = ir.AffineConstantExpr.get(0)
        maps = [
            ir.AffineMap.get(len(loops), 0, [axes[i] for i in at])
            for at in (*indices, *[kept] * len(outs))
        ]
        kinds = [
            f"#linalg.iterator_type<{'reduction' if loop in reduced else 'parallel'}>"
            for loop in loops
        ]
        attributes = {
            "indexing_maps": ir.ArrayAttr.get([*map(ir.AffineMapAttr.get, maps)]),
            "iterator_types": ir.ArrayAttr.get([*map(mlir.attribute, kinds)]),
            "operandSegmentSizes": ir.DenseI32ArrayAttr.get([len(ins), len(outs)]),
        }
        generic = ir.Operation.create(
            "linalg.generic", [x.type for x in outs], ins + outs, attributes, regions=1
        )
        block = generic.regions[0].blocks.append(*(x.type.element_type for x in ins + outs))
        body, arguments = Body(self.tensors, self.sizes, loops), list(block.arguments)
        body.values.update(zip(plain, arguments, strict=False))
        with ir.InsertionPoint(block):
            self._checks(body, stage)
            results = [body.scalar(value) for value in values]
            if reduced:
                results = [create(stage.combine, results[0].type, [arguments[-1], results[0]])]
            ir.Operation.create("linalg.yield", [], results)
        return list(generic.results)

    def _reduced(self, stage: Stage) -> Any:
        """A reduction, whose result for no terms is spelled out where MLIR could lose it.

        MLIR folds `total * 0` and its like among integers. It then drops the initial value of a
        generic whose body no longer reads it, though that is the result if there are no terms.
        """
        target, (total,) = stage.target, self._generic(stage, [stage.value])
        last = extent_of(stage.inner) - 1
        if target.dtype.is_float() or stage.combiner is Combiner.ADD or dims.is_nonnegative(last):
            return total
        self.tensors[target] = total
        found = scalar.load(target, [loop.dim for loop in stage.outer])
        value = scalar.select(scalar.nonnegative(last), found, stage.neutral)
        return self._generic(Stage("map", target, stage.outer, 0, value), [value])[0]

    def _in_turn(self, stage: Stage, target: Any) -> Any:
        """One loop, of which each trip stores as large a slice of `target` as it can."""
        stage = as_sequence(stage)
        walkers = slice_loops(stage)
        together = tuple(loop for loop in walkers if loop)
        others = [loop for loop in (*stage.outer, *stage.inner) if loop not in together]
        trip = Loop.named("trip", extent_of(others))
        positions = dims.unflatten(trip.dim, [loop.extent for loop in others])
        now = Rewriter(dict(zip(others, positions, strict=True)))
        index = [*map(now.index, stage.index)]
        part = replace(stage.rewritten(now), kind="map", loops=together, inner=())

        def step(opened: dict[Any, Any], held: Any) -> Any:
            inner = _Writer(self.kernel, self.tensors | {stage.target: held}, opened, True)
            (values,) = inner._generic(part, [part.value])
            return inner.top.insert_slice(values, held, index, walkers)

        if not others:
            return step(self.sizes, target)
        stop = Body({}, self.sizes).index(trip.extent)
        return for_loop(stop, target, lambda i, held: step(self.sizes | {trip: i}, held))

    def _sort_by_counting(self, stage: Stage) -> Any:
        """Each position goes to its rank: the number of keys that come before its own."""
        shape = tuple(loop.extent for loop in stage.loops)
        keys, ranks, order = (Memory(DType.int64, shape) for _ in range(3))
        self.tensors[keys] = self._generic(stage, [stage.value])[0]
        if not stage.inner:
            return self._blank(DType.int64, keys.shape, scalar.index(0))
        (own,), at = stage.inner, [loop.dim for loop in stage.loops]
        rival, mine = new_loop(self.kernel, own.extent), scalar.load(keys, at)
        theirs = Rewriter({own: rival.dim})(mine)
        is_ahead = (theirs < mine) | (theirs.eq(mine) & scalar.nonnegative(own.dim - rival.dim - 1))
        count = is_ahead.convert(DType.int64)
        counting = Stage("reduce", ranks, (*stage.loops, rival), 0, count, (rival,), Combiner.ADD)
        self.tensors[ranks] = self._generic(counting, [count])[0]
        place = Rewriter({own: scalar.as_index(scalar.load(ranks, at))}).index(
            offset_of(stage.loops)
        )
        storing = Stage("scatter", order, stage.loops, place, scalar.index(own.dim))
        self.tensors[order] = self._in_turn(storing, self._blank(DType.int64, shape))
        if shape == stage.target.shape:
            return self.tensors[order]
        first = (*stage.outer, new_loop(self.kernel, stage.sorted_count))
        value = scalar.load(order, [loop.dim for loop in first])
        return self._generic(Stage("map", stage.target, first, 0, value), [value])[0]

    def stage(self, stage: Stage) -> Any:
        target, kind = stage.target, stage.kind
        if kind == "reduce":
            return self._reduced(stage)
        if kind == "map":
            return self._generic(stage, [stage.value])[0]
        first = [self.tensors[x] for x in self.kernel.inputs[: self.kernel.is_in_place]]
        if self.only_upstream and kind == "sort":
            return self._sort_by_counting(stage)
        if self.only_upstream or kind == "sequence":
            return self._in_turn(
                stage, first[0] if first else self._blank(target.dtype, target.shape)
            )
        options: dict[str, Any] = {"along": [*map(stage.loops.index, stage.inner)]}
        values = [stage.value]
        if kind == "scan":
            options |= {
                "combine": stage.combine,
                "exclusive": stage.exclusive,
                "reverse": stage.reverse,
            }
        elif kind == "scatter":
            options, values = {"combine": stage.combine}, [stage.value, scalar.index(stage.offset)]
        mlir.load_ow()
        operands, type_ = (
            first + self._generic(stage, values),
            tensor_type(target.dtype, target.shape),
        )
        if kind == "sort" and stage.sorted_count != extent_of(stage.inner):
            operands.append(self.top.index(stage.sorted_count))
        return create(
            f"ow.kernel_{kind}", type_, operands, **{k: encode(v) for k, v in options.items()}
        )


def write_kernel(module: Any, name: str, kernel: Kernel, only_upstream: bool = False) -> None:
    """Appends to `module` a function that takes the inputs, and then an index for each dim."""
    inputs, outputs = (
        [tensor_type(x.dtype, x.shape) for x in memories]
        for memories in (kernel.inputs, kernel.outputs)
    )
    inputs += [mlir.type_("index")] * len(kernel.sizes)
    # A launch is no use of a symbol, so upstream passes would remove a private kernel.
    marks = {"sym_visibility": encode("private")} if only_upstream else {"ow.kernel": encode(None)}
    block = mlir.create_function(module, name, inputs, outputs, **marks)
    arguments, names = iter(block.arguments), map(dims.Symbol.intern, kernel.sizes)
    tensors = {memory: next(arguments) for memory in kernel.inputs}
    writer = _Writer(kernel, tensors, dict(zip(names, arguments, strict=True)), only_upstream)
    with ir.InsertionPoint(block):
        for stage in kernel.stages:
            writer.tensors[stage.target] = writer.stage(stage)
        ir.Operation.create("func.return", [], [writer.tensors[x] for x in kernel.outputs])
