"""Loads and stores of lanes that are near one another: whole registers, and shuffles."""

import functools
from collections.abc import Sequence

from opweave.lowering.codegen.builder import Reg
from opweave.lowering.cpu.codegen.code import Code

_ANY = -1  # A lane of a shuffle that nothing reads.


def joined(parts: Sequence[Reg]) -> Reg:
    """One vector of a power of two of equal parts."""
    while len(parts) > 1:
        pairs = zip(parts[::2], parts[1::2], strict=True)
        parts = [a.code.shuffle(a, b, range(2 * a.lanes)) for a, b in pairs]
    return parts[0]


def picked(vectors: Sequence[Reg], picks: Sequence[int]) -> Reg:
    """The lanes `picks` of equal vectors that are laid end to end."""
    code, size, count = vectors[0].code, vectors[0].lanes, len(picks)
    used = sorted({pick // size for pick in picks if pick != _ANY}) or [0]
    found: list[tuple[Reg, list[int]]] = []
    for a, b in zip(used[::2], [*used[1::2], used[-1]], strict=False):
        starts = {b: size, a: 0}
        own = [starts[x // size] + x % size if x // size in starts else _ANY for x in picks]
        found.append((code.shuffle(vectors[a], vectors[b], own), own))

    def blend(so_far: Reg, part: tuple[Reg, list[int]]) -> Reg:
        return code.shuffle(
            so_far, part[0], [i + count * (x != _ANY) for i, x in enumerate(part[1])]
        )

    return functools.reduce(blend, found[1:], found[0][0])


def _chunk_mask(code: Code, mask: Reg | None, owners: Sequence[int]) -> Reg | None:
    """For the elements of a chunk, each of which belongs to a lane or to none."""
    used = code.numbers("i8", [int(owner != _ANY) for owner in owners]).ne(0)
    if mask is None:
        return code.opaque(used) if _ANY in owners else None
    return code.opaque(used & code.shuffle(mask, mask, [max(owner, 0) for owner in owners]))


def _owners(offsets: Sequence[int], start: int, size: int) -> list[int]:
    """The first lane that has each element of a chunk."""
    return [offsets.index(x) if x in offsets else _ANY for x in range(start, start + size)]


def load_near(
    first: Reg, element: str, offsets: Sequence[int], size: int, mask: Reg | None, constant: bool
) -> Reg:
    """In chunks of at most `size` elements. With no mask, all between the lanes may be read."""
    code: Code = first.code  # type: ignore[assignment]
    low, span = min(offsets), max(offsets) - min(offsets) + 1
    size = min(size, 1 << span.bit_length() - 1)
    # The last chunk overlaps the one before, so that it ends at the highest lane.
    starts = [low + min(at, span - size) for at in range(0, span, size)]
    chunks = [
        code.load(
            code.offset(first, start, element),
            element,
            size,
            mask and _chunk_mask(code, mask, _owners(offsets, start, size)),
            constant,
        )
        for start in starts
    ]
    numbers = [(offset - low) // size for offset in offsets]
    picks = [n * size + offset - starts[n] for n, offset in zip(numbers, offsets, strict=True)]
    return joined([picked(chunks, picks[at : at + size]) for at in range(0, len(picks), size)])


def store_near(
    vectors: Sequence[Reg], first: Reg, offsets: Sequence[int], size: int, mask: Reg | None
) -> None:
    """`offsets` has a place for each lane of each of the vectors, which share the mask."""
    code: Code = first.code  # type: ignore[assignment]
    width, size = vectors[0].lanes, min(size, vectors[0].lanes)
    parts = [
        code.shuffle(x, x, range(at, at + size)) for x in vectors for at in range(0, width, size)
    ]
    for start in range(min(offsets), max(offsets) + 1, size):
        owners = _owners(offsets, start, size)
        own = _chunk_mask(code, mask, [x if x == _ANY else x % width for x in owners])
        code.store(picked(parts, owners), code.offset(first, start, vectors[0].element), own)
