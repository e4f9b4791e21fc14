"""Lets a later process skip AOTAutograd and our own tracing.

PyTorch's cache maps Dynamo's graph to AOTAutograd's wrappers, which hold only a key for each of
our graphs. Under that key, our own cache has the schedule, once the graph has run.
"""

import contextlib
import io
import operator
import pickle
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
import xxhash
from torch._functorch import config
from torch._inductor import codecache
from torch.fx import GraphModule

from opweave.compiler.executables import Packed
from opweave.frontends.pytorch.flow import example_of, source_of
from opweave.frontends.pytorch.options import Options
from opweave.frontends.pytorch.schedule import Schedule
from opweave.lowering.schedules import forced
from opweave.runtime import cache
from opweave.runtime.cpu.machine import Machine
from opweave.runtime.cpu.memory_checks import checks_memory
from opweave.runtime.executable import Executable


def _nodes(module: GraphModule) -> Iterator[Any]:
    return (n for x in module.modules() if isinstance(x, GraphModule) for n in x.graph.nodes)


def _digest(*parts: Any) -> str:
    return xxhash.xxh3_128_hexdigest(repr(parts).encode(errors="surrogatepass"))


def tag_for(module: GraphModule, options: Options, *facts: Any) -> str | None:
    """What a compile of Dynamo's graph depends on, beyond what PyTorch's own key holds.

    It is None for what is not kept: a snapshot's code, and a GPU's.
    """
    is_off = cache.folder() is None or torch.compiler.config.force_disable_caches or forced.get()
    if is_off or options.freeze or options.device != "cpu":
        return None
    cpu = Machine.host(), torch.backends.cpu.get_cpu_capability()
    build = cache.compiler_version(), torch.__version__, cpu, checks_memory()
    return _digest(build, options, facts, [*map(source_of, _nodes(module))])


@contextlib.contextmanager
def under_tag(tag: str) -> Iterator[None]:
    """The entry is written at once, since these settings are gone by the first backward pass."""
    with (
        config.patch(bundled_autograd_cache=True, force_non_lazy_backward_lowering=True),
        torch.compiler.config.patch(cache_key_tag=torch.compiler.config.cache_key_tag + tag),
        # For the key, PyTorch would import all of Inductor's code generators, which takes a second.
        mock.patch.object(codecache, "init_backend_registration", lambda: None),
    ):
        yield


def key_for(module: GraphModule, kind: str, tag: str) -> str:
    """Of an ATen graph."""

    def described(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        is_dense = value.layout is torch.strided and not value.is_nested
        layout = (value.shape, value.stride(), value.storage_offset()) if is_dense else value.layout
        return layout, value.dtype, value.device, value.is_conj(), value.is_neg()

    nodes = [*_nodes(module)]
    examples = [example_of(n) for n in nodes if n.op != "get_attr"]
    constants = [example_of(n) for n in nodes if n.op == "get_attr"]
    elements = [(described(x), x.tolist()) for x in constants if isinstance(x, torch.Tensor)]
    mode = torch._guards.detect_fake_mode(examples)
    ranges = mode and mode.shape_env and mode.shape_env.var_to_range
    graph = [(n.name, n.op, n._pretty_print_target(n.target), n.args, n.kwargs) for n in nodes]
    return _digest(
        tag, kind, graph, torch.fx.node.map_aggregate(examples, described), elements, ranges
    )


def _op_named(name: str) -> Any:
    return operator.attrgetter(name)(torch.ops)


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Executable):
            return Packed.load, (Packed.of(value),)
        if isinstance(value, torch._ops.OpOverload):
            return _op_named, (str(value),)
        if isinstance(value, torch._ops.HigherOrderOperator | GraphModule | torch.ScriptObject):
            raise pickle.PicklingError
        return NotImplemented


def keep(key: str, schedule: Schedule) -> None:
    """A schedule that leaves PyTorch something which cannot be pickled is not kept."""
    with contextlib.suppress(pickle.PicklingError, TypeError, AttributeError):
        _Pickler(data := io.BytesIO()).dump(schedule)
        cache.keep(key, data.getvalue())


def find(key: str) -> Schedule | None:
    return pickle.loads(data) if (data := cache.find(key)) else None
