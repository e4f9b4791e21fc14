"""The records of `plan` as bytes: a JSON description, and then its binary parts."""

import dataclasses
import json
from collections.abc import Sequence
from typing import Any

from opweave import dims
from opweave.dtypes import DType
from opweave.errors import Source
from opweave.runtime import plan

_RECORDS = {name: kind for name, kind in vars(plan).items() if dataclasses.is_dataclass(kind)}
_MAKERS: dict[str, Any] = _RECORDS | {
    "Source": Source,
    "DType": DType,
    "Dim": lambda *terms: dims.total(map(dims.product, terms)),
    "Symbol": dims.symbol,
    "Quotient": dims.quotient,
    "Clamp": lambda value: dims.maximum(value, 0),
}


def dumps(record: Any, lines: Sequence[Source] = ()) -> bytes:
    """A source that is one of `lines` is stored as its position, so that it may move."""
    blobs, positions = bytearray(), {line[:3]: i for i, line in enumerate(lines)}

    def encode(value: Any) -> Any:
        if isinstance(value, bytes):
            blobs.extend(value)
            return {"bytes": [len(blobs) - len(value), len(blobs)]}
        if isinstance(value, DType):
            return {"DType": [str(value)]}
        if isinstance(value, dims.Dim):  # Not as text: `grammar` limits length, and starts slowly.
            return {"Dim": [encode((scale, *atoms)) for atoms, scale in value.ordered]}
        if isinstance(value, dims.Quotient):
            return {"Quotient": encode((value.dividend, value.divisor))}
        if isinstance(value, dims.Clamp):
            return {"Clamp": [encode(value.value)]}
        if isinstance(value, dims.Atom):
            return {"Symbol": [value.text]}
        if isinstance(value, Source):
            known = value[:3] in positions
            return {"line": positions[value[:3]]} if known else {"Source": list(value[:3])}
        if dataclasses.is_dataclass(value):
            return {type(value).__name__: [encode(field) for field in vars(value).values()]}
        return [encode(item) for item in value] if isinstance(value, tuple) else value

    return json.dumps(encode(record)).encode() + b"\n" + blobs


def loads(data: bytes, lines: Sequence[Source] = ()) -> Any:
    description, _, blobs = data.partition(b"\n")

    def decode(value: Any) -> Any:
        if isinstance(value, dict):
            ((name, fields),) = value.items()
            if name == "line":
                return lines[fields]
            return blobs[slice(*fields)] if name == "bytes" else _MAKERS[name](*map(decode, fields))
        return tuple(map(decode, value)) if isinstance(value, list) else value

    return decode(json.loads(description))
