"""The ops that the reader takes by their true meaning, each with its attributes and its types.

Whatever is not listed here is refused, so a new feature of an upstream op is never ignored.
"""

from collections.abc import Callable, Collection
from typing import Any

from opweave import dims
from opweave.dialect import foreign
from opweave.dialect.mlir import ir
from opweave.dialect.types import TensorType
from opweave.dims import Size
from opweave.errors import IRError, OpweaveError
from opweave.lowering.elementary import EXPANSIONS
from opweave.lowering.linalg import scalars
from opweave.lowering.linalg.digests import DIGEST

MOST_LOOPS = 64  # Schedules give later numbers to loops of their own.

_HALVES, _FLOATS = {"f16", "bf16"}, {"f32", "f64"}
_INTEGERS = {"i1", "i8", "i16", "i32", "i64"}
_ELEMENTS = _HALVES | _FLOATS | _INTEGERS


def _named(dialect: str, names: str, types: set[str]) -> dict[str, set[str]]:
    return {f"{dialect}.{name}": types for name in names.split()}


# The types that each op may take and give. Halves are only moved and converted.
_SCALAR_OPS = {
    **dict.fromkeys(EXPANSIONS, _FLOATS),
    **_named("math", "absf copysign floor fma roundeven sqrt trunc", _FLOATS),
    **_named("arith", "addf subf mulf divf negf", _FLOATS),
    **_named("arith", "andi ori xori extsi extui trunci", _INTEGERS),
    **_named("arith", "divsi divui remsi remui shli shrsi shrui", _INTEGERS - {"i1"}),
    **_named("arith", "addi subi muli", _INTEGERS - {"i1"} | {"index"}),
    **_named("arith", "floordivsi maxsi", {"index"}),
    **_named("arith", "sitofp uitofp fptosi fptoui", _INTEGERS | _FLOATS),
    **_named("arith", "bitcast select extf truncf", _ELEMENTS),
    "arith.cmpf": _FLOATS | {"i1"},
    "arith.cmpi": _INTEGERS | {"index"},
    "arith.constant": _ELEMENTS | {"index"},
    "arith.index_cast": {"i64", "index"},
    "linalg.index": {"index"},
    "ow.kernel_dot": {"i32"},
}
_COMBINERS = {
    **_named("arith", "addf maximumf minimumf", _FLOATS),
    **_named("arith", "addi maxsi minsi", _INTEGERS - {"i1"}),
    **_named("arith", "maxui minui", _INTEGERS),
}
_ATTRIBUTES = {
    "func.func": ("sym_name", "sym_visibility", "function_type", "ow.kernel", DIGEST),
    "linalg.generic": ("indexing_maps", "iterator_types", "operandSegmentSizes", "ow.loops"),
    "linalg.index": ("dim",),
    "arith.constant": ("value",),
    "arith.cmpf": ("predicate",),
    "arith.cmpi": ("predicate",),
    "arith.select": ("ow.rarely",),
    "math.exp": ("ow.nonpositive",),
    "cf.assert": ("msg",),
    "ow.kernel_dot": ("ow.small",),
    "ow.kernel_scan": ("along", "exclusive", "reverse"),
    "ow.kernel_scatter": ("along", "combine"),
    "ow.kernel_sort": ("along",),
}
_SERIAL_OPS = ("ow.kernel_scan", "ow.kernel_scatter", "ow.kernel_sort")
_NO_FLAGS = ("#arith.fastmath<none>", "#arith.overflow<none>")


def refusal(op: Any, reason: str) -> IRError:
    return IRError(foreign.placed(op, f"opweave cannot read this {op.name} in a kernel: {reason}"))


def require(holds: object, op: Any, reason: str) -> None:
    if not holds:
        raise refusal(op, reason)


def _maker(value: Any) -> str:
    """The name of the op that gives a value. An argument has none."""
    return "" if isinstance(value.owner, ir.Block) else str(value.owner.name)


def _uses(value: Any) -> list[Any]:
    return [use.owner.operation for use in value.uses]


def _is_data(tensor: Any) -> bool:
    return _maker(tensor) in ("", "linalg.generic")


def _types(op: Any, allowed: Collection[str]) -> list[str]:
    found = [str(value.type) for value in (*op.operands, *op.results)]
    for type_ in found:
        require(type_ in allowed, op, f"it is not taken with the type {type_}")
    return found


def _tensor(value: Any, op: Any) -> TensorType:
    try:
        found = TensorType.from_mlir(value.type)
    except OpweaveError as error:
        raise refusal(op, error.message) from None
    require(str(value.type.element_type) in _ELEMENTS, op, f"{value.type} must be signless")
    return found


def _is_combiner(op: Any) -> bool:
    """Whether its first operand is the total so far of the generic that it is in."""
    if op.parent.name != "linalg.generic" or not op.operands:
        return False
    return bool(op.operands[0] == list(op.parent.regions[0].blocks[0].arguments)[-1])


