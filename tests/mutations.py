"""Seeded damage to text and to JSON values, for the tests of what reads them."""

import copy
import re

NUMBERS = ["0", "1", "2", "3", "7", "-1", "-2", "33", "65536", "4294967296", str(2**63 - 1)]
DTYPES = ["i1", "i8", "ui8", "i32", "i64", "ui64", "f16", "bf16", "f32", "f64", "index", "i7"]
NOISE = [*'()[]{}<>,:=%#!^"?x-*/\\ \n\r\0', "é", "//", "max(", "unit", "[]", '""', "1.5"]
VALUES = [None, True, 0, 1, -1, 3, 64, 2**31, 2**64, 1.5, "", "f32", "cpu", "é", [], {}, [0], [-1]]

# A token is most often replaced by another of its kind, which gets past the parser.
_KINDS = {
    r"(?:(?<![\w%.#^])|(?<=[\d?]x))-?\d+": NUMBERS,
    r"(?:(?<=tensor<)|(?<=x)|^)(?:bf|f|ui|i)\d+\b": DTYPES,
    r"(?<=[=:,\[] )-?\d+\b(?!x)|true|false": NUMBERS,
    r"\b(?:bf|f|ui|i)\d+\b": DTYPES,
    r"%\w+(?:#\d+)?": [],
    r'"ow\.\w+"': [],
    r"tensor<[^<>]*>": [],
    r'"[^"\n]*"': ['""', '"n - 1"', '"other"', '"gpu:0"', '"é\\0A"', '"\\FF"'],
    r"\bd\d\b|\b(?:arith|math)\.\w+": [],
    r"\w+ = [\w:<> ]+": [],
}


def _swap_token(rng, text):
    pattern, extra = rng.choice(list(_KINDS.items()))
    if not (found := list(re.finditer(pattern, text))):
        return text
    old, new = rng.choice(found), rng.choice(extra or [token[0] for token in found])
    if rng.random() < 0.5:  # Everywhere, so that the types may still agree.
        return re.sub(pattern, lambda token: new if token[0] == old[0] else token[0], text)
    return text[: old.start()] + new + text[old.end() :]


def _move_line(rng, text):
    lines = text.split("\n")
    line = lines.pop(rng.randrange(len(lines)))
    for _ in range(rng.randrange(3)):
        lines.insert(rng.randint(0, len(lines)), line)
    return "\n".join(lines)


def _splice(rng, text):
    at = rng.randint(0, len(text))
    piece = rng.choice([*NOISE, text[at : at + rng.randrange(9)]]) * rng.choice([0, 1, 1, 2, 300])
    return text[:at] + piece + text[at + rng.choice([0, 0, 1, 5, len(text)]) :]


def mutated_text(rng, text):
    changed = text
    while changed == text or rng.random() < 0.2:
        changed = rng.choices([_swap_token, _move_line, _splice], [14, 1, 1])[0](rng, changed)
    return changed


def _places(value):
    """Each container in a JSON value with each of its keys."""
    if isinstance(value, dict | list):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from _places(value[key])


def mutated_json(rng, value):
    places = list(_places(value := copy.deepcopy(value)))
    (container, key), (other, other_key) = rng.choice(places), rng.choice(places)
    if rng.random() < 0.2:
        del container[key]
    else:
        container[key] = copy.deepcopy(rng.choice([*VALUES, *[other[other_key]] * 5]))
    return value
