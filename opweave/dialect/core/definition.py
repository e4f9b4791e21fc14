"""What an op is: one annotated function, and the rules that transforms look up on it.

A *primitive*'s function checks its operands and returns the result types. A *composite*'s
function is its definition in other ops, from which its types, verifier, derivatives and code
all follow. Both are called like the function, and emit one `ow` op.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Generic, TypeAlias, TypeVar, cast, overload

from opweave import dims
from opweave.dialect.core import graph, promotion, python_floats
from opweave.dialect.core.graph import scope
from opweave.dialect.core.nodes import Block, Op, OpKind, Value, library
from opweave.dialect.core.parameters import check_positional, parameters_of
from opweave.dialect.core.patterns import Pattern
from opweave.dialect.core.types import BufferType, TensorType, Type
from opweave.errors import ArgumentError, DeviceError, OpweaveError, user_source

Result = TypeVar("Result")
Rule = TypeVar("Rule", bound=Callable[..., Any])
Tangents: TypeAlias = Sequence[Value | None]  # None is a zero that costs nothing.

DEFINITIONS: dict[str, Definition[Any]] = {}


@contextmanager
def named(name: str) -> Iterator[None]:
    """Makes errors name this op. The outermost wins, since that is the one the user called."""
    try:
        yield
    except OpweaveError as error:
        error.op = name
        raise


def _beside_operands(op: Callable[..., Result], args: Any, kwargs: dict[str, Any]) -> Result:
    """Calls `op` so that the arrays and numbers that it meets go to the device of its tensors."""
    for arg in (*args, *kwargs.values()):
        for x in arg if type(arg) in (list, tuple) else (arg,):
            if isinstance(x, Value) and not promotion.is_weak(x):
                if x.device == scope.device:
                    return promotion.assuming_long_axes(op, args, kwargs)
                with graph.changed(device=x.device):
                    return promotion.assuming_long_axes(op, args, kwargs)
    return promotion.assuming_long_axes(op, args, kwargs)


def wrapper(function: Rule) -> Rule:
    """Marks a plain function that picks or prepares ops, so that errors carry its name."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        with named(function.__name__):
            return _beside_operands(function, args, kwargs)

    return cast(Rule, call)


def with_checked_options(function: Rule) -> Rule:
    """A `wrapper` whose arguments are checked by their annotations, as an op's attributes are."""
    signature = inspect.signature(function, eval_str=True)
    parameters = {parameter.name: parameter for parameter in parameters_of(signature)}

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            given = signature.bind(*args, **kwargs).arguments
        except TypeError as error:
            raise ArgumentError(str(error)) from None
        check_positional([*parameters.values()], args)
        return function(**{name: parameters[name].convert(x, 0) for name, x in given.items()})

    return wrapper(cast(Rule, call))


