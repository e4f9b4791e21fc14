"""`torch.compile(model, backend="opweave")`: from Dynamo's graph, through AOTAutograd."""

import dis
import operator
import re
import sys
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, NoReturn

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.exc import SkipFrame
from torch._functorch.partitioners import default_partition
from torch._guards import TracingContext
from torch._subclasses import FakeTensor
from torch.fx import GraphModule, Node
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import CheckpointPolicy

from opweave.dsl import DeviceRef
from opweave.errors import ArgumentError
from opweave.frontends.pytorch import memory, reports
from opweave.frontends.pytorch.assertions import keep_assertions
from opweave.frontends.pytorch.decompositions import decompositions
from opweave.frontends.pytorch.entry import Entry
from opweave.frontends.pytorch.flow import is_random, source_of
from opweave.frontends.pytorch.footprint import Footprint
from opweave.frontends.pytorch.frozen import Frozen
from opweave.frontends.pytorch.layouts import Layouts
from opweave.frontends.pytorch.program import Options, Program
from opweave.frontends.pytorch.upsampling import whole_upsampling

aten = torch.ops.aten


def _cuda_device(inputs: Sequence[Any]) -> Any:
    return next((x.device for x in inputs if isinstance(x, torch.Tensor) and x.is_cuda), None)


def _options(given: Mapping[str, Any], inputs: Sequence[Any]) -> Options:
    if unknown := sorted(set(given) - {"device", "fallback", "freeze"}, key=str):
        raise ArgumentError(
            f"unknown option {unknown[0]!r}", "The options are device, fallback and freeze."
        )
    flags = {"fallback": given.get("fallback", True), "freeze": given.get("freeze", False)}
    for name, flag in flags.items():
        if not isinstance(flag, bool):
            raise ArgumentError(f"the option {name} is True or False, not {flag!r}")
    device = given.get("device", _cuda_device(inputs) or "cpu")
    if not isinstance(device, str | torch.device | DeviceRef):
        raise ArgumentError(f'the option device is a name such as "cpu", not {device!r}')
    return Options(str(device) if DeviceRef.from_device(str(device)).is_gpu() else "cpu", **flags)


def _source(node: Node) -> str:
    """How Dynamo reaches an argument, such as `L['self']._buffers['mean']`."""
    source = getattr(node, "_dynamo_source", None)
    return str(source.name if source else node.name)


def _name(node: Node) -> str:
    """An argument as the user's code spells it."""
    name = re.sub(r"\._(?:modules|parameters|buffers)\['(\w+)'\]", r".\1", _source(node))
    return re.sub(r"^[LG]\['(\w+)'\]", r"\1", name)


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


def _split_joint(joint: GraphModule, *args: Any, **kwargs: Any) -> Any:
    # Attention's derivative works its own statistics out, so the forward graph need not.
    backward = aten._scaled_dot_product_flash_attention_for_cpu_backward.default
    for node in joint.graph.find_nodes(op="call_function", target=backward):
        node.update_arg(5, None)
    # A checkpoint could draw the same random numbers again only through PyTorch's own generator.
    for node in filter(is_random, joint.graph.nodes):
        for kept in (node, *(user for user in node.users if user.target is operator.getitem)):
            if "recompute" in kept.meta:
                kept.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    return default_partition(joint, *args, **kwargs)


def _compile(
    module: GraphModule, inputs: Sequence[Any], options: Options, footprint: Footprint
) -> Callable[..., Any]:
    def inference(graph: GraphModule, examples: Any) -> Program:
        footprint.read(graph, has_backward=False)
        return Program(graph, "inference", options)

    def split(joint: GraphModule, *args: Any, **kwargs: Any) -> Any:
        footprint.read(joint, has_backward=True)
        return _split_joint(joint, *args, **kwargs)

    compile_graphs = aot_autograd(
        inference_compiler=inference,
        fw_compiler=lambda graph, examples: Program(graph, "forward", options),
        bw_compiler=lambda graph, examples: Program(graph, "backward", options),
        partition_fn=split,
        decompositions=decompositions(),
        keep_inference_input_mutations=True,
    )
    # PyTorch's fused attention for CUDA has no lowering, so there it is traced as plain ops.
    attention = sdpa_kernel(SDPBackend.MATH) if _cuda_device(inputs) else nullcontext()
    with attention, whole_upsampling():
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


def _leave_to_python(node: Node, options: Options) -> NoReturn:
    reason = f"it asks for strides, and PyTorch traces {node.name} with others than it gives"
    fallback = reports.Fallback("the whole function", reason, source_of(node))
    if not options.fallback:
        raise fallback.error(reports.FALLBACK_HINT)
    reports.publish(reports.Partition("inference", (fallback,)))
    raise SkipFrame(reason)


def backend(
    module: GraphModule,
    inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """The `torch.compile` backend. Its `mode` changes nothing.

    Options:
        device: Where compiled regions run: `"cpu"`, `"vulkan"` or `"cuda"`, with an optional `:id`.
        fallback: Whether an op without a lowering runs in PyTorch. Otherwise it is an error.
        freeze: Whether parameters and buffers are a snapshot from the first call, which is faster.
    """
    chosen, nodes = _options(options or {}, inputs), module.graph.find_nodes(op="placeholder")
    if any(isinstance(x, list) for x in inputs):  # Compiled autograd's graph of a backward pass.
        return _compile(module, inputs, chosen, Footprint([], []))
    footprint = Footprint([*map(_name, nodes)], inputs)
    keep_assertions(module)
    layouts = Layouts(module)
    compiled = _compile(module, _apart(nodes, inputs), chosen, footprint)
    if layouts.corrected and _asks_for_strides():
        _leave_to_python(layouts.corrected[0], chosen)
    state = [at for at, node in enumerate(nodes) if _is_module_state(node, inputs[at])]
    frozen = Frozen(state, footprint) if chosen.freeze else None
    return Entry(module, compiled, footprint, frozen, chosen.fallback)
