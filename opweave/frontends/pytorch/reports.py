"""What ran compiled, what fell back to PyTorch, and why."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from opweave.errors import OpweaveError, Source

FALLBACK_HINT = 'With options={"fallback": True} it runs in PyTorch.'

_log = logging.getLogger("opweave.pytorch")
_logged: set[str] = set()
_open: list["Report"] = []  # Not per thread: autograd runs backward graphs on threads of its own.


class UnsupportedError(OpweaveError, NotImplementedError):
    """A PyTorch op has no lowering for these arguments."""


@dataclass(frozen=True)
class Fallback:
    """An op, or a whole graph, that runs in PyTorch."""

    op: str
    reason: str
    source: Source | None

    def __str__(self) -> str:
        place = f" ({self.source.file}:{self.source.line})" if self.source else ""
        return f"{self.op}: {self.reason}{place}"

    def error(self, hint: str) -> UnsupportedError:
        return UnsupportedError(f"cannot compile {self.op}: {self.reason}", hint, self.source)


@dataclass(frozen=True)
class Region:
    """ATen ops that were compiled together, and the kernels that they became."""

    ops: tuple[str, ...]
    kernels: tuple[str, ...]


@dataclass(frozen=True)
class Partition:
    """One graph from PyTorch, as the regions and fallbacks that run in turn."""

    kind: str  # "inference", "forward" or "backward".
    steps: tuple[Region | Fallback, ...]


@dataclass(eq=False)
class Report:
    """The graphs that were compiled while it was open."""

    graphs: list[Partition] = field(default_factory=list)

    @property
    def regions(self) -> list[Region]:
        return [step for graph in self.graphs for step in graph.steps if isinstance(step, Region)]

    @property
    def fallbacks(self) -> list[Fallback]:
        return [step for graph in self.graphs for step in graph.steps if isinstance(step, Fallback)]

    def __str__(self) -> str:
        lines = []
        for number, graph in enumerate(self.graphs):
            lines.append(f"graph {number} ({graph.kind})")
            lines += [
                f"  region    ops: {len(step.ops)}, kernels: {len(step.kernels)}"
                if isinstance(step, Region)
                else f"  fallback  {step}"
                for step in graph.steps
            ]
        return "\n".join(lines)


@contextmanager
def reporting() -> Iterator[Report]:
    """Collects a report of each graph that is compiled, which happens at its first call."""
    _open.append(report := Report())
    try:
        yield report
    finally:
        _open.remove(report)


def publish(partition: Partition) -> None:
    for report in _open:
        report.graphs.append(partition)
    for step in partition.steps:
        if isinstance(step, Fallback) and step.op not in _logged:
            _logged.add(step.op)
            _log.warning("opweave falls back to PyTorch for %s", step)