def _scalar(op: Any) -> None:
    if _is_combiner(op):  # The generic has checked it.
        return
    require(op.name in _SCALAR_OPS, op, "it is not one of the ops that kernels are made of")
    types = _types(op, _SCALAR_OPS[op.name])
    if op.name in ("arith.extf", "arith.truncf"):
        require("f32" in types, op, "one of its two types must be f32")
    elif op.name == "arith.cmpi" and "index" in types:
        predicate = scalars.PREDICATES[op.name][op.attributes["predicate"].value]
        require(predicate == "sge", op, "indices are compared only by sge")
    elif op.name == "ow.kernel_dot":
        require((len(op.operands), len(op.results)) == (3, 1), op, "it takes three and gives one")


def _extract(op: Any) -> None:
    require(_is_data(op.operands[0]), op, "it must read an argument or the result of a generic")


def _guarded_load(op: Any) -> None:
    reason = "it must give a tensor.extract, or else zero"
    require(len(op.results) == 1, op, reason)
    then, otherwise = ([x.operation for x in region.blocks[0]] for region in op.regions)
    load, zero = then[-1].operands[0], otherwise[-1].operands[0]
    require(
        len(then) == 2 and load.owner == then[0] and _maker(load) == "tensor.extract", op, reason
    )
    require(_maker(zero) == "arith.constant", op, reason)
    require(all(x.name == "arith.constant" for x in otherwise[:-1]), op, reason)
    require(
        zero.owner.attributes["value"] == scalars.constant_attribute(0, str(zero.type)), op, reason
    )


def _assertion(op: Any) -> None:
    require(op.parent.name == "linalg.generic", op, "it must be in the body of a generic")
    number = op.attributes["msg"].value
    require(number.isascii() and number.isdigit(), op, "its message must number a failure")


def _axes(op: Any, indexing: Any, shape: tuple[Size, ...], extents: dict[int, Size]) -> list[int]:
    """The dimension that each axis follows, or -1 where the index is 0."""
    axes = []
    for result, size in zip(indexing.value.results, shape, strict=True):
        if isinstance(result, ir.AffineDimExpr):
            axes.append(result.position)
            extent = extents.setdefault(result.position, size)
            require(extent == size, op, f"{result} runs over both {extent} and {size}")
        else:
            require(str(result) == "0", op, f"an index must be a dimension or 0, unlike {result}")
            axes.append(-1)
    return axes


def _generic(op: Any) -> None:
    numbers: Any = op.attributes["ow.loops"] if "ow.loops" in op.attributes else None
    operands, arguments = list(op.operands), list(op.regions[0].blocks[0].arguments)
    kinds, extents = [*map(str, op.attributes["iterator_types"])], dict[int, Size]()
    maps = [
        _axes(op, indexing, tuple(_tensor(operand, op).shape), extents)
        for indexing, operand in zip(op.attributes["indexing_maps"], operands, strict=True)
    ]
    require(
        isinstance(numbers, ir.DenseI64ArrayAttr) and len(numbers) == len(kinds),
        op,
        "ow.loops must have a number for each dimension",
    )
    require(
        len(set(numbers) & set(range(MOST_LOOPS))) == len(kinds),
        op,
        f"ow.loops has a negative or a repeated number, or one from {MOST_LOOPS} on",
    )
    is_scattered = [x.name for result in op.results for x in _uses(result)][:1] == [
        "ow.kernel_scatter"
    ]
    require(
        len(op.results) == 1 + is_scattered, op, "it must have one result, or two for a scatter"
    )
    count = len(operands) - len(op.results)
    parallel = [d for d, kind in enumerate(kinds) if "parallel" in kind]
    require(
        all(axes == parallel for axes in maps[count:]),
        op,
        "a result's indices must be the parallel dimensions, in order",
    )
    for operand, argument in zip(operands[:count], arguments, strict=False):
        reason = "an input that is read must be an argument or the result of a generic"
        require(_is_data(operand) or not _uses(argument), op, reason)
    if len(parallel) < len(kinds):
        _reduction(op, operands[-1], arguments[-1])
    else:
        require(not any(map(_uses, arguments[count:])), op, "only a reduction may read its outs")


def _reduction(op: Any, initial: Any, total: Any) -> None:
    require(_maker(initial) == "tensor.splat", op, "a reduction must start from a tensor.splat")
    last = list(op.regions[0].blocks[0])[-1].operation
    result = last.operands[0]
    require(_maker(result) in _COMBINERS, last, f"it must yield one of {', '.join(_COMBINERS)}")
    combiner = result.owner.operation
    _types(combiner, _COMBINERS[combiner.name])
    require(
        combiner.operands[0] == total and len(_uses(total)) == len(_uses(result)) == 1,
        combiner,
        "the total must be its first operand, and neither that nor its result may have other uses",
    )


