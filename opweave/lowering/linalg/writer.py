"""Writes a kernel as a function of linalg ops."""

import functools
from collections.abc import Sequence
from typing import Any

from opweave import dims
from opweave.dialect import convert, mlir, scalar
from opweave.dialect.mlir import ir
from opweave.dialect.scalar import Computed, Loop, Memory, Scalar
from opweave.dialect.types import TensorType
from opweave.dims import Atom, Clamp, Quotient, Size
from opweave.dtypes import DType
from opweave.lowering.linalg import digests, scalars
from opweave.passes.kernel import Kernel, Stage


def _tensor_type(memory: Memory) -> Any:
    return TensorType(scalars.signless(memory.dtype), memory.shape).to_mlir()


def _element_type(dtype: DType) -> Any:
    return mlir.type_(scalars.spelling(dtype))


def _create(name: str, type_: Any, operands: Sequence[Any] = (), **attributes: Any) -> Any:
    return ir.Operation.create(name, [type_], operands, attributes).result


def _constant(node: Scalar) -> Any:
    value = scalars.constant_attribute(node.detail, scalars.spelling(node.dtype))
    return _create("arith.constant", _element_type(node.dtype), value=value)


class _Body:
    """Writes scalars and indices into the current block."""

    def __init__(
        self, tensors: dict[Memory, Any], sizes: dict[str, Any], loops: Sequence[Loop] = ()
    ) -> None:
        self.tensors, self.sizes, self.loops = tensors, sizes, loops
        self.values: dict[Any, Any] = {}

    def _arithmetic(self, name: str, a: Any, b: Any) -> Any:
        return _create(f"arith.{name}", mlir.type_("index"), [a, b])

    def index(self, size: Size) -> Any:
        if size not in self.values:
            if isinstance(size, int):
                value = ir.IntegerAttr.get(mlir.type_("index"), size)
                self.values[size] = _create("arith.constant", mlir.type_("index"), value=value)
            else:
                terms = []
                for monomial, coefficient in dims.ordered_terms(size):
                    factors = [*map(self._atom, monomial)]
                    factors += [self.index(coefficient)] if coefficient != 1 or not monomial else []
                    terms.append(
                        functools.reduce(functools.partial(self._arithmetic, "muli"), factors)
                    )
                self.values[size] = functools.reduce(
                    functools.partial(self._arithmetic, "addi"), terms
                )
        return self.values[size]

    def _atom(self, atom: Atom) -> Any:
        if atom not in self.values:
            index = mlir.type_("index")
            if isinstance(atom, Loop):
                made = _create("linalg.index", index, dim=mlir.integer(self.loops.index(atom)))
            elif isinstance(atom, Computed):
                made = _create("arith.index_cast", index, [self.scalar(atom.scalar)])
            elif isinstance(atom, Quotient):
                made = self._arithmetic(
                    "floordivsi", self.index(atom.dividend), self.index(atom.divisor)
                )
            elif isinstance(atom, Clamp):
                made = self._arithmetic("maxsi", self.index(atom.value), self.index(0))
            else:
                made = self.sizes[atom.text]
            self.values[atom] = made
        return self.values[atom]

    def scalar(self, root: Scalar) -> Any:
        for node in scalar.walk([root], lambda n: () if n in self.values else n.children):
            if node not in self.values:
                self.values[node] = self._node(node, [self.values[arg] for arg in node.args])
        return self.values[root]

    def _node(self, node: Scalar, args: list[Any]) -> Any:
        type_, indices = _element_type(node.dtype), [*map(self.index, node.indices)]
        if node.op == "constant":
            return _constant(node)
        if node.op == "index":
            return _create("arith.index_cast", type_, indices)
        if node.op == "nonnegative":
            at_least = scalars.predicate_attribute("arith.cmpi", "sge")
            return _create("arith.cmpi", type_, [*indices, self.index(0)], predicate=at_least)
        if node.op == "load":
            return self._extract(node, indices, args)
        if node.op == "rarely":
            return _create("arith.select", type_, args, **{"ow.rarely": ir.UnitAttr.get()})
        if node.op in scalars.PREDICATES:
            return _create(
                node.op, type_, args, predicate=scalars.predicate_attribute(node.op, node.detail)
            )
        if node.op == "arith.bitcast" and args[0].type == type_:
            return args[0]
        name, *promises = node.op.split()
        return _create(name, type_, args, **{f"ow.{word}": ir.UnitAttr.get() for word in promises})

    def _extract(self, node: Scalar, indices: list[Any], guard: list[Any]) -> Any:
        type_, operands = _element_type(node.dtype), [self.tensors[node.detail], *indices]
        if not guard:
            return _create("tensor.extract", type_, operands)
        branch = ir.Operation.create("scf.if", [type_], guard, regions=2)
        with ir.InsertionPoint(branch.regions[0].blocks.append()):
            ir.Operation.create("scf.yield", [], [_create("tensor.extract", type_, operands)])
        with ir.InsertionPoint(branch.regions[1].blocks.append()):
            ir.Operation.create("scf.yield", [], [_constant(scalar.constant(0, node.dtype))])
        return branch.result