class Definition(OpKind, Generic[Result]):
    """One op of the dialect."""

    def __init__(
        self,
        function: Callable[..., Any],
        *,
        name: str = "",
        effect: str = "",
        prepare: Callable[..., Sequence[Value]] | None = None,
        spans_devices: bool = False,
        commutes: bool = False,
        keeps_splats: bool = False,
    ) -> None:
        functools.update_wrapper(self, function)
        self.function, self.name = function, name or function.__name__
        self.effect, self.keeps_splats = effect, keeps_splats
        self.commutes = commutes  # Whether its two operands may be swapped.
        self.prepare = prepare  # Turns what the user passed into operands.
        self.spans_devices = spans_devices  # Whether its operands may be on several.
        self.signature = inspect.signature(function, eval_str=True)
        self.parameters = parameters_of(self.signature)
        self.operands = [p for p in self.parameters if p.is_operand]
        self.attributes = [p for p in self.parameters if p.role == "attribute"]
        self.region_count = sum(p.role == "region" for p in self.parameters)
        assert self.name not in DEFINITIONS, f"ow.{self.name} is defined twice"
        DEFINITIONS[self.name] = self

    def __repr__(self) -> str:
        return f"<op {self.name}{self.signature}>"

    @functools.cached_property
    def result_count(self) -> int | None:
        """How many results there are, if that is always the same."""
        returns = self.signature.return_annotation
        return 0 if returns is None else None if hasattr(returns, "__args__") else 1

    def __call__(self, *args: Any, **kwargs: Any) -> Result:
        with named(self.name):
            if scope.in_pattern:
                return cast(Result, Pattern(self, self._bind(args, kwargs)))
            return _beside_operands(self._call, args, kwargs)

    def _bind(self, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
        try:
            bound = self.signature.bind(*args, **kwargs)
        except TypeError as error:
            raise ArgumentError(str(error)) from None
        check_positional(self.parameters, args)
        bound.apply_defaults()
        return bound.arguments

    def _call(self, *args: Any, **kwargs: Any) -> Result:
        given = self._bind(args, kwargs)
        operands = self._operands(given)
        regions = [given[p.name] for p in self.parameters if p.role == "region"]
        results = python_floats.emit(self, operands, self.convert(given, operands), regions)
        returns: Any = getattr(self.signature.return_annotation, "__origin__", None)
        return cast(Result, returns(results) if returns else results[0] if results else None)

    def _operands(self, given: dict[str, Any]) -> Sequence[Value]:
        listed: list[Any] = []
        for parameter in self.operands:
            value = given[parameter.name]
            if parameter.many and (isinstance(value, Value) or not hasattr(value, "__iter__")):
                raise ArgumentError(f"{parameter.name} must be a list of tensors, not {value!r}")
            listed += (
                value if parameter.many else [value] * (value is not None or not parameter.optional)
            )
        return self.prepare(*listed) if self.prepare else [*map(promotion.as_value, listed)]

    def convert(self, given: dict[str, Any], operands: Sequence[Value]) -> dict[str, Any]:
        """The attributes in `given`, checked and in canonical form."""
        rank, attrs = operands[0].rank if operands else 0, {}
        for parameter in self.attributes:
            value = given.get(parameter.name, parameter.default)
            if value is inspect.Parameter.empty:
                raise ArgumentError(f"the attribute {parameter.name} is missing")
            attrs[parameter.name] = parameter.convert(value, rank)
        return attrs

    def invoke(
        self, operands: Sequence[Any], attrs: dict[str, Any], regions: Sequence[Block]
    ) -> Any:
        """Calls the op's function."""
        rest, blocks = list(operands), iter(regions)
        arguments = dict(attrs)
        for position, parameter in enumerate(self.operands):
            count = len(rest) - len(self.operands[position + 1 :]) if parameter.many else 1
            taken, rest = rest[:count], rest[count:]
            if count < 0 or not (taken or parameter.many or parameter.optional):
                raise ArgumentError(f"the operand {parameter.name} is missing")
            if parameter.role != "any":
                taken = [getattr(value, parameter.role, value) for value in taken]
            arguments[parameter.name] = taken if parameter.many else taken[0] if taken else None
        if rest:
            raise ArgumentError(f"there are {len(rest)} operands too many")
        arguments |= {p.name: next(blocks) for p in self.parameters if p.role == "region"}
        return self.function(**arguments)

    def infer(
        self, operands: Sequence[Value], attrs: dict[str, Any], regions: Sequence[Block]
    ) -> Sequence[Type]:
        with graph.changed(blocks=[Block()]):  # Takes the `require` ops.
            return _listed(self.invoke(operands, attrs, regions))

    def requirements(self, op: Op) -> list[Op]:
        with graph.changed(blocks=[checks := Block()], source=op.source):
            self.invoke(op.operands, op.attrs, op.regions)
            given = {size for x in op.operands for size in x.shape}
            for size in (size for x in op.results for size in x.shape if size not in given):
                library.require(size, f"the size {size} is negative")
        return checks.ops

    def emit(
        self,
        operands: Sequence[Value],
        attrs: dict[str, Any],
        regions: Sequence[Block] = (),
        types: Sequence[Type] | None = None,
    ) -> tuple[Value, ...]:
        if types is None:
            graph.check_visible(operands)
            if not (regions or self.spans_devices) and self.name != "yield":
                assert_same_device(*operands)
            types = self.infer(operands, attrs, regions)
        block = graph.current_block()
        return Op(
            self, operands, attrs, regions, types, scope.source or user_source(), block
        ).results

    def binds(self, op: Op) -> set[str]:
        name = dims.symbol_name(op.dim) if self.name == "bind_dim" else None
        return {name} if name else set()

    def element(self, rule: Rule) -> Rule:
        """`rule(op, at, read)` gives the `Scalar` at index `at`. Such ops fuse into their users."""
        self.element_rule = rule
        return rule

    def jvp(self, rule: Rule) -> Rule:
        """`rule(op, *tangents)` gives the result's tangent, or a list for several results.

        If the op has no VJP, reverse mode transposes this.
        """
        self.jvp_rule = rule
        return rule

    def vjp(self, rule: Rule) -> Rule:
        """`rule(op, *cotangents)` gives a list, one per operand. Unused ones are removed."""
        self.vjp_rule = rule
        return rule

    def transpose(self, rule: Rule) -> Rule:
        """The VJP of an op that is linear in its float operands, and so is its own JVP."""

        def push(op: Op, *tangents: Value | None) -> Any:
            pairs = zip(op.operands, tangents, strict=True)
            found = op.again_for_all(
                *(promotion.dense(t, x) if x.dtype.is_inexact() else x for x, t in pairs)
            )
            return found[0] if len(found) == 1 else found

        self.jvp_rule, self.is_linear = push, True
        return self.vjp(rule)

    def batch(self, rule: Rule) -> Rule:
        """`rule(op, *operands)` applies the op to operands that all have a new first axis."""
        self.batch_rule = rule
        return rule


class Composite(Definition[Result]):
    """An op that is defined in other ops."""

    edition = 0  # Raising it has the definition traced again.
    shortcut_rule: Callable[..., Any] | None = None

    def shortcut(self, rule: Rule) -> Rule:
        """`rule(op, *operands)` gives the result sooner on a CPU. Nothing differentiates it."""
        self.shortcut_rule = rule
        return rule

    def expansion(self, operands: Sequence[Value], attrs: dict[str, Any]) -> Block:
        """The definition, traced for these operand types."""
        device = operands[0].device if operands else scope.device
        types = tuple(x.type for x in operands)
        return _expand(self, self.edition, types, _Attributes(attrs), device)

    def infer(
        self, operands: Sequence[Value], attrs: dict[str, Any], regions: Sequence[Block]
    ) -> Sequence[Type]:
        return self.expansion(operands, attrs).types

    def binds(self, op: Op) -> set[str]:
        if not (mentioned := op.symbols()):
            return mentioned
        inner = self.expansion(op.operands, op.attrs).ops
        return mentioned & {name for step in inner for name in step.binds}


class _Attributes:
    """Compares by spelling, because 0.0, -0.0, 0 and False are all equal in Python."""

    def __init__(self, attrs: dict[str, Any]) -> None:
        self.attrs, self.text = attrs, repr(attrs)

    def __hash__(self) -> int:
        return hash(self.text)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Attributes) and self.text == other.text


