"""Takes the author's folders out of a module that leaves the process."""

from typing import Any

from opweave.dialect import mlir
from opweave.dialect.mlir import ir
from opweave.dialect.text import attributes
from opweave.dialect.text.locations import ops_in, to_location, to_source
from opweave.errors import Source
from opweave.runtime.saved import private_paths


@mlir.active()
def clean_messages(module: Any) -> Any:
    """For text without locations, in which only what a check would say can name a folder."""
    for op in ops_in(module.operation):
        found = op.attributes
        if "message" in found and isinstance(message := found["message"], ir.StringAttr):
            found["message"] = attributes.encode(private_paths.from_message(message.value))
        if op.name == "cf.assert":
            found["msg"] = attributes.encode(private_paths.from_message(found["msg"].value))
        if op.name == "ow.launch" and "failures" in found:
            found["failures"] = attributes.encode(
                [
                    (
                        private_paths.from_message(message),
                        *private_paths.from_source(Source(*place))[:3],
                    )
                    for message, *place in attributes.decode(found["failures"])
                ]
            )
    return module


@mlir.active()
def clean(module: Any) -> Any:
    for op in ops_in(module.operation):
        source = to_source(op.location)
        op.location = to_location(source and private_paths.from_source(source))
    return clean_messages(module)
