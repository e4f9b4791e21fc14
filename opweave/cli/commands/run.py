"""Run a saved executable or a .mlir file on arrays from .npy and .npz files."""

import argparse
from collections.abc import Mapping
from typing import Any

from opweave.cli import programs
from opweave.errors import ArgumentError


def describe(parser: argparse.ArgumentParser) -> None:
    programs.describe(parser)
    parser.add_argument(
        "--input",
        "-i",
        nargs="+",
        action="extend",
        default=[],
        metavar="FILE[:NAME]",
        help="a .npy file for each input in order, or .npz files whose arrays go by their names",
    )
    parser.add_argument("--output", "-o", metavar="OUT.npz", help="by default, results are printed")
    parser.add_argument("--device", help="for a GPU graph, which GPU: vulkan, cuda:1, ...")


def _check_succeeded(path: str, old: Mapping[Any, Any], new: Mapping[str, Any]) -> None:
    """An input may be overwritten only by its next state: a result in the place of each array."""
    from opweave.cli.arrays import stored

    types = [(x.shape, stored(x).dtype.name) for x in new.values()]
    for place, (name, x) in enumerate(old.items()):
        is_alike = types[place : place + 1] == [(x.shape, stored(x).dtype.name)]
        if not isinstance(name, str) or not (name in new or is_alike):
            lost = name if isinstance(name, str) else "its array"
            raise ArgumentError(
                f"the output {path} is also an input, and would lose {lost}",
                "Give --output another name.",
            )


def run(options: argparse.Namespace) -> None:
    import numpy as np
    import optree

    from opweave.cli import arrays, input_matching
    from opweave.runtime import Buffer
    from opweave.runtime.call import nests

    programs.check_spared(options, options.output)
    executable = programs.load(options, options.device)
    convention, plan, gpu = executable._convention, executable._plan, executable._linked.gpu
    files = arrays.read(options.input)
    given = zip(
        input_matching.match(options.file, convention, plan.inputs, files), plan.inputs, strict=True
    )
    leaves, buffers = [arrays.restored(array, x.dtype.to_numpy()) for array, x in given], {}
    for i, on_gpu in enumerate(plan.on_gpu("argument")):
        if plan.buffers[i]:
            buffers[f"input{i}"] = leaves[i] = Buffer(
                leaves[i], gpu.name if gpu and on_gpu else "cpu"
            )
        elif convention.scalars[i] and not leaves[i].shape and leaves[i].dtype.kind in "biuf":
            leaves[i] = leaves[i].item()
    results = optree.tree_leaves(executable._run(leaves))
    names = nests.distinct([*nests.output_names(convention.results), *buffers])
    named = dict(zip(names, map(np.asarray, [*results, *buffers.values()]), strict=True))
    if not options.output:
        for name, array in named.items():
            print(f"{name} = {array!r}")
        return
    for file in files:
        if programs.is_same_file(file.path, options.output):
            _check_succeeded(options.output, file.whole, named)
    arrays.write(options.output, named)
