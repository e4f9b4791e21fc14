"""What `opt-tool` does: parse, run and verify each step, print, and report."""

import argparse
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from opweave.cli.opt_tool import arguments, diagnostics, expectations, files
from opweave.cli.opt_tool.diagnostics import DiagnosedError, Diagnostic
from opweave.cli.opt_tool.files import Part
from opweave.compiler.pipeline import as_mlir
from opweave.compiler.steps import Step
from opweave.dialect import mlir
from opweave.dialect.mlir import ir
from opweave.dialect.text import locations
from opweave.dialect.text.parsing import parse
from opweave.errors import IRError
from opweave.passes.importing.modules import read_module
from opweave.passes.module import Module, check_module


class _StoppedError(Exception):
    """The part cannot go on, and a diagnostic says why."""


def _parse(part: Part) -> Any:
    """A module whose locations name the file, which MLIR does not know when it parses a string."""

    def named(location: Any) -> Any:
        if isinstance(location, ir.FileLineColLoc) and location.filename == locations.UNNAMED:
            return ir.Location.file(part.file, location.start_line, location.start_col)
        return location

    def rename(op: Any) -> Any:
        op.location = named(op.location)
        for argument in (a for region in op.regions for block in region for a in block.arguments):
            argument.set_location(named(argument.location))
        return ir.WalkResult.ADVANCE

    module = parse(part.text, part.file)
    module.operation.walk(rename)
    return module


def _verify(module: Any) -> None:
    """Reading a function checks what holds of it as a whole, which no op's verifier sees."""
    if isinstance(module, Module):
        check_module(module)
    else:
        module.operation.verify()
        read_module(module, imports=False)


@contextmanager
def _with_columns(module: Any) -> Iterator[None]:
    """The passes' view of an op has only its line, so this finds the op that an error blames."""
    try:
        yield
    except IRError as error:
        parsed = module.origin if isinstance(module, Module) else module
        for op in locations.ops_in(parsed.operation):
            if op.name.startswith("ow.") and locations.to_source(op.location) == error.source:
                raise locations.refusal(op, f"{error.message}\n{error.hint}".strip()) from None
        raise


class _Session:
    def __init__(self, options: argparse.Namespace, announce: Callable[[str], None]) -> None:
        self.options, self.announce = options, announce
        self.seconds: dict[str, float] = defaultdict(float)

    def process(self, part: Part) -> tuple[str | None, list[Diagnostic]]:
        """The resulting IR, unless there was an error, and all that was reported."""
        with mlir.active(), diagnostics.collected(part.start) as found:
            try:
                with self._activity("Parser", part, found):
                    read_module(module := _parse(part), imports=False)
                for step in self.options.steps:
                    module = self._run(step, module, part, found)
                with self._activity("Output", part, found):
                    return self._text(module), found
            except _StoppedError:
                return None, found

    def _run(self, step: Step, module: Any, part: Part, found: list[Diagnostic]) -> Any:
        with self._activity(step.pass_.name, part, found):
            with _with_columns(module):
                module = step.run(module)
            if not isinstance(module, Module | ir.Module):
                kind = type(module).__name__
                message = f"{step.pass_.name} must return a Module or None, not a {kind}"
                raise DiagnosedError(message, part.start)
        try:
            with self._activity("Verifier", part, found):
                _verify(module)
        except _StoppedError:
            found.append(
                Diagnostic(part.start, f"the pass {step.pass_.name} left invalid IR", "note")
            )
            raise
        if self.options.mlir_print_ir_after_all:
            heading = f"// -----// IR Dump After {step.pass_.name} //----- //"
            print(heading, self._text(module), sep="\n", file=sys.stderr)
        return module

    @contextmanager
    def _activity(self, name: str, part: Part, found: list[Diagnostic]) -> Iterator[None]:
        """Times some work, and stops the part if that raises or reports an error."""
        self.announce(str(Diagnostic(part.start, f"{name} crashed")))
        started = time.perf_counter()
        try:
            yield
        except (Exception, SystemExit) as error:
            if not diagnostics.has_errors(found):
                found.append(diagnostics.from_exception(error, name, part.start, self.options.load))
        self.seconds[name] += time.perf_counter() - started
        if diagnostics.has_errors(found):
            raise _StoppedError

    def _text(self, module: Any) -> str:
        (module := as_mlir(module)).operation.verify()
        return mlir.to_text(module, self.options.mlir_print_debuginfo).rstrip("\n") + "\n"

    def timing_report(self) -> str:
        total, rule = sum(self.seconds.values()), f"==={'-' * 73}==="
        rows = [*self.seconds.items(), ("Total", total)]
        return "\n".join(
            [
                f"{rule}\n{'... Execution time report ...':^79}\n{rule}",
                f"  Total Execution Time: {total:.4f} seconds\n",
                "  ----Wall Time----  ----Name----",
                *(f"  {spent:8.4f} ({spent / total:6.1%})  {name}" for name, spent in rows),
            ]
        )


def _show(found: Diagnostic, part: Part) -> None:
    print(found, file=sys.stderr)
    file, line, column = found.place
    if file == part.file and (quoted := part.text.split("\n")[line - 1 : line]):
        print(quoted[0] + (f"\n{'^':>{column}}" if column else ""), file=sys.stderr)


def _run(options: argparse.Namespace, announce: Callable[[str], None]) -> bool:
    session, outputs, failed = _Session(options, announce), [], False
    for part in files.read_parts(options.input, options.split_input_file):
        output, found = session.process(part)
        if options.verify_diagnostics:
            found = expectations.mismatches(part.text, part.file, found)
        for diagnostic in found:
            _show(diagnostic, part)
        failed |= diagnostics.has_errors(found)
        outputs.append(output or "")
    if options.mlir_timing:
        print(session.timing_report(), file=sys.stderr)
    if options.output == "-" or not failed:
        files.write(options.output, files.SEPARATOR.join(outputs))
    return not failed


def run(argv: Sequence[str], announce: Callable[[str], None] = lambda text: None) -> int:
    """Runs the tool in this process, and returns its exit status."""
    try:
        return 0 if _run(arguments.parse(argv), announce) else 1
    except DiagnosedError as error:
        print(error, file=sys.stderr)
        return 1
    except SystemExit:  # argparse has printed the help.
        return 0
