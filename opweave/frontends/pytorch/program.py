"""What AOTAutograd calls in place of one of its graphs."""

import threading
import weakref
from collections.abc import Sequence
from contextlib import nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch._functorch._aot_autograd.autograd_cache import BypassAOTAutogradCache, FXGraphCacheMiss
from torch._inductor.output_code import OutputCode
from torch.fx import GraphModule, Node
from torch.utils._python_dispatch import _disable_current_modes

from opweave.frontends.pytorch import caching, reports
from opweave.frontends.pytorch.flow import example_of
from opweave.frontends.pytorch.footprint import Footprint
from opweave.frontends.pytorch.frozen import frozen_positions
from opweave.frontends.pytorch.linalg_errors import unwrap_checks
from opweave.frontends.pytorch.options import Options
from opweave.frontends.pytorch.schedule import Schedule
from opweave.frontends.pytorch.scheduling import schedule_of

aten = torch.ops.aten

MOST_SHORT_LIVED = 2  # Weights that are made anew for each call are cheaper to pass than to pack.


@dataclass
class Trace:
    """One compile of Dynamo's graph, and what it finds out while AOTAutograd traces that."""

    options: Options
    tag: str | None
    footprint: Footprint
    misjudged: list[reports.Fallback]  # For each op that Dynamo had the wrong strides of.


tracing: ContextVar[Trace] = ContextVar("tracing")


@dataclass
class _Instance:
    """A graph with the weights of one snapshot."""

    schedule: Schedule
    owners: list[weakref.ref[Any]]
    calls: int = 0


class Program(OutputCode):  # type: ignore[misc]
    """A graph from AOTAutograd. It is compiled at its first call, which brings any weights."""

    def __init__(self, module: GraphModule, kind: str, trace: Trace) -> None:
        unwrap_checks(module)
        self._kind, self._trace, self._captured = kind, trace, _lift_captured(module)
        self._key = trace.tag and caching.key_for(module, kind, trace.tag)
        self._begin(module)

    def _begin(self, source: GraphModule | Schedule) -> None:
        self._source = source
        # AOTAutograd then passes one list. Its wrappers copy only the instance's own attributes.
        self._boxed_call = True
        # By the identities of their weights. Dynamo gives equal modules the same graph.
        self._instances: dict[tuple[int, ...], _Instance] = {}
        self._short_lived = 0
        self._lock = threading.Lock()

    def prepare_for_serialization(self) -> None:
        """PyTorch calls this on a copy, which it then puts in its cache."""
        if self._captured:
            raise BypassAOTAutogradCache("the graph reads a tensor that is not an argument")
        del self._source, self._instances, self._lock

    def post_compile(self, *unused: Any) -> None:
        """PyTorch calls this on what it has found in its cache, in place of tracing."""
        with _disable_current_modes():
            schedule = caching.find(self._key or "")
        if schedule is None:
            raise FXGraphCacheMiss
        self._begin(schedule)
        vars(tracing.get()).update(vars(self._trace))

    def __call__(self, args: list[Any]) -> Any:
        args += self._captured
        # AOTAutograd runs a first call in a mode of its own, which rejects any subclass of tensor.
        with _disable_current_modes() if torch._C._len_torch_dispatch_stack() else nullcontext():
            with self._lock:
                instance = self._instance(args)
                instance.calls += 1
            return instance.schedule.run(args)

    def _instance(self, args: Sequence[Any]) -> _Instance:
        positions = frozen_positions(args) if self._trace.options.freeze else []
        key = tuple([id(args[at]) for at in positions])
        if key not in self._instances and self._short_lived > MOST_SHORT_LIVED:
            positions, key = [], ()  # A snapshot can be passed like any other arguments.
        if key not in self._instances:
            schedule = self._compile({at: args[at] for at in positions})
            reports.publish(schedule.summary)
            owners = [weakref.ref(args[at], lambda _: self._forget(key)) for at in positions]
            self._instances[key] = _Instance(schedule, owners)
        return self._instances[key]

    def _forget(self, key: tuple[int, ...]) -> None:
        """Frees the packed weights of a snapshot that is gone."""
        if instance := self._instances.pop(key, None):
            self._short_lived += instance.calls == 1

    def _compile(self, frozen: dict[int, Any]) -> Schedule:
        if isinstance(self._source, Schedule):
            return self._source
        if self._key and (found := caching.find(self._key)):
            return found
        schedule = schedule_of(self._source, self._kind, frozen, self._trace.options)
        if self._key:
            caching.keep(self._key, schedule)
        return schedule


def _lift_captured(module: GraphModule) -> list[Any]:
    """Makes a last argument of each real tensor that tracing came upon, which may yet change."""
    graph, captured = module.graph, []
    for node in graph.find_nodes(op="get_attr"):
        if isinstance(tensor := example_of(node), torch.Tensor) and not _is_literal(node, tensor):
            with graph.inserting_before(next(n for n in graph.nodes if n.op != "placeholder")):
                argument = graph.placeholder(f"captured{node.name}")
            argument.meta["val"] = tensor
            node.replace_all_uses_with(argument)
            graph.erase_node(node)
            captured.append(tensor)
    return captured


def _is_literal(node: Node, tensor: Any) -> bool:
    """Whether `torch.tensor` made it. `torch.from_numpy` looks alike, but borrows its storage."""
    is_fresh = all(user.target is aten.lift_fresh_copy.default for user in node.users)
    return is_fresh and bool(tensor.untyped_storage().resizable())
