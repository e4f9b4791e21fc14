"""The steps that pass flags and `--pass-pipeline` ask for."""

import functools
import inspect
import re
import shlex
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from opweave.cli.diagnostics import DiagnosedError
from opweave.dialect import mlir
from opweave.passes.registry import PASSES, Pass

_ANCHOR = "builtin.module"
_ELEMENT = re.compile(r"\s*([\w.-]+)\s*(?:\{(?P<options>.*)\}|\((?P<nested>.*)\))?\s*", re.DOTALL)


class Step(NamedTuple):
    name: str
    run: Callable[[Any], Any]


def option_names(pass_: Pass) -> list[str]:
    _, *options = inspect.signature(pass_.run).parameters.values() or [None]
    return [p.name for p in options if p and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]


def _options(pass_: Pass, text: str) -> dict[str, str]:
    """`key=value key=value`, of which the first may be a bare value for the first option."""
    names, options = option_names(pass_), {}
    takes = f"its options are {', '.join(names)}" if names else "it has no options"
    try:
        for position, word in enumerate(shlex.split(text)):
            key, equals, value = word.partition("=")
            if not equals and (position or not names):
                raise ValueError(f"expected key=value, not {word!r}")
            options[key.replace("-", "_") if equals else names[0]] = value if equals else word
        inspect.signature(pass_.run).bind(None, **options)
    except (ValueError, TypeError) as error:
        raise DiagnosedError(f"--{pass_.name}: {error}; {takes}") from None
    return options


def registered_step(name: str, options: str) -> Step:
    return Step(name, functools.partial(PASSES[name], **_options(PASSES[name], options)))


def _upstream_step(name: str, pipeline: str) -> Step:
    try:
        manager = mlir.PassManager.parse(pipeline, mlir.context())
    except ValueError as error:
        if "does not refer to a registered pass" in str(error):
            known = ", ".join(sorted(PASSES))
            raise DiagnosedError(f"no pass is named {name!r}, upstream or among {known}") from None
        raise DiagnosedError(f"--pass-pipeline: {' '.join(str(error).split())}") from None

    def run(module: Any) -> Any:
        manager.run(module.operation)
        return module

    return Step(name, run)


def _elements(text: str) -> Iterator[re.Match[str]]:
    """The parts of a list, which commas outside brackets and quotes separate."""
    depth = start = 0
    for token in re.finditer(r"""'[^']*'|"[^"]*"|[(){},]|\Z""", text if text.strip() else ""):
        depth += (token[0] in ("(", "{")) - (token[0] in (")", "}"))
        if depth < 0 or (depth and not token[0]):
            raise DiagnosedError(f"--pass-pipeline: unbalanced brackets in {text!r}")
        if token[0] in (",", "") and not depth and text.strip():
            part, start = text[start : token.start()], token.end()
            if not (element := _ELEMENT.fullmatch(part)):
                raise DiagnosedError(f"--pass-pipeline: expected a pass, not {part!r}")
            yield element


def _steps(text: str, anchors: tuple[str, ...]) -> Iterator[Step]:
    for element in _elements(text):
        name, options = element[1], element["options"] or ""
        if element["nested"] is not None:
            yield from _steps(element["nested"], (*anchors, name))
            continue
        alone = "(".join([*anchors, element[0].strip()]) + ")" * len(anchors)
        if name == "canonicalize":  # Upstream has one too, for the ops that ours leaves alone.
            if len(anchors) == 1:
                yield registered_step(name, "")
            yield _upstream_step(f"upstream {name}", alone)
        elif name not in PASSES:
            yield _upstream_step(name, alone)
        elif len(anchors) == 1:
            yield registered_step(name, options)
        else:
            raise DiagnosedError(f"{name} runs on the whole module: write {_ANCHOR}({name})")


def pipeline_steps(text: str) -> list[Step]:
    """The steps of a pipeline in `mlir-opt`'s syntax, one for each pass."""
    outer = list(_elements(text))
    if len(outer) != 1 or outer[0][1] not in (_ANCHOR, "any") or outer[0]["nested"] is None:
        raise DiagnosedError(f"--pass-pipeline: wrap the passes, as in {_ANCHOR}({text})")
    return list(_steps(outer[0]["nested"], (_ANCHOR,)))
