"""`opt-tool`'s command line, which depends on the passes that `--load` adds."""

import argparse
import sys
import types
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from opweave.cli.opt_tool import diagnostics
from opweave.cli.opt_tool.diagnostics import DiagnosedError
from opweave.compiler.steps import Step, pipeline_steps, registered_step
from opweave.dialect import mlir
from opweave.dialect.text.locations import Place
from opweave.errors import ArgumentError
from opweave.passes.options import option_names
from opweave.passes.registry import PASSES
from opweave.runtime.gpu.target import TYPICAL

_SWITCHES = {
    "--split-input-file": "treat each part between '// -----' lines as a file of its own",
    "--verify-diagnostics": "succeed only if diagnostics match the expected-error comments",
    "--mlir-print-ir-after-all": "print the IR to standard error after each pass",
    "--mlir-print-debuginfo": "print the location of each op",
    "--mlir-timing": "print the time that each pass took to standard error",
}
_PIPELINE = "--pass-pipeline"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise DiagnosedError(f"{message} (see opt-tool --help)")


def _load(file: str) -> None:
    module = types.ModuleType(f"opweave_loaded_{len(sys.modules)}")
    module.__file__ = file
    sys.modules[module.__name__] = module  # Dataclasses look their module up.
    sys.path.append(str(Path(file).resolve().parent))  # For the files beside it.
    try:
        with mlir.active():
            exec(compile(Path(file).read_bytes(), file, "exec"), vars(module))
    except (Exception, SystemExit) as error:
        found = diagnostics.from_exception(error, "--load", Place(file), [file])
        raise DiagnosedError(found.message, found.place) from None


def _parser(loader: _Parser) -> _Parser:
    parser = _Parser(
        "opt-tool",
        "opt-tool [options] [passes] [input]",
        "Runs passes on MLIR text, in the order given, and prints the result.",
        parents=[loader],
        allow_abbrev=False,
    )
    parser.add_argument("input", nargs="?", default="-", help="a file, or - for standard input")
    parser.add_argument("-o", dest="output", default="-", metavar="FILE", help="the output file")
    parser.add_argument(
        "--target", choices=["cpu", *TYPICAL], help="what --lower and --to-gpu are for"
    )
    for flag, summary in _SWITCHES.items():
        parser.add_argument(flag, action="store_true", help=summary)
    group = parser.add_argument_group("passes", 'Options go as in --pass="key=value key=value".')
    group.add_argument(_PIPELINE, metavar="TEXT", help="as in builtin.module(cse,fuse)")
    for name, pass_ in PASSES.items():
        names = option_names(pass_.run)
        summary = pass_.summary + (f" Options: {', '.join(names)}." if names else "")
        try:
            group.add_argument(f"--{name}", action="store_true", help=summary.replace("%", "%%"))
        except argparse.ArgumentError:
            raise DiagnosedError(f"the pass name {name!r} is one of opt-tool's own flags") from None
    return parser


def _take_steps(argv: Sequence[str]) -> tuple[list[Step], list[str]]:
    """The steps, and the other arguments. With argparse, `--pass` would swallow the next word."""
    steps, others, words = [], [], iter(argv)
    for word in words:
        flag, equals, value = word.partition("=")
        if f"-{flag}" in (*_SWITCHES, _PIPELINE) or (flag[:1] == "-" and flag[1:] in PASSES):
            flag = f"-{flag}"  # LLVM's tools take one dash as well as two.
        if word == "--":
            others += [word, *words]
        elif flag == _PIPELINE:
            steps += pipeline_steps(value if equals else next(words, ""))
        elif flag.startswith("--") and flag[2:] in PASSES:
            steps.append(registered_step(flag[2:], value))
        else:
            others.append(flag + equals + value)
    return steps, others


def parse(argv: Sequence[str]) -> argparse.Namespace:
    """The options, with the passes as `steps`. Runs the files that `--load` names."""
    loader = _Parser(add_help=False, allow_abbrev=False)
    loader.add_argument(
        "--load", action="append", default=[], metavar="FILE", help="a Python file of passes"
    )
    files = loader.parse_known_args(argv)[0].load
    for file in {Path(file).resolve(): file for file in files}.values():
        _load(file)
    parser = _parser(loader)
    try:
        steps, others = _take_steps(argv)
    except ArgumentError as error:
        raise DiagnosedError(error.message) from None
    options = parser.parse_args(others, argparse.Namespace(steps=steps))
    for step in steps if options.target else ():
        if step.pass_.name in ("lower", "to-gpu"):
            step.options.setdefault("target", options.target)
    return options
