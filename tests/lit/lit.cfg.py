# ruff: noqa: F821
# lit runs this file with `config` and `lit_config` defined.
import os
import sysconfig
from pathlib import Path

import lit.formats

here = Path(__file__).resolve().parent
root = here.parent.parent

config.name = "opweave"
config.test_format = lit.formats.ShTest()
config.suffixes = [".mlir"]
config.test_source_root = str(here)
config.test_exec_root = lit_config.params.get("output", str(root / "build" / "lit"))
config.substitutions += [("FileCheck", "filecheck"), ("%examples", f'"{root / "examples"}"')]
config.environment["PATH"] = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
config.environment |= {
    name: value for name, value in os.environ.items() if name.startswith(("OPWEAVE_", "PYTHONPATH"))
}