class _Writer:
    def __init__(self, tensors: dict[Memory, Any], sizes: dict[str, Any]) -> None:
        self.tensors, self.sizes = tensors, sizes
        self.top = _Body(tensors, sizes)

    def _blank(self, memory: Memory, initial: Scalar | None = None) -> Any:
        sizes = [self.top.index(size) for size in memory.shape if not isinstance(size, int)]
        if initial is None:
            return _create("tensor.empty", _tensor_type(memory), sizes)
        return _create("tensor.splat", _tensor_type(memory), [_constant(initial), *sizes])

    def _generic(self, stage: Stage, values: Sequence[Scalar]) -> Any:
        """A generic that gives `values` at each point, or for a reduction combines them."""
        loops, reduced = stage.loops, stage.inner if stage.kind == "reduce" else ()
        kept = [loop.dim for loop in loops if loop not in reduced]
        axes: dict[Size, Any] = {loop.dim: ir.AffineDimExpr.get(i) for i, loop in enumerate(loops)}
        extents: dict[Size, Size] = {loop.dim: loop.extent for loop in loops}

        def is_plain(load: Scalar) -> bool:
            pairs = zip(load.indices, load.detail.shape, strict=True)
            return not load.args and all(extents.get(i) == n or (i, n) == (0, 1) for i, n in pairs)

        plain = [load for load in stage.loads() if is_plain(load)]
        ins, indices = [self.tensors[load.detail] for load in plain], [x.indices for x in plain]
        if any(all(loop.dim not in at for at in indices) for loop in reduced):
            # linalg takes each loop's extent from an operand.
            ins.append(self._blank(Memory(DType.bool, tuple(loop.extent for loop in reduced))))
            indices.append(tuple(loop.dim for loop in reduced))
        shape = tuple(extents[i] for i in kept)
        outs = [self._blank(Memory(value.dtype, shape), stage.initial) for value in values]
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
            "ow.loops": convert.encode([loop.number for loop in loops]),
        }
        generic = ir.Operation.create(
            "linalg.generic", [x.type for x in outs], ins + outs, attributes, regions=1
        )
        block = generic.regions[0].blocks.append(*(x.type.element_type for x in ins + outs))
        body, arguments = _Body(self.tensors, self.sizes, loops), list(block.arguments)
        body.values.update(zip(plain, arguments, strict=False))
        with ir.InsertionPoint(block):
            for holds, number in stage.checks:
                ir.Operation.create(
                    "cf.assert", [], [body.scalar(holds)], {"msg": convert.encode(str(number))}
                )
            results = [body.scalar(value) for value in values]
            if reduced:
                results = [_create(stage.combine, results[0].type, [arguments[-1], results[0]])]
            ir.Operation.create("linalg.yield", [], results)
        return generic.results

    def stage(self, stage: Stage, destination: Any) -> Any:
        offsets = [scalar.index(stage.offset)] * (stage.kind == "scatter")
        results = list(self._generic(stage, [stage.value, *offsets]))
        if stage.kind in ("map", "reduce"):
            return results[0]
        attributes: dict[str, Any] = {"along": [stage.loops.index(loop) for loop in stage.inner]}
        if stage.kind == "scan":
            attributes |= {"exclusive": stage.exclusive, "reverse": stage.reverse}
        elif stage.kind == "scatter":
            attributes["combine"], results = stage.combine, [destination, *results]
        encoded = {name: convert.encode(value) for name, value in attributes.items()}
        return _create(f"ow.kernel_{stage.kind}", _tensor_type(stage.target), results, **encoded)


def write_kernel(module: Any, name: str, kernel: Kernel) -> Any:
    """Appends to `module` a function that takes the inputs, and then an index for each dim."""
    described: dict[str, Any] = {"sizes": kernel.sizes}
    if kernel.shared:
        described["shared"] = [loop.number for loop in kernel.shared]
    if kernel.panel:
        described["panel"] = kernel.panel
    if band := kernel.band:
        described["band"] = [band.loop.number, band.low, band.high]
    description = ir.DictAttr.get({key: convert.encode(value) for key, value in described.items()})
    inputs = [*map(_tensor_type, kernel.inputs), *[mlir.type_("index")] * len(kernel.sizes)]
    outputs = [*map(_tensor_type, kernel.outputs)]
    block = mlir.create_function(module, name, inputs, outputs, **{"ow.kernel": description})
    arguments = list(block.arguments)
    tensors = dict(zip(kernel.inputs, arguments, strict=False))
    writer = _Writer(tensors, dict(zip(kernel.sizes, arguments[len(tensors) :], strict=True)))
    with ir.InsertionPoint(block):
        for stage in kernel.stages:
            tensors[stage.target] = writer.stage(stage, arguments[0] if arguments else None)
        ir.Operation.create("func.return", [], [tensors[memory] for memory in kernel.outputs])
    digests.stamp(block.owner)
    return block.owner
