"""Writes an executable to a file."""

from dataclasses import asdict
from typing import Any, NamedTuple

import numpy as np

from opweave.runtime import cache, serialization
from opweave.runtime.atomic import PathLike
from opweave.runtime.call import nests
from opweave.runtime.call.convention import Convention
from opweave.runtime.saved import container, private_paths
from opweave.runtime.saved.native import Native
from opweave.runtime.saved.portable import Portable
from opweave.version import __version__


class Contents(NamedTuple):
    convention: Convention
    device: str
    portable: Portable
    native: Native


def save(path: PathLike, contents: Contents) -> None:
    convention, device, portable, native = contents
    arrays: dict[int, tuple[int, Any]] = {}

    def number(data: Any) -> int:
        """The position of an array in the file, which holds it once however often it is used."""
        array = np.frombuffer(data, np.uint8) if isinstance(data, bytes) else data
        return arrays.setdefault(id(array), (len(arrays), array))[0]

    manifest = {
        "release": __version__,
        "name": convention.name,
        "device": device,
        "arguments": nests.describe(convention.arguments),
        "results": nests.describe(convention.results),
        "labels": convention.labels,
        "keywords": convention.keywords.names,
        "positional": convention.keywords.positional,
        "scalars": [kind and kind.__name__ for kind in convention.scalars],
        "ir": number(portable.ir.encode()),
        "weights": {
            name: {"array": number(stored.array), "moves": stored.moves}
            for name, stored in portable.weights.items()
        },
        "build": cache.compiler_version().hex(),
        "native": {
            "program": number(serialization.dumps(private_paths.from_plans(native.program))),
            "forms": [*map(number, native.forms)],
            "machine": asdict(native.machine),
            "support": number(native.support),
            "target": native.target and asdict(native.target),
            "gpu_model": native.gpu_model,
        },
    }
    container.write(path, manifest, [array for _, array in arrays.values()])
