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

_STRING = r'"(?:[^"\\\n]|\\.)*+"'
_TOKEN = re.compile(
    rf"""(?P<ignored>{_STRING}|//[^\n\r]*|->|>=)
    |(?P<open>[(\[{{<])|(?P<close>[)\]}}>])|(?P<newline>\n)
    |(?P<alias>[\#!][A-Za-z_$][\w$.-]*+)(?P<defined>\s*+=\s*+)?
    |\#(?P<result>[0-9]++)|(?P<signs>-(?:(?:\s|//[^\n\r]*+)*+-(?!>))++)""",
    re.VERBOSE,
)
_CUSTOM_FORM = re.compile(r'^[ \t]*+(?:%[^="\n]*+=[ \t]*+)?(ow\.\w++)(?![.]|\s*=)', re.MULTILINE)
_ESCAPE = re.compile(rb"\\([0-9A-Fa-f]{2})|\\.")


def _refuse(text: str, file: str, offset: int, message: str) -> NoReturn:
    line, column = text.count("\n", 0, offset) + 1, offset - text.rfind("\n", 0, offset)
    raise IRError(f"{file}:{line}:{column}: error: {message}")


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


def check_strings(text: str, file: str) -> None:
    """MLIR's strings are bytes, but those of traced IR are names and must be text."""
    for string in re.finditer(rf"{_STRING}|//[^\n\r]*", text):
        if string[0][0] == '"' and "\\" in string[0]:
            data = _ESCAPE.sub(lambda x: bytes([int(x[1] or b"20", 16)]), string[0].encode())
            try:
                data.decode()
            except UnicodeDecodeError:
                _refuse(text, file, string.start(), "this string is not UTF-8")