def _serial(op: Any) -> None:
    require(len(op.results) == 1, op, "it must have one result")
    for name in _ATTRIBUTES[op.name]:
        kind = {"along": ir.DenseI64ArrayAttr, "combine": ir.StringAttr}.get(name, ir.BoolAttr)
        is_given = name in op.attributes and isinstance(op.attributes[name], kind)
        require(is_given, op, f"{name} must be a {kind.__name__}")
    sources, is_scatter = list(op.operands), op.name == "ow.kernel_scatter"
    reason = "it must be the only user of the results of a generic, in their order"
    require(
        len(sources) == 1 + 2 * is_scatter and _maker(sources[-1]) == "linalg.generic", op, reason
    )
    generic = sources[-1].owner.operation
    require(list(generic.results) == sources[is_scatter:], op, reason)
    require(all(len(_uses(x)) == 1 for x in generic.results), op, reason)
    kinds, along = [*map(str, generic.attributes["iterator_types"])], list(op.attributes["along"])
    require(all("parallel" in kind for kind in kinds), op, "its generic must not reduce")
    is_axes = len(set(along) & set(range(len(kinds)))) == len(along)
    require(is_axes and (is_scatter or len(along) <= 1), op, f"it cannot go along {along}")
    require(op.result.type == sources[0].type, op, "it must give the type of its first operand")
    element = scalars.spelling(_tensor(op.result, op).dtype)
    if is_scatter:
        _scatter(op, element)
    else:
        allowed = {"i64"} if op.name == "ow.kernel_sort" else _FLOATS | _INTEGERS - {"i1"}
        require(element in allowed, op, f"it is not taken with the type {element}")


def _scatter(op: Any, element: str) -> None:
    destination, values, offsets = op.operands
    first = op.parent.regions[0].blocks[0].arguments[0]
    is_own = destination == first and len(_uses(first)) == 1
    require(is_own, op, "it must store into the first argument, which nothing else may read")
    elements = [str(x.type.element_type) for x in (values, offsets)]
    require(elements == [element, "i64"], op, f"it takes {element} values and i64 offsets")
    combine = op.attributes["combine"].value
    adds = combine in ("arith.addf", "arith.addi") and element in _COMBINERS[combine]
    require(adds or not combine, op, f"it cannot combine {element} by {combine}")


def _return(op: Any) -> None:
    is_computed = (_maker(x) in ("linalg.generic", *_SERIAL_OPS) for x in op.operands)
    require(all(is_computed), op, "it must return what generics have computed")


def _function(op: Any) -> None:
    require(len(op.regions[0].blocks) == 1, op, "it must have a body of one block")
    described = op.attributes["ow.kernel"]
    keys = {x.name for x in described} if isinstance(described, ir.DictAttr) else set()
    reason = "ow.kernel must have sizes, and may have shared, band and panel"
    require({"sizes"} <= keys <= {"sizes", "shared", "band", "panel"}, op, reason)
    sizes = described["sizes"]
    require(isinstance(sizes, ir.ArrayAttr | ir.DenseI64ArrayAttr), op, "sizes must be a list")
    names = {x.value for x in sizes if isinstance(x, ir.StringAttr) and x.value.isidentifier()}
    require(len(names) == len(sizes), op, "sizes must be the names of different dims")
    arguments = list(op.regions[0].blocks[0].arguments)
    count = sum(not isinstance(x.type, ir.IndexType) for x in arguments)
    require(count + len(names) == len(arguments), op, "it must take an index for each of its sizes")
    for x in arguments[:count]:
        unknown = dims.symbols(*_tensor(x, op).shape) - names
        require(not unknown, op, f"its sizes lack {', '.join(sorted(unknown))}")


def _at_top(check: Callable[[Any], object]) -> Callable[[Any], None]:
    def checked(op: Any) -> None:
        require(op.parent.name == "func.func", op, "it must not be inside another op")
        check(op)

    return checked


_CHECKS: dict[str, Callable[[Any], object]] = {
    "linalg.generic": _at_top(_generic),
    "tensor.extract": _extract,
    "scf.if": _guarded_load,
    "cf.assert": _assertion,
    **dict.fromkeys(["tensor.empty", "tensor.splat"], _at_top(lambda op: _tensor(op.result, op))),
    **dict.fromkeys(_SERIAL_OPS, _at_top(_serial)),
    **dict.fromkeys(["linalg.yield", "scf.yield"], lambda op: None),
    "func.return": _return,
}


def _attributes(op: Any) -> None:
    for name in (name for name in op.attributes if name not in _ATTRIBUTES.get(op.name, ())):
        value = str(op.attributes[name])
        require(value in _NO_FLAGS, op, f"it has the attribute {name} = {value}")


def check_forms(function: Any) -> None:
    require(function.name == "func.func", function, "a kernel is a func.func")
    _function(function)
    _attributes(function)
    for op in foreign.ops_in(function):
        _CHECKS.get(op.name, _scalar)(op)
        _attributes(op)
