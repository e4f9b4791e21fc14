"""`torch.compile(model, backend="opweave")`: from Dynamo's graph, through AOTAutograd."""

import operator
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import default_partition
from torch.fx import GraphModule
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import CheckpointPolicy

from opweave.dsl import DeviceRef
from opweave.errors import ArgumentError
from opweave.frontends.pytorch.decompositions import decompositions
from opweave.frontends.pytorch.flow import is_random
from opweave.frontends.pytorch.program import Options, Program

aten = torch.ops.aten


def _cuda_device(inputs: Sequence[Any]) -> Any:
    return next((x.device for x in inputs if isinstance(x, torch.Tensor) and x.is_cuda), None)


def _options(given: Mapping[str, Any], inputs: Sequence[Any]) -> Options:
    if unknown := sorted(set(given) - {"device", "fallback"}, key=str):
        raise ArgumentError(
            f"unknown option {unknown[0]!r}", "The options are device and fallback."
        )
    fallback = given.get("fallback", True)
    if not isinstance(fallback, bool):
        raise ArgumentError(f"the option fallback is True or False, not {fallback!r}")
    device = str(given.get("device", _cuda_device(inputs) or "cpu"))
    return Options(device if DeviceRef.from_device(device).is_gpu() else "cpu", fallback)


def _module_state(module: GraphModule, inputs: Sequence[Any]) -> list[Any]:
    """The inputs that are a module's parameters or buffers."""
    sources = (
        getattr(n, "_dynamo_source", None) for n in module.graph.find_nodes(op="placeholder")
    )
    return [
        x
        for x, source in zip(inputs, sources, strict=True)
        if isinstance(x, torch.nn.Parameter)
        or (isinstance(x, torch.Tensor) and source and "._buffers[" in source.name)
    ]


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
    """
    chosen, state = _options(options or {}, inputs), _module_state(module, inputs)

    def compiler(kind: str, constants: Sequence[Any]) -> Callable[..., Program]:
        identities = {*map(id, constants)}
        return lambda graph, examples: Program(graph, kind, identities, chosen)

    untrained = [x for x in state if not x.requires_grad]
    compile_graphs = aot_autograd(
        inference_compiler=compiler("inference", state),
        fw_compiler=compiler("forward", untrained),
        bw_compiler=compiler("backward", []),
        partition_fn=_split_joint,
        decompositions=decompositions(),
        keep_inference_input_mutations=True,
    )
    # PyTorch's fused attention for CUDA has no lowering, so there it is traced as plain ops.
    with sdpa_kernel(SDPBackend.MATH) if _cuda_device(inputs) else nullcontext():
        return compile_graphs(module, inputs)  # type: ignore[no-any-return]
