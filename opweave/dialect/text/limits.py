"""Refuses text that MLIR's parser would crash on, take forever over, or reject without a reason.

That parser recurses with no limit, makes room for as many results as a use's number asks for, and
prints an alias in full wherever it is used.
"""

import re
from typing import NoReturn

from opweave.errors import IRError

MOST_DEPTH = 256
MOST_RESULTS = 2**20
MOST_ALIAS_CHARACTERS = 2**24  # That other aliases add to one.

_TOKEN = re.compile(
    r"""(?P<string>"(?:[^"\\\n]|\\.)*+")|(?P<ignored>//[^\n\r]*|->|>=)
    |(?P<open>[(\[{<])|(?P<close>[)\]}>])|(?P<newline>\n)
    |(?P<alias>[\#!][A-Za-z_$][\w$.-]*+)(?P<defined>\s*+=\s*+)?
    |\#(?P<result>[0-9]++)|(?P<signs>-(?:(?:\s|//[^\n\r]*+)*+-(?!>))++)""",
    re.VERBOSE,
)
_CUSTOM_FORM = re.compile(r'^[ \t]*+(?:%[^="\n]*+=[ \t]*+)?(ow\.\w++)(?![.]|\s*=)', re.MULTILINE)
_HOLDS_BYTES = re.compile(r"\b(llvm\.mlir|gpu)\.")  # Other strings are names, which Python reads.
_ESCAPE = re.compile(rb"\\([0-9A-Fa-f]{2})|\\.")


def _refuse(text: str, file: str, offset: int, message: str) -> NoReturn:
    line, column = text.count("\n", 0, offset) + 1, offset - text.rfind("\n", 0, offset)
    raise IRError(f"{file}:{line}:{column}: error: {message}")


def _is_text(string: str) -> bool:
    data = _ESCAPE.sub(lambda escape: bytes([int(escape[1] or b"20", 16)]), string.encode())
    return data.decode(errors="replace").encode() == data


def screen(text: str, file: str) -> None:
    if surrogate := re.search("[\ud800-\udfff]", text):
        _refuse(text, file, surrogate.start(), "this is not a Unicode character")
    if custom := _CUSTOM_FORM.search(text):
        example = f'"{custom[1]}"(%x) : (tensor<2xf32>) -> tensor<2xf32>'
        _refuse(text, file, custom.start(1), f"ow ops have only the generic form, as in {example}")
    aliases: dict[str, tuple[int, int]] = {}  # How deep and how long each is, written out.
    defining: re.Match[str] | None = None
    depth = deepest = added = 0
    for token in _TOKEN.finditer(text):
        kind, within = token.lastgroup, 0
        if kind == "open":
            depth += 1
        elif kind == "close":
            depth = max(depth - 1, 0)
        elif kind == "string" and "\\" in token[0] and not _is_text(token[0]):
            line = text[text.rfind("\n", 0, token.start()) + 1 : token.start()]
            if not _HOLDS_BYTES.search(line):
                _refuse(text, file, token.start(), "this string is not UTF-8")
        elif kind == "signs":
            within = token[0].count("-")
        elif kind == "result" and (len(token[kind]) > 9 or int(token[kind]) >= MOST_RESULTS):
            _refuse(text, file, token.start(), f"an op may have {MOST_RESULTS:,} results at most")
        elif kind == "alias":
            within, length = aliases.get(token[kind], (0, 0))
            added += length
        elif depth == 0 and kind in ("defined", "newline"):
            if defining:
                aliases[defining["alias"]] = deepest, token.start() - defining.end() + added
            defining, deepest, added = token if kind == "defined" else None, 0, 0
        if (deepest := max(deepest, depth + within)) > MOST_DEPTH:
            _refuse(text, file, token.start(), f"IR may nest {MOST_DEPTH} brackets deep at most")
        if defining and added > MOST_ALIAS_CHARACTERS:
            message = f"an alias may expand by {MOST_ALIAS_CHARACTERS:,} characters at most"
            _refuse(text, file, defining.start(), message)
