"""Traces `nn.LSTM`, `nn.GRU` and `nn.RNN` as one op for each layer and direction.

PyTorch's Python versions unroll them, which fixes the length, and leave out the dropout between
layers. Dynamo runs those before it calls a backend, so they are replaced from import on. Any trace
that is not for opweave still gets PyTorch's.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch._C import DispatchKey
from torch._dynamo import symbolic_convert
from torch._subclasses.fake_tensor import is_fake
from torch.nn.functional import linear

from opweave.frontends.pytorch.lowerings.recurrent import CELLS, recur

_is_asked_for: ContextVar[bool] = ContextVar("is_asked_for", default=False)


@contextlib.contextmanager
def looped_layers() -> Iterator[None]:
    token = _is_asked_for.set(True)
    try:
        yield
    finally:
        _is_asked_for.reset(token)


def _is_traced_for_us() -> bool:
    tracer = getattr(symbolic_convert.tls, "current_tx", None)
    compiler = tracer and tracer.output.compiler_fn
    while inner := getattr(
        compiler, "_torchdynamo_orig_backend", getattr(compiler, "compiler_fn", None)
    ):
        compiler = inner
    return _is_asked_for.get() or getattr(compiler, "__module__", "").startswith("opweave.")


def _layer(
    cell: str, x: Any, state: list[Any], parameters: Sequence[Any], has_biases: bool, reverse: bool
) -> list[Any]:
    """Each part of the state after every step."""
    input_weight, weight, *rest = parameters
    input_bias, bias, *projection = rest if has_biases else (None, None, *rest)
    driven, first = linear(x, input_weight, input_bias), -1 if reverse else 0
    # Under autocast, only a GRU's state meets no product on its way.
    dtype = state[0].dtype if cell == "gru" else driven.dtype
    if projection:  # The loop carries the state as it is before its projection.
        driven = driven.select_scatter(driven[first] + linear(state[0], weight), 0, first)
        state, weight = [torch.zeros_like(state[1]), state[1]], weight @ projection[0]
    hidden, *others, _ = recur(
        driven, [part.to(dtype) for part in state], weight, bias, cell, reverse
    )
    return [linear(hidden, *projection) if projection else hidden, *others]


def _layers(cell: str, x: Any, initial: Any, parameters: Any, has_biases: bool, *rest: Any) -> Any:
    layers, dropout, is_training, is_bidirectional, is_batch_first = rest
    initial, directions = initial if cell == "lstm" else [initial], 1 + is_bidirectional
    each, finals = len(parameters) // (layers * directions), []
    x = x.transpose(0, 1) if is_batch_first else x
    for layer in range(layers):
        x, outputs = torch.dropout(x, dropout, is_training) if layer else x, []
        for reverse in (False, True)[:directions]:
            at = layer * directions + reverse
            own = parameters[at * each : (at + 1) * each]
            states = _layer(cell, x, [part[at] for part in initial], own, has_biases, reverse)
            outputs.append(states[0])
            finals.append([part[0 if reverse else -1] for part in states])
        x = torch.cat(outputs, 2) if is_bidirectional else outputs[0]
    last = map(torch.stack, zip(*finals, strict=True))
    return x.transpose(0, 1) if is_batch_first else x, *last


def _either(cell: str, theirs: Callable[..., Any], x: Any, *args: Any) -> Any:
    is_ours = is_fake(x) and x.is_floating_point() and _is_traced_for_us()
    return _layers(cell, x, *args) if is_ours else theirs(x, *args)


for _cell in CELLS:
    _op = getattr(torch.ops.aten, _cell).input
    for _key in (DispatchKey.Autograd, DispatchKey.CompositeImplicitAutograd):
        _op.py_kernels[_key] = functools.partial(_either, _cell, _op.py_kernels[_key])
    _op._dispatch_cache.clear()