@functools.lru_cache(maxsize=2048)
def _expand(
    op: Composite[Any], edition: int, types: tuple[Type, ...], key: _Attributes, device: Any
) -> Block:
    with graph.isolated(device):
        return graph.build(types, lambda *args: _listed(op.invoke(args, key.attrs, ())))


def _listed(results: Any) -> list[Any]:
    single = isinstance(results, Value | TensorType | BufferType)
    return [results] if single else list(results or ())


def assert_same_device(*values: Any, **named_values: Any) -> None:
    """Raises `DeviceError` unless all tensors and buffers are on one device."""
    placed = [v for v in (*values, *named_values.values()) if isinstance(v, Value)]
    for value in placed[1:]:
        if value.device != placed[0].device:
            raise DeviceError(
                f"the operands are on different devices, {placed[0].device} and {value.device}",
                "Move one with ops.transfer_to.",
            )


class _Primitive:
    def __init__(self, **options: Any) -> None:
        self.options = options

    @overload
    def __call__(self, function: Callable[..., Type]) -> Definition[Value]: ...
    @overload
    def __call__(self, function: Callable[..., list[Type]]) -> Definition[list[Value]]: ...
    @overload
    def __call__(self, function: Callable[..., None]) -> Definition[None]: ...
    def __call__(self, function: Callable[..., Any]) -> Definition[Any]:
        return Definition(function, **self.options)


def primitive(**options: Any) -> _Primitive:
    """Defines an op by a function that returns its result types."""
    return _Primitive(**options)


def composite(**options: Any) -> Callable[[Callable[..., Result]], Composite[Result]]:
    """Defines an op by a function that computes it from other ops."""
    return lambda function: Composite(function, **options)
