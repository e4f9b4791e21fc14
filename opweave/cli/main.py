"""The `opweave` command. Each module of `commands` is a subcommand with `describe` and `run`."""

import argparse
import importlib
import pkgutil
import sys
from collections.abc import Sequence

from opweave.cli import commands
from opweave.errors import OpweaveError, user_source


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="opweave", description="A tensor compiler on MLIR.")
    choices = parser.add_subparsers(required=True, metavar="COMMAND")
    for found in pkgutil.iter_modules(commands.__path__):
        command = importlib.import_module(f"{commands.__name__}.{found.name}")
        own = choices.add_parser(found.name, help=command.__doc__, description=command.__doc__)
        own.set_defaults(run=command.run)
        command.describe(own)
    options = parser.parse_args(arguments)
    try:
        options.run(options)
    except (OpweaveError, OSError, MemoryError) as error:
        if isinstance(error, OpweaveError) and error.source == user_source():
            error.source = None  # It is the line of the console script.
        print(f"opweave: {error}", file=sys.stderr)
        return 1
    return 0
