"""Runs ONNX models. `files` reads one, `translation` emits its ops, and `model` serves calls."""

from collections.abc import Mapping
from typing import Any

from opweave.devices import DeviceRef
from opweave.frontends.onnx import files
from opweave.frontends.onnx.model import Model

__all__ = ["Model", "load"]


def load(
    model: Any, device: str | DeviceRef = "cpu", *, sizes: Mapping[str, int] | None = None
) -> Model:
    """The graph of an ONNX model. Nothing depends on its files afterwards.

    Args:
        model: A path, an `onnx.ModelProto`, or the bytes of one.
        device: Where it runs: `"cpu"`, `"cuda"`, `"vulkan"` or `"opencl"`, and an optional `:id`.
        sizes: Fixes named dims of the inputs. One compile serves every size of the others.
    """
    return Model(files.read(model), device, sizes or {})
