"""opweave: a tensor compiler in Python on MLIR. Programs start from `opweave.dsl`."""

import functools
import importlib

from opweave import plugs
from opweave.version import __version__ as __version__

plugs.compiler = functools.partial(importlib.import_module, "opweave.compiler.executables")
