"""`dsl.graph`: trace, compile, cache and run."""

from __future__ import annotations

import contextlib
import functools
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple, overload

import optree

from opweave import trees
from opweave.compiler import compiling, executables, tuning
from opweave.devices import DeviceRef, parse_device
from opweave.dialect import ops
from opweave.dialect.core import graph as ir_graph
from opweave.dialect.core import promotion, python_floats
from opweave.dialect.core.cloning import Cloner, renamed_dims
from opweave.dialect.core.graph import Function, scope
from opweave.dialect.core.nodes import Value
from opweave.dialect.core.types import Type
from opweave.dialect.ops.custom.kernels import forget_bodies, kernels_in
from opweave.dims import Size, symbols
from opweave.dsl import tracing
from opweave.dsl.replay import replay
from opweave.dsl.signatures import Form, Parameters
from opweave.errors import ArgumentError, DerivativeError
from opweave.lowering.schedules import forcing
from opweave.passes.debugging.nans import check_nans
from opweave.runtime.call.convention import Convention
from opweave.runtime.call.linking import Linked
from opweave.runtime.executable import Executable
from opweave.runtime.gpu.discovery import APIS
from opweave.runtime.locks import ForgottenOnFork
from opweave.runtime.memory.array import Buffer, is_mutable
from opweave.runtime.memory.snapshots import Snapshots
from opweave.runtime.memory.weights import Weight
from opweave.runtime.profile import Event, Profile

if TYPE_CHECKING:
    from opweave.compiler.user_passes import UserPasses
    from opweave.dsl.drawing import Drawing

PROFILED_CALLS = 7


class CacheInfo(NamedTuple):
    hits: int
    misses: int
    maxsize: int | None
    currsize: int


class Traced(NamedTuple):
    function: Function
    results: optree.PyTreeSpec
    weights: dict[str, Weight | None]  # None if one was not supplied.


def _never(*args: Any) -> None:
    return None


def _user_passes(entries: Sequence[Any]) -> UserPasses:
    from opweave.compiler.user_passes import UserPasses  # Late: it imports the compiler proper.

    return UserPasses(entries)


