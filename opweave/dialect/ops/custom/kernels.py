"""`ow.custom` and `ow.inplace_custom`, and the registry in which they look their kernels up."""

import difflib
import functools
import inspect
import json
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from opweave.dialect.core import graph, promotion
from opweave.dialect.core.definition import Composite, Rule, composite
from opweave.dialect.core.nodes import Block, Op, Value
from opweave.dialect.core.parameters import AnyValue
from opweave.dialect.core.types import TensorType
from opweave.dialect.ops.control.callbacks import callback, inplace_callback
from opweave.dialect.ops.custom import kernel_body
from opweave.dialect.ops.indexing.buffers import buffer_load, buffer_store
from opweave.dtypes import DType, as_dtype
from opweave.errors import ArgumentError, DerivativeError
from opweave.runtime.call.callbacks import HOST_FUNCTIONS

__all__ = ["custom_bodies", "custom_op", "inplace_custom_op"]


@dataclass
class CustomKernel:
    """A registered Python kernel or host callback, which may be given derivative rules."""

    name: str
    function: Callable[..., Any]
    on_host: bool
    jvp_rule: Callable[..., Any] | None = None
    vjp_rule: Callable[..., Any] | None = None
    users: weakref.WeakSet[Any] = field(default_factory=weakref.WeakSet)  # Compiled graphs.

    @property
    def module(self) -> str | None:
        return getattr(self.function, "__module__", None)

    def jvp(self, rule: Rule) -> Rule:
        """`rule(inputs, outputs, tangents, **parameters)` gives a tangent for each output."""
        self.jvp_rule = rule
        return rule

    def vjp(self, rule: Rule) -> Rule:
        """`rule(inputs, outputs, cotangents, **parameters)` gives a cotangent for each input."""
        self.vjp_rule = rule
        return rule

    def arguments(self, operands: int, parameters: str) -> dict[str, Any]:
        """The parameters with their defaults. Raises unless the function takes such a call."""
        signature, given = inspect.signature(self.function), decode_parameters(parameters)
        try:
            signature.bind(*[None] * (operands + (not self.on_host)), **given)
        except TypeError as error:
            raise ArgumentError(
                f"{self.name}{signature} cannot take {operands} operands and the parameters "
                f"{sorted(given)}: {error}"
            ) from None
        named = [p for p in signature.parameters.values() if p.kind is p.KEYWORD_ONLY]
        return {p.name: p.default for p in named} | given


KERNELS: dict[str, CustomKernel] = {}


def register(kernel: CustomKernel) -> CustomKernel:
    """A module may define its kernel again, as a notebook does. No other may take the name."""
    old = KERNELS.get(kernel.name)
    if old.module != kernel.module if old else kernel.name in HOST_FUNCTIONS:
        raise ArgumentError(
            f"{kernel.name!r} is registered already, by {old.module if old else 'opweave'}",
            "Choose another name.",
        )
    KERNELS[kernel.name] = kernel
    forget_bodies()
    for user in [*old.users] if old else ():
        user.forget_code()
    if kernel.on_host:
        HOST_FUNCTIONS[kernel.name] = lambda *arrays, **parameters: kernel.function(
            *arrays, **{name: _decoded(value) for name, value in parameters.items()}
        )
    return kernel


def _find(name: str) -> CustomKernel:
    if name not in KERNELS:
        close = difflib.get_close_matches(name, KERNELS, 1)
        raise ArgumentError(
            f"no kernel is registered as {name!r}",
            f"Did you mean {close[0]!r}?"
            if close
            else "Register it with dsl.register_kernel or dsl.register_callback.",
        )
    KERNELS[name].users.update(graph.scope.graphs)  # Before a transform or a pass inlines it.
    return KERNELS[name]


def _encoded(name: str, value: Any) -> Any:
    if isinstance(value, DType):
        return {"dtype": value.value}
    if isinstance(value, tuple | list):
        return [_encoded(name, item) for item in value]
    plain = value.item() if isinstance(value, np.generic) else value
    if not isinstance(plain, bool | int | float | str | None):
        raise ArgumentError(
            f"the parameter {name} must be a number, a string, a DType or a list, not {value!r}",
            "Pass tensors and symbolic dims as operands.",
        )
    return plain


def _decoded(value: Any) -> Any:
    if isinstance(value, dict):
        return as_dtype(value.get("dtype"))
    return tuple(map(_decoded, value)) if isinstance(value, list) else value


