"""Reads the guards that an exported program keeps as Python text, without running that text."""

import ast
import functools
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch

from opweave.frontends.pytorch.reports import UnsupportedError

_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Pow: operator.pow,
    ast.Div: operator.truediv, ast.FloorDiv: operator.floordiv, ast.Mod: operator.mod,
    ast.Eq: operator.eq, ast.NotEq: operator.ne, ast.Lt: operator.lt, ast.LtE: operator.le,
    ast.Gt: operator.gt, ast.GtE: operator.ge, ast.USub: operator.neg, ast.Not: torch.sym_not,
    ast.And: operator.and_, ast.Or: operator.or_, ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_, ast.BitXor: operator.xor,
}  # fmt: skip
# Python's own `max` and `float` would decide by the example's sizes.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "max": lambda *terms: functools.reduce(torch.sym_max, terms),
    "min": lambda *terms: functools.reduce(torch.sym_min, terms),
    "abs": abs,
    "round": round,
    "float": torch.sym_float,
    "torch.sym_float": torch.sym_float,
    "math.floor": math.floor,
    "math.ceil": math.ceil,
    "math.trunc": math.trunc,
    "math.sqrt": torch.sym_sqrt,
    "torch._sym_sqrt": torch.sym_sqrt,
}


def read_guard(code: str, arguments: Mapping[str, Any]) -> Any:
    """A symbolic boolean. `code` reaches the examples of `arguments` as `L['name']`."""

    def read(tree: ast.expr) -> Any:
        match tree:
            case ast.Constant(value):
                return value
            case ast.Name("L"):
                return arguments
            case ast.Subscript(whole, key):
                return read(whole)[read(key)]
            case ast.Attribute(whole, name) if not name.startswith("_"):
                return getattr(read(whole), name)
            case ast.Call(ast.Attribute(tensor, "size" | "stride" | "storage_offset" as name), []):
                return getattr(read(tensor), name)()
            case ast.Call(function, args):
                return _FUNCTIONS[ast.unparse(function)](*map(read, args))
            case ast.UnaryOp(op, operand):
                return _OPERATORS[type(op)](read(operand))
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
                return _OPERATORS[type(op)](read(left), read(right))
            case ast.BoolOp(op, terms):
                return functools.reduce(_OPERATORS[type(op)], map(read, terms))
            case ast.IfExp(condition, then, otherwise):
                return torch.sym_ite(read(condition), read(then), read(otherwise))
        raise LookupError(ast.unparse(tree))

    try:
        return read(ast.parse(code, mode="eval").body)
    except (SyntaxError, LookupError, AttributeError, TypeError) as error:
        raise UnsupportedError(f"the program's guard {code} has no lowering") from error