class GraphFunction:
    """A function that is compiled once for each signature that it is called with."""

    def __init__(
        self,
        fn: Callable[..., Any],
        inputs: Sequence[Any] | None,
        device: str | DeviceRef,
        weights: Mapping[str, Any] | None,
        static_argnames: Sequence[str],
        passes: Sequence[Any] = (),
    ) -> None:
        if not callable(fn):
            raise ArgumentError(f"dsl.graph takes a function, not {fn!r}")
        functools.update_wrapper(self, fn, updated=())
        self._function, self._place, self._named = fn, device, dict(weights or {})
        # Whichever GPU it is, the graph calls it `DeviceRef.GPU()`.
        self._device = DeviceRef.from_device(device)
        self._device = DeviceRef.GPU() if self._device.is_gpu() else self._device
        self._name = getattr(fn, "__name__", type(fn).__name__)
        self._parameters = Parameters(fn, self._name, inputs, static_argnames, self._device)
        self._pass_list = [passes] if isinstance(passes, str) else list(passes)
        self._passes = _user_passes(self._pass_list) if self._pass_list else None
        self._executables: dict[Any, Executable] = {}
        self._snapshots = Snapshots()
        self._lock = ForgottenOnFork()
        self._direct: Callable[..., Any] = _never
        self._last: tuple[Form, Executable] | None = None
        self._calls_that_missed = self._hits_without_a_call = 0

    def __repr__(self) -> str:
        return f"<graph {self._name}>"

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        """As a method, it is a graph of its own for each instance."""
        if instance is None:
            return self
        slot = f"_graph_{id(self)}"  # Not its name, which a subclass's graph may have too.
        made = vars(instance).get(slot)
        if made is None or made._function.__self__ is not instance:  # A copy has the original's.
            method, parameters = types.MethodType(self._function, instance), self._parameters
            made = vars(instance)[slot] = GraphFunction(
                method,
                parameters.inputs,
                self._place,
                self._named,
                [*parameters.statics],
                self._pass_list,
            )
        return made

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if scope.blocks:
            return self._call_traced(args, kwargs, "")
        if not (kwargs or scope.finds_nans) and (result := self._direct(*args)) is not None:
            return result
        leaves, form = self._parameters.split(args, kwargs)
        if (last := self._last) and last[0] == form and (done := last[1]._try(leaves)):
            return done[0]
        executable, missed = self._executable(leaves, form)
        self._last = form, executable
        self._direct = (
            not (form.keywords or self._parameters.statics or form.finds_nans)
            and executable._direct
        ) or _never
        calls = executable._entry.calls
        try:
            return executable._run(leaves)
        finally:
            self._calls_that_missed += missed and executable._entry.calls > calls

    def compile(self, *args: Any, **kwargs: Any) -> Executable:
        """The executable for these arguments or types. `inputs` can stand in for them."""
        executable, missed = self._executable(*self._split_examples(args, kwargs))
        self._hits_without_a_call += not missed
        return executable

    def mlir(self, *args: Any, stage: str = "traced", **kwargs: Any) -> str:
        """The IR for these arguments at `"traced"`, `"fused"`, `"linalg"` or `"target"`."""
        function, _ = self._trace_examples(args, kwargs)
        kind = parse_device(self._place)[0]
        on_gpu = kind if kind in APIS else "cuda"
        return compiling.printed(
            function, stage, on_gpu if compiling.gpus_of(function) or kind in APIS else "cpu"
        )

    def draw(self, *args: Any, **kwargs: Any) -> Drawing:
        """A picture of the kernels for these arguments, with the ops and shapes in each."""
        from opweave.dsl import drawing  # Late, because it imports the compiler proper.

        function, form = self._trace_examples(args, kwargs)
        return drawing.draw(function, self._parameters.labels(form))

    def profile(self, *args: Any, **kwargs: Any) -> Profile:
        """Times each kernel, as the median of a few calls. Buffers are left as they are."""
        timed, run = self._timed(*self._parameters.split(args, kwargs))
        runs = [run() for _ in range(1 + PROFILED_CALLS)]  # The first one warms the caches.
        return Profile(runs[1:], timed._linked.program.schedules)

    def tune(self, *args: Any, **kwargs: Any) -> Profile:
        """Times each kernel's candidate schedules on these arguments, and keeps the winners.

        Later calls use them, as do later processes through the disk cache. It gives the profile of
        the tuned graph. Buffers are left as they are.
        """
        leaves, form = self._parameters.split(args, kwargs)
        trials = tuning.time_candidates(lambda: self._timed(leaves, form)[1])
        key = form, *self._parameters.types(leaves, form)
        with forcing(tuning.winners(trials), keep=True):
            with self._lock.held:
                tuned, old = (
                    self._assemble(self._trace(*key), form, key[2]),
                    self._executables.get(key),
                )
                self._hits_without_a_call += old._entry.calls if old else 0
                self._executables[key] = tuned
                self._direct, self._last = _never, None
            return self.profile(*args, **kwargs)

    def _timed(self, leaves: Sequence[Any], form: Form) -> tuple[Executable, tuning.Run]:
        """A copy that times its launches, and what calls it on copies of the buffers."""
        events: list[Event] = []
        inputs, scalars = self._parameters.types(leaves, form)
        with self._lock.held:
            plain = self._assemble(self._trace(form, inputs, scalars), form, scalars)
        timed = executables.timed(plain, events)

        def run() -> list[Event]:
            events.clear()
            timed._run([Buffer(x, x._device_name) if is_mutable(x) else x for x in leaves])
            return events[:]

        return timed, run

    def cache_info(self) -> CacheInfo:
        """How many calls found a compiled signature, and how many signatures were compiled."""
        calls = sum(executable._entry.calls for executable in self._executables.values())
        hits = calls - self._calls_that_missed + self._hits_without_a_call
        return CacheInfo(hits, len(self._executables), None, len(self._executables))

    def _split_examples(
        self, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> tuple[list[Any], Form]:
        declared = self._parameters.inputs
        if not args and declared:
            if any(entry is None for entry in trees.leaves(declared, none_is_leaf=True)):
                raise ArgumentError(
                    f"{self._name} needs example arguments, since inputs leaves some out"
                )
            args = declared
        return self._parameters.split(tuple(args), kwargs)

    def _trace_examples(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Function, Form]:
        leaves, form = self._split_examples(args, kwargs)
        with self._lock.held:
            return self._trace(form, *self._parameters.types(leaves, form)).function, form

    def _trace(
        self,
        form: Form,
        inputs: Sequence[Type],
        scalars: Sequence[type | None],
        device: DeviceRef | None = None,
    ) -> Traced:
        def body(*args: Value) -> Any:
            leaves = [
                promotion.weaken(x) if weak else x for x, weak in zip(args, scalars, strict=True)
            ]
            return form.apply(self._checked_function, leaves)

        name = self._name if self._name.isidentifier() else "main"
        self._snapshots.begin_trace()
        forget_bodies()
        recorder = tracing.Recorder(self._named, self._snapshots)
        with ir_graph.changed(graphs=(*scope.graphs, self)):
            function, results = tracing.trace(name, body, inputs, device or self._device, recorder)
        if form.finds_nans and not scope.blocks:
            function = check_nans(function)
        if self._passes:
            function = self._passes(function)
        return Traced(function, results, recorder.arrays)

    def _checked_function(self, *args: Any, **kwargs: Any) -> Any:
        self._parameters.check_call(args, kwargs)
        return self._function(*args, **kwargs)

    def _executable(self, leaves: Sequence[Any], form: Form) -> tuple[Executable, bool]:
        """The executable for a call, and whether it had to be compiled."""
        key = form, *self._parameters.types(leaves, form)
        with self._lock.held:
            if key in self._executables:
                return self._executables[key], False
            self._executables[key] = self._assemble(self._trace(*key), form, key[2])
            return self._executables[key], True

    def _assemble(self, traced: Traced, form: Form, scalars: tuple[type | None, ...]) -> Executable:
        function, results, weights = traced
        sources = {name: self._supplied(name, weight) for name, weight in weights.items()}
        keywords = self._parameters.keywords(form)
        convention = Convention(
            self._name, form.tree, results, self._parameters.labels(form), scalars, keywords
        )
        executable = executables.assemble(function, self._link(function), convention, sources)
        self._snapshots.keep_traced()
        for kernel in kernels_in(function.body):  # Another thread may have traced its body for us.
            kernel.users.add(self)
        return executable

    def _link(self, function: Function) -> Linked:
        return compiling.link(function, self._place)

    def forget_code(self) -> None:
        """Drops every compiled signature, so that the next call traces the function again."""
        with self._lock.held:
            self._executables, self._direct, self._last = {}, _never, None
            self._calls_that_missed = self._hits_without_a_call = 0

    def _supplied(self, name: str, weight: Weight | None) -> Weight:
        if weight is None:
            raise ArgumentError(
                f"{self._name}: the weight {name!r} was not supplied", "Pass it in weights=."
            )
        return weight

    def _call_traced(self, args: Sequence[Any], kwargs: dict[str, Any], prefix: str) -> Any:
        """Emits this graph as a subgraph of the one that is being traced."""
        leaves, form = self._parameters.split(tuple(args), kwargs)
        declared, labels = self._parameters.declared(form), self._parameters.labels(form)
        values = [
            promotion.as_value(x, t.dtype) if t else promotion.as_argument(x)
            for x, t in zip(leaves, declared, strict=True)
        ]
        sizes: dict[str, Size] = {}
        for label, type_, value in zip(labels, declared, values, strict=True):
            if type_ is not None:
                self._parameters.match(label, type_, value.type, sizes)
        if all(name == size for name, size in sizes.items()):
            sizes = {}
        # It is traced with the dims that it declares, which are then replaced by the caller's.
        inner = [
            t and sizes and x.type.with_shape(t.shape)
            for x, t in zip(values, declared, strict=True)
        ]
        if self._passes:
            return self._call_through_passes(form, values)
        structures = []

        def body(*stand_ins: Value) -> list[Value]:
            replaced = iter(stand_ins)
            given = [next(replaced) if type_ else x for x, type_ in zip(values, inner, strict=True)]
            with scope.recorder.subgraph(prefix, self._named, self._snapshots):
                returned = promotion.as_values(form.apply(self._checked_function, given))
                results, tree = tracing.flatten_results(python_floats.split(returned))
            structures.append(tree)
            return results

        block = ir_graph.build([type_ for type_ in inner if type_], body)
        outer = symbols(*(size for x in (*values, *block.captures()) for size in x.shape))
        cloner = Cloner(renamed_dims(block, set() if sizes else outer) | sizes)
        actual = [x for x, type_ in zip(values, inner, strict=True) if type_]
        region = ir_graph.build([], lambda: cloner.inline(block, actual))
        return python_floats.joined(structures[0].unflatten(ops.call_op(region, self._name)))

    def _call_through_passes(self, form: Form, values: Sequence[Value]) -> Any:
        """Passes work on whole functions, so this is traced apart, for the caller's types."""
        if self._passes and self._passes.lowers and scope.derivatives:
            raise DerivativeError(
                f"the passes of {self._name} lower it, which loses what a derivative goes by",
                "Give passes= to the graph that takes the derivative.",
            )
        scalars = [float if x.is_weak else None for x in values]
        values = [python_floats.wide(x) if x.is_weak else x for x in values]
        with self._lock.held:
            traced = self._trace(form, [x.type for x in values], scalars, scope.device)
        known = {name: scope.recorder.weight(x, None) for name, x in traced.weights.items() if x}
        function = traced.function
        kept = symbols(*(size for x in values for size in x.shape))
        body = Cloner(renamed_dims(function.body, kept)).region(function.body)
        return traced.results.unflatten(replay(replace(function, body=body), values, known))


@contextlib.contextmanager
def debug_nans(enabled: bool = True) -> Iterator[None]:
    """A context in which this thread's graphs raise `NaNError` at the first op that makes a NaN.

    The error names the op and its line, also in a derivative. Graphs compile again for it.
    """
    with ir_graph.changed(finds_nans=enabled):
        yield


@overload
def graph(fn: Callable[..., Any], **options: Any) -> GraphFunction: ...
@overload
def graph(fn: None = None, **options: Any) -> Callable[[Callable[..., Any]], GraphFunction]: ...
def graph(  # type: ignore[misc]
    fn: Callable[..., Any] | None = None,
    *,
    inputs: Sequence[Any] | None = None,
    device: str | DeviceRef = "cpu",
    weights: Mapping[str, Any] | None = None,
    static_argnames: Sequence[str] = (),
    passes: Sequence[Any] = (),
) -> Any:
    """Compiles a function of tensors. Use it as `@dsl.graph` or `@dsl.graph(inputs=[...])`.

    Args:
        inputs: One entry for each argument: a type such as `"f32[batch, 768]"`, a nest of types,
            or None to take the type from the call. One compile serves every size of a named dim.
        device: Where it runs: `"cpu"`, `"cuda"`, `"vulkan"` or `"opencl"`, and an optional `:id`.
        weights: Arrays by name, for `ops.constant_external`. Captured arrays need no entry.
        static_argnames: Parameters that are Python values. Each new value compiles again.
        passes: Passes to run on the traced function: registered ones, or upstream pipelines.
    """
    if fn is None:
        return lambda fn: GraphFunction(fn, inputs, device, weights, static_argnames, passes)
    return GraphFunction(fn, inputs, device, weights, static_argnames, passes)
