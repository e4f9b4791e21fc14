"""Takes the author's folders out of a module that leaves the process."""

from typing import Any

from opweave.dialect import convert, mlir
from opweave.dialect.foreign import ops_in
from opweave.dialect.mlir import ir
from opweave.errors import Source
from opweave.runtime.saved import folders


@mlir.active()
def clean_messages(module: Any) -> Any:
    """For text without locations, in which only what a check would say can name a folder."""
    for op in ops_in(module.operation):
        found = op.attributes
        if "message" in found and isinstance(message := found["message"], ir.StringAttr):
            found["message"] = convert.encode(folders.from_message(message.value))
        if op.name == "ow.launch" and "failures" in found:
            found["failures"] = convert.encode(
                [
                    (folders.from_message(message), *folders.from_source(Source(*place))[:3])
                    for message, *place in convert.decode(found["failures"])
                ]
            )
    return module


@mlir.active()
def clean(module: Any) -> Any:
    for op in ops_in(module.operation):
        source = convert.to_source(op.location)
        op.location = convert.to_location(source and folders.from_source(source))
    return clean_messages(module)
