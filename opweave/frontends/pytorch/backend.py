"""`torch.compile(model, backend="opweave")`: from Dynamo's graph, through AOTAutograd."""

import dis
import sys
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, NoReturn

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.exc import SkipFrame
from torch._functorch._aot_autograd.schemas import SerializableAOTDispatchCompiler
from torch._guards import TracingContext
from torch._subclasses import FakeTensor
from torch.fx import GraphModule, Node

from opweave.frontends.pytorch import caching, memory, reports
from opweave.frontends.pytorch.activations import split_joint
from opweave.frontends.pytorch.assertions import keep_assertions
from opweave.frontends.pytorch.decompositions import decompositions
from opweave.frontends.pytorch.entry import Entry
from opweave.frontends.pytorch.flow import source_of, spelled
from opweave.frontends.pytorch.footprint import Footprint
from opweave.frontends.pytorch.frozen import Frozen
from opweave.frontends.pytorch.fused_attention import unfused_with_dropout
from opweave.frontends.pytorch.layouts import Layouts
from opweave.frontends.pytorch.options import Options
from opweave.frontends.pytorch.program import Program, Trace, tracing
from opweave.frontends.pytorch.recurrent_layers import looped_layers
from opweave.frontends.pytorch.upsampling import whole_upsampling
from opweave.frontends.pytorch.widening import widen_sizes


def _cuda_device(inputs: Sequence[Any]) -> Any:
    return next((x.device for x in inputs if isinstance(x, torch.Tensor) and x.is_cuda), None)


def _source(node: Node) -> str:
    """How Dynamo reaches an argument, such as `L['self']._buffers['mean']`."""
    source = getattr(node, "_dynamo_source", None)
    return str(source.name if source else node.name)


def _is_module_state(node: Node, value: Any) -> bool:
    is_buffer = isinstance(value, torch.Tensor) and "._buffers[" in _source(node)
    return is_buffer or isinstance(value, torch.nn.Parameter)


def _apart(nodes: Sequence[Node], inputs: Sequence[Any]) -> list[Any]:
    """`inputs`, with a fake tensor of its own for each that shares its storage with another.

    AOTAutograd would otherwise take their places in that storage for constants, without a guard.
    """
    counts = Counter(storage for x in inputs for storage in memory.storages(x))
    return [
        _stand_in(node.meta["example_value"])
        if type(node.meta.get("example_value")) is FakeTensor
        and any(counts[storage] > 1 for storage in memory.storages(x))
        else x
        for node, x in zip(nodes, inputs, strict=True)
    ]


def _stand_in(example: Any) -> Any:
    layout = example.shape, example.stride(), example.storage_offset()
    with TracingContext.get().fake_mode, torch.inference_mode(False):
        count = example.untyped_storage().nbytes() // example.element_size()
        storage = torch.empty(count, dtype=example.dtype, device=example.device)
        made = storage.as_strided(*layout).detach().requires_grad_(example.requires_grad)
    torch._C._set_neg(made, example.is_neg())
    torch._C._set_conj(made, example.is_conj())
    return made


def _compile(module: GraphModule, inputs: Sequence[Any], trace: Trace) -> Callable[..., Any]:
    def misjudged(node: Node) -> None:
        reason = f"it asks for strides, and PyTorch traces {node.name} with others than it gives"
        trace.misjudged.append(reports.Fallback("the whole function", reason, source_of(node)))

    def edited(graph: GraphModule, examples: Any) -> GraphModule:
        """This runs only once the cache has been asked."""
        if trace.footprint.names:
            Layouts(graph, misjudged)
        return graph

    def split(joint: GraphModule, *args: Any, **kwargs: Any) -> Any:
        trace.footprint.read(joint, has_backward=True)
        return split_joint(joint, *args, **kwargs)

    def compiler(kind: str) -> Any:
        def program(graph: GraphModule, examples: Any) -> Program:
            if kind == "inference":
                trace.footprint.read(graph, has_backward=False)
            return Program(graph, kind, trace)

        return SerializableAOTDispatchCompiler(Program, program) if trace.tag else program

    compile_graphs = aot_autograd(
        inference_compiler=compiler("inference"),
        fw_compiler=compiler("forward"),
        bw_compiler=compiler("backward"),
        pre_grad_passes=edited,
        partition_fn=split,
        decompositions=decompositions(),
        keep_inference_input_mutations=True,
    )
    with ExitStack() as stack:
        stack.callback(tracing.reset, tracing.set(trace))
        stack.enter_context(whole_upsampling())
        stack.enter_context(looped_layers())
        if trace.tag:
            stack.enter_context(caching.under_tag(trace.tag))
        if _cuda_device(inputs):
            stack.enter_context(unfused_with_dropout())
        return compile_graphs(module, inputs)  # type: ignore[no-any-return]


def _asks_for_strides() -> bool:
    """Dynamo answers from its fake tensors, and leaves no sign of the question in its graph."""
    steps = (step for code in TracingContext.get().traced_code for step in dis.Bytecode(code))
    return any(
        step.argval in ("is_contiguous", "dim_order") or _calls_stride(step) for step in steps
    )


def _calls_stride(step: dis.Instruction) -> bool:
    """A convolution's `self.stride` is no call. From Python 3.12, a bit of the argument tells."""
    if sys.version_info < (3, 12):
        return (step.opname, step.argval) == ("LOAD_METHOD", "stride")
    return (step.opname, step.argval) == ("LOAD_ATTR", "stride") and bool((step.arg or 0) & 1)


def _leave_to_python(fallback: reports.Fallback, options: Options) -> NoReturn:
    if not options.fallback:
        raise fallback.error(reports.FALLBACK_HINT)
    reports.publish(reports.Partition("inference", (fallback,)))
    raise SkipFrame(fallback.reason)


def backend(
    module: GraphModule,
    inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """The `torch.compile` backend. Its `mode` changes nothing.

    Options:
        device: Where compiled regions run, named as for `dsl.graph`.
        fallback: Whether an op without a lowering runs in PyTorch. Otherwise it is an error.
        freeze: Whether parameters and buffers are a snapshot from the first call, which is faster.
        quantize: With `"int8"`, the snapshot's matrices have 8 bits, and so do their products.
    """
    chosen = Options.read(options or {}, _cuda_device(inputs) or "cpu")
    if any(isinstance(x, list) for x in inputs):  # Compiled autograd's graph of a backward pass.
        return _compile(module, inputs, Trace(chosen, None, Footprint([], []), []))
    widen_sizes(module, inputs)
    nodes = module.graph.find_nodes(op="placeholder")
    footprint = Footprint([spelled(_source(node)) for node in nodes], inputs)
    keep_assertions(module)
    trace = Trace(chosen, caching.tag_for(module, chosen, vars(footprint)), footprint, [])
    compiled = _compile(module, _apart(nodes, inputs), trace)
    if trace.misjudged and _asks_for_strides():
        _leave_to_python(trace.misjudged[0], chosen)
    state = [at for at, node in enumerate(nodes) if _is_module_state(node, inputs[at])]
    frozen = Frozen(state, trace.footprint) if chosen.freeze else None
    return Entry(module, compiled, trace.footprint, frozen, chosen.fallback)
