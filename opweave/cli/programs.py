"""The program that a subcommand is given: a saved executable, or traced IR with its weights."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import TYPE_CHECKING, Any

from opweave.devices import DeviceRef
from opweave.errors import ArgumentError, DeviceError, IRError

if TYPE_CHECKING:
    from opweave.runtime import Executable


def describe(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, help="a saved executable, or a .mlir file of traced IR")
    parser.add_argument("--weights", metavar="W.safetensors", help="the weights of a .mlir file")


def load(options: argparse.Namespace, device: str | None = None) -> Executable:
    if options.file.suffix != ".mlir":
        from opweave import runtime

        if options.weights:
            raise ArgumentError(f"--weights is for .mlir files, and {options.file} has its own")
        return runtime.load(options.file, device)
    from opweave.dsl import compiling, replaying, shipping

    try:
        text = options.file.read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise IRError(f"{options.file} is not UTF-8 text") from None
    function = shipping.read_traced(text, str(options.file))
    if device and DeviceRef.from_device(device).is_gpu() != bool(compiling.gpus_of(function)):
        raise DeviceError(f"the types in {options.file} are not for {device}")
    names = [weight.names[0] for weight in function.weights]
    weights = _weights(options.weights, names) if options.weights else {}
    if missing := [name for name in names if name not in weights]:
        raise ArgumentError(
            f"the weight {missing[0]!r} of {options.file} was not supplied",
            f"It is not in {options.weights}." if options.weights else "Give --weights.",
        )
    return replaying.from_function(function, weights, device or "cpu").compile()


def _weights(path: str, names: list[str]) -> dict[str, Any]:
    import ml_dtypes  # noqa: F401  # It teaches NumPy the name bfloat16.
    import safetensors

    try:
        with safetensors.safe_open(path, "numpy") as file:
            return {name: file.get_tensor(name) for name in set(names) & set(file.keys())}
    except (safetensors.SafetensorError, AttributeError, TypeError) as error:
        raise ArgumentError(f"cannot read the weights in {path}: {error}") from None
