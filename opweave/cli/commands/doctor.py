"""Test and time each device, and print a report to paste into a bug."""

import argparse
import contextlib
import platform
import sys
import timeit
from collections.abc import Callable, Iterator
from importlib import metadata
from typing import Any

import numpy as np

from opweave import __version__
from opweave.cli.commands import devices

_PACKAGES = (
    "torch-mlir",
    "llvmlite",
    "numpy",
    "torch",
    "jax",
    "onnx",
    "vulkan",
    "cuda-bindings",
    "pyopencl",
)
_SIDE, _COPIED = 1024, 2**24


def describe(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("names", nargs="*", metavar="DEVICE", help="default: every usable one")


def _versions() -> Iterator[str]:
    for name in _PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            yield f"{name} {metadata.version(name)}"


def _wrong_results(device: str) -> list[str]:
    from opweave import dsl
    from opweave.dsl import ops

    x = np.random.default_rng(0).standard_normal((37, 301), np.float32)
    tests: dict[str, tuple[Callable[[Any], Any], Any]] = {
        "functions": (lambda x: ops.tanh(x) * ops.exp(x), np.tanh(x) * np.exp(x)),
        "sums": (lambda x: ops.sum(x, 1), x.sum(1, keepdims=True)),
        "products": (lambda x: x @ x.T, x @ x.T),
        "scans": (lambda x: ops.cumsum(x, 1), x.cumsum(1)),
        "sorting": (lambda x: ops.argsort(x[0]), np.argsort(x[0])),
    }
    found = dsl.graph(lambda x: [test(x) for test, _ in tests.values()], device=device)(x)
    pairs = zip(tests.items(), found, strict=True)
    return [name for (name, (_, want)), got in pairs if not np.allclose(got, want, 1e-4, 1e-3)]


def _seconds(function: Callable[[Any], Any], shape: tuple[int, ...], device: str) -> float:
    """Of the quickest of a few calls, each waited for by reading one element."""
    from opweave import dsl

    graph = dsl.graph(function, device=device)
    first = dsl.graph(lambda x: x[0, 0], device=device)
    x = graph(np.zeros(shape, np.float32))
    return min(timeit.repeat(lambda: float(first(graph(x))), number=1, repeat=4))


def _speeds(device: str) -> str:
    flops = 2 * _SIDE**3 / _seconds(lambda x: x @ x, (_SIDE, _SIDE), device)
    moved = 8 * _COPIED / _seconds(lambda x: x + 1, (_COPIED // _SIDE, _SIDE), device)
    return f"f32 products {flops / 1e9:.1f} GFLOP/s, memory {moved / 1e9:.1f} GB/s"


def _verdict(device: str) -> tuple[bool, str]:
    try:
        if wrong := _wrong_results(device):
            return False, f"FAILED: wrong results of {', '.join(wrong)}"
        return True, f"self-test passed, {_speeds(device)}"
    except Exception as error:  # Whatever it is belongs in the report.
        cause = getattr(error, "message", error)  # Without the user's paths.
        return False, f"FAILED: {type(error).__name__}: {cause}"


def run(options: argparse.Namespace) -> None:
    print(f"opweave {__version__}, Python {platform.python_version()}, {platform.platform()}")
    print(", ".join(_versions()), end="\n\n")
    usable, all_pass = [], True
    for name, description in devices.rows():
        print(f"{name:<10}{description}")
        usable += [] if description.startswith(devices.UNUSABLE) else [name]
    print()
    for name in options.names or usable:
        print(f"{name:<10}", end="", flush=True)  # First, so that a crash shows whose it is.
        passes, verdict = _verdict(name)
        print(verdict)
        all_pass &= passes
    if not all_pass:
        sys.exit(1)
