"""The symbolic sizes of an exported program's arguments: their names, and what they must obey."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._sympy.functions import IsNonOverlappingAndDenseIndicator
from torch.utils._sympy.printers import PythonPrinter

from opweave.dsl import Dim, Value, ops
from opweave.frontends.pytorch.flow import example_of
from opweave.frontends.pytorch.guards import read_guard
from opweave.frontends.pytorch.sizes import SYMBOLIC, Size, Sizes

aten = torch.ops.aten


def shape_env_of(program: ExportedProgram) -> Any:
    for example in map(example_of, program.graph.find_nodes(op="placeholder")):
        for number in example.shape if isinstance(example, torch.Tensor) else [example]:
            if isinstance(number, SYMBOLIC):
                return number.node.shape_env
    return ShapeEnv()


def _expression(number: Any) -> Any:
    return number.node.expr if isinstance(number, SYMBOLIC) else sympy.sympify(number)


def _names(shape_env: Any) -> dict[Any, str]:
    """What the user called each symbol. A program that was loaded from a file does not know."""
    given = shape_env.source_name_to_debug_name
    names = {
        shape_env.replace(symbol): name
        for symbol, sources in shape_env.var_to_sources.items()
        for source in sources
        if (name := given.get(source.name, source.name)).isidentifier()
    }
    taken = set(names.values())
    return {s: f"{s}_" for s in shape_env.var_to_range if str(s) in taken} | names


def _sources(program: ExportedProgram, examples: Sequence[Any]) -> dict[str, Any]:
    """The arguments under each name by which a guard may reach them."""
    args, kwargs = program.call_spec.in_spec.unflatten(examples)
    names = program.module_call_graph[0].signature.forward_arg_names or []
    positional = (name for name in names if name not in kwargs)
    found: dict[str, Any] = dict(zip(positional, args, strict=False)) | kwargs
    starred: dict[str, Any] = {}
    for name, example in found.items():
        if parts := re.fullmatch(r"(.+)_(\d+)", name):  # One of `*args`.
            starred.setdefault(parts[1], {})[int(parts[2])] = example
    mentioned = re.findall(r"L\['(\w+)'\]", " ".join(program._guards_code))
    return dict.fromkeys(mentioned, kwargs) | {"flat_args": examples} | starred | found


def _unsqueezed(program: ExportedProgram) -> Iterator[Any]:
    """The sizes that a `squeeze` keeps because they are not 1."""
    for node in program.graph.nodes:
        if getattr(node.target, "overloadpacket", None) in (aten.squeeze, aten.squeeze_):
            shape = example_of(node.args[0]).shape
            axes = node.args[1] if len(node.args) > 1 and shape else range(len(shape))
            yield from (_expression(shape[i]) for i in ([axes] if isinstance(axes, int) else axes))


class InputSizes:
    """`arguments` are the user's inputs of `program`, after any decomposition of it."""

    def __init__(self, program: ExportedProgram, arguments: Sequence[Node]) -> None:
        self._program, self._arguments = program, arguments
        self._shape_env = shape_env_of(program)
        self._labels = _names(self._shape_env)  # How messages spell each symbol.
        self._symbols: dict[Any, Any] = {s: Dim(name) for s, name in self._labels.items()}
        self._known: set[Any] = set()
        self._own_dims: dict[tuple[Node, int], Dim] = {}
        axes = [
            (node, axis, _expression(size))
            for node in arguments
            if isinstance(example := example_of(node), torch.Tensor)
            for axis, size in enumerate(example.shape)
        ]
        whole = {size for _, _, size in axes if size.is_Symbol}
        for node, axis, size in axes:
            if size.is_Symbol:
                self._known.add(size)
                self._labels.setdefault(size, f"{node.name}.shape[{axis}]")
            elif not (size.free_symbols <= whole and size.is_polynomial()):
                self._own_dims[node, axis] = Dim(f"{node.name}_{axis}")
                self._solve(size, self._own_dims[node, axis], whole)

    def _solve(self, size: Any, dim: Dim, whole: set[Any]) -> None:
        """Finds `n` from an axis of `2 * n + 1`, if no axis is `n` itself."""
        if len(size.free_symbols) == 1 and size.is_polynomial() and sympy.degree(size) == 1:
            (symbol,) = size.free_symbols
            if symbol not in whole | self._known:
                self._known.add(symbol)
                self._symbols[symbol] = (dim - int(size.subs(symbol, 0))) // int(size.coeff(symbol))

    def shape(self, node: Node) -> list[Size]:
        """As the graph declares it."""
        example, sizes = example_of(node), Sizes(self._symbols)
        return [
            self._own_dims[node, axis] if (node, axis) in self._own_dims else sizes.size(size)
            for axis, size in enumerate(example.shape)
        ]

    def checked(self, inputs: Mapping[Node, Value]) -> Sizes:
        """Traces the checks of the inputs, and gives the sizes to trace the program with."""
        sizes, known, labels = Sizes(self._symbols), set(self._known), dict(self._labels)
        given: list[tuple[str, Any, Any]] = []
        for node, value in inputs.items():
            if isinstance(example := example_of(node), SYMBOLIC):
                if (symbol := example.node.expr).is_Symbol and symbol not in known:
                    sizes.scalars[symbol], labels[symbol] = value, node.name
                    known.add(symbol)
                else:
                    given.append((node.name, value, symbol))
        for (node, axis), dim in self._own_dims.items():
            given.append(
                (f"{node.name}.shape[{axis}]", dim, example_of(node).shape[axis].node.expr)
            )

        def spelled(expression: Any) -> str:
            text = PythonPrinter().doprint(expression)
            by_name = {str(symbol): label for symbol, label in labels.items()}
            return re.sub(r"\w+", lambda word: by_name.get(word[0], word[0]), text)

        for label, value, expression in given:
            message = f"the program was exported for {label} == {spelled(expression)}"
            ops.check(ops.equal(value, sizes.expression(expression)), message)
        for condition in dict.fromkeys(self._conditions()):
            # The others are about data, and have assertions, or about strides.
            if condition.free_symbols <= known and condition is not sympy.true:
                message = f"the program was exported for {spelled(condition)}"
                ops.check(sizes.expression(condition), message)
        return sizes

    def _conditions(self) -> Iterator[Any]:
        program, examples = self._program, [*map(example_of, self._arguments)]
        numbers = {_expression(x) for x in examples if isinstance(x, torch.SymInt)}
        for size, bounds in program.range_constraints.items():
            # PyTorch traces as if every size were 2 or more, but lets a program run on 0 and 1.
            if bounds.lower > 2 or (size in numbers and bounds.lower.is_Integer):
                lowest = bounds.lower if bounds.lower > 2 else min(bounds.lower, 0)
                yield sympy.Ge(self._shape_env.replace(size), lowest, evaluate=False)
            if bounds.upper.is_Integer:
                yield sympy.Le(self._shape_env.replace(size), bounds.upper)
        for guard in self._shape_env.guards:
            if not guard.expr.has(IsNonOverlappingAndDenseIndicator):
                yield self._shape_env.replace(guard.expr)
        sources = _sources(program, examples)
        yield from (_expression(read_guard(code, sources)) for code in program._guards_code)
        yield from (sympy.Ne(size, 1) for size in _unsqueezed(program) if size.free_symbols)
