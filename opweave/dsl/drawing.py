"""A picture of a graph: a box of ops for each kernel, and an arrow for each tensor."""

import html
import itertools
import os
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from opweave.compiler import compiling
from opweave.dialect import ops
from opweave.dialect.core.definition import DEFINITIONS
from opweave.dialect.core.graph import Function
from opweave.dialect.core.nodes import Block, Op, Value
from opweave.errors import Source
from opweave.passes.analysis.traits import ALIASES, VIEWS
from opweave.passes.fusion.grouping import Group, partition

KERNEL, HOST, ARGUMENT, WEIGHT = "#cfe2f7", "#fbe7c0", "#d5ecd0", "#e8e8e8"
WIDEST_SOURCE = 56  # Characters.
_FREE = (*VIEWS, ops.constant_op, ops.size_op, ops.iota_op)  # In a kernel, they are only indexing.


@dataclass(frozen=True)
class Drawing:
    """The result of `g.draw(*args)`. A notebook shows it inline."""

    svg: str = field(repr=False)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes it as an SVG file."""
        Path(path).write_text(self.svg, encoding="utf-8")

    def _repr_svg_(self) -> str:
        return self.svg


def _text(value: object) -> str:
    """As Graphviz's HTML labels take it. They expand backslashes, and refuse control characters."""
    printable = "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(value))
    return html.escape(printable.replace("\\", "\\\\")) or " "


def _source_row(source: Source) -> str:
    shown = textwrap.shorten(f"{source.line}: {source.text}", WIDEST_SOURCE, placeholder=" ...")
    return f'<td colspan="2" align="left"><font color="#777777">{_text(shown)}</font></td>'


def _rows(members: Sequence[Op]) -> Iterator[str]:
    """The ops with their types, under the lines that they come from."""
    for source, run in itertools.groupby(members, lambda op: op.source):
        if source:
            yield _source_row(source)
        for op in run:
            types = ", ".join(str(x.type) for x in op.results)
            cells = f"  {op.definition.name}", types
            yield "".join(f'<td align="left">{_text(cell)}</td>' for cell in cells)


def _members(region: Block) -> list[Op]:
    inside = [op for op in region.walk() if not op.regions]
    return [op for op in inside if op.definition not in _FREE] or inside


class _Painter:
    def __init__(self, canvas: Any, kernels: Iterator[str]) -> None:
        self.canvas, self.kernels = canvas, kernels
        self.nodes: dict[Value, str] = {}  # The box that each value comes from.
        self.serials = itertools.count()

    def box(self, parent: Any, title: str, colour: str, rows: Sequence[str] = ()) -> str:
        head = f'<td colspan="2" bgcolor="{colour}"><b>{_text(title)}</b></td>'
        table = "".join(f"<tr>{row}</tr>" for row in (head, *rows))
        label = f'<<table cellborder="0" cellspacing="0" bgcolor="white">{table}</table>>'
        parent.add_node(name := f"box{next(self.serials)}", label=label)
        return name

    def arrows(self, values: Sequence[Value], target: str, **style: str) -> None:
        for x in dict.fromkeys(values):
            self.canvas.add_edge(self.nodes[x], target, label=f"< {_text(x.type)}>", **style)

    def block(self, parent: Any, block: Block) -> None:
        for op in block.ops:
            if op.definition in ALIASES:
                self.nodes[op.result] = self.nodes[op.operands[0]]
                continue
            if op.definition is ops.fusion:
                count = sum(isinstance(step, Group) for step in partition(op.regions[0]))
                title = ", ".join(itertools.islice(self.kernels, count))
                node = self.box(parent, title, KERNEL, [*_rows(_members(op.regions[0]))])
            else:
                rows = [_source_row(op.source)] if op.source else []
                node = self.box(parent, op.definition.name, HOST, rows)
                self.regions(parent, op, node)
            self.arrows(op.operands, node)
            self.nodes |= dict.fromkeys(op.results, node)

    def regions(self, parent: Any, op: Op, node: str) -> None:
        """A frame for each region, which takes its arguments from `node` and yields to it."""
        names = [p.name for p in DEFINITIONS[op.definition.name].parameters if p.role == "region"]
        for name, region in zip(names, op.regions, strict=True):
            label = f"{op.definition.name}: {name}"
            frame = parent.add_subgraph(name=f"cluster{next(self.serials)}", label=label)
            self.nodes |= dict.fromkeys(region.args, node)
            self.block(frame, region)
            self.arrows(region.outputs, node, style="dashed")


def draw(traced: Function, labels: Sequence[str]) -> Drawing:
    """The fused form of a function whose inputs are called `labels`."""
    try:
        import pygraphviz
    except ImportError as error:
        error.add_note("Drawing a graph needs pygraphviz, which the extra opweave[draw] has.")
        raise

    canvas = pygraphviz.AGraph(name="graph", directed=True, strict=False, ranksep=0.3)
    font = {"fontname": "monospace", "fontsize": 10}
    canvas.graph_attr.update(font, style="dashed", labeljust="l")
    canvas.node_attr.update(font, shape="plain")
    canvas.edge_attr.update(font, arrowsize=0.7)

    fused, launched = (compiling.lowered(traced, x).functions[0] for x in ("fused", "linalg"))
    painter = _Painter(
        canvas, (op.kernel for op in launched.body.walk() if op.definition is ops.launch)
    )
    titles = [(label, ARGUMENT) for label in labels] + [
        (", ".join(weight.names) + " (prepared)" * bool(weight.prepared_by), WEIGHT)
        for weight in fused.weights
    ]
    for x, (title, colour) in zip(fused.body.args, titles, strict=True):
        painter.nodes[x] = painter.box(canvas, title, colour)
    painter.block(canvas, fused.body)
    for number, x in enumerate(fused.body.outputs):
        painter.arrows([x], painter.box(canvas, f"result {number}", ARGUMENT))
    return Drawing(canvas.draw(format="svg", prog="dot").decode())