def encode_parameters(parameters: Mapping[str, Any]) -> str:
    """A kernel's parameters as the JSON that the ops hold."""
    if not isinstance(parameters, Mapping) or not all(isinstance(k, str) for k in parameters):
        raise ArgumentError(f"parameters must be a dict with string keys, not {parameters!r}")
    return json.dumps({name: _encoded(name, parameters[name]) for name in sorted(parameters)})


def decode_parameters(text: str) -> dict[str, Any]:
    try:
        found = json.loads(text)
    except ValueError:
        found = None
    if not isinstance(found, dict):
        raise ArgumentError(f"parameters must be a JSON object, not {text!r}")
    return {name: _decoded(value) for name, value in found.items()}


@composite(name="custom")
def custom_op(
    values: Sequence[Value], name: str, types: Sequence[TensorType], parameters: str = "{}"
) -> list[Value]:
    """The results of the kernel or the host callback that is registered as `name`."""
    kernel = _find(name)
    arguments = kernel.arguments(len(values), parameters)
    if not types:
        raise ArgumentError(f"{name} has no out_types", "For effects, use ops.inplace_custom.")
    if kernel.on_host:
        return callback(values, name, types, parameters)
    body = functools.partial(kernel.function, **arguments)
    return kernel_body.evaluate(name, body, values, types)


@composite(name="inplace_custom", effect="write")
def inplace_custom_op(
    values: Sequence[AnyValue], name: str, types: Sequence[TensorType], parameters: str = "{}"
) -> list[Value]:
    """Like `custom`, but in program order, and giving new contents to the buffers in `values`."""
    kernel = _find(name)
    if kernel.on_host:
        kernel.arguments(len(values), parameters)
        return inplace_callback(values, name, types, parameters)
    buffers = [x for x in values if x.is_buffer]
    if not buffers:
        raise ArgumentError(f"{name} is given no buffer to update", "Use ops.custom.")
    loaded = [buffer_load(x) if x.is_buffer else x for x in values]
    results = custom_op(loaded, name, [*(x.tensor_type for x in buffers), *types], parameters)
    for buffer, contents in zip(buffers, results, strict=False):
        buffer_store(buffer, contents)
    return results[len(buffers) :]


def forget_bodies() -> None:
    """A kernel may close over values that have changed since it was last traced."""
    custom_op.edition += 1
    inplace_custom_op.edition += 1


def kernels_in(block: Block) -> list[CustomKernel]:
    return [
        _find(op.name) for op in block.walk() if op.definition in (custom_op, inplace_custom_op)
    ]


def custom_bodies(block: Block) -> str:
    """What the custom ops in `block` compute. The IR only names them, so a cache key needs this."""
    parts = []
    for op in block.walk():
        if isinstance(op.definition, Composite) and op.definition in (custom_op, inplace_custom_op):
            body = op.definition.expansion(op.operands, op.attrs)
            parts += [repr(body.fingerprint()), custom_bodies(body)]
    return "".join(parts)


def _apply_rule(op: Op, mode: str, given: Sequence[Value | None]) -> Any:
    """What the user's rule gives, checked. Without a rule, the definition is differentiated."""
    kernel, forward = _find(op.name), mode == "jvp"
    if (rule := kernel.jvp_rule if forward else kernel.vjp_rule) is None:
        return NotImplemented
    sources, targets = (op.operands, op.results) if forward else (op.results, op.operands)
    dense = tuple(
        promotion.dense(d, x) if x.dtype.is_inexact() else None
        for d, x in zip(given, sources, strict=True)
    )
    returned = rule(
        op.operands, op.results, dense, **kernel.arguments(len(op.operands), op.parameters)
    )
    listed = returned if isinstance(returned, tuple | list) else [returned]
    what = f"the {mode} rule of {op.name}"
    if returned is None or len(listed) != len(targets):
        raise DerivativeError(
            f"{what} must return one value for each {'output' if forward else 'input'}, "
            f"{len(targets)} in all, but returns {returned!r}"
        )
    found = [
        promotion.as_value(d, x.dtype) if d is not None and x.dtype.is_inexact() else None
        for d, x in zip(listed, targets, strict=True)
    ]
    for d, x in zip(found, targets, strict=True):
        if d is not None and d.type != x.type:
            raise DerivativeError(f"{what} returns {d.type} for a value of type {x.type}")
    return found[0] if forward and len(found) == 1 else found


custom_op.jvp(lambda op, *tangents: _apply_rule(op, "jvp", tangents))
custom_op.vjp(lambda op, *cotangents: _apply_rule(op, "vjp", cotangents))
