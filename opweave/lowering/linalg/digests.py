"""A digest of a kernel's text, which shows that nothing has changed it since it was written."""

from typing import Any

import xxhash

from opweave.dialect.mlir import ir

DIGEST = "ow.digest"


def stated_digest(function: Any) -> str:
    attributes = function.attributes
    found = attributes[DIGEST] if DIGEST in attributes else None
    return found.value if isinstance(found, ir.StringAttr) else ""


def _digest(function: Any) -> str:
    text = function.operation.get_asm(use_local_scope=True, assume_verified=True)
    blanked = text.replace(f'{DIGEST} = "{stated_digest(function)}"', "", 1)
    return xxhash.xxh3_64_hexdigest(blanked.encode())


def stamp(function: Any) -> None:
    function.attributes[DIGEST] = ir.StringAttr.get("")
    function.attributes[DIGEST] = ir.StringAttr.get(_digest(function))


def is_intact(function: Any) -> bool:
    return stated_digest(function) == _digest(function)
