"""Run a saved executable or a .mlir file on arrays from .npy files."""

import argparse
import zipfile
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
        metavar="X.npy",
        help="one for each input, in order",
    )
    parser.add_argument("--output", "-o", metavar="OUT.npz", help="by default, results are printed")
    parser.add_argument("--device", help="for a GPU graph, which GPU: vulkan, cuda:1, ...")


def _read(path: str) -> Any:
    import ml_dtypes
    import numpy as np

    try:
        # Mapped, so that a header which promises more than the file has allocates nothing.
        array = np.asarray(np.lib.format.open_memmap(path, "r"))
    except (ValueError, OverflowError) as error:
        raise ArgumentError(f"cannot read {path} as a .npy file: {error}") from None
    return array.view(ml_dtypes.bfloat16) if array.dtype == "V2" else array  # As np.save has it.


def _write(path: str, arrays: dict[str, Any]) -> None:
    import numpy as np

    from opweave.runtime.atomic import replacing

    # `np.savez` takes names as keywords, so some would be taken for its own parameters.
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array.astype("f4") if array.dtype.name == "bfloat16" else array)


def run(options: argparse.Namespace) -> None:
    import numpy as np
    import optree

    from opweave.runtime import Buffer, nests

    executable = programs.load(options, options.device)
    convention, plan, gpu = executable._convention, executable._plan, executable._linked.gpu
    if len(options.input) != len(plan.inputs):
        wanted = ", ".join(f"{n}: {x}" for n, x in zip(convention.labels, plan.inputs, strict=True))
        raise ArgumentError(
            f"{options.file} takes {len(plan.inputs)} inputs, but got {len(options.input)}",
            wanted and f"They are {wanted}.",
        )
    leaves, buffers = [*map(_read, options.input)], {}
    for i, on_gpu in enumerate(plan.on_gpu("argument")):
        if plan.buffers[i]:
            buffers[f"input{i}"] = leaves[i] = Buffer(
                leaves[i], gpu.name if gpu and on_gpu else "cpu"
            )
        elif convention.scalars[i] and not leaves[i].shape and leaves[i].dtype.kind in "biuf":
            leaves[i] = leaves[i].item()
    results = optree.tree_leaves(executable._run(leaves))
    names = nests.distinct([*nests.output_names(convention.results), *buffers])
    arrays = dict(zip(names, map(np.asarray, [*results, *buffers.values()]), strict=True))
    if options.output:
        return _write(options.output, arrays)
    for name, array in arrays.items():
        print(f"{name} = {array!r}")
